"""Functions of one value: looked up for 8 bits, and interpolated for 16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.packing import table_by_byte
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Scalar
from qonnx_tools.codegen.isa.scalar.elementwise_loops import Element, Elementwise, Operands
from qonnx_tools.codegen.isa.scalar.epilogue import Clamp
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Affine, Interpolate, Lookup
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Mem, Reg

_BYTE, _HALFWORD = np.dtype(np.uint8), np.dtype(np.uint16)


@implements(Affine, ISA)
@implements(Lookup, ISA)
@dataclass(frozen=True, eq=False)
class Table(Elementwise[Lookup | Affine]):
    """Codes are moved as unsigned numbers, which Armv6-M loads faster, so negative ones come last in the table."""

    algorithm = "table"

    @classmethod
    def candidates(cls, op: Lookup | Affine, core: Core) -> Iterator[Self]:
        if (isinstance(op, Lookup) or op.is_uniform) and op.inputs[0].encoding.bits == 8:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        x = self.op.inputs[0].encoding
        return [table_by_byte(self.op, 256 if x.low < 0 else x.high + 1)]

    def element(self, asm: Scalar, free: Sequence[Reg]) -> Element:
        size, value = self.op.output.dtype.itemsize, free[0]

        def one(operands: Operands) -> Reg:
            operands.load(0, value, _BYTE)
            asm.shift("left", value, value, size // 2)
            asm.load_indexed(value, operands.cursors[1].register, value, np.dtype(f"u{size}"))
            return value

        return one


@implements(Interpolate, ISA)
@dataclass(frozen=True, eq=False)
class InterpolatedTable(Elementwise[Interpolate]):
    algorithm = "interpolated table"

    @classmethod
    def candidates(cls, op: Interpolate, core: Core) -> Iterator[Self]:
        if max(op.inputs[0].encoding.bits, op.output.encoding.bits) <= 16 and op.spacing < 15:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.knots.astype(_HALFWORD)]

    def element(self, asm: Scalar, free: Sequence[Reg]) -> Element:
        x, spacing, (value, left, right, spare, _) = self.op.inputs[0].encoding, self.op.spacing, free
        shift = spacing + self.op.fraction

        def one(operands: Operands) -> Reg:
            operands.load(0, value, x.dtype)
            asm.add(value, value, -x.low, spare)
            asm.shift("right", right, value, spacing)
            asm.shift("left", right, right, 1)
            asm.add(right, right, operands.cursors[1].register)
            asm.load(left, Mem(right), _HALFWORD)
            asm.load(right, Mem(right, 2), _HALFWORD)
            asm.combine("and", value, value, (1 << spacing) - 1, spare)
            asm.subtract(right, right, left)
            asm.combine("mul", value, value, right)
            asm.shift("left", left, left, spacing)
            asm.add(value, value, left)
            asm.add(value, value, 1 << shift >> 1, spare)
            asm.shift("signed", value, value, shift)
            Clamp.of(self.op.output.encoding).emit(asm, value, spare)
            return value

        return one
