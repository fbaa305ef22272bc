"""What pools have in common on every core: the regions of the output whose windows are cut alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.rows import RowKernel, Run, runs_along, sees_image
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.program.ops import Conv, MaxPool, SumPool
from qonnx_tools.targets import Core

PoolType = TypeVar("PoolType", Conv, MaxPool, SumPool)
"""A depthwise convolution is a pool with weights."""

_MOST_RUNS = 9
"""Each has code of its own."""


def keeps_codes(op: MaxPool) -> bool:
    """Whether the winning code is the output as it is."""
    return op.output.encoding.holds_codes_of(op.inputs[0].encoding)


def keeps_sums(op: SumPool) -> bool:
    """Whether the output holds the sums as they are."""
    y, multipliers = op.output.encoding, op.multipliers
    is_roomy = y.bits == 32 and not y.zero_point and y.low <= -op.bound and op.bound <= y.high
    return is_roomy and bool((multipliers.values == 1 << multipliers.shift).all())


@dataclass(frozen=True, eq=False)
class PoolKernel(RowKernel[PoolType]):
    @classmethod
    def candidates(cls, op: PoolType, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        if sees_image(image):
            kernels = (cls(op, core, image, band) for band in dict.fromkeys((image.result[0], 1)))
            yield from (kernel for kernel in kernels if len(kernel.columns) <= _MOST_RUNS and kernel.applies())

    def applies(self) -> bool:
        return True

    @cached_property
    def columns(self) -> list[Run]:
        return runs_along(self.image, 1, self.image.result[1])

    def first_column(self, run: Run) -> int:
        """The first that a run of columns reads."""
        window = self.image.window
        return run.first * window.stride[1] - window.padding[1] + run.taps.start * window.dilation[1]

    def in_region(self, values: Integers, rows: range, columns: Run) -> list[int]:
        """The distinct ones, of values that broadcast to the output's pixels, where windows have these taps."""
        grid = np.broadcast_to(values, (*self.op.output.shape[:2], 1)).reshape(self.image.result)
        runs = (run for run in self.runs if run.taps == rows)
        same = [row for run in runs for row in range(run.first, run.first + run.rows * run.calls)]
        return list(np.unique(grid[same, columns.first : columns.first + columns.rows]).tolist())

    def is_regional(self, values: Integers) -> bool:
        """Whether each region has but one of the values."""
        regions = ((taps, columns) for taps in {run.taps for run in self.runs} for columns in self.columns)
        return all(len(self.in_region(values, *region)) == 1 for region in regions)
