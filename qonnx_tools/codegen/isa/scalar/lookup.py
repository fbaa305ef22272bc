"""Functions of one value: looked up for 8 bits, and interpolated for 16.

The loops and registers are those of `elementwise_loops`. The second pointer stays at the start of the table.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.packing import has_short_codes, table_by_byte
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Scalar
from qonnx_tools.codegen.isa.scalar.elementwise_loops import ComputeElement, Element, ScalarElementwise
from qonnx_tools.codegen.isa.scalar.epilogue import Clamp
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, rounding_term
from qonnx_tools.program.ops import Affine, Interpolate, Lookup
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Mem, Reg

_BYTE = np.dtype(np.uint8)
_HALFWORD = np.dtype(np.uint16)
_MOST_SPACING = 14
"""A knot of 16 bits, shifted up by this and rounded, still fits a signed register."""


@implements(Affine, ISA)
@implements(Lookup, ISA)
@dataclass(frozen=True, eq=False)
class ScalarLookup(ScalarElementwise[Lookup | Affine]):
    """Codes are loaded as unsigned numbers, which is quicker on Armv6-M, so negative ones come last in the table.

    One element:

        ldrb  value, [first, #n]
        ldrb  value, [table, value]
        strb  value, [y, #n]
    """

    algorithm = "table"

    @classmethod
    def candidates(cls, op: Lookup | Affine, core: Core) -> Iterator[Self]:
        if (isinstance(op, Lookup) or op.is_uniform) and op.inputs[0].encoding.bits == 8:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        x = self.op.inputs[0].encoding
        return [table_by_byte(self.op, length=256 if x.low < 0 else x.high + 1)]

    def prepare(self, asm: Scalar, temporaries: Sequence[Reg]) -> ComputeElement:
        value = temporaries[0]
        entry_bytes = self.op.output.dtype.itemsize

        def compute(element: Element, table: Element) -> Reg:
            element.load(value, _BYTE)
            asm.shift("lsl", value, value, entry_bytes.bit_length() - 1)
            asm.load_indexed(value, table.cursor.register, value, np.dtype(f"u{entry_bytes}"))
            return value

        return compute


@implements(Interpolate, ISA)
@dataclass(frozen=True, eq=False)
class ScalarInterpolate(ScalarElementwise[Interpolate]):
    """The table is `Interpolate.table`.

    One element, once `value` counts from the lowest code. With an index, all but the last line comes twice:

        lsrs  right, value, #spacing
        lsls  right, right, #1
        adds  right, right, table
        ldrh  left, [right]
        ldrh  right, [right, #2]
        ands  value, mask
        subs  right, right, left
        muls  value, right, value
        lsls  left, left, #spacing
        adds  value, value, left
        ...                         a rounding shift, and `Clamp`
    """

    algorithm = "interpolated table"

    @classmethod
    def candidates(cls, op: Interpolate, core: Core) -> Iterator[Self]:
        if has_short_codes(op) and op.spacing <= _MOST_SPACING:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.table]

    def prepare(self, asm: Scalar, temporaries: Sequence[Reg]) -> ComputeElement:
        x = self.op.inputs[0].encoding
        spacing = self.op.spacing
        shift = spacing + self.op.fraction
        value, left, right, spare = temporaries[:4]

        def interpolate(table: Element) -> None:
            # The high bits pick a segment, and so the knots at its ends.
            asm.shift("lsr", right, value, spacing)
            asm.shift("lsl", right, right, 1)
            asm.add(right, right, table.cursor.register)
            asm.load(left, Mem(right), _HALFWORD)
            asm.load(right, Mem(right, 2), _HALFWORD)

            # The low bits say how far along it the value lies.
            asm.bitwise_and(value, value, (1 << spacing) - 1, spare)
            asm.subtract(right, right, left)
            asm.multiply(value, value, right)
            asm.shift("lsl", left, left, spacing)
            asm.add(value, value, left)

        def compute(element: Element, table: Element) -> Reg:
            element.load(value, x.dtype)
            asm.add(value, value, -x.low, spare)
            for _ in range(self.op.stages):
                interpolate(table)
            asm.add(value, value, rounding_term(shift), spare)
            asm.shift("asr", value, value, shift)
            Clamp.of(self.op.output.encoding).emit(asm, value, spare)
            return value

        return compute
