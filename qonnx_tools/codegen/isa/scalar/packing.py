"""Multiplying a word of weights by one activation without unpacking it, and telling the sums apart afterwards.

Weights are the unsigned digits of the word. Each accumulator sums the products of one form of the word, such as a
shift of it, and so holds a known weighted sum of the channels' sums, modulo 2**32.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qonnx_tools.codegen.isa.scalar.assembler import Scalar
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.targets.instructions import Reg


@dataclass(frozen=True)
class SwarPacking(ABC):
    bits: int

    @property
    def channels(self) -> int:
        """Of one word."""
        return 32 // self.bits

    @abstractmethod
    def gains(self, assembler: type[Scalar]) -> Integers:
        """(forms, channels): what each digit is worth in each form. The first form is the word itself."""

    def reserve(self, asm: Scalar) -> None:  # noqa: B027
        """Gives the constants that `form` needs their registers."""

    @abstractmethod
    def form(self, asm: Scalar, number: int, result: Reg, word: Reg) -> None:
        """Any but the first."""

    @abstractmethod
    def separate(
        self, asm: Scalar, sums: Sequence[Reg], first: int, pair: Sequence[Reg], spares: Sequence[Reg]
    ) -> None:
        """Puts the sums of two channels in `pair`. Pairs are asked for in order."""


@dataclass(frozen=True)
class Shifted(SwarPacking):
    """The word shifted down by each number of digits. Neighbouring forms differ by one channel, so any sum is exact."""

    def gains(self, assembler: type[Scalar]) -> Integers:
        places = np.arange(self.channels) - np.arange(self.channels)[:, None]
        return np.where(places < 0, 0, 1 << self.bits * places.clip(0))

    def form(self, asm: Scalar, number: int, result: Reg, word: Reg) -> None:
        asm.shift("right", result, word, self.bits * number)

    def separate(
        self, asm: Scalar, sums: Sequence[Reg], first: int, pair: Sequence[Reg], spares: Sequence[Reg]
    ) -> None:
        for channel, result in enumerate(pair, first):
            if channel + 1 < self.channels:
                asm.shift("left", spares[0], sums[channel + 1], self.bits)
                asm.subtract(result, sums[channel], spares[0])
            else:
                asm.move(result, sums[channel])


@dataclass(frozen=True)
class Folded(SwarPacking):
    """Four channels in three accumulators, whose 96 bits hold four sums of 24.

    The word and its upper half give `s0 + 256 s1` and `s2 + 256 s3` in full. The odd bytes give the low 16 bits of
    `s1` and then of `s3`, which fix `s0` and `s2` modulo 2**24.
    """

    bits: int = 8
    limit = (1 << 31) // 257
    """Of the magnitude of a sum."""

    def gains(self, assembler: type[Scalar]) -> Integers:
        return np.array([[1, 1 << 8, 1 << 16, 1 << 24], [0, 0, 1, 1 << 8], assembler.odd_byte_gains])

    def reserve(self, asm: Scalar) -> None:
        for mask in asm.odd_byte_masks:
            asm.constant(mask)

    def form(self, asm: Scalar, number: int, result: Reg, word: Reg) -> None:
        if number == 1:
            asm.shift("right", result, word, 16)
        else:
            asm.odd_bytes(result, word)

    def separate(
        self, asm: Scalar, sums: Sequence[Reg], first: int, pair: Sequence[Reg], spares: Sequence[Reg]
    ) -> None:
        (whole, upper, odd_sum), (even, odd), spare = sums, pair, spares[0]
        if first:
            both, low_bits = asm.fetch(upper, odd), asm.fetch(odd_sum, spare)
        else:
            words, odd_bytes = asm.fetch(whole, odd), asm.fetch(odd_sum, spares[1])
            asm.isolate_odd_bytes(odd_bytes, words, spare)
            asm.shift("left", spare, upper, 16)
            asm.subtract(both := odd, words, spare)
            asm.shift("left", low_bits := spare, odd_bytes, 16)
        asm.shift("left", even, both, 8)
        asm.subtract(even, even, low_bits)
        asm.shift("signed", even, even, 8)
        asm.subtract(odd, both, even)
        asm.shift("signed", odd, odd, 8)
        if not first:
            asm.subtract(odd_bytes, odd_bytes, odd)
            asm.move(odd_sum, odd_bytes)
