"""Functions of one value, by gather loads from a table at r1. `elementwise_loops` has the other registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.packing import has_short_codes, table_by_byte
from qonnx_tools.codegen.isa.helium.assembler import ISA
from qonnx_tools.codegen.isa.helium.elementwise_builder import InputArray, VectorBuilder
from qonnx_tools.codegen.isa.helium.elementwise_loops import FIRST, SECOND, VectorElementwise
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Interpolate, Lookup
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Mem, Operand

_TABLE = Mem(SECOND)
_KNOT_BYTES = 2
_MOST_SPACING = 14
"""Then a 16-bit knot, shifted by it, stays well within an int32."""


@implements(Lookup, ISA)
@dataclass(frozen=True, eq=False)
class Table(VectorElementwise[Lookup]):
    """For 8-bit inputs. The table has the output's code for each byte.

    One vector of 16-bit outputs:

        vldrb.u16  x, [r0]
        vshl.i16   offsets, x, #1
        vldrh.u16  y, [r1, offsets]
        vstrh.16   y, [r2]
    """

    algorithm = "table"

    @classmethod
    def candidates(cls, op: Lookup, core: Core) -> Iterator[Self]:
        if has_short_codes(op):
            yield cls(op, core)

    @property
    def lane_bits(self) -> int:
        return self.op.output.encoding.bits

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [table_by_byte(self.op)]

    @property
    def arrays(self) -> Sequence[InputArray]:
        return [InputArray(FIRST, np.dtype(np.uint8))]

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        (index,) = values
        if self.lane_bits == 8:
            return builder.new("vldrb.u8", _TABLE, index)
        offsets = builder.new("vshl.i16", index, 1)
        return builder.new("vldrh.u16", _TABLE, offsets)


@implements(Interpolate, ISA)
@dataclass(frozen=True, eq=False)
class InterpolatedTable(VectorElementwise[Interpolate]):
    """For 16-bit inputs. The table is `Interpolate.table`, and each vector gathers the entries on both sides."""

    algorithm = "interpolated table"

    @classmethod
    def candidates(cls, op: Interpolate, core: Core) -> Iterator[Self]:
        if has_short_codes(op) and 0 < op.spacing <= _MOST_SPACING:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.table]

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        y = op.output.encoding
        value = builder.add_constant(values[0], -op.inputs[0].encoding.low)
        for _ in range(op.stages):
            value = self._interpolated(builder, value)
        above_low = builder.new("vrshr.s32", value, op.spacing + op.fraction)
        return builder.saturate(builder.add_constant(above_low, y.low), y)

    def _interpolated(self, builder: VectorBuilder, position: Operand) -> Operand:
        segment_length = 1 << self.op.spacing
        segment = builder.new("vshr.u32", position, self.op.spacing)
        offsets = builder.update("vshl.i32", segment, segment, 1)
        left = builder.new("vldrh.u32", _TABLE, offsets)
        offsets = builder.add_constant(offsets, _KNOT_BYTES)
        right = builder.new("vldrh.u32", _TABLE, offsets)

        # level = (right - left) * within + left * segment_length
        within = builder.update("vand", position, position, builder.broadcast(segment_length - 1))
        rise = builder.update("vsub.i32", right, right, left)
        level = builder.update("vmul.i32", rise, rise, within)
        return builder.update("vmla.s32", level, left, builder.scalar(segment_length))
