"""Cutting one op into row tiles. A tile is an ordinary smaller op on parts of the same tensors."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program.constants import take_constants, with_fields
from qonnx_tools.program.tensor import MemorySpace, Tensor
from qonnx_tools.program.window import Window

if TYPE_CHECKING:
    from qonnx_tools.program.op import Op

_SHORTEST_SIGNAL = 4096
"""A vector of this many elements or more is taken for samples, and not for channels."""


class ElementsRead(NamedTuple):
    """Of one input, for each row: the first element that the row reads, and the one past its last."""

    starts: Integers
    stops: Integers

    @classmethod
    def in_rows(cls, tensor: Tensor, axis: int, positions: Integers) -> "ElementsRead":
        """`positions` lists the input rows that each row reads. One outside the input counts as the nearest."""
        row_size = tensor.size // tensor.shape[axis]
        inside = positions.clip(0, tensor.shape[axis] - 1)
        return cls(inside.min(axis=1) * row_size, (inside.max(axis=1) + 1) * row_size)


class BytesRead(NamedTuple):
    """Of one input's buffer: the tile of rows `a` to `b` inclusive reads only from `starts[a]` up to `stops[b]`."""

    starts: list[int]
    stops: list[int]


class Tiling(ABC):
    """The way to compute one op a few rows at a time. Rows lie along `axis`, and the axes before it have size one."""

    def __init__(self, op: "Op", axis: int = 0) -> None:
        self.op = op
        self.axis = axis

    @cached_property
    def rows(self) -> int:
        return self.op.output.shape[self.axis]

    @abstractmethod
    def slice_rows(self, start: int, stop: int) -> "list[Op]":
        """The ops that compute these rows."""


class RowTiling(Tiling):
    """One that also says what each row reads, so that its op can be fused with others."""

    @cached_property
    def row_bytes(self) -> int:
        """What each row adds to the output. Zero, if the output is complete only after the last row."""
        return self.op.output.nbytes // self.rows

    @cached_property
    def bytes_read(self) -> list[BytesRead]:
        """For each input. Both lists only rise, even where rows read their input out of order."""
        result = []
        for x, elements in zip(self.op.inputs, self.elements_read, strict=True):
            starts = x.offset + np.minimum.accumulate(elements.starts[::-1])[::-1] * x.dtype.itemsize
            stops = x.offset + np.maximum.accumulate(elements.stops) * x.dtype.itemsize
            result.append(BytesRead(starts.tolist(), stops.tolist()))
        return result

    @property
    @abstractmethod
    def elements_read(self) -> list[ElementsRead]:
        """For each input."""


def outermost_axis(tensor: Tensor) -> int:
    """The first axis that has several rows. The last one holds channels, and is cut only in a signal."""
    for axis, size in enumerate(tensor.shape[:-1]):
        if size > 1:
            return axis
    return len(tensor.shape) - 1 if has_rows(tensor) else 0


def has_rows(tensor: Tensor) -> bool:
    return tensor.size > tensor.channels or tensor.size >= _SHORTEST_SIGNAL


class AlignedTiling(RowTiling):
    """Each row reads the same row of each input. An input with one row serves all rows."""

    def __init__(self, op: "Op", axis: int, per_position: tuple[str, ...]) -> None:
        super().__init__(op, axis)
        self._per_position = per_position

    @property
    def elements_read(self) -> list[ElementsRead]:
        return [ElementsRead.in_rows(x, self.axis, np.arange(self.rows)[:, None]) for x in self.op.inputs]

    def slice_rows(self, start: int, stop: int) -> "list[Op]":
        op = take_constants(self.op, self._per_position, self.axis, np.arange(start, stop))
        inputs = tuple(x.rows(start, stop, self.axis) if x.shape[self.axis] > 1 else x for x in op.inputs)
        return [replace(op, inputs=inputs, output=op.output.rows(start, stop, self.axis))]


class WindowTiling(RowTiling):
    """A tile reads the rows under its windows, and has padding only where the whole image has."""

    def __init__(self, op: "Op", window: Window, per_position: tuple[str, ...]) -> None:
        super().__init__(op)
        self._window = window
        self._per_position = per_position

    @property
    def elements_read(self) -> list[ElementsRead]:
        return [ElementsRead.in_rows(self.op.inputs[0], 0, self._window.positions(0, self.rows))]

    def slice_rows(self, start: int, stop: int) -> "list[Op]":
        op = take_constants(self.op, self._per_position, 0, np.arange(start, stop))
        (x,) = op.inputs
        read, window = self._window.cropped(0, start, stop, x.shape[0])
        inputs = (x.rows(read.start, read.stop),)
        return [with_fields(op, inputs=inputs, output=op.output.rows(start, stop), window=window)]


class FrameTiling(RowTiling):
    """A tile is some frames of a single signal, and reads the samples under them."""

    def __init__(self, op: "Op", hop: int, length: int, per_position: tuple[str, ...]) -> None:
        super().__init__(op, axis=1)
        self._hop = hop
        self._length = length
        self._per_position = per_position

    @property
    def elements_read(self) -> list[ElementsRead]:
        starts = self._hop * np.arange(self.rows)
        return [ElementsRead(starts, starts + self._length)]

    def slice_rows(self, start: int, stop: int) -> "list[Op]":
        op = take_constants(self.op, self._per_position, self.axis, np.arange(start, stop))
        samples = op.inputs[0].rows(start * self._hop, (stop - 1) * self._hop + self._length, axis=1)
        return [replace(op, inputs=(samples,), output=op.output.rows(start, stop, self.axis))]


class GatherTiling(RowTiling):
    """A tile takes, of each input that it reads at all, the run of elements that its index spans."""

    def __init__(self, op: "Op", index: Array, axis: int) -> None:
        super().__init__(op, axis)
        self._index = index

    @cached_property
    def elements_read(self) -> list[ElementsRead]:
        """A row that does not read an input starts at its end, and stops at its start."""
        index = self._index.reshape(self.rows, -1)
        result = []
        base = 0
        for x in self.op.inputs:
            inside = (index >= base) & (index < base + x.size)
            firsts = index.min(axis=1, where=inside, initial=base + x.size).astype(np.int64)
            lasts = index.max(axis=1, where=inside, initial=base - 1).astype(np.int64)
            result.append(ElementsRead(firsts - base, lasts + 1 - base))
            base += x.size
        return result

    def slice_rows(self, start: int, stop: int) -> "list[Op]":
        old_index = self._index.take(range(start, stop), self.axis)
        index = old_index
        inputs = []
        old_base = new_base = 0
        for x, read in zip(self.op.inputs, self.elements_read, strict=True):
            first = int(read.starts[start:stop].min())
            end = int(read.stops[start:stop].max())
            if first < end:
                if x.buffer.space is MemorySpace.FLASH:  # A part of a constant would save no RAM.
                    first, end = 0, x.size
                inside = (old_index >= old_base) & (old_index < old_base + x.size)
                index = np.where(inside, old_index + (new_base - old_base - first), index)
                inputs.append(x.part(first, (end - first,)))
                new_base += end - first
            old_base += x.size
        output = self.op.output.rows(start, stop, self.axis)
        return [with_fields(self.op, inputs=tuple(inputs), output=output, index=index)]
