"""SWAR packing: several channels' weights as the fields of one halfword, so that narrow weights need no widening.

SMLAD multiplies a word of weights as it is. One instruction then narrows the word in place, and it is multiplied again
into another accumulator. Each accumulator so holds a known combination of the channels' sums, which a few subtractions
separate at the end. Accumulators may wrap on the way: only the results must fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from qonnx_tools.codegen.drivers.packing import unpacked
from qonnx_tools.codegen.isa.armv7em.assembler import byte_rotation, in_both_halves
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.targets.instructions import Instruction, Operand, Shift, op

_LOW_NIBBLES = in_both_halves(0x000F)


class Result(NamedTuple):
    """Where `separate` leaves a channel's sum."""

    accumulator: int
    excess_bits: int
    """The sum is too large by this power of two."""


@dataclass(frozen=True)
class SwarPacking(ABC):
    """A halfword has a field for each channel, the first lowest, and feeds as many accumulators."""

    title: ClassVar[str]
    coefficients: ClassVar[tuple[tuple[int, ...], ...]]
    """A row for each accumulator: how many times it holds each channel's sum. The first row is the halfword itself."""
    results: ClassVar[tuple[Result, ...]]
    """By channel."""
    has_signed_low_fields: ClassVar[bool] = False
    """The top field is always signed."""

    @property
    def fields(self) -> int:
        return len(self.coefficients)

    @property
    def offsets(self) -> tuple[int, ...]:
        """Each field holds its weight less this. The microkernel adds back the offset times the sum of the patch."""
        return (0,) * self.fields

    def pack(self, weights: Integers) -> Integers:
        """From weights shaped (fields, taps) to a halfword for each tap."""
        return np.asarray(np.array(self.coefficients[0]) @ (weights - np.array(self.offsets)[:, None]))

    def unpack(self, halfwords: Integers) -> Integers:
        """From signed halfwords to weights shaped (fields, taps)."""
        bits = 16 // self.fields
        fields = []
        rest = halfwords
        for _ in range(self.fields - 1):
            lowest = unpacked(rest, bits, 1, signed=self.has_signed_low_fields)[:, 0]
            fields.append(lowest)
            rest = (rest - lowest) >> bits  # A negative field has borrowed from the one above it.
        return np.asarray(np.stack([*fields, rest]) + np.array(self.offsets)[:, None])

    def initial_accumulators(self, bias: Integers) -> Integers:
        return np.asarray(np.array(self.coefficients) @ bias)

    def holds(self, weights: Integers, bounds: Integers) -> bool:
        """Whether these channels, whose sums are within ±bounds, can share halfwords."""
        limits = np.array([1 << (31 - result.excess_bits) for result in self.results])
        halfwords = self.pack(weights)
        return bool((bounds < limits).all() and (halfwords == halfwords.astype(np.int16)).all())

    @abstractmethod
    def narrow(self, weights: Operand) -> list[Instruction]:
        """For each accumulator after the first, the one instruction that prepares a word of weights for it."""

    @abstractmethod
    def separate(self, accumulators: Sequence[Operand]) -> list[Instruction]:
        """Leaves each channel's sum as `results` says."""


@dataclass(frozen=True)
class Halfword(SwarPacking):
    """One weight alone."""

    title = "16-bit weights"
    coefficients = ((1,),)
    results = (Result(accumulator=0, excess_bits=0),)

    def narrow(self, weights: Operand) -> list[Instruction]:
        return []

    def separate(self, accumulators: Sequence[Operand]) -> list[Instruction]:
        return []


@dataclass(frozen=True)
class SignedBytes(SwarPacking):
    """The sum `low + 256 * high` of two signed bytes. The fastest, but the sum of `high` must end within 24 bits."""

    title = "8-bit SWAR weights"
    coefficients = ((1, 256), (1, 0))
    results = (Result(accumulator=1, excess_bits=0), Result(accumulator=0, excess_bits=8))
    has_signed_low_fields = True

    def narrow(self, weights: Operand) -> list[Instruction]:
        return [op("sxtb16", weights, weights)]

    def separate(self, accumulators: Sequence[Operand]) -> list[Instruction]:
        both, low = accumulators
        return [op("sub", both, both, low)]


@dataclass(frozen=True)
class OffsetBytes(SwarPacking):
    """An unsigned byte under a signed one. Takes any 256 adjacent weights, and sums of 32 bits."""

    least_weight: int

    title = "8-bit offset SWAR weights"
    coefficients = ((1, 256), (0, 1))
    results = (Result(accumulator=0, excess_bits=0), Result(accumulator=1, excess_bits=0))

    @property
    def offsets(self) -> tuple[int, ...]:
        return self.least_weight, self.least_weight + 128

    def narrow(self, weights: Operand) -> list[Instruction]:
        return [op("sxtb16", weights, weights, byte_rotation(1))]

    def separate(self, accumulators: Sequence[Operand]) -> list[Instruction]:
        both, high = accumulators
        return [op("sub", both, both, high, Shift("lsl", 8))]


@dataclass(frozen=True)
class Nibbles(SwarPacking):
    """Three unsigned nibbles under a signed one. Each narrowing drops the lowest that is left."""

    title = "4-bit weights"
    coefficients = (
        (1, 16, 256, 4096),
        (0, 16, 256, 4096),
        (0, 0, 1, 16),
        (0, 0, 0, 16),
    )
    results = (
        Result(accumulator=0, excess_bits=0),
        Result(accumulator=1, excess_bits=4),
        Result(accumulator=2, excess_bits=0),
        Result(accumulator=3, excess_bits=4),
    )

    @property
    def offsets(self) -> tuple[int, ...]:
        return -8, -8, -8, 0

    def narrow(self, weights: Operand) -> list[Instruction]:
        clear_low_nibble = op("bic", weights, weights, _LOW_NIBBLES)
        return [clear_low_nibble, op("sxtb16", weights, weights, byte_rotation(1)), clear_low_nibble]

    def separate(self, accumulators: Sequence[Operand]) -> list[Instruction]:
        all_four, top_three, top_two, top = accumulators
        return [
            op("sub", all_four, all_four, top_three),
            op("sub", top_three, top_three, top_two, Shift("lsl", 8)),
            op("sub", top_two, top_two, top),
        ]
