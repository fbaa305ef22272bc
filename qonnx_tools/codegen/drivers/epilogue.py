"""Requantization in the forms that processors have instructions for. Each gives exactly `Multipliers.apply`."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers


@dataclass(frozen=True)
class HighWord:
    """Requantizing with the upper half of a 32 x 32-bit product, where `m = multiplier << widen`.

    With `after == 0` the centred result is `((acc << before) * m + 2**31) >> 32`.
    Otherwise it is `((acc * m >> 32) + 2**(after - 1)) >> after`: the bits that the first shift drops cannot carry.
    """

    before: int
    widen: int
    after: int

    @classmethod
    def of(cls, multipliers: Multipliers, bound: int, output: Encoding | None) -> "HighWord | None":
        """For accumulators within ±bound, if no step overflows. With an `output`, `addend` can hold its zero point."""
        largest, short = int(np.abs(multipliers.values).max()), 32 - multipliers.shift
        widen = min(max(short, 0), 31 - largest.bit_length())
        form = cls(max(short - widen, 0), widen, max(-short, 0))
        high = (bound << form.before) * (largest << widen) >> 32
        fits = bound << form.before < 1 << 31 and high + ((2 << output.bits if output else 1) << form.after) < 1 << 31
        return form if fits else None

    def words(self, multipliers: Multipliers) -> Integers:
        return multipliers.values << self.widen

    def addend(self, offset: int) -> int:
        """What to add to the upper half so that the result is rounded, and greater by `offset`."""
        return (offset << self.after) + (1 << self.after >> 1)


def unsaturated_range(multipliers: Multipliers, output: Encoding) -> tuple[Integers, Integers]:
    """For each positive multiplier, the least and the greatest accumulator whose result needs no clamp."""
    values, half = multipliers.values.astype(object), 1 << multipliers.shift >> 1
    low, high = output.span
    least = -((half - (low << multipliers.shift)) // values)
    greatest = (((high + 1) << multipliers.shift) - half - 1) // values
    return np.clip(least, -(2**62), 2**62).astype(np.int64), np.clip(greatest, -(2**62), 2**62).astype(np.int64)
