"""Labels as people store them, turned into class indices."""

import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from qonnx_tools.data.tables import PIECE_VALUES, Stored
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array

_ONE_HOT_TOLERANCE = 0.01
"""How far from 1 a row may sum, as rounded probabilities do."""


def read_labels(stored: Stored, count: int) -> Array | None:
    """A class index or name for each sample, from indices, names or one-hot rows. None if it is none of these."""
    width, rest = divmod(stored.size, count)
    if rest or not width:
        return None
    if (count > 1 and stored.shape[0] != count) or (width > 1 and stored.shape[-1] != width):
        return None
    pieces = (piece.reshape(-1, width) for piece in stored.pieces(max(1, PIECE_VALUES // width) * width))
    if stored.dtype.kind in "SU":
        return np.concatenate(list(pieces))[:, 0].astype(str) if width == 1 else None
    indices = []
    for rows in pieces:
        if not (np.isfinite(rows).all() and (rows >= 0).all()):
            return None
        if width == 1 and (rows == np.round(rows.astype(np.float64))).all():
            indices.append(rows[:, 0].astype(np.int64))
        elif width > 1 and np.isclose(rows.sum(axis=1), 1, atol=_ONE_HOT_TOLERANCE).all():
            indices.append(rows.argmax(axis=1))
        else:
            return None
    return np.concatenate(indices)


def number_classes(
    labels: Array, seen: Collection[str], classes: Sequence[str], place: str
) -> tuple[Array, tuple[str, ...]]:
    """Class indices and names. Names are numbered in sorted order, as Keras, torchvision and scikit-learn do."""
    if labels.dtype.kind != "U":
        return labels, tuple(classes)
    unique, positions = np.unique(labels, return_inverse=True)
    used: list[str] = unique.tolist()
    found = sorted({*used, *seen})
    if not classes:
        _refuse_doubtful_order(found, place)
    index = {name: position for position, name in enumerate(classes or found)}
    for name in used:
        if name not in index:
            raise QonnxError(f'{place}: the class "{name}" is not in "classes". {did_you_mean(name, index)}')
    return np.array([index[name] for name in used])[positions], tuple(index)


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
