"""Pools. A reduction is a pool whose window is the whole of some axes."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from qonnx_tools.fixedpoint import Integers, Multipliers
from qonnx_tools.program.steps import Op
from qonnx_tools.program.window import Window


@dataclass(frozen=True, eq=False)
class MaxPool(Op):
    """The greatest (or least) value in each window of a (rows, columns, channels) image. Padding never wins."""

    window: Window
    least: bool = False

    def evaluate(self, *inputs: Integers) -> Integers:
        taps = self.window.taps(inputs[0], self.output.shape, self.inputs[0].encoding.span[self.least])
        return reduce(np.minimum if self.least else np.maximum, taps)


@dataclass(frozen=True, eq=False)
class SumPool(Op):
    """The scaled sum of each window of a (rows, columns, channels) image. Padding adds nothing."""

    window: Window
    multipliers: Multipliers
    """They broadcast to (rows, columns, 1), since windows at the border may be averaged over fewer cells."""

    @property
    def bound(self) -> int:
        return math.prod(self.window.size) * self.inputs[0].encoding.reach

    def evaluate(self, *inputs: Integers) -> Integers:
        return self.multipliers.apply(reduce(np.add, self.window.taps(inputs[0], self.output.shape, 0)))
