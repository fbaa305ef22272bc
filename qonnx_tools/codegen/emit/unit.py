"""The functions and tables of one C file. Equal ones are emitted once, so layers of one shape share their code."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from qonnx_tools.fixedpoint import Array

if TYPE_CHECKING:
    import jinja2


NAKED = "NAKED"
"""Starts the text of a function that is nothing but assembly."""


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


class TranslationUnit:
    """Names start with `prefix`, so that several models can be built as one translation unit."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.constants: list[str] = []
        self.functions: list[str] = []
        self.comment = ""
        """Describes the layer being emitted. It goes above each function that this layer is the first to need."""
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()

    def constant(self, hint: str, values: Array, alignment: int | None = None) -> str:
        """A constant array of the type of `values`, aligned as the 8 bytes of a read of flash are. Returns its name.

        Only a kernel that needs gcc or clang anyway may ask for a greater `alignment`.
        """
        key = values.dtype, values.tobytes(), alignment
        if key not in self._names:
            name = self._name(hint, key)
            macro = self.prefix.upper()
            head = f"static const {c_type(values.dtype)} {name}[{values.size}] {macro}_TABLE"
            if alignment:
                head += f" __attribute__((aligned({alignment})))"
            self.constants.append(f"{head} = {{\n{initializer(values.ravel())}\n}};")
        return self._names[key]

    def function(self, hint: str, text: str, inline: bool = False, condition: str = "") -> str:
        """A C function, whose definition `text` calls it NAME and has no storage class. Returns its name.

        With a `condition`, it is defined only where the preprocessor finds that true.
        """
        key = text, condition
        if key not in self._names:
            name = self._name(hint, key)
            head = "static inline" if inline else f"/* {self.comment} */\n{self.prefix.upper()}_KERNEL"
            definition = text.replace("NAME", name, 1)
            if text.startswith(NAKED):
                definition = f"{self.prefix.upper()}_{definition}"
            elif text.startswith("void") and not inline:
                definition = definition.replace("{", "{\n    QONNX_HAS_EFFECTS;", 1)
            self.functions.append(
                f"#if {condition}\n{head} {definition}\n#endif" if condition else f"{head} {definition}"
            )
        return self._names[key]

    def _name(self, hint: str, key: object) -> str:
        self._names[key] = f"{self.prefix}_{hint}_{self._counts[hint]}"
        self._counts[hint] += 1
        return self._names[key]


def initializer(values: Array) -> str:
    if values.dtype.kind == "f":
        words = list(map(float_literal, values))
    else:
        words = list(map(hex if values.dtype == np.uint32 else str, values.tolist()))
    per_line = 116 // (max(map(len, words)) + 2)
    return "\n".join(f"    {', '.join(words[at : at + per_line])}," for at in range(0, len(words), per_line))
