"""From 32-bit sums to stored codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.epilogue import Epilogue, HighWord
from qonnx_tools.codegen.isa.helium.assembler import splat, store_of
from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers
from qonnx_tools.targets.instructions import Instruction, Operand, Reg, op

LANES = 8
"""The channels that are finished together: the even ones in one vector, and the odd ones in another."""


def even_then_odd(values: Integers) -> Integers:
    """One row for every eight channels. The last is filled up with zeros."""
    return np.pad(values, (0, -len(values) % LANES)).reshape(-1, LANES // 2, 2).swapaxes(1, 2).reshape(-1, LANES)


def high_word(multipliers: Multipliers, bounds: Integers | int) -> HighWord | None:
    """The shift before the product may saturate, if even then the result is beyond any 16-bit code."""
    if np.max(bounds) >= 1 << 31 or not (form := HighWord.of(multipliers, 1, None)):
        return None
    return form if np.all((bounds << form.before < 1 << 31) | (form.words(multipliers) >= 1 << 18)) else None


def scaled(form: HighWord, total: Operand, multiplier: Operand) -> list[Instruction]:
    """Four sums become centred results."""
    if form.after:
        return [op("vmulh.s32", total, total, multiplier), op("vrshr.s32", total, total, min(form.after, 32))]
    shift = [op("vqshl.s32", total, total, form.before)] if form.before else []
    return [*shift, op("vrmulh.s32", total, total, multiplier)]


def clamps(encoding: Encoding, lane_bits: int) -> list[tuple[str, int]]:
    """What saturating to the type leaves to do: instructions, each with the code that its second vector holds."""
    limits, lanes = np.iinfo(encoding.dtype), f"{'s' if encoding.signed else 'u'}{lane_bits}"
    ends = ("vmax", encoding.low, limits.min), ("vmin", encoding.high, limits.max)
    return [(f"{name}.{lanes}", end) for name, end, limit in ends if end != limit]


@dataclass(frozen=True)
class RequantizeEpilogue(Epilogue):
    form: HighWord
    encoding: Encoding
    is_narrow: bool
    """Whether every centred result fits 16 bits before it is clamped."""

    @classmethod
    def of(cls, multipliers: Multipliers, bounds: Integers, encoding: Encoding) -> Self | None:
        """`bounds` has the largest magnitude of each multiplier's sum."""
        form = high_word(multipliers, bounds)
        if not form or encoding.bits > 16:
            return None
        is_narrow = (bounds * multipliers.factors).max() < (1 << 15) - 2
        return cls(form, replace(encoding, scale=1), bool(is_narrow))

    def constants(self, multipliers: Multipliers) -> Integers:
        return self.form.words(multipliers)

    @property
    def store(self) -> str:
        return store_of(self.encoding.bits, 16)

    def code(self, sums: Sequence[Operand], multipliers: Sequence[Operand], zero_point: Reg) -> list[Instruction]:
        """Leaves eight codes in the halfwords of the first sum.

        With one multiplier, it leaves four in its words, and the second sum is a spare register.
        """
        (even, odd), encoding, live = sums, self.encoding, sums[: len(multipliers)]
        code = [line for pair in zip(live, multipliers, strict=True) for line in scaled(self.form, *pair)]
        narrow, has_zero_point = "vqmovn" if encoding.signed else "vqmovun", bool(encoding.zero_point)

        def joined(name: str) -> list[Instruction]:
            return [op(f"{name}{half}.s32", even, total) for half, total in zip("bt", live, strict=False)]

        if encoding.bits == 16:
            code += [op("vqadd.s32", total, total, zero_point) for total in live] * has_zero_point + joined(narrow)
        else:
            code += [op("vmovnt.i32", even, total) for total in live[1:]] if self.is_narrow else joined("vqmovn")
            code += [op("vqadd.s16", even, even, zero_point)] * has_zero_point + [op(f"{narrow}b.s16", even, even)]
        for name, end in clamps(encoding, encoding.bits):
            code += [*splat(odd, end, encoding.bits), op(name, even, even, odd)]
        return code
