"""Labels as people store them, turned into class indices."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from qonnx_tools.data.answers import Answers
from qonnx_tools.data.samples import Samples
from qonnx_tools.data.source import DataSource
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array

_DIGITS = 10


class Labels(NamedTuple):
    indices: Array
    names: tuple[str, ...] = ()
    class_count: int | None = None
    """How many classes the model must have for the indices to be right, if that matters."""


def read_labels(
    parts: Sequence[tuple[Answers, Array]],
    source: DataSource,
    output_sizes: Sequence[int | None],
    like: Samples | None,
    place: str,
) -> Labels | None:
    """From each file's answers and kept samples. None if they are targets, which is settled for all files at once."""
    if not parts:
        return None
    widths = {answers.width for answers, _ in parts}
    seen = {name for answers, _ in parts for name in answers.classes}
    per_part = [answers.labels[kept] for answers, kept in parts if answers.labels is not None]
    has_targets = len(per_part) < len(parts)
    if len(widths) > 1 or (seen and has_targets):
        raise QonnxError(f"{place}: its files have labels or targets of different kinds. Give them one form.")
    if has_targets:
        return None
    labels = np.concatenate(per_part)
    (width,) = widths
    if width > 1:
        return Labels(labels, source.classes, class_count=None if source.classes else width)
    if not source.classes and _are_quantities(labels, output_sizes):
        return None

    classes = source.classes
    if like and not classes:
        if like.class_count is None:  # Its names, if it has any, were stated.
            classes = like.class_names
        elif seen and seen <= set(like.class_names):
            seen = set(like.class_names)
    indices, names = _number_classes(labels, seen, classes, place)
    if classes or not seen:
        return Labels(indices, names)
    if all(map(str.isdecimal, names)) and all(size and size <= _DIGITS for size in output_sizes):
        return Labels(indices)  # Single digits sort as they count, whichever come after them.
    return Labels(indices, names, class_count=len(names))


def _are_quantities(labels: Array, output_sizes: Sequence[int | None]) -> bool:
    """Whether whole numbers, such as ages or counts, are what an output of one value estimates, and no classes."""
    if labels.dtype.kind == "U" or 1 not in output_sizes or len(np.unique(labels)) <= 2:
        return False
    index_scores = labels.min() >= 0 and any(size is None or size > labels.max() for size in output_sizes)
    return not index_scores


def _number_classes(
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
