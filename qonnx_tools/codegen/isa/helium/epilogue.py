"""Requantization: from 32-bit accumulators to stored codes, eight channels at a time.

Helium narrows words into the bottom or the top halves of another vector's words. So the accumulators come as two
vectors, one of the even channels and one of the odd, and narrowing puts them in order. For int8:

    vrmulh.s32   even, even, even multipliers
    vrmulh.s32   odd, odd, odd multipliers
    vmovnt.i32   even, odd                      eight halfwords, in the channels' order
    vqadd.s16    even, even, zero point
    vqmovnb.s16  even, even                     saturates to bytes
    vstrb.16     even, [y]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.drivers.epilogue import Epilogue, HighWord
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, WORD_LANES, splat, vector_store
from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers
from qonnx_tools.targets.instructions import Instruction, Operand, Reg, op

EPILOGUE_CHANNELS = HALFWORD_LANES

_LEAST_SATURATING_MULTIPLIER = 1 << 18
"""The high word of its product with a saturated accumulator is 2**17, which no zero point brings into 16 bits."""
_HALFWORD_LIMIT = (1 << 15) - 2
"""Less a margin for rounding."""


def even_then_odd(values: Integers) -> Integers:
    """A row for every eight channels, in the order 0 2 4 6 1 3 5 7. The last is filled up with zeros."""
    padded = np.pad(values, (0, -len(values) % EPILOGUE_CHANNELS))
    return padded.reshape(-1, WORD_LANES, 2).swapaxes(1, 2).reshape(-1, EPILOGUE_CHANNELS)


def saturating_high_word(multipliers: Multipliers, bounds: Integers | int) -> HighWord | None:
    """For accumulators within ±bounds. Their shift before the product may saturate, where the output does too."""
    high_word = HighWord.of(multipliers, bound=1, output=None)
    if not high_word or np.max(bounds) >= 1 << 31:
        return None
    never_saturates = bounds << high_word.before < 1 << 31
    saturates_harmlessly = high_word.words(multipliers) >= _LEAST_SATURATING_MULTIPLIER
    return high_word if np.all(never_saturates | saturates_harmlessly) else None


def rescale(high_word: HighWord, accumulators: Operand, multipliers: Operand) -> list[Instruction]:
    """Turns a vector of four accumulators into centred results."""
    if high_word.after:
        return [
            op("vmulh.s32", accumulators, accumulators, multipliers),
            op("vrshr.s32", accumulators, accumulators, min(high_word.after, 32)),
        ]
    code = []
    if high_word.before:
        code.append(op("vqshl.s32", accumulators, accumulators, high_word.before))
    code.append(op("vrmulh.s32", accumulators, accumulators, multipliers))
    return code


class Clamp(NamedTuple):
    mnemonic: str
    limit: int
    """The code that its second vector has to hold."""


def clamps(encoding: Encoding) -> list[Clamp]:
    """What is left to do after saturating to the encoding's type."""
    limits = np.iinfo(encoding.dtype)
    lane_type = f"{'s' if encoding.signed else 'u'}{encoding.bits}"
    needed = []
    if encoding.low != limits.min:
        needed.append(Clamp(f"vmax.{lane_type}", encoding.low))
    if encoding.high != limits.max:
        needed.append(Clamp(f"vmin.{lane_type}", encoding.high))
    return needed


@dataclass(frozen=True)
class RequantizeEpilogue(Epilogue):
    high_word: HighWord
    encoding: Encoding
    """Of the output. Its scale is 1, so that layers which differ only in that share code."""
    fits_halfword: bool
    """Whether every centred result fits 16 bits before it is clamped."""

    @classmethod
    def of(cls, multipliers: Multipliers, bounds: Integers, encoding: Encoding) -> Self | None:
        """`bounds` has the largest magnitude of each multiplier's accumulator."""
        high_word = saturating_high_word(multipliers, bounds)
        if not high_word or encoding.bits > 16:
            return None
        max_abs = (bounds * multipliers.factors).max()
        return cls(high_word, replace(encoding, scale=1), fits_halfword=bool(max_abs < _HALFWORD_LIMIT))

    def constants(self, multipliers: Multipliers) -> Integers:
        return self.high_word.words(multipliers)

    @property
    def store(self) -> str:
        """The mnemonic that stores eight codes."""
        return vector_store(self.encoding.bits, 16)

    def requantize(
        self, accumulators: Sequence[Operand], multipliers: Sequence[Operand], zero_point: Reg
    ) -> list[Instruction]:
        """From the even and the odd channels, it leaves eight codes in the halfwords of the first vector.

        With one vector of multipliers, it leaves four codes in the words of the first, and the second is a spare.
        """
        result, spare = accumulators
        live = accumulators[: len(multipliers)]
        code = []
        for vector, multiplier in zip(live, multipliers, strict=True):
            code += rescale(self.high_word, vector, multiplier)
        if self.encoding.bits == 16:
            code += self._to_halfwords(live, zero_point)
        else:
            code += self._to_bytes(live, zero_point)
        for clamp in clamps(self.encoding):
            code += splat(spare, clamp.limit, self.encoding.bits)
            code.append(op(clamp.mnemonic, result, result, spare))
        return code

    @property
    def _saturating_narrow(self) -> str:
        return "vqmovn" if self.encoding.signed else "vqmovun"

    def _to_halfwords(self, vectors: Sequence[Operand], zero_point: Reg) -> list[Instruction]:
        code = []
        if self.encoding.zero_point:
            code += [op("vqadd.s32", vector, vector, zero_point) for vector in vectors]
        return code + _interleave(self._saturating_narrow, vectors)

    def _to_bytes(self, vectors: Sequence[Operand], zero_point: Reg) -> list[Instruction]:
        """It narrows to halfwords first, so that one instruction adds the zero point to all eight."""
        result = vectors[0]
        if self.fits_halfword:  # Then the even channels are in place already.
            code = [op("vmovnt.i32", result, odd) for odd in vectors[1:]]
        else:
            code = _interleave("vqmovn", vectors)
        if self.encoding.zero_point:
            code.append(op("vqadd.s16", result, result, zero_point))
        code.append(op(f"{self._saturating_narrow}b.s16", result, result))
        return code


def _interleave(narrow: str, vectors: Sequence[Operand]) -> list[Instruction]:
    """Narrows the first vector into its own bottom halfwords, and any second one into the top ones."""
    return [op(f"{narrow}{half}.s32", vectors[0], vector) for half, vector in zip("bt", vectors, strict=False)]
