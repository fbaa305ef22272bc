"""YAML as plain Python values, with the line of each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from ruamel.yaml import YAML, MappingNode, Node, SequenceNode
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.readable import check_readable

Location = tuple[int | str, ...]
"""The keys and indices that lead to a value."""

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
_HINTS = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the lines of ``` that came with the text.",
    "alias": 'Put quotes round a pattern that starts with *, as in "*.json".',
    "escape": "Write a Windows path with / or in single quotes.",
    "mapping values": 'Check the indentation, and put quotes round a value with ": " in it.',
    "could not find expected ':'": "Write `key: value`, with a space after the colon.",
}
"""By a part of the parser's message."""


class ParsedYaml(NamedTuple):
    content: Any
    lines: dict[Location, int]
    """Where each value starts, counted from 1."""


@dataclass(frozen=True)
class Document:
    content: dict[Any, Any]
    path: Path | None = None
    lines: Mapping[Location, int] = field(default_factory=dict)
    replaced: tuple[Location, ...] = ()
    """The values that did not come from the file."""

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path()

    def place(self, location: Sequence[int | str]) -> str:
        """The start of a message about that value: the file and the line, or nothing if it came from elsewhere."""
        innermost_first = [tuple(location[:length]) for length in range(len(location), 0, -1)]
        if self.path is None or any(enclosing in self.replaced for enclosing in innermost_first):
            return ""
        for enclosing in innermost_first:
            if enclosing in self.lines:
                return f"{self.path}:{self.lines[enclosing]}: "
        return f"{self.path}: "

    def overridden(self, overrides: Mapping[str, Any]) -> Self:
        content = dict(self.content)
        for dotted, value in overrides.items():
            key, _, inner_key = dotted.partition(".")
            if not inner_key:
                content[key] = value
                continue
            earlier = content.get(key) or {}
            if not isinstance(earlier, dict):  # `calibration: FILE` is short for `calibration: {path: FILE}`.
                earlier = {"path": earlier}
            content[key] = earlier | {inner_key: value}
        replaced = tuple(tuple(dotted.split(".", 1)) for dotted in overrides)
        return replace(self, content=content, replaced=replaced)


class _Constructor(SafeConstructor):
    """A folder may be called 2024-01-31, so dates stay text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_scalar)


def read_yaml(path: Path) -> Document:
    check_readable(path)
    if path.stat().st_size > MAX_BYTES:
        raise QonnxError(f"{path}: too large for a config. Give the YAML file that names the model.")
    content, lines = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise QonnxError(f"{path}: expected lines such as `model: net.onnx`. `qonnx-tools init` writes an example.")
    return Document(content, path, lines)


def parse_yaml(text: bytes | str, place: str) -> ParsedYaml:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        root = yaml.compose(text)
        # Counted with aliases expanded, which can multiply a few lines without bound.
        lines = list(islice(_lines(root, ()), MAX_VALUES))
        if len(lines) == MAX_VALUES:
            raise QonnxError(f"{place}: holds more than {MAX_VALUES:,} values, which is the limit.")
        content = None if root is None else yaml.constructor.construct_document(root)
        return ParsedYaml(content, dict(lines))
    except DuplicateKeyError as error:
        key = str(error.problem).partition(" with value")[0].removeprefix("found duplicate ")
        raise QonnxError(f"{place}:{error.problem_mark.line + 1}: the {key} is given twice. Keep one.") from error
    except MarkedYAMLError as error:
        _refuse_no_break_spaces(text, place)
        raise QonnxError(_syntax_message(error, place)) from error
    except ReaderError as error:
        raise QonnxError(f"{place}: not a YAML file in UTF-8. If it is text, save it in that encoding.") from error
    except RecursionError as error:
        raise QonnxError(f"{place}: not valid YAML: it nests too deeply, or holds itself.") from error
    except (ValueError, TypeError, KeyError) as error:
        raise QonnxError(f"{place}: not valid YAML: {error}.") from error


def _syntax_message(error: MarkedYAMLError, place: str) -> str:
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    mark = error.problem_mark
    if "scanning" in problem and error.context_mark:  # The scanner may give up lines after the token's start.
        mark = error.context_mark
    message = f"{place}:{mark.line + 1}: not valid YAML: {problem}."
    for symptom, hint in _HINTS.items():
        if symptom in problem:
            return f"{message} {hint}"
    return message


def _refuse_no_break_spaces(text: bytes | str, place: str) -> None:
    """Text from a web page has them, and the parser stumbles only on a later line."""
    encoded = text if isinstance(text, bytes) else text.encode()
    before, space, _ = encoded.partition("\N{NO-BREAK SPACE}".encode())
    if space:
        line = len((before + space).splitlines())
        raise QonnxError(f"{place}:{line}: a no-break space. Type a plain space there.")


def _lines(node: Node, location: Location) -> Iterator[tuple[Location, int]]:
    """Each value below the node, with its line. In a mapping, that is the line of its key."""
    if isinstance(node, MappingNode):
        for key, value in node.value:
            inner = (*location, str(key.value))
            yield inner, key.start_mark.line + 1
            yield from _lines(value, inner)
    elif isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            inner = (*location, index)
            yield inner, item.start_mark.line + 1
            yield from _lines(item, inner)
