"""Evenly spaced constants, which kernels store as codes of one or two bytes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers

HIGH_WORD_SHIFT = 14
"""Takes a centred 16-bit value to the top of a word, so that the high word of its product holds the result."""
HIGH_WORD_UNIT = 1 << (32 - HIGH_WORD_SHIFT)
"""Offsets that are multiples of this add nothing to the low word of that product."""


class CodedTable(NamedTuple):
    """The constants `origin + unit * codes`. The codes are uint8 or uint16."""

    codes: Array
    origin: int
    unit: int

    @property
    def bound(self) -> int:
        """Of the constants, and of each of their two terms."""
        return abs(self.origin) + self.unit * int(self.codes.max())


@dataclass(frozen=True)
class Lattice:
    """The numbers `origin + unit * code`, for unsigned codes of so many bits. Any part of a table keeps its lattice."""

    origin: int
    unit: int
    bits: int

    def coded(self, values: Integers) -> CodedTable:
        codes = np.asarray((values - self.origin) // self.unit).astype(f"uint{self.bits}")
        return CodedTable(codes, self.origin, self.unit)
