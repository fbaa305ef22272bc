"""Cutting one op into bands of rows. A band is an ordinary smaller op on parts of the same tensors."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from qonnx_tools.fixedpoint import Array, Encoding, Integers, Multipliers
from qonnx_tools.program import MemorySpace, Op, Tensor, Window
from qonnx_tools.program.ops import (
    Add,
    Affine,
    ArgMax,
    Binary,
    Conv,
    Interpolate,
    LogSoftmax,
    Lookup,
    Maximum,
    MaxPool,
    Normalize,
    Rearrange,
    Resize,
    Softmax,
    SumPool,
    Taps,
)

OpType = TypeVar("OpType", bound=Op)


class Bands(ABC, Generic[OpType]):
    def __init__(self, op: OpType, axis: int = 0) -> None:
        self.op, self.axis = op, axis

    @cached_property
    def rows(self) -> int:
        return self.op.output.shape[self.axis]

    @cached_property
    def row_bytes(self) -> int:
        """What each row adds to the output. Zero, if the output is complete only after the last row."""
        return self.op.output.nbytes // self.rows

    @cached_property
    def reach(self) -> list[tuple[list[int], list[int]]]:
        """For each input and row, in bytes of its buffer: where the rows from it on begin, and those up to it end."""
        result = []
        for x, (firsts, ends) in zip(self.op.inputs, self._elements(), strict=True):
            monotonic = np.minimum.accumulate(firsts[::-1])[::-1], np.maximum.accumulate(ends)
            starts, stops = ((x.offset + side * x.dtype.itemsize).tolist() for side in monotonic)
            result.append((starts, stops))
        return result

    @abstractmethod
    def _elements(self) -> list[tuple[Integers, Integers]]:
        """For each input: the first element that each row reads, and the one past its last."""

    @abstractmethod
    def cut(self, start: int, stop: int) -> list[Op]:
        """The ops that compute these rows."""


def bands_of(op: Op) -> Bands[Any] | None:
    """None if the op cannot be cut."""
    shape = op.output.shape
    found: Bands[Any] | None = None
    axis = next((axis for axis, size in enumerate(shape[:-1]) if size > 1), None)
    if isinstance(op, MaxPool | SumPool) and _is_global(op):
        found = _Accumulated(op, axis=int(op.inputs[0].shape[0] == 1))
    elif axis is None:
        return None
    elif isinstance(op, Conv | MaxPool | SumPool):
        overhang = op.window.overhang(0, op.inputs[0].shape[0], shape[0])
        found = _Windowed(op) if max(overhang) < op.window.span(0) else None
    elif isinstance(op, Affine | Binary | Interpolate | Lookup):
        found = _RowByRow(op, axis)
    elif isinstance(op, ArgMax | LogSoftmax | Normalize | Softmax):
        found = _RowByRow(op)
    elif isinstance(op, Resize):
        found = _Blended(op)
    elif isinstance(op, Rearrange):
        found = _Moved(op, axis)
    return found if found and found.rows > 1 else None


def _is_global(op: MaxPool | SumPool) -> bool:
    x = op.inputs[0]
    is_whole = op.window.size == x.shape[:2] and not op.window.is_padded(x.shape, op.output.shape)
    return is_whole and op.output.shape[:2] == (1, 1) and math.prod(x.shape[:2]) * x.encoding.reach < 1 << 30


def _rows(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """The axes before `axis` have size one."""
    shape = (*tensor.shape[:axis], stop - start, *tensor.shape[axis + 1 :])
    return tensor.part(start * (tensor.size // tensor.shape[axis]), shape)


def _sliced(array: Array, rank: int, axis: int, start: int, stop: int) -> Array:
    """Of an array that broadcasts to a shape of this rank."""
    axis += array.ndim - rank
    return array if axis < 0 or array.shape[axis] == 1 else array.take(range(start, stop), axis)


def _whole_rows(x: Tensor, axis: int, positions: Integers) -> tuple[Integers, Integers]:
    """`positions` lists the input rows that each output row reads."""
    row, last = x.size // x.shape[axis], x.shape[axis] - 1
    return positions.min(axis=1).clip(0, last) * row, (positions.max(axis=1).clip(0, last) + 1) * row


class _RowByRow(Bands[Op]):
    """An input with one row serves all rows."""

    def _elements(self) -> list[tuple[Integers, Integers]]:
        return [_whole_rows(x, self.axis, np.arange(self.rows)[:, None]) for x in self.op.inputs]

    def cut(self, start: int, stop: int) -> list[Op]:
        op, rows = self.op, (self.axis, start, stop)
        if isinstance(op, Affine):
            arrays = (
                _sliced(array, len(op.output.shape), *rows) for array in (op.gains, op.negative_gains, op.offsets)
            )
            op = Affine(op.name, op.inputs, op.output, next(arrays), next(arrays), next(arrays), op.shift)
        inputs = tuple(_rows(x, *rows) if x.shape[self.axis] > 1 else x for x in op.inputs)
        return [replace(op, inputs=inputs, output=_rows(op.output, *rows))]


class _Windowed(Bands[Conv | MaxPool | SumPool]):
    def _elements(self) -> list[tuple[Integers, Integers]]:
        return [_whole_rows(self.op.inputs[0], 0, self.op.window.positions(0, self.rows))]

    def cut(self, start: int, stop: int) -> list[Op]:
        op, window, x = self.op, self.op.window, self.op.inputs[0]
        first = start * window.stride[0] - window.padding[0]
        end = first + (stop - start - 1) * window.stride[0] + window.span(0)
        if isinstance(op, SumPool):
            op = replace(
                op, multipliers=replace(op.multipliers, values=_sliced(op.multipliers.values, 3, 0, start, stop))
            )
        window = replace(window, padding=(max(-first, 0), window.padding[1]))
        seen = _rows(x, 0, max(first, 0), min(end, x.shape[0]))
        return [replace(op, inputs=(seen,), output=_rows(op.output, 0, start, stop), window=window)]


class _Blended(Bands[Resize]):
    @cached_property
    def _positions(self) -> Integers:
        """Taps without weight point at a row that is read anyway."""
        taps = self.op.rows
        return np.where(taps.weights == 0, taps.positions[:, :1], taps.positions)

    def _elements(self) -> list[tuple[Integers, Integers]]:
        return [_whole_rows(self.op.inputs[0], 0, self._positions)]

    def cut(self, start: int, stop: int) -> list[Op]:
        op, positions = self.op, self._positions[start:stop]
        first, last = int(positions.min()), int(positions.max())
        taps, seen = Taps(positions - first, op.rows.weights[start:stop]), _rows(op.inputs[0], 0, first, last + 1)
        return [replace(op, inputs=(seen,), output=_rows(op.output, 0, start, stop), rows=taps)]


class _Moved(Bands[Rearrange]):
    @cached_property
    def _spans(self) -> list[tuple[Integers, Integers]]:
        index, spans, base = self.op.index.reshape(self.rows, -1), [], 0
        for x in self.op.inputs:
            inside = (index >= base) & (index < base + x.size)
            firsts = index.min(axis=1, where=inside, initial=base + x.size).astype(np.int64) - base
            spans.append((firsts, index.max(axis=1, where=inside, initial=base - 1).astype(np.int64) + 1 - base))
            base += x.size
        return spans

    def _elements(self) -> list[tuple[Integers, Integers]]:
        return self._spans

    def cut(self, start: int, stop: int) -> list[Op]:
        whole = self.op.index.take(range(start, stop), self.axis)
        index, inputs, base, taken = whole, [], 0, 0
        for x, (firsts, ends) in zip(self.op.inputs, self._spans, strict=True):
            first, end = int(firsts[start:stop].min()), int(ends[start:stop].max())
            if first < end:
                first, end = (0, x.size) if x.buffer.space is MemorySpace.FLASH else (first, end)
                index = np.where((whole >= base) & (whole < base + x.size), whole + (taken - base - first), index)
                inputs.append(x.part(first, (end - first,)))
                taken += end - first
            base += x.size
        return [Rearrange(self.op.name, tuple(inputs), _rows(self.op.output, self.axis, start, stop), index)]


class _Accumulated(Bands[MaxPool | SumPool]):
    """A pool over a whole image, whose bands are rows of its input. Sums stay exact until the last one."""

    @cached_property
    def rows(self) -> int:
        return self.op.inputs[0].shape[self.axis]

    @cached_property
    def row_bytes(self) -> int:
        return 0

    def _elements(self) -> list[tuple[Integers, Integers]]:
        return [_whole_rows(self.op.inputs[0], self.axis, np.arange(self.rows)[:, None])]

    @cached_property
    def _partials(self) -> tuple[Tensor, Tensor]:
        """The result for the bands so far, and for one band."""
        op, encoding = self.op, self.op.inputs[0].encoding
        if isinstance(op, SumPool):
            encoding = Encoding(encoding.scale, 0, np.dtype(np.int32), -op.bound, op.bound)
        return Tensor.new(op.name, op.output.shape, encoding), Tensor.new(op.name, op.output.shape, encoding)

    def cut(self, start: int, stop: int) -> list[Op]:
        op, (total, part) = self.op, self._partials
        seen, ones = _rows(op.inputs[0], self.axis, start, stop), Multipliers(np.ones(2, np.int64), 0)
        band = replace(
            op, inputs=(seen,), output=part if start else total, window=Window((seen.shape[0], seen.shape[1]))
        )
        if isinstance(band, SumPool):
            ops = [
                replace(band, multipliers=Multipliers(np.ones((1, 1, 1), np.int64), 0)),
                Add(op.name, (total, part), total, ones),
            ]
        else:
            ops = [band, Maximum(op.name, (total, part), total, ones, band.least)]
        return ops[: 2 if start else 1] + [replace(op, inputs=(total,), window=Window())] * (stop == self.rows)
