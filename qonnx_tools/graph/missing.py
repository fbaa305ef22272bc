"""How a model says which of its features may be missing, because it imputes them or its trees decide on them."""

import json
from collections.abc import Iterable, Mapping

from qonnx_tools.errors import QonnxError

MISSING_KEY = "qonnx_tools.may_be_missing"
"""Metadata: a JSON object with, for each input that is a matrix, the columns that may hold NaN."""


def recorded_missing(metadata: Mapping[str, str]) -> dict[str, tuple[int, ...]]:
    try:
        by_input = json.loads(metadata.get(MISSING_KEY, "{}"))
        return {name: tuple(map(int, columns)) for name, columns in by_input.items()}
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise QonnxError(f'the metadata "{MISSING_KEY}" must be a JSON object of lists of columns.') from error


def record_missing(metadata: dict[str, str], places: Iterable[tuple[str, int]]) -> None:
    """Each place is an input and one of its columns."""
    by_input: dict[str, list[int]] = {}
    for name, column in sorted(places):
        by_input.setdefault(name, []).append(column)
    if by_input:
        metadata[MISSING_KEY] = json.dumps(by_input)
