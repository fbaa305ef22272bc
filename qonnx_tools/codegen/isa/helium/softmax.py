"""Softmax of 8-bit rows, where 32 bits are enough throughout.

Each row takes three tail-predicated loops: for its maximum, for the sum of the exponentials, and for the outputs.
The table has a uint16 exponential for each distance below the maximum.

Registers:

    r0, r1   the input and the output
    r2       the table
    r3       rows left
    r4       the sum, and then its reciprocal
    r5       the input in the first two loops; spare
    r6       the maximum
    r7       the length of a row
    r8-r11   constants
    q0-q3    temporaries

The second loop, for uint8:

    vldrb.u16   q0, [r5], #8
    vsub.i16    q1, q0, r6
    vmul.i16    q2, q1, r8      by -2, which gives offsets in the table
    vldrh.u16   q3, [r2, q2]
    vaddva.u16  r4, q3
    letp        lr, 3b
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.isa.helium.assembler import ISA, WORD_LANES, Helium, lanes_of, vector_load, vector_store
from qonnx_tools.codegen.isa.helium.elementwise_builder import VectorBuilder
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.fixedpoint import Array, round_up
from qonnx_tools.program.ops import Softmax
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg

_PARAMETERS = ("const void *x", "void *y", "const void *table", "int32_t rows")
X, Y, TABLE, _ROWS = R[:4]
SUM = _RECIPROCAL = R[4]
CURSOR = R[5]
MAXIMUM = R[6]
LENGTH = R[7]
_CONSTANTS = R[8:12]
_TEMPORARIES = 4
"""More would have to be saved on the stack."""
_ENTRY_BYTES = 2


def is_narrow(op: Softmax) -> bool:
    fits_words = op.exponentials.bits < 16 and op.numerator < 1 << 31 and op.shift < 32
    return fits_words and op.inputs[0].encoding.bits == op.output.encoding.bits == 8


@implements(Softmax, ISA)
@dataclass(frozen=True, eq=False)
class RowSoftmax(Tuned[Softmax]):
    algorithm = "softmax"

    @classmethod
    def candidates(cls, op: Softmax, core: Core) -> Iterator[Self]:
        if is_narrow(op):
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.exponentials.fine.astype(np.uint16)]

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_NarrowLoops(self.op).routine()]

    @property
    def work(self) -> Work:
        return self.routines[0].work(self.op.output.shape[0])

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        table = unit.constant("exponentials", self.tables[0])
        rows = self.op.output.shape[0]
        return f"{self.routines[0].add_to(unit)}({call.inputs[0]}, {call.output}, {table}, {rows});"


class RowLoops(Helium):
    """The loops along a row that both softmax kernels have."""

    def __init__(self, op: Softmax) -> None:
        super().__init__()
        self._op = op
        self._x = op.inputs[0].encoding
        self._length = op.output.shape[1]
        self._builder = VectorBuilder(_CONSTANTS)

    def _along_row(self, body: list[Instruction], lane_bits: int) -> None:
        with self.tail_predicated_loop(LENGTH, self._length, lane_bits):
            self.extend_scheduled(body, self._builder.free_vectors[:_TEMPORARIES])

    def _maximum_body(self) -> list[Instruction]:
        bits = self._x.bits
        codes = self._next_codes(CURSOR, lane_bits=bits)
        self._builder.emit(f"vmaxv.s{bits}" if self._x.signed else f"vmaxv.u{bits}", MAXIMUM, codes)
        return self._builder.take_code()

    def _next_codes(self, pointer: Reg, lane_bits: int) -> Operand:
        address = Mem(pointer, lanes_of(lane_bits) * self._x.dtype.itemsize, "after")
        return self._builder.new(vector_load(self._x.dtype, lane_bits), address)

    def _find_maximum_and_sum(self, sum_body: list[Instruction], lane_bits: int) -> None:
        self.set(MAXIMUM, self._x.low)
        self.set(SUM, 0)
        self.emit("mov", CURSOR, X)
        self._along_row(self._maximum_body(), self._x.bits)
        self.emit("mov", CURSOR, X)
        self._along_row(sum_body, lane_bits)


class _NarrowLoops(RowLoops):
    def routine(self) -> Routine:
        # The bodies come first, since they decide which constants there are to set.
        sum_body = self._sum_body()
        output_body = self._output_body()
        self.reserve(X, Y, TABLE, _ROWS, MAXIMUM, LENGTH)
        self._builder.set_constants(self, spare=CURSOR)
        self.set(LENGTH, self._length)

        with self.count_down(_ROWS):
            self._find_maximum_and_sum(sum_body, lane_bits=16)
            self.set(CURSOR, self._op.numerator)
            self.emit("udiv", _RECIPROCAL, CURSOR, SUM)
            self._along_row(output_body, lane_bits=32)
            # That loop's last iteration moved the pointers by a whole vector.
            overshoot = round_up(self._length, WORD_LANES) - self._length
            self.add(X, -overshoot)
            self.add(Y, -overshoot)
        return self.finish("softmax", _PARAMETERS)

    def _sum_body(self) -> list[Instruction]:
        exponentials = self._next_exponentials(CURSOR, lane_bits=16)
        self._builder.emit("vaddva.u16", SUM, exponentials)
        return self._builder.take_code()

    def _output_body(self) -> list[Instruction]:
        builder = self._builder
        exponentials = self._next_exponentials(X, lane_bits=32)
        shares = builder.new("vmul.i32", exponentials, _RECIPROCAL)
        codes = builder.encode(shares, self._op.output.encoding, self._op.shift)
        builder.emit(vector_store(8, 32), codes, Mem(Y, WORD_LANES, "after"))
        return builder.take_code()

    def _next_exponentials(self, pointer: Reg, lane_bits: int) -> Operand:
        builder = self._builder
        differences = builder.new(f"vsub.i{lane_bits}", self._next_codes(pointer, lane_bits), MAXIMUM)
        offsets = builder.new(f"vmul.i{lane_bits}", differences, builder.scalar(-_ENTRY_BYTES))
        return builder.new(f"vldrh.u{lane_bits}", Mem(TABLE), offsets)
