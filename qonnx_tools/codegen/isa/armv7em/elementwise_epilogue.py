"""The epilogue of element-wise ops whose factors already hold the output's scale: a shift, and the clamp."""

from dataclasses import dataclass
from typing import Self

from qonnx_tools.codegen.asm.thumb import store_mnemonic
from qonnx_tools.codegen.drivers.packing import has_short_codes
from qonnx_tools.codegen.isa.armv7em.epilogue import Clamp
from qonnx_tools.program import Op
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, op

WORD_MASK = 0xFFFFFFFF
_MOST_INPUT_SHIFT = 15
"""A 16-bit code that is shifted further may not fit a signed word."""


@dataclass(frozen=True, kw_only=True)
class ShiftEpilogue:
    """Makes a code of `round_shift(accumulator, shift)`: from 32 bits, or from the upper word of 64."""

    shift: int
    clamp: Clamp
    is_long: bool = False
    input_shift: int = 0
    """How far the inputs are shifted left, so that the lower word of a long accumulator holds no bit of the result."""

    @classmethod
    def of(cls, elementwise: Op, bound: int, shift: int) -> Self | None:
        """The cheapest that cannot overflow for accumulators within ±bound, if any."""
        if not has_short_codes(elementwise):
            return None
        for clamp in _clamps(elementwise):
            if bound + (abs(clamp.offset) << shift) < 1 << 31:
                return cls(shift=shift, clamp=clamp)
        return cls.of_long(elementwise, bound, shift) if 32 - shift <= _MOST_INPUT_SHIFT else None

    @classmethod
    def of_long(cls, elementwise: Op, bound: int, shift: int, least_input_shift: int = 0) -> Self | None:
        """The caller sees to it that the inputs have room for `input_shift`."""
        input_shift = max(32 - shift, least_input_shift)
        for clamp in _clamps(elementwise):
            if (bound + (abs(clamp.offset) << shift)) << input_shift < 1 << 63:
                return cls(shift=shift, clamp=clamp, is_long=True, input_shift=input_shift)
        return None

    @property
    def addend(self) -> int:
        """The rounding term and the clamp's offset, which the accumulator must include."""
        return self.clamp.addend(self.shift)

    def shift_input(self, value: Reg) -> list[Instruction]:
        return [op("lsl", value, value, self.input_shift)] if self.input_shift else []

    @property
    def upper_word_mnemonic(self) -> str:
        """For a long accumulator that is one product and `addend`, whose lower word is zero or else the rounding."""
        return "smmla" if self.shift + self.input_shift > 32 else "smmlar"

    @property
    def upper_addend(self) -> int:
        """What that instruction adds."""
        return self.addend << self.input_shift >> 32

    def store(self, value: Reg, address: Mem, element: int = 0) -> list[Instruction]:
        """`value` is the accumulator, or its upper word."""
        shift = self.shift + self.input_shift - 32 if self.is_long else self.shift
        return [*self.clamp.saturate(value, shift), store_code(self.clamp, value, address, element)]


def _clamps(elementwise: Op) -> tuple[Clamp, Clamp]:
    plain = Clamp.of(elementwise.output.encoding)
    return plain, plain.with_late_offset()


def store_code(clamp: Clamp, value: Reg, address: Mem, element: int = 0) -> Instruction:
    return op(store_mnemonic(clamp.dtype), value, address.moved(element * clamp.dtype.itemsize))
