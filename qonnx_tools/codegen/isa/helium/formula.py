"""Arithmetic on one vector at a time, written as expressions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from qonnx_tools.codegen.asm.thumb import added, constant
from qonnx_tools.codegen.isa.helium.assembler import Q
from qonnx_tools.codegen.isa.helium.epilogue import clamps
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, Value, op, temporary


class Field(NamedTuple):
    """An array that a formula reads, `offset` bytes after a pointer."""

    pointer: Reg
    dtype: np.dtype[np.generic]
    offset: int = 0


@dataclass
class Formula:
    """Collects the code for one vector after another, and gives out registers for the constants that they share."""

    registers: Sequence[Reg]
    """For scalars."""
    lane_bits: int = 32
    code: list[Instruction] = field(default_factory=list)
    scalars: dict[int, Reg] = field(default_factory=dict)
    vectors: dict[int | Field, Reg] = field(default_factory=dict)
    _tags: Iterator[int] = field(default_factory=count)

    def scalar(self, value: int) -> Reg:
        if value not in self.scalars:
            self.scalars[value] = self.registers[len(self.scalars)]
        return self.scalars[value]

    def vector(self, value: int | Field) -> Reg:
        """With a number in all four words, or with a field's element in every lane. It must not be written."""
        return self.vectors.setdefault(value, Q[len(self.vectors)])

    def new(self, name: str, *operands: Operand) -> Value:
        result = temporary(next(self._tags))
        self.code.append(op(name, result, *operands))
        return result

    def update(self, name: str, target: Operand, *operands: Operand) -> Operand:
        """For an instruction that also reads its result's register."""
        own = self.new("vmov", target) if isinstance(target, Reg) else target
        self.code.append(op(name, own, *operands))
        return own

    def plus(self, value: Operand, amount: int) -> Operand:
        return self.update(f"vadd.i{self.lane_bits}", value, value, self.scalar(amount)) if amount else value

    def saturated(self, value: Operand, encoding: Encoding, shift: int = 0) -> Operand:
        """The codes nearest to `value / 2**shift`, in the low bits of 32-bit lanes."""
        if shift > 16:
            value, shift = self.new("vrshr.s32", value, shift), 0
        for bits in (32, 16)[: 32 // encoding.bits // 2]:
            kind = "u" * (bits == 2 * encoding.bits and not encoding.signed)
            name, shifts = (f"vqrshr{kind}nb", [shift]) if shift and bits == 32 else (f"vqmov{kind}nb", [])
            value = self.update(f"{name}.s{bits}", value, value, *shifts)
        for name, end in clamps(encoding, encoding.bits):
            value = self.update(name, value, value, self.new("vdup.32", self.scalar(end)))
        return value

    def finished(self, value: Operand, encoding: Encoding, shift: int = 0) -> Operand:
        """Likewise, for centred values."""
        if not encoding.zero_point:
            return self.saturated(value, encoding, shift)
        rounded = self.update("vrshr.s32", value, value, shift) if shift else value
        return self.saturated(self.update("vqadd.s32", rounded, rounded, self.scalar(encoding.zero_point)), encoding)

    @property
    def free(self) -> Sequence[Reg]:
        return Q[len(self.vectors) :]

    def taken(self) -> list[Instruction]:
        """The code since the last time."""
        code, self.code = self.code, []
        return code

    def constants(self, spare: Reg) -> Iterator[Instruction]:
        """Sets the registers that hold numbers."""
        for number, register in self.scalars.items():
            yield from constant(register, number)
        for value, register in self.vectors.items():
            if isinstance(value, int):
                yield from (*constant(spare, value), op("vdup.32", register, spare))

    def elements(self, spare: Reg) -> Iterator[Instruction]:
        """Sets the vectors that hold the first element of a field."""
        for value, register in self.vectors.items():
            if isinstance(value, Field):
                load = {"i1": "ldrsb", "u1": "ldrb", "i2": "ldrsh", "u2": "ldrh"}.get(value.dtype.str[1:], "ldr")
                yield from (*added(spare, value.pointer, value.offset), op(load, spare, Mem(spare)))
                yield op(f"vdup.{self.lane_bits}", register, spare)
