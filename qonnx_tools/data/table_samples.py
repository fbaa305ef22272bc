"""The samples of any number of tables, in order."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from qonnx_tools.data.answers import Answers
from qonnx_tools.data.inputs import Input, show_shape
from qonnx_tools.data.labels import read_labels
from qonnx_tools.data.part import Part
from qonnx_tools.data.samples import Feed, Samples, Shape
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import Table
from qonnx_tools.data.values import scaling_of
from qonnx_tools.errors import QonnxError, some_of
from qonnx_tools.fixedpoint import Array

_NAMED_SAMPLES = 10


class TableSamples(Samples):
    """`output_sizes` are those of the model's float outputs, and None for any other. `like` is data read before."""

    def __init__(
        self,
        place: str,
        tables: Iterable[Table],
        inputs: Sequence[Input],
        source: DataSource,
        role: str,
        output_sizes: Sequence[int | None],
        like: Samples | None,
    ) -> None:
        self.source = place
        self._inputs = [each for each in inputs if not each.is_unused]
        self._parts: list[Part] = []
        self._count = 0
        for table in tables:
            remaining = source.limit - self._count if source.limit else None
            self._add(Part(table, inputs, source, role, limit=remaining))
            if self._count == source.limit:
                break
        if not self._count:
            raise QonnxError(f"{place}: holds no usable samples.")
        self.columns = next((part.table.columns for part in self._parts if part.table.columns), None)
        first = self._parts[0].table
        self.sample_rate = first.sample_rate
        self.overlap = first.overlap
        self.is_recorded = first.is_image or first.sample_rate is not None
        if first.sample_rate and not source.scale:
            self.unscaled_sound = next(
                (each.name for each in inputs if each.needs_data and each.dtype.kind == "f"), None
            )
        self.warnings = tuple(_warnings(self._parts, place))
        pixels = {each for part in self._parts for each in part.pixels if each.dtype.kind == "f" and not each.is_state}
        self.unscaled_pixels = {
            each.name: _how_to_scale(each, inputs, source, role)
            for each in pixels
            if not source.states_pixel_scale(each)
        }
        shapes = self._parts[0].shapes
        self.scalings = {
            each.name: scaling_of(source.preprocessing(each), shapes[each.name], place)
            for each in self._inputs
            if each.name in shapes and source.preprocessing(each).changes_values
        }
        self._labels: Array | None = None
        self._answers = self._consistent_answers()
        if labels := read_labels(self._answers, source, output_sizes, like, place):
            self._labels, self.class_names, self.class_count = labels
        else:
            self.class_names = source.classes
            self.target_names = self._parts[0].table.answer_names

    def _consistent_answers(self) -> list[tuple[Answers, Array]]:
        """Those of each part, with the indices of its kept samples."""
        found = [(part.answers, part.kept) for part in self._parts if part.answers]
        lacking = [part.place for part in self._parts if not part.answers]
        if found and lacking:
            raise QonnxError(f"{lacking[0]}: has no labels, unlike other files in {self.source}. Label all or none.")
        return found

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
        declared = {
            each.name: each.empty_shape or tuple(size or 1 for size in each.sizes or ()) for each in self._inputs
        }
        return declared | self._parts[0].empty_shapes | self._parts[0].shapes

    @property
    def labels(self) -> Array | None:
        return self._labels

    @cached_property
    def targets(self) -> Array | None:
        """They are read only when they are wanted, since they may be as large as the samples."""
        if self._labels is not None or not self._answers:
            return None
        rows = np.concatenate([answers.targets()[kept] for answers, kept in self._answers])
        return rows if rows.dtype.kind == "f" else rows.astype(np.float64)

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


def _warnings(parts: Sequence[Part], place: str) -> Iterator[str]:
    yield from (_skipped(part) for part in parts if part.skipped)
    if unread := dict.fromkeys(name for part in parts for name in part.table.unread_columns):
        yield f"{place}: left out columns that are empty, or that earlier data lacks: {some_of(unread)}."


def _how_to_scale(wanted: Input, inputs: Sequence[Input], source: DataSource, role: str) -> str:
    if source.path is None and source.generator is None:
        return "Give them as floats, scaled as they were in training."
    is_alone = sum(each.needs_data for each in inputs) == 1
    unit, raw = (scale if is_alone else f'{{"{wanted.name}": {scale}}}' for scale in ("1/255", "1"))
    where = "path" if source.path else "generator"
    return (
        f"State how training scaled them, as in `{role}: {{{where}: ..., scale: {unit}}}` for 0 to 1, or"
        f" `scale: {raw}` if it did not."
    )


def _describe(part: Part) -> str:
    return ", ".join(f'"{name}" {show_shape(shape)}' for name, shape in part.shapes.items())


def _skipped(part: Part) -> str:
    listed = ", ".join(map(str, part.skipped[:_NAMED_SAMPLES]))
    if len(part.skipped) > _NAMED_SAMPLES:
        listed += ", ..."
    return f"{part.place}: left out {len(part.skipped)} sample(s) with NaN or infinity: {listed}."
