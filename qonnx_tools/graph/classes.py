"""How a classifier says what its classes are called."""

import json
from collections.abc import Mapping, Sequence

from qonnx_tools.errors import QonnxError

CLASSES_KEY = "qonnx_tools.classes"
"""Metadata: a JSON list of the labels, integers or strings, in the order of the scores."""


def recorded_classes(metadata: Mapping[str, str]) -> tuple[str, ...]:
    try:
        labels = json.loads(metadata.get(CLASSES_KEY, "[]"))
    except ValueError:
        labels = None
    if not isinstance(labels, list):
        raise QonnxError(f'the metadata "{CLASSES_KEY}" must be a JSON list of labels.')
    return tuple(map(str, labels))


def record_classes(metadata: dict[str, str], labels: Sequence[int | str]) -> None:
    metadata[CLASSES_KEY] = json.dumps(list(labels))
