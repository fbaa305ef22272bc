"""Several channels' weights in one halfword, so that SMLAD runs at the speed of 16-bit weights from narrow ones.

A word is multiplied as it is, then narrowed in place and multiplied again. Each such measure is a known mixture of
the channels' sums, which a few subtractions separate at the end. Measures may wrap: only the results must fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qonnx_tools.fixedpoint import Integers
from qonnx_tools.targets.instructions import Instruction, Operand, Shift, op

_LOW_NIBBLES = 0x000F000F


@dataclass(frozen=True)
class SwarPacking(ABC):
    title: ClassVar[str]
    mixture: ClassVar[tuple[tuple[int, ...], ...]]
    """How much of each channel each measure holds."""
    results: ClassVar[tuple[tuple[int, int], ...]]
    """For each channel: the measure in whose register it ends, and the power of two by which it is too large."""

    @property
    def count(self) -> int:
        return len(self.mixture)

    @property
    def lowered(self) -> tuple[int, ...]:
        """What is taken off each channel's weights. The kernel adds that times the sum of the patch."""
        return (0,) * self.count

    def halfwords(self, weights: Integers) -> Integers:
        """From weights shaped (channels, taps)."""
        return np.asarray(np.array(self.mixture[0]) @ (weights - np.array(self.lowered)[:, None]))

    def starts(self, bias: Integers) -> Integers:
        return np.asarray(np.array(self.mixture) @ bias)

    def holds(self, weights: Integers, bounds: Integers) -> bool:
        """Whether these channels, whose results are within ±bounds, can share halfwords."""
        room = np.array([1 << 31 - scale for _, scale in self.results])
        halfwords = self.halfwords(weights)
        return bool((bounds < room).all() and (halfwords == halfwords.astype(np.int16)).all())

    @abstractmethod
    def narrowing(self, weights: Operand) -> list[Instruction]:
        """One instruction for each measure after the first."""

    @abstractmethod
    def separating(self, measures: Sequence[Operand]) -> list[Instruction]: ...


@dataclass(frozen=True)
class Wide(SwarPacking):
    title = "16-bit weights"
    mixture = ((1,),)
    results = ((0, 0),)

    def narrowing(self, weights: Operand) -> list[Instruction]:
        return []

    def separating(self, measures: Sequence[Operand]) -> list[Instruction]:
        return []


@dataclass(frozen=True)
class Bytes(SwarPacking):
    """The sum `low + 256 * high` of two signed bytes. The fastest, but `high` must end within 24 bits."""

    title = "paired weights"
    mixture = ((1, 256), (1, 0))
    results = ((1, 0), (0, 8))

    def narrowing(self, weights: Operand) -> list[Instruction]:
        return [op("sxtb16", weights, weights)]

    def separating(self, measures: Sequence[Operand]) -> list[Instruction]:
        return [op("sub", measures[0], measures[0], measures[1])]


@dataclass(frozen=True)
class OffsetBytes(SwarPacking):
    """An unsigned byte under a signed one. Takes any 256 adjacent weights, and results of 32 bits."""

    lowest: int
    title = "paired offset weights"
    mixture = ((1, 256), (0, 1))
    results = ((0, 0), (1, 0))

    @property
    def lowered(self) -> tuple[int, ...]:
        return self.lowest, self.lowest + 128

    def narrowing(self, weights: Operand) -> list[Instruction]:
        return [op("sxtb16", weights, weights, Shift("ror", 8))]

    def separating(self, measures: Sequence[Operand]) -> list[Instruction]:
        return [op("sub", measures[0], measures[0], measures[1], Shift("lsl", 8))]


@dataclass(frozen=True)
class Nibbles(SwarPacking):
    """Three unsigned nibbles under a signed one."""

    title = "4-bit weights"
    mixture = ((1, 16, 256, 4096), (0, 16, 256, 4096), (0, 0, 1, 16), (0, 0, 0, 16))
    results = ((0, 0), (1, 4), (2, 0), (3, 4))

    @property
    def lowered(self) -> tuple[int, ...]:
        return -8, -8, -8, 0

    def narrowing(self, weights: Operand) -> list[Instruction]:
        clear = op("bic", weights, weights, _LOW_NIBBLES)
        return [clear, op("sxtb16", weights, weights, Shift("ror", 8)), clear]

    def separating(self, measures: Sequence[Operand]) -> list[Instruction]:
        shifts = Shift("lsl", 0), Shift("lsl", 8), Shift("lsl", 0)
        return [op("sub", measures[n], measures[n], measures[n + 1], shift) for n, shift in enumerate(shifts)]
