"""Layer and root-mean-square normalization."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Integers, Multipliers, round_shift
from qonnx_tools.program.access import Rowwise
from qonnx_tools.program.op import Op

UNIT_BITS = 22
"""The fractional bits of a normalized value."""


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """Along the rows of (rows, count): `gain * (x - mean) / sqrt(variance + epsilon) + offset`.

    Deviations are taken `count` times and the variance `count**2` times, so that both are exact integers.
    """

    subtracts_mean: bool
    epsilon: int
    """In the unit of the spread. At least 1."""
    fraction: int
    """Half the fractional bits of the spread."""
    gains: Multipliers
    offsets: Integers
    """At the shift of the gains. Each array has one value, or one for each column."""

    access = Rowwise(shared=("gains", "offsets"))

    def evaluate(self, *inputs: Integers) -> Integers:
        (x,) = inputs
        count = self.output.shape[1]
        total = x.sum(axis=-1, keepdims=True) if self.subtracts_mean else 0
        variance = count * (x * x).sum(axis=-1, keepdims=True) - total * total
        spread = (variance << 2 * self.fraction) + self.epsilon
        # Doublings of the root until the spread lies in [2**60, 2**62), where its root has 16 good bits.
        doublings = 30 - np.searchsorted(1 << 2 * np.arange(1, 31), spread, side="right")
        root = np.sqrt(spread << 2 * doublings >> 30).astype(np.int64)
        scaled = (count * x - total) * ((1 << 31) // root) << 16
        unit = scaled >> (62 - UNIT_BITS - self.fraction - doublings)
        return round_shift(unit * self.gains.values + self.offsets, self.gains.shift)
