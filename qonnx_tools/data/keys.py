"""Which array of a table belongs to which input."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from qonnx_tools.data.inputs import Input
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import LABELS, RECORDINGS
from qonnx_tools.errors import QonnxError, did_you_mean

_LABEL_NAMES = (LABELS, "label", "class")
_ANSWER_NAMES = (*_LABEL_NAMES, "target", "targets", "y")


def answer_key(names: Collection[str], inputs: Sequence[Input], source: DataSource, place: str) -> str | None:
    """That of the labels or the targets."""
    if source.answer_keys:
        stated = str(source.answer_keys[0])
        if (key := find_name(stated, names)) is None:
            option = "targets" if source.targets else "labels"
            raise QonnxError(f'{place}: no {option} named "{stated}". {did_you_mean(stated, names)}')
        return key
    if len(names) == 1:  # A lone array is the input's, whatever its name.
        return None
    return usual_answer_key(names, inputs, source)


def usual_answer_key(names: Collection[str], inputs: Sequence[Input], source: DataSource) -> str | None:
    taken = {source.keys.get(wanted.name, wanted.name) for wanted in inputs}
    free = [name for name in names if name not in taken]
    for usual in _ANSWER_NAMES:
        if key := find_name(usual, free):
            return key
    return None


def names_classes(key: str) -> bool:
    return plain_name(key) in _LABEL_NAMES


def input_keys(
    names: Collection[str], inputs: Sequence[Input], source: DataSource, answers: str | None, place: str
) -> dict[str, str]:
    """The key of each input's data. State may have none, and unused inputs do. `answers` is that of the labels."""
    found = {wanted.name: find_input(wanted, names, source) for wanted in inputs}
    used = {*found.values(), answers, RECORDINGS}
    spare = [name for name in names if name not in used]
    found = {wanted.name: found[wanted.name] for wanted in inputs if not wanted.is_unused}
    required = [each.name for each in inputs if each.needs_data or (each.is_state and each.name in source.keys)]
    for name in required:
        if found[name] is None and len(required) == len(spare) == 1 and name not in source.keys:
            found[name] = spare[0]
        if found[name] is None:
            held = ", ".join(f'"{key}"' for key in names)
            raise QonnxError(
                f'{place}: no data for the input "{name}"; it holds {held}. '
                f'Name an array after each input, or say which it is with "keys: {{{name}: ...}}".'
            )
    return {name: key for name, key in found.items() if key is not None}


def find_input(wanted: Input, names: Collection[str], source: DataSource) -> str | None:
    """Exporters name an input after its column, with `_` for what an identifier cannot hold."""
    key = source.keys.get(wanted.name, wanted.name)
    close = [name for name in names if _as_identifier(name) == _as_identifier(key)]
    return find_name(key, names) or (close[0] if len(close) == 1 else None)


def _as_identifier(name: str) -> str:
    return re.sub(r"\W", "_", plain_name(name)).lstrip("_")


def find_name(wanted: str, names: Collection[str]) -> str | None:
    """The name itself, or the only one that differs just in letter case or in TensorFlow's `:0`."""
    if wanted in names:
        return wanted
    close = [name for name in names if plain_name(name) == plain_name(wanted)]
    return close[0] if len(close) == 1 else None


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold().removesuffix(":0")
