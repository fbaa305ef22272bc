"""Requantizing an accumulator to an output code, exactly as `Multipliers.apply` and a clamp do.

There are two ways, which use the low word and the high word of the product with the multiplier.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from qonnx_tools.codegen.drivers.epilogue import Epilogue, HighWord, unsaturated_range
from qonnx_tools.codegen.isa.scalar.assembler import DType, Scalar
from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers, rounding_term
from qonnx_tools.targets.instructions import Reg

INT32_LIMIT = 1 << 31
"""Magnitudes below this fit a signed register."""


@dataclass(frozen=True)
class Clamp:
    """Saturation to the codes of an output, which run from `low` to `low + width`."""

    dtype: DType
    low: int
    width: int

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        return cls(encoding.dtype, encoding.low, encoding.high - encoding.low)

    def emit(self, asm: Scalar, value: Reg, spare: Reg) -> None:
        """Turns a value that counts from the lowest code into a code, of which only the bits to store are right."""
        asm.clamp(value, self.width, spare, bits=8 * self.dtype.itemsize)
        asm.add(value, value, self.low, spare)


class RequantizeEpilogue(Epilogue):
    """Two compare equal if they emit the same instructions, so that layers share the routines that are cached."""

    words: ClassVar[int]
    """Of constants, for each multiplier."""

    @abstractmethod
    def emit(self, asm: Scalar, value: Reg, constants: Sequence[Reg], spares: Sequence[Reg]) -> None:
        """Turns a sum less its origin into a code, in place. The registers with the constants survive."""

    def per_tensor_origin(self, multipliers: Multipliers) -> int:
        """For an op with one multiplier."""
        return int(self.origins(multipliers)[0])

    def per_tensor_constants(self, multipliers: Multipliers) -> list[int]:
        return [int(value) for value in self.constants(multipliers)[0]]

    def load_per_tensor_constants(self, asm: Scalar, multipliers: Multipliers, spares: Sequence[Reg]) -> list[Reg]:
        """Returns the registers that hold them: any that they are hoisted to, or else the first spare ones."""
        values = self.per_tensor_constants(multipliers)
        return [asm.in_register(asm.hoist(value), spare) for value, spare in zip(values, spares, strict=False)]


@dataclass(frozen=True)
class LowWordEpilogue(RequantizeEpilogue):
    """Clamps first, to the sums whose outputs do not saturate. For those, the low word of the product is enough.

    A channel's origin is the least such sum, so the clamp starts at zero. Its constants are `width`, `multiplier` and
    `addend`, which holds the origin's product, the output's zero point and the rounding term.

            cmp   value, width
            bls   1f
            mvns  value, value
            asrs  value, value, #31
            ands  value, width
        1:  muls  value, multiplier, value
            adds  value, value, addend
            lsrs  value, value, #shift
    """

    shift: int
    bound: int = field(compare=False)
    output: Encoding = field(compare=False)

    words = 3

    @classmethod
    def of(cls, multipliers: Multipliers, bound: int, output: Encoding) -> Self | None:
        """For positive multipliers and sums within ±bound, if no step overflows."""
        # Low bits that are zero in every multiplier need not be multiplied and shifted out again.
        any_bits = int(np.bitwise_or.reduce(multipliers.values.ravel()))
        trailing_zeros = (any_bits & -any_bits).bit_length() - 1
        shift = max(multipliers.shift - trailing_zeros, 0)
        if shift + output.bits > 32 or output.bits > 16:
            return None
        # A factor above one would step over codes, and so perhaps over the first and the last.
        if multipliers.values.max() > 1 << multipliers.shift:
            return None
        epilogue = cls(shift, bound, output)
        return epilogue if np.abs(epilogue._clamp_range(multipliers)).max() + bound < INT32_LIMIT else None

    def origins(self, multipliers: Multipliers) -> Integers:
        least, _ = self._clamp_range(multipliers)
        return least

    def constants(self, multipliers: Multipliers) -> Integers:
        least, greatest = self._clamp_range(multipliers)
        values = multipliers.values.ravel() >> (multipliers.shift - self.shift)
        addends = least * values + (self.output.zero_point << self.shift) + rounding_term(self.shift)
        return np.stack([greatest - least, values, addends], axis=1)

    def emit(self, asm: Scalar, value: Reg, constants: Sequence[Reg], spares: Sequence[Reg]) -> None:
        width, multiplier, addend = constants
        asm.clamp(value, width)
        asm.multiply(value, value, multiplier)
        asm.add(value, value, addend)
        asm.shift("lsr", value, value, self.shift)

    def _clamp_range(self, multipliers: Multipliers) -> tuple[Integers, Integers]:
        """The least and the greatest sum that do not saturate, brought as near to ±bound as leaves them in order."""
        least, greatest = unsaturated_range(replace(multipliers, values=multipliers.values.ravel()), self.output)
        least = np.maximum(least, np.minimum(-self.bound, greatest))
        greatest = np.minimum(greatest, np.maximum(self.bound, least))
        return least, greatest


@dataclass(frozen=True)
class HighWordEpilogue(RequantizeEpilogue):
    """Takes the high word of the product, rounds it, and clamps last. A channel's one constant is its multiplier.

    On RV32:

        slli  value, value, before      if that is not zero
        mulh  value, value, multiplier
        addi  value, value, addend
        srai  value, value, after
        ...                             `Clamp`
    """

    before: int
    after: int
    addend: int
    """Rounds the result, and makes it count from the lowest code."""
    clamp: Clamp
    doubled: HighWord = field(compare=False)
    """For twice the result. `multiply_high` does not round, so the high word has to keep a bit to round by."""

    words = 1

    @classmethod
    def of(cls, multipliers: Multipliers, bound: int, output: Encoding, limit: int = INT32_LIMIT) -> Self | None:
        """For positive multipliers and sums within ±bound, if no step overflows. Accumulators hold below `limit`."""
        doubled = HighWord.of(replace(multipliers, shift=multipliers.shift - 1), bound=0, output=None)
        if not doubled or output.bits > 16:
            return None
        shifted_bound = bound << doubled.before
        after = doubled.after + 1
        if shifted_bound >= limit or after > 31:
            return None
        addend = (-output.span[0] << after) + rounding_term(after)
        high_word_bound = (shifted_bound * int(doubled.words(multipliers).max())) >> 32
        if high_word_bound + abs(addend) >= INT32_LIMIT - 1:
            return None
        return cls(before=doubled.before, after=after, addend=addend, clamp=Clamp.of(output), doubled=doubled)

    def constants(self, multipliers: Multipliers) -> Integers:
        return self.doubled.words(multipliers).reshape(-1, 1)

    def emit(self, asm: Scalar, value: Reg, constants: Sequence[Reg], spares: Sequence[Reg]) -> None:
        asm.shift("lsl", value, value, self.before)
        asm.multiply_high(value, constants[0], spares)
        self.round_and_clamp(asm, value, spares[0])

    def round_and_clamp(self, asm: Scalar, high_word: Reg, spare: Reg) -> None:
        asm.add(high_word, high_word, self.addend, spare)
        asm.shift("asr", high_word, high_word, self.after)
        self.clamp.emit(asm, high_word, spare)


def epilogue_for(
    assembler: type[Scalar], multipliers: Multipliers, bound: int, output: Encoding
) -> RequantizeEpilogue | None:
    """The cheaper of those that are exact for these positive multipliers, and for sums within ±bound."""
    low_word = LowWordEpilogue.of(multipliers, bound, output)
    high_word = HighWordEpilogue.of(multipliers, bound, output)
    if assembler.multiply_high_spares:
        return low_word or high_word
    return high_word or low_word
