"""Pools. A reduction is a pool whose window is the whole of some axes."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers
from qonnx_tools.program.access import Windowed
from qonnx_tools.program.interval import Interval
from qonnx_tools.program.op import Op
from qonnx_tools.program.ops.arithmetic import Add, Maximum
from qonnx_tools.program.tensor import Tensor
from qonnx_tools.program.tiling import ElementsRead, RowTiling
from qonnx_tools.program.window import Window

_LARGEST_PARTIAL_SUM = 1 << 30  # Two of them still add up within an int32.


@dataclass(frozen=True, eq=False)
class _Pool(Op):
    window: Window

    def row_tiling(self) -> RowTiling | None:
        if not self._can_accumulate:
            return super().row_tiling()
        tiling = _GlobalPoolTiling(self, axis=1 if self.inputs[0].shape[0] == 1 else 0)
        return tiling if tiling.rows > 1 else None

    @property
    def _can_accumulate(self) -> bool:
        (x,) = self.inputs
        covers_image = self.window.size == x.shape[:2] and not self.window.is_padded(x.shape, self.output.shape)
        is_global = covers_image and self.output.shape[:2] == (1, 1)
        return is_global and math.prod(self.window.size) * x.encoding.reach < _LARGEST_PARTIAL_SUM

    @property
    @abstractmethod
    def partial_encoding(self) -> Encoding:
        """Holds the exact result for any part of a window."""

    @abstractmethod
    def reduce_part(self, x: Tensor, partial: Tensor) -> Op:
        """The op that gives the exact result for the whole of `x`."""

    @abstractmethod
    def accumulate(self, total: Tensor, partial: Tensor) -> Op:
        """The op that takes one exact result into another."""


@dataclass(frozen=True, eq=False)
class MaxPool(_Pool):
    """The greatest (or least) value in each window of a (rows, columns, channels) image. Padding never wins."""

    least: bool = False

    @property
    def access(self) -> Windowed:
        return Windowed(self.window, per_channel=True)

    def evaluate(self, *inputs: Integers) -> Integers:
        low, high = self.inputs[0].encoding.span
        taps = self.window.taps(inputs[0], self.output.shape, fill=high if self.least else low)
        return reduce(np.minimum if self.least else np.maximum, taps)

    def bounds(self, *inputs: Interval) -> Interval | None:
        return None if self.window.is_padded(self.inputs[0].shape, self.output.shape) else inputs[0]

    @property
    def partial_encoding(self) -> Encoding:
        return self.inputs[0].encoding

    def reduce_part(self, x: Tensor, partial: Tensor) -> Op:
        return MaxPool(self.name, (x,), partial, _whole_window(x), self.least)

    def accumulate(self, total: Tensor, partial: Tensor) -> Op:
        return Maximum(self.name, (total, partial), total, _ones(2), self.least)


@dataclass(frozen=True, eq=False)
class SumPool(_Pool):
    """The scaled sum of each window of a (rows, columns, channels) image. Padding adds nothing."""

    multipliers: Multipliers
    """They broadcast to (rows, columns, 1), since windows at the border may be averaged over fewer cells."""

    @property
    def access(self) -> Windowed:
        return Windowed(self.window, per_channel=True, per_position=("multipliers",))

    @property
    def bound(self) -> int:
        return math.prod(self.window.size) * self.inputs[0].encoding.reach

    def evaluate(self, *inputs: Integers) -> Integers:
        return self.multipliers.apply(reduce(np.add, self.window.taps(inputs[0], self.output.shape, fill=0)))

    def bounds(self, *inputs: Interval) -> Interval:
        (given,) = inputs
        padded = self.window.padded_taps(self.inputs[0].shape, self.output.shape)
        sums = given.ends * np.count_nonzero(~padded) + given.including(0).ends * np.count_nonzero(padded)
        return Interval.spanning(self.multipliers.apply(sums[:, None, None]))

    @property
    def partial_encoding(self) -> Encoding:
        scale = self.inputs[0].encoding.scale
        return Encoding(scale, zero_point=0, dtype=np.dtype(np.int32), low=-self.bound, high=self.bound)

    def reduce_part(self, x: Tensor, partial: Tensor) -> Op:
        return SumPool(self.name, (x,), partial, _whole_window(x), _ones(1, 1, 1))

    def accumulate(self, total: Tensor, partial: Tensor) -> Op:
        return Add(self.name, (total, partial), total, _ones(2))


def _whole_window(image: Tensor) -> Window:
    return Window((image.shape[0], image.shape[1]))


def _ones(*shape: int) -> Multipliers:
    return Multipliers(np.ones(shape, np.int64), shift=0)


class _GlobalPoolTiling(RowTiling):
    """For a pool over a whole image, whose tiles are rows of its input. Sums stay exact until the last one."""

    op: _Pool

    def __init__(self, op: _Pool, axis: int) -> None:
        super().__init__(op, axis)
        self._total = Tensor.new(op.name, op.output.shape, op.partial_encoding)
        self._partial = Tensor.new(op.name, op.output.shape, op.partial_encoding)

    @cached_property
    def rows(self) -> int:
        return self.op.inputs[0].shape[self.axis]

    @cached_property
    def row_bytes(self) -> int:
        return 0

    @property
    def elements_read(self) -> list[ElementsRead]:
        return [ElementsRead.in_rows(self.op.inputs[0], self.axis, np.arange(self.rows)[:, None])]

    def slice_rows(self, start: int, stop: int) -> list[Op]:
        op = self.op
        tile = op.inputs[0].rows(start, stop, self.axis)
        if start == 0:
            ops = [op.reduce_part(tile, self._total)]
        else:
            ops = [op.reduce_part(tile, self._partial), op.accumulate(self._total, self._partial)]
        if stop == self.rows:  # The pool itself, on one pixel, scales the total.
            ops.append(replace(op, inputs=(self._total,), window=Window()))
        return ops
