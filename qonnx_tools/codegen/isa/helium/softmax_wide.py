"""Softmax with 16-bit codes or long rows, where the reciprocal of a row's sum needs 64 bits.

For each row, one routine finds the maximum and the sum, C divides, and a second routine writes the outputs. They pass
three words: the maximum, and the two halves of the sum and then of the reciprocal.

The table has a uint32 exponential for each low byte of a distance below the maximum, and then one for each high byte.
They are shifted left so that the rounded high word of their product is the exponential of the distance.

Registers are those of `softmax`, but for:

    r3      the three words of the row
    r4      the sum's lower half; in the second routine, the reciprocal's upper half
    r11     the sum's upper half
    r12     the second part of the table
    q0, q1  a mask, and the reciprocal's lower half

The end of the loop over the outputs:

    vrmulh.u32  power, fine, coarse
    vmulh.u32   share, power, q1
    vmla.s32    share, power, r4      the high word of the product with the whole reciprocal
    vrshr.s32   share, share, #13
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.packing import has_short_codes, words
from qonnx_tools.codegen.emit.unit import TranslationUnit, c_type, render
from qonnx_tools.codegen.isa.helium.assembler import ISA, WORD_LANES, vector_store
from qonnx_tools.codegen.isa.helium.elementwise_builder import InputArray
from qonnx_tools.codegen.isa.helium.softmax import CURSOR, LENGTH, MAXIMUM, SUM, TABLE, RowLoops, X, Y, is_narrow
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Softmax
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Mem, Operand, Reg

_PARAMETERS = ("const void *x", "void *y", "const void *table", "uint32_t *row")
_ROW = R[3]
_UPPER_HALF = R[4]
_SUM_UPPER_HALF = R[11]
_COARSE = R[12]

_PRODUCT_BITS = 61
"""The reciprocal is shifted left until its products have so many, and the lower word holds no bit of the result."""
_EACH_ROW = Work(long_divisions=1, operations=10, loads=1, stores=2, jumps=1)

_DRIVER = """
    void NAME(const {{x_type}} *x, {{y_type}} *y, const uint32_t *table, int32_t rows) {
        for (; rows--; x += {{length}}, y += {{length}}) {
            uint32_t row[3] = {0};
            {{sum}}(x, y, table, row);
            const uint64_t reciprocal = (uint64_t){{numerator}} / ((uint64_t)row[2] << 32 | row[1]) << {{headroom}};
            row[1] = (uint32_t)reciprocal;
            row[2] = (uint32_t)(reciprocal >> 32);
            {{outputs}}(x, y, table, row);
        }
    }
"""


def _headroom(op: Softmax) -> int:
    return max(_PRODUCT_BITS - op.numerator.bit_length(), 0)


def _high_word_shift(op: Softmax) -> int:
    return op.shift + _headroom(op) - 32


def _has_two_tables(op: Softmax) -> bool:
    return len(op.exponentials.coarse) > 1


@implements(Softmax, ISA)
@dataclass(frozen=True, eq=False)
class WideSoftmax(Tuned[Softmax]):
    algorithm = "softmax"
    variant = "64-bit reciprocal"
    driver_bytes = 110
    driver_stack = 96

    @classmethod
    def candidates(cls, op: Softmax, core: Core) -> Iterator[Self]:
        if has_short_codes(op) and not is_narrow(op) and 0 < _high_word_shift(op) <= 32:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        exponentials = self.op.exponentials
        if not _has_two_tables(self.op):
            return [words([exponentials.fine])]
        # Together they make the product 2**32 times the exponential, and neither passes 2**31.
        return [words([exponentials.fine << (31 - exponentials.bits), exponentials.coarse << 1])]

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_WideLoops(self.op).sum_routine(), _WideLoops(self.op).output_routine()]

    @property
    def work(self) -> Work:
        return self.op.output.shape[0] * (_EACH_ROW + Work.total(routine.work() for routine in self.routines))

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        op = self.op
        rows, length = op.output.shape
        text = render(
            _DRIVER,
            x_type=c_type(op.inputs[0].dtype),
            y_type=c_type(op.output.dtype),
            length=length,
            numerator=op.numerator,
            headroom=_headroom(op),
            sum=self.routines[0].add_to(unit),
            outputs=self.routines[1].add_to(unit),
        )
        table = unit.constant("exponentials", self.tables[0])
        return f"{unit.function(self.hint, text)}({call.inputs[0]}, {call.output}, {table}, {rows});"


class _WideLoops(RowLoops):
    def sum_routine(self) -> Routine:
        self._builder.emit("vaddlva.u32", SUM, _SUM_UPPER_HALF, self._next_exponentials(CURSOR))
        body = self._builder.take_code()
        self._start()
        self.set(_SUM_UPPER_HALF, 0)
        self._find_maximum_and_sum(body, lane_bits=32)
        self.emit("strd", MAXIMUM, SUM, Mem(_ROW))
        self.emit("str", _SUM_UPPER_HALF, Mem(_ROW, 8))
        return self.finish("softmax_sum", _PARAMETERS)

    def output_routine(self) -> Routine:
        builder = self._builder
        y = self._op.output.encoding
        powers = self._next_exponentials(X)
        shares = builder.new("vmulh.u32", powers, builder.broadcast(InputArray(_ROW, np.dtype(np.uint32), 4)))
        builder.update("vmla.s32", shares, powers, _UPPER_HALF)
        codes = builder.encode(shares, y, _high_word_shift(self._op))
        builder.emit(vector_store(y.bits, 32), codes, Mem(Y, WORD_LANES * y.dtype.itemsize, "after"))
        body = builder.take_code()
        self._start()
        builder.load_broadcasts(self, spare=CURSOR)
        self.emit("ldr", MAXIMUM, Mem(_ROW))
        self.emit("ldr", _UPPER_HALF, Mem(_ROW, 8))
        self._along_row(body, lane_bits=32)
        return self.finish("softmax_outputs", _PARAMETERS)

    def _start(self) -> None:
        """Call it when the body is written, which decides the constants that there are to set."""
        self._builder.set_constants(self, spare=CURSOR)
        self.set(LENGTH, self._length)
        if _has_two_tables(self._op):
            self.add(_COARSE, 4 * len(self._op.exponentials.fine), source=TABLE)

    def _next_exponentials(self, pointer: Reg) -> Operand:
        builder = self._builder
        differences = builder.new("vsub.i32", self._next_codes(pointer, lane_bits=32), MAXIMUM)
        offsets = builder.update("vmul.i32", differences, differences, builder.scalar(-4))
        if not _has_two_tables(self._op):
            return builder.new("vldrw.u32", Mem(TABLE), offsets)
        high_byte = builder.new("vshr.u32", offsets, 8)
        coarse = builder.new("vldrw.u32", Mem(_COARSE), builder.update("vbic.i32", high_byte, 3))
        fine = builder.new(
            "vldrw.u32", Mem(TABLE), builder.update("vand", offsets, offsets, builder.broadcast(4 * 0xFF))
        )
        return builder.update("vrmulh.u32", fine, fine, coarse)
