"""From an accumulator to a code: one multiplication and, for the usual clamps, one saturation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.thumb import added
from qonnx_tools.codegen.drivers.epilogue import Epilogue, HighWord, unsaturated_range
from qonnx_tools.codegen.isa.armv7em.assembler import store_of
from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, Shift, op


@dataclass(frozen=True)
class Clamp:
    """Saturations and additions that bring `centred + offset` to a code of at most 16 bits."""

    bits: int
    offset: int
    steps: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        bits, low, high, zero = encoding.bits, encoding.low, encoding.high, encoding.zero_point
        top, count = (1 << bits) - 1, high - low + 1
        least = -(1 << bits - 1) * encoding.signed
        whole = "ssat" if encoding.signed else "usat", bits
        if count.bit_count() == 1 and low == -high - 1:
            return cls(bits, zero, (("ssat", count.bit_length() - 1),))
        if count.bit_count() == 1:
            return cls(bits, zero - low, (("usat", count.bit_length() - 1), ("add", low)))
        if low == least:
            return cls(bits, zero - high + top, (("usat", bits), ("add", high - top), whole))
        if high == least + top:
            return cls(bits, zero - low, (("usat", bits), ("add", low), whole))
        return cls(bits, zero - low, (("usat", bits), ("add", top + 1 - count), ("usat", bits), ("add", high - top)))

    def delayed(self) -> Self:
        """For a value that has no room for the offset until it has been shifted."""
        return replace(self, offset=0, steps=(("add", self.offset), *self.steps))

    @property
    def store(self) -> str:
        return store_of(self.bits)

    def code(self, value: Operand, shift: int = 0) -> list[Instruction]:
        """In place, after an arithmetic shift to the right."""
        code = [op("asr", value, value, shift)] if shift and self.steps[0][0] == "add" else []
        for number, (name, amount) in enumerate(self.steps):
            first = Shift("asr", 0 if number else shift)
            code += added(value, value, amount) if name == "add" else [op(name, value, amount, value, first)]
        return code


@dataclass(frozen=True)
class RequantizeEpilogue(Epilogue):
    form: HighWord
    clamp: Clamp
    limit: int = 0
    """The bits to which an accumulator is saturated first, if it could overflow when shifted left."""

    @classmethod
    def of(cls, multipliers: Multipliers, bound: int, encoding: Encoding) -> Self | None:
        if encoding.bits > 16:
            return None
        clamp = Clamp.of(encoding)
        if form := HighWord.of(multipliers, bound, encoding):
            return cls(form, clamp)
        if form := HighWord.of(multipliers, bound, None):
            return cls(form, clamp.delayed())
        telling = int(np.abs(unsaturated_range(multipliers, encoding)).max()) + 1
        form = HighWord.of(multipliers, 1 << telling.bit_length(), encoding) if bound < 1 << 31 else None
        return cls(form, clamp, telling.bit_length() + 1) if form else None

    def constants(self, multipliers: Multipliers) -> Integers:
        return self.form.words(multipliers)

    @property
    def addend(self) -> int:
        """The constant that `code` needs in a register, unless it is zero."""
        return self.form.addend(self.clamp.offset)

    def for_any_addend(self) -> Self:
        """For a routine that loads its addend, so that layers with other zero points can share it."""
        return replace(self, clamp=replace(self.clamp, offset=1))

    def absorbs(self, scale: int) -> int:
        """For an accumulator that is 2**scale too large: how far its multiplier is shifted right to make up for it."""
        return scale if scale <= self.form.widen and not self.form.before else 0

    @classmethod
    def of_long(cls, multipliers: Multipliers, bound: int, encoding: Encoding) -> Self | None:
        """For `long_code`."""
        high, after = bound * int(multipliers.values.max()) >> 32, multipliers.shift - 32
        if encoding.bits > 16 or after < 1 or multipliers.values.min() < 0 or high + (1 << after) >= 1 << 31:
            return None
        clamp = Clamp.of(encoding)
        has_room = high + (abs(clamp.offset) + 1 << after) < 1 << 31
        return cls(HighWord(0, 0, after), clamp if has_room else clamp.delayed())

    def long_code(self, low: Reg, high: Reg, multiplier: Reg, addend: Reg, spare: Reg) -> list[Instruction]:
        """From 64 bits to a code in `low`. Of the 96-bit product, only the second word matters."""
        code = [op("mla", high, high, multiplier, addend), op("umull", spare, low, low, multiplier)]
        return [*code, op("add", low, low, high), *self.clamp.code(low, self.form.after)]

    def multiplier_slots(self, scales: Sequence[int], is_uniform: bool) -> list[int]:
        """For each channel of a group, which stored multiplier it takes. In a uniform layer, channels share them."""
        keys = list(map(self.absorbs, scales)) if is_uniform else range(len(scales))
        return [list(dict.fromkeys(keys)).index(key) for key in keys]

    def multiplier_words(self, values: Integers, scales: Sequence[int], is_uniform: bool) -> Integers:
        """Those stored multipliers, from what `HighWord.words` gives for the channels on the last axis."""
        _, firsts = np.unique(self.multiplier_slots(scales, is_uniform), return_index=True)
        return np.asarray((values >> list(map(self.absorbs, scales)))[..., firsts])

    def stores_words(self, layer: Conv, bound: int) -> bool:
        """Whether results fit halfwords before they saturate, and fill aligned words after it."""
        is_plain = self.clamp.steps == (("usat", 8), ("add", 0)) and self.clamp.bits == 8 and not self.form.after
        is_aligned = layer.output.is_word_aligned and len(layer.weights) // layer.groups % 4 == 0
        return is_plain and is_aligned and bound * layer.multipliers.factors.max() < 32000

    def stored(
        self,
        pixels: Sequence[Sequence[Reg]],
        multipliers: Sequence[Operand],
        scales: Sequence[int],
        addend: Reg,
        places: Sequence[Mem],
        as_words: bool,
    ) -> list[Instruction]:
        """Stores the sums of some pixels' adjacent channels. The last store is to the first place."""
        code, size = [], self.clamp.bits // 8
        for channel in reversed(range(len(multipliers))):
            for sums, place in reversed(list(zip(pixels, places, strict=True))):
                code += self._scaled(sums[channel], multipliers[channel], addend, scales[channel])
                if not as_words:
                    code += self.clamp.code(sums[channel], self.form.after)
                    code.append(op(self.clamp.store, sums[channel], place.moved(channel * size)))
                elif channel % 4 == 0:
                    even, odd, *others = sums[channel : channel + 4]
                    for low, high in zip((even, odd), others, strict=True):
                        code += [op("pkhbt", low, low, high, Shift("lsl", 16)), op("usat16", low, 8, low)]
                    code += [op("orr", even, even, odd, Shift("lsl", 8)), op("str", even, place.moved(channel))]
        return code

    def code(self, value: Operand, multiplier: Operand, addend: Operand, scale: int = 0) -> list[Instruction]:
        """In place."""
        return self._scaled(value, multiplier, addend, scale) + self.clamp.code(value, self.form.after)

    def _scaled(self, value: Operand, multiplier: Operand, addend: Operand, scale: int) -> list[Instruction]:
        left = self.form.before - scale + self.absorbs(scale)
        code = []
        if self.limit:
            code, left = [op("ssat", value, self.limit, value, Shift("asr", scale))], self.form.before
        code += [op("lsl" if left > 0 else "asr", value, value, abs(left))] if left else []
        if self.addend:
            code.append(op("smmla" if self.form.after else "smmlar", value, value, multiplier, addend))
        else:
            code.append(op("smmulr", value, value, multiplier))
        return code
