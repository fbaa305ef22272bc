"""Epilogues, which turn sums into outputs, and the arithmetic that those of all instruction sets share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers, rounding_term


class Epilogue(ABC):
    """What drivers need of one, in order to pack a layer's constants.

    An instruction set's `RequantizeEpilogue` also writes the instructions, which give exactly `Multipliers.apply`
    and then the output's clamp.
    """

    @abstractmethod
    def constants(self, multipliers: Multipliers) -> Integers:
        """The word, or the row of words, that it loads for each multiplier."""

    def origins(self, multipliers: Multipliers) -> Integers:
        """It takes each sum less this, which is therefore taken off the bias."""
        return np.zeros(multipliers.values.size, np.int64)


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
        largest = int(np.abs(multipliers.values).max())
        missing = 32 - multipliers.shift  # The bits by which the product has to grow, or if negative, to shrink.
        widen = min(max(missing, 0), 31 - largest.bit_length())
        form = cls(before=max(missing - widen, 0), widen=widen, after=max(-missing, 0))
        shifted = bound << form.before
        high = (shifted * (largest << widen)) >> 32
        addend = (2 << output.bits if output else 1) << form.after
        return form if shifted < 1 << 31 and high + addend < 1 << 31 else None

    def words(self, multipliers: Multipliers) -> Integers:
        return multipliers.values << self.widen

    def addend(self, offset: int) -> int:
        """What to add to the upper half so that the result is rounded, and greater by `offset`."""
        return (offset << self.after) + rounding_term(self.after)


def unsaturated_range(multipliers: Multipliers, output: Encoding) -> tuple[Integers, Integers]:
    """For each positive multiplier, the least and the greatest accumulator whose result needs no clamp."""
    values = multipliers.values.astype(object)  # Python's integers, since these products pass 64 bits.
    half = rounding_term(multipliers.shift)
    low, high = output.span
    least = -((half - (low << multipliers.shift)) // values)
    greatest = (((high + 1) << multipliers.shift) - half - 1) // values
    return np.clip(least, -(2**62), 2**62).astype(np.int64), np.clip(greatest, -(2**62), 2**62).astype(np.int64)
