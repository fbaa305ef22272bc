"""The functions and tables of one C file. Equal ones are emitted once, so layers of one shape share their code."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from qonnx_tools.codegen.emit.purposes import purpose_of
from qonnx_tools.fixedpoint import Array

if TYPE_CHECKING:
    import jinja2


ASSEMBLY = "ASSEMBLY"
"""Starts the text of a routine in assembly. Its first line declares it, and the others are its code as C strings."""


def c_type(dtype: np.dtype[Any]) -> str:
    return "float" if dtype == np.float32 else f"{dtype.name}_t"


def comment_text(text: str) -> str:
    """Users' text as printable ASCII that can neither end a comment nor splice a line."""
    return re.sub(r"[^ -~]|[*?\\]", lambda found: f"<{ord(found[0]):02X}>", text)


def string_literal(text: str) -> str:
    """Users' text in C. Octal escapes have a fixed length, and ? could start a trigraph."""
    plain = set(range(0x20, 0x7F)) - set(b'"\\?')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()[:200]) + '"'


def float_literal(value: float) -> str:
    if not np.isfinite(value):  # INFINITY and NAN are in math.h, which firmware need not have.
        return f"({np.nan_to_num(np.sign(value)):.1f}f / 0.0f)"
    return f"{np.format_float_scientific(np.float32(value), trim='0')}f"


def nested(lines: Sequence[str]) -> str:
    """The headers of some loops and then a statement, each inside the one before."""
    return "\n".join("    " * depth + line for depth, line in enumerate(lines))


def render(template: str, **values: Any) -> str:
    """Fills in a Jinja template. A line that starts with % is a statement."""
    return _compiled(template).render(values)


def render_file(name: str, /, **values: Any) -> str:
    """Likewise, for one of the files in `templates`."""
    return _environment().get_template(name).render(values)


@cache
def _compiled(template: str) -> "jinja2.Template":
    return _environment().from_string(textwrap.dedent(template).strip("\n"))


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader("qonnx_tools.codegen.emit")
    return jinja2.Environment(loader=loader, line_statement_prefix="%", undefined=jinja2.StrictUndefined)


@dataclass
class Definition:
    """Of a function or a table, with the comment that goes above it."""

    name: str
    text: str
    purpose: str = ""
    condition: str = ""
    layers: dict[str, None] = field(default_factory=dict)
    """The descriptions of those that use it, in order."""

    def __str__(self) -> str:
        text = self.text
        if self.purpose and self.layers:
            layers = "".join(f"\n *     {layer}" for layer in self.layers)
            text = f"/* {self.purpose}, for:{layers} */\n{text}"
        return f"#if {self.condition}\n{text}\n#endif" if self.condition else text


@dataclass(kw_only=True)
class Table(Definition):
    values: Array


class TranslationUnit:
    """Names start with `prefix`, so that several models can be built as one translation unit."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.constants: list[Table] = []
        self.functions: list[Definition] = []
        self.comment = ""
        """Describes the layer being emitted. It goes above each function and table that this layer needs."""
        self._definitions: dict[object, Definition] = {}
        self._counts: Counter[str] = Counter()

    def constant(self, hint: str, values: Array, alignment: int | None = None) -> str:
        """A constant array of the type of `values`, aligned as the 8 bytes of a read of flash are. Returns its name.

        Only a kernel that needs gcc or clang anyway may ask for a greater `alignment`.
        """
        key = values.dtype, values.tobytes(), alignment
        if key not in self._definitions:
            name = self._new_name(hint)
            head = f"static const {c_type(values.dtype)} {name}[{values.size}] {self.prefix.upper()}_TABLE"
            if alignment:
                head += f" __attribute__((aligned({alignment})))"
            table = Table(name, f"{head} = {{\n{initializer(values.ravel())}\n}};", "Constants", values=values)
            self._definitions[key] = table
            self.constants.append(table)
        return self._use(key)

    def function(self, hint: str, text: str, inline: bool = False, condition: str = "") -> str:
        """A C function, whose definition `text` calls it NAME and has no storage class. Returns its name.

        With a `condition`, it is defined only where the preprocessor finds that true.
        """
        key = text, condition
        if key not in self._definitions:
            name = self._new_name(hint)
            purpose = "" if inline else purpose_of(hint)
            self._definitions[key] = Definition(name, self._function_text(name, text, inline), purpose, condition)
            self.functions.append(self._definitions[key])
        return self._use(key)

    def _function_text(self, name: str, text: str, inline: bool) -> str:
        macro = self.prefix.upper()
        text = text.replace("NAME", name, 1)
        if inline:
            return f"static inline {text}"
        if text.startswith(ASSEMBLY):
            declaration, code = text.removeprefix(ASSEMBLY).split("\n", 1)
            return (
                f'extern{declaration} QONNX_DECLARE("{name}");\n'
                f'__asm__({macro}_ROUTINE("{name}")\n{code}\n        QONNX_END_ROUTINE("{name}"));'
            )
        if text.startswith("void"):
            text = text.replace("{", "{\n    QONNX_HAS_EFFECTS;", 1)
        return f"{macro}_KERNEL {text}"

    def _new_name(self, hint: str) -> str:
        self._counts[hint] += 1
        return f"{self.prefix}_{hint}_{self._counts[hint] - 1}"

    def _use(self, key: object) -> str:
        definition = self._definitions[key]
        if self.comment:
            definition.layers[self.comment] = None
        return definition.name


def initializer(values: Array) -> str:
    if values.dtype.kind == "f":
        words = list(map(float_literal, values))
    else:
        words = list(map(hex if values.dtype == np.uint32 else str, values.tolist()))
    per_line = 116 // (max(map(len, words)) + 2)
    return "\n".join(f"    {', '.join(words[at : at + per_line])}," for at in range(0, len(words), per_line))
