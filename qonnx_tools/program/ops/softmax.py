"""Softmax and its logarithm."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Integers, Multipliers, round_shift
from qonnx_tools.program.access import Rowwise
from qonnx_tools.program.op import Op

LOG_BITS = 20
"""The fractional bits of the base-2 logarithm."""


@dataclass(frozen=True, eq=False)
class Exponentials:
    """`2**bits * exp(-scale * d)` for a distance `d` below a row's maximum: a table for each of its two bytes."""

    fine: Integers
    coarse: Integers
    """Has one entry if the input has 8 bits."""
    bits: int

    def __call__(self, distance: Integers) -> Integers:
        return round_shift(self.coarse[distance >> 8] * self.fine[distance & 0xFF], self.bits)


@dataclass(frozen=True, eq=False)
class Softmax(Op):
    """Along the rows of (rows, count), with one division for each row."""

    exponentials: Exponentials
    numerator: int
    """`2**shift` over the output's scale."""
    shift: int

    access = Rowwise(shared=("exponentials",))

    def evaluate(self, *inputs: Integers) -> Integers:
        powers = self.exponentials(inputs[0].max(axis=-1, keepdims=True) - inputs[0])
        return round_shift(powers * (self.numerator // powers.sum(axis=-1, keepdims=True)), self.shift)


@dataclass(frozen=True, eq=False)
class LogSoftmax(Op):
    """Along the rows of (rows, count)."""

    exponentials: Exponentials
    multipliers: Multipliers
    """For the distance below the maximum, and for the logarithm of the row's sum."""

    access = Rowwise(shared=("exponentials", "multipliers"))

    def evaluate(self, *inputs: Integers) -> Integers:
        distance = inputs[0].max(axis=-1, keepdims=True) - inputs[0]
        total = self.exponentials(distance).sum(axis=-1, keepdims=True)
        logarithm = _log2(total) - (self.exponentials.bits << LOG_BITS)
        first, second = self.multipliers.values
        return round_shift(-distance * first - logarithm * second, self.multipliers.shift)


def _log2(values: Integers) -> Integers:
    """Of positive integers, a bit at a time: squaring a mantissa doubles its logarithm."""
    result = np.frexp(values)[1].astype(np.int64) - 1
    mantissa = values << np.maximum(30 - result, 0) >> np.maximum(result - 30, 0)
    for _ in range(LOG_BITS):
        mantissa = mantissa * mantissa >> 30
        carry = mantissa >> 31
        result = 2 * result + carry
        mantissa >>= carry
    return result
