"""Functions of one value: tables, and scaling and shifting."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Integers, round_shift
from qonnx_tools.program.access import Elementwise
from qonnx_tools.program.interval import Interval
from qonnx_tools.program.op import Op, bounds_at_corners


@dataclass(frozen=True, eq=False)
class Lookup(Op):
    """Any function of one 8-bit value."""

    table: Integers
    """The result for each input code from `low` to `high`."""

    access = Elementwise(shared=("table",))

    def evaluate(self, *inputs: Integers) -> Integers:
        return self.table[inputs[0] - self.inputs[0].encoding.span[0]]

    def bounds(self, *inputs: Interval) -> Interval:
        low, high = inputs[0]
        arguments = np.arange(len(self.table))[:, None] + self.inputs[0].encoding.span[0]
        can_occur = (low <= arguments) & (arguments <= high)
        return Interval.spanning(np.where(can_occur, self.table[:, None], self.evaluate(low)))


@dataclass(frozen=True, eq=False)
class Interpolate(Op):
    """Any function of one 16-bit value, as straight lines between evenly spaced knots."""

    knots: Integers
    """Unsigned 16-bit results above the output's lowest code, for every 2**spacing input codes from `low` on."""
    spacing: int
    fraction: int
    """The fractional bits of a knot."""

    access = Elementwise(shared=("knots",))

    def evaluate(self, *inputs: Integers) -> Integers:
        segment, within = np.divmod(inputs[0] - self.inputs[0].encoding.span[0], 1 << self.spacing)
        left, right = self.knots[segment], self.knots[segment + 1]
        level = (left << self.spacing) + (right - left) * within
        return self.output.encoding.span[0] + round_shift(level, self.spacing + self.fraction)


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """`gain * x + offset`, with another gain below zero for PRelu. The arrays broadcast to the input's shape."""

    gains: Integers
    negative_gains: Integers
    offsets: Integers
    shift: int

    access = Elementwise(per_position=("gains", "negative_gains", "offsets"))

    @property
    def bound(self) -> int:
        """The largest magnitude before the shift."""
        gain = max(int(np.abs(self.gains).max()), int(np.abs(self.negative_gains).max()))
        return gain * self.inputs[0].encoding.reach + int(np.abs(self.offsets).max()) + (1 << self.shift)

    @property
    def is_prelu(self) -> bool:
        """Whether negative values have gains of their own."""
        return bool((self.gains != self.negative_gains).any())

    @property
    def is_uniform(self) -> bool:
        """Whether it is the same function at every position."""
        return self.access.is_uniform(self)

    def evaluate(self, *inputs: Integers) -> Integers:
        (x,) = inputs
        return round_shift(x * np.where(x < 0, self.negative_gains, self.gains) + self.offsets, self.shift)

    def bounds(self, *inputs: Interval) -> Interval:
        low, high = inputs[0]
        nearest_zero = np.clip(0, low, high)  # The function is straight on each side of zero.
        return bounds_at_corners(self, np.stack([low, high, nearest_zero]))
