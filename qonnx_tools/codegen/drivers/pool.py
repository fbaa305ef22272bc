"""The row driver for pools. Their microkernels have code for each region of the output whose windows are cut alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.rows import OutputRun, RowKernel, runs_along, sees_image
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
    y = op.output.encoding
    multipliers = op.multipliers
    is_roomy = y.bits == 32 and not y.zero_point and y.low <= -op.bound and op.bound <= y.high
    return is_roomy and bool((multipliers.values == 1 << multipliers.shift).all())


@dataclass(frozen=True, eq=False)
class PoolKernel(RowKernel[PoolType]):
    @classmethod
    def candidates(cls, op: PoolType, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        if not sees_image(image):
            return
        for rows_per_call in dict.fromkeys((image.result[0], 1)):
            kernel = cls(op, core, image, rows_per_call)
            if len(kernel.columns) <= _MOST_RUNS and kernel.applies():
                yield kernel

    def applies(self) -> bool:
        return True

    @cached_property
    def columns(self) -> list[OutputRun]:
        return runs_along(self.image, 1, self.image.result[1])

    def in_region(self, values: Integers, rows: range, columns: OutputRun) -> list[int]:
        """The distinct ones, of values that broadcast to the output's pixels, where windows have these taps."""
        grid = np.broadcast_to(values, (*self.op.output.shape[:2], 1)).reshape(self.image.result)
        runs = [run for run in self.runs if run.taps == rows]
        output_rows = [row for run in runs for row in range(run.first, run.first + run.length * run.calls)]
        return list(np.unique(grid[output_rows, columns.first : columns.first + columns.length]).tolist())

    def is_regional(self, values: Integers) -> bool:
        """Whether each region has but one of the values."""
        window_rows = {run.taps for run in self.runs}
        return all(len(self.in_region(values, rows, columns)) == 1 for rows in window_rows for columns in self.columns)
