"""Writing the arithmetic on one vector as expressions, with registers handed out for its loop-invariant operands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qonnx_tools.codegen.asm.thumb import added, load_mnemonic
from qonnx_tools.codegen.drivers.epilogue import HighWord
from qonnx_tools.codegen.isa.helium.assembler import Helium, Q
from qonnx_tools.codegen.isa.helium.epilogue import clamps, rescale
from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, Value, op, temporary

_MOST_NARROWING_SHIFT = 16
"""That VQRSHRN can make on words."""


class InputArray(NamedTuple):
    """An input or a row of a table, which starts `offset` bytes after a pointer."""

    pointer: Reg
    dtype: np.dtype[Any]
    offset: int = 0


class VectorBuilder:
    """Collects straight code. The invariants that it asks for are known only afterwards, so they are set later."""

    def __init__(self, scalar_registers: Sequence[Reg], lane_bits: int = 32) -> None:
        self._scalar_registers = scalar_registers
        self._lane_bits = lane_bits
        self._code: list[Instruction] = []
        self._temporaries = 0
        self._scalars: dict[int, Reg] = {}
        self._vectors: dict[int | InputArray, Reg] = {}

    def scalar(self, value: int) -> Reg:
        """A core register that holds a constant."""
        if value not in self._scalars:
            self._scalars[value] = self._scalar_registers[len(self._scalars)]
        return self._scalars[value]

    def broadcast(self, value: int | InputArray) -> Reg:
        """A vector with a constant in all four words, or with an array's first element in every lane."""
        if value not in self._vectors:
            self._vectors[value] = Q[len(self._vectors)]
        return self._vectors[value]

    def emit(self, name: str, *operands: Operand) -> None:
        self._code.append(op(name, *operands))

    def extend(self, code: Sequence[Instruction]) -> None:
        self._code += code

    def new(self, name: str, *operands: Operand) -> Value:
        """Adds an instruction whose result is a new temporary."""
        self._temporaries += 1
        result = temporary(self._temporaries)
        self.emit(name, result, *operands)
        return result

    def update(self, name: str, target: Operand, *operands: Operand) -> Operand:
        """Adds an instruction whose result replaces `target`. If that is a broadcast, it works on a copy."""
        result = self.new("vmov", target) if isinstance(target, Reg) else target
        self.emit(name, result, *operands)
        return result

    def add_constant(self, value: Operand, amount: int) -> Operand:
        if not amount:
            return value
        return self.update(f"vadd.i{self._lane_bits}", value, value, self.scalar(amount))

    def saturate(self, value: Operand, encoding: Encoding, shift: int = 0) -> Operand:
        """The codes nearest to `value / 2**shift`, in the low bits of words."""
        if shift > _MOST_NARROWING_SHIFT:
            value = self.new("vrshr.s32", value, shift)
            shift = 0
        # Only the last narrowing may be to unsigned, since each takes its source as signed.
        last_sign = "" if encoding.signed else "u"
        first_sign = last_sign if encoding.bits == 16 else ""
        if shift:
            value = self.update(f"vqrshr{first_sign}nb.s32", value, value, shift)
        else:
            value = self.update(f"vqmov{first_sign}nb.s32", value, value)
        if encoding.bits == 8:
            value = self.update(f"vqmov{last_sign}nb.s16", value, value)
        for clamp in clamps(encoding):
            limit = self.new("vdup.32", self.scalar(clamp.limit))
            value = self.update(clamp.mnemonic, value, value, limit)
        return value

    def encode(self, centred: Operand, encoding: Encoding, shift: int = 0) -> Operand:
        """Like `saturate`, for values that still lack the zero point."""
        if not encoding.zero_point:
            return self.saturate(centred, encoding, shift)
        if shift:
            centred = self.update("vrshr.s32", centred, centred, shift)
        codes = self.update("vqadd.s32", centred, centred, self.scalar(encoding.zero_point))
        return self.saturate(codes, encoding)

    def requantize(self, sums: Operand, high_word: HighWord, multiplier: Multipliers, encoding: Encoding) -> Operand:
        """The codes for four accumulators in a temporary, which share one multiplier."""
        self.extend(rescale(high_word, sums, self.broadcast(high_word.words(multiplier).item())))
        return self.encode(sums, encoding)

    def take_code(self) -> list[Instruction]:
        """What has been added since the last time."""
        code = self._code
        self._code = []
        return code

    @property
    def free_vectors(self) -> Sequence[Reg]:
        """Those that are left for temporaries."""
        return Q[len(self._vectors) :]

    def set_constants(self, asm: Helium, spare: Reg) -> None:
        """Call it once, when all the code is written. It reserves the registers of all invariants."""
        asm.reserve(*self._scalars.values(), *self._vectors.values())
        for number, register in self._scalars.items():
            asm.set(register, number)
        for value, register in self._vectors.items():
            if isinstance(value, int):
                asm.set(spare, value)
                asm.emit("vdup.32", register, spare)

    def load_broadcasts(self, asm: Helium, spare: Reg) -> None:
        """Those of arrays, from where their pointers are now."""
        for array, register in self._vectors.items():
            if isinstance(array, InputArray):
                asm.extend(added(spare, array.pointer, array.offset))
                asm.emit(load_mnemonic(array.dtype), spare, Mem(spare))
                asm.emit(f"vdup.{self._lane_bits}", register, spare)
