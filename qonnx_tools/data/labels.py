"""Labels as people store them, turned into class indices."""

import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array


def number_classes(
    labels: Array, seen: Collection[str], classes: Sequence[str], place: str
) -> tuple[Array, tuple[str, ...]]:
    """Class indices and names. Names are numbered in sorted order, as Keras, torchvision and scikit-learn do.

    Whole numbers are indices, unless `classes` lists them, as it does for labels that count from 1.
    """
    if labels.dtype.kind != "U":
        if not set(map(str, np.unique(labels).tolist())) <= set(classes):
            return labels, tuple(classes)
        labels = labels.astype(str)
    unique, positions = np.unique(labels, return_inverse=True)
    used = list(map(_composed, unique.tolist()))
    # They are sorted as they are stored, since a framework's loader did so.
    found = list(dict.fromkeys(map(_composed, sorted({*unique.tolist(), *seen}))))
    if not classes:
        _refuse_doubtful_order(found, place)
    index = {_composed(name): position for position, name in enumerate(classes or found)}
    for name in used:
        if name not in index:
            raise QonnxError(f'{place}: the class "{name}" is not in "classes". {did_you_mean(name, index)}')
    return np.array([index[name] for name in used])[positions], tuple(classes or found)


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _refuse_doubtful_order(names: list[str], place: str) -> None:
    remedy = 'List the classes in the order of the model\'s output with "classes".'
    if all(map(str.isdecimal, names)) and list(map(int, names)) != list(range(len(names))):
        raise QonnxError(f"{place}: the classes {', '.join(names)} could be indices, or names to sort. {remedy}")
    spellings: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"\s+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(" .")
        other = spellings.setdefault(plain, name)
        if other != name:
            raise QonnxError(f'{place}: "{other}" and "{name}" look like one class. Spell it one way. {remedy}')
