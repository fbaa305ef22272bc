"""How a classifier says what its classes are called."""

import json
from collections.abc import Mapping, Sequence

from qonnx_tools.errors import QonnxError

CLASSES_KEY = "qonnx_tools.classes"
"""Metadata: a JSON list of the labels, integers or strings, in the order of the scores."""
NAMES_KEY = "qonnx_tools.class_names"
"""Metadata: likewise, what the data called them. Unlike labels, other data need not use these."""


def recorded_classes(metadata: Mapping[str, str], key: str = CLASSES_KEY) -> tuple[str, ...]:
    try:
        labels = json.loads(metadata.get(key, "[]"))
    except ValueError:
        labels = None
    if not isinstance(labels, list):
        raise QonnxError(f'the metadata "{key}" must be a JSON list of labels.')
    return tuple(map(str, labels))


def class_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    return recorded_classes(metadata, NAMES_KEY) or recorded_classes(metadata)


def record_classes(metadata: dict[str, str], labels: Sequence[int | str], key: str = CLASSES_KEY) -> None:
    metadata[key] = json.dumps(list(labels))
