"""The samples of any number of tables, in order."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from qonnx_tools.data.inputs import Input, show_shape
from qonnx_tools.data.labels import number_classes
from qonnx_tools.data.part import Part
from qonnx_tools.data.samples import Feed, Samples, Shape
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import Table
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

_NAMED_SAMPLES = 10


class TableSamples(Samples):
    def __init__(
        self, place: str, tables: Iterable[Table], inputs: Sequence[Input], source: DataSource, role: str
    ) -> None:
        self.source = place
        self._inputs = inputs
        self._parts: list[Part] = []
        self._count = 0
        for table in tables:
            remaining = source.limit - self._count if source.limit else None
            self._add(Part(table, inputs, source, role, limit=remaining))
            if self._count == source.limit:
                break
        if not self._count:
            raise QonnxError(f"{place}: holds no usable samples.")
        self.warnings = tuple(_skipped(part) for part in self._parts if part.skipped)
        self._labels = None
        labels = [part.labels for part in self._parts if part.labels is not None]
        if len(labels) == len(self._parts):
            seen = set().union(*(part.classes for part in self._parts))
            self._labels, self.class_names = number_classes(np.concatenate(labels), seen, source.classes, place)
        elif labels:
            lacking = [part.place for part in self._parts if part.labels is None]
            raise QonnxError(f"{lacking[0]}: has no labels, unlike other files in {place}. Label all or none.")

    def _add(self, part: Part) -> None:
        if self._parts and part.shapes != self._parts[0].shapes:
            first = self._parts[0]
            raise QonnxError(
                f"{part.place}: a sample is {_describe(part)}, but in {first.place} it is {_describe(first)}. "
                "All samples need one shape."
            )
        self._parts.append(part)
        self._count += len(part.kept)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Feed]:
        return chain.from_iterable(self._parts)

    @property
    def shapes(self) -> dict[str, Shape]:
        declared = {wanted.name: tuple(size or 1 for size in wanted.sizes or ()) for wanted in self._inputs}
        return declared | self._parts[0].shapes

    @property
    def labels(self) -> Array | None:
        return self._labels

    @property
    def recordings(self) -> Array | None:
        # Files of one sample each are frames of one recording, not recordings of one frame.
        if all(part.recordings is None for part in self._parts) and len(self._parts) in (1, self._count):
            return None
        numbered = []
        first = 0
        for part in self._parts:
            own = np.zeros(len(part.kept), np.int64) if part.recordings is None else part.recordings
            numbered.append(first + own)
            first += own.max(initial=-1) + 1
        return np.concatenate(numbered)


def _describe(part: Part) -> str:
    return ", ".join(f'"{name}" {show_shape(shape)}' for name, shape in part.shapes.items())


def _skipped(part: Part) -> str:
    listed = ", ".join(map(str, part.skipped[:_NAMED_SAMPLES]))
    if len(part.skipped) > _NAMED_SAMPLES:
        listed += ", ..."
    return f"{part.place}: left out {len(part.skipped)} sample(s) with NaN or infinity: {listed}."
