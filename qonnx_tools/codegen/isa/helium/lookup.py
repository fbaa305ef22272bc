"""Functions of one value: looked up for 8 bits, and interpolated for 16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.packing import table_by_byte
from qonnx_tools.codegen.isa.helium.assembler import ISA
from qonnx_tools.codegen.isa.helium.elementwise import is_narrow
from qonnx_tools.codegen.isa.helium.elementwise_loops import FIRST, SECOND, VectorStream
from qonnx_tools.codegen.isa.helium.formula import Field, Formula
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Interpolate, Lookup
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Mem, Operand


@implements(Lookup, ISA)
@dataclass(frozen=True, eq=False)
class Table(VectorStream[Lookup]):
    algorithm = "table"

    @classmethod
    def candidates(cls, op: Lookup, core: Core) -> Iterator[Self]:
        if is_narrow(op):
            yield cls(op, core)

    @property
    def lane_bits(self) -> int:
        return self.op.output.encoding.bits

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [table_by_byte(self.op)]

    @property
    def fields(self) -> Sequence[Field]:
        return [Field(FIRST, np.dtype(np.uint8))]

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        if self.lane_bits == 8:
            return formula.new("vldrb.u8", Mem(SECOND), values[0])
        return formula.new("vldrh.u16", Mem(SECOND), formula.new("vshl.i16", values[0], 1))


@implements(Interpolate, ISA)
@dataclass(frozen=True, eq=False)
class InterpolatedTable(VectorStream[Interpolate]):
    algorithm = "interpolated table"

    @classmethod
    def candidates(cls, op: Interpolate, core: Core) -> Iterator[Self]:
        if is_narrow(op) and 0 < op.spacing < 15:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.knots.astype(np.uint16)]

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        op, y = self.op, self.op.output.encoding
        place = formula.plus(values[0], -op.inputs[0].encoding.low)
        offset = formula.new("vshr.u32", place, op.spacing)
        formula.update("vshl.i32", offset, offset, 1)
        left = formula.new("vldrh.u32", Mem(SECOND), offset)
        rise = formula.new("vldrh.u32", Mem(SECOND), formula.plus(offset, 2))
        within = formula.update("vand", place, place, formula.vector((1 << op.spacing) - 1))
        formula.update("vsub.i32", rise, rise, left)
        formula.update("vmul.i32", rise, rise, within)
        formula.update("vmla.s32", rise, left, formula.scalar(1 << op.spacing))
        return formula.saturated(formula.plus(formula.new("vrshr.s32", rise, op.spacing + op.fraction), y.low), y)
