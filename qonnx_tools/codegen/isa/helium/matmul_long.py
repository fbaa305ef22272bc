"""The product of a 16-bit tensor and any other, with 64-bit accumulators: 2 rows by 2 columns, read where they lie.

The lanes are halfwords if the centred values fit those, and else words. The loops over tiles and the epilogue are those
of Armv7E-M.

Registers, beside those of `armv7em.matmul_loops`:

    r2, r3   the second row and the second column
    r4-r11   four accumulators, row by row, each with its lower word first
    r12      spare
    lr       the counter of the loop along the depth
    q0, q1   the zero point of each tensor

One vector of words of the first row, by the first column:

    vldrh.s32      q2, [r0], #8
    vsub.i32       q2, q2, q0
    vldrh.s32      q3, [r1], #8
    vsub.i32       q3, q3, q1
    vmlaldava.s32  r4, r5, q2, q3
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.matmul_long import LongMatMul, LongMatMulWriter
from qonnx_tools.codegen.isa.armv7em.matmul_loops import LEFT, RIGHT
from qonnx_tools.codegen.isa.helium.assembler import ISA, Helium, Q, lanes_of, vector_load
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.program import Tensor
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, op, temporary

_ROWS = LEFT, R[2]
_COLUMNS = RIGHT, R[3]
_SPARE = R[12]
_LEFT_ZERO, _RIGHT_ZERO = Q[:2]
_VECTORS = Q[2:6]


@implements(MatMul, ISA)
@dataclass(frozen=True, eq=False)
class VmlaldavMatMul(LongMatMul):
    @classmethod
    def candidates(cls, op: MatMul, core: Core) -> Iterator[Self]:
        # The second row's outputs have no pointer of their own.
        if (op.output.shape[2] + 1) * op.output.dtype.itemsize <= MOST_OFFSET:
            yield from super().candidates(op, core)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_VmlaldavWriter(self.op, self.epilogue).write()]


class _VmlaldavWriter(LongMatMulWriter):
    asm: Helium
    tile = 2, 2

    def __init__(self, matmul: MatMul, epilogue: RequantizeEpilogue) -> None:
        super().__init__(Helium(), matmul, epilogue)
        limits = np.iinfo(np.int16)
        fit_halfwords = all(limits.min <= end <= limits.max for x in matmul.inputs for end in x.encoding.span)
        self._lane_bits = 16 if fit_halfwords else 32
        self._lanes = lanes_of(self._lane_bits)
        for x, zero in ((self.left, _LEFT_ZERO), (self.right, _RIGHT_ZERO)):
            self.asm.set(_SPARE, x.encoding.zero_point)
            self.asm.emit(f"vdup.{self._lane_bits}", zero, _SPARE)

    def compute_tile(self, mr: int, nr: int) -> None:
        asm = self.asm
        for row, column in np.ndindex(mr, nr):
            asm.extend(op("mov", word, 0) for word in self.accumulator(row, column))
        asm.add(_ROWS[1], self.row_bytes, source=LEFT)
        asm.add(_COLUMNS[1], self.column_bytes, source=RIGHT)
        asm.set(_SPARE, self.kc)
        with asm.tail_predicated_loop(_SPARE, self.kc, self._lane_bits):
            asm.extend_scheduled(self._products(mr, nr), _VECTORS)
        self.store_tile(mr, nr)
        passed = round_up(self.kc, self._lanes)  # The last iteration too moves the pointers by a whole vector.
        asm.add(LEFT, -passed * self.left.dtype.itemsize)
        asm.add(RIGHT, nr * self.column_bytes - passed * self.right.dtype.itemsize)

    def _products(self, mr: int, nr: int) -> Iterator[Instruction]:
        for pointer in _ROWS[:mr]:
            yield from self._load_centred(self.left, pointer, _LEFT_ZERO)
        for column, pointer in enumerate(_COLUMNS[:nr]):
            yield from self._load_centred(self.right, pointer, _RIGHT_ZERO)
            for row in range(mr):
                vectors = temporary(_ROWS[row]), temporary(pointer)
                yield op(f"vmlaldava.s{self._lane_bits}", *self.accumulator(row, column), *vectors)

    def _load_centred(self, x: Tensor, pointer: Reg, zero: Reg) -> Iterator[Instruction]:
        """Into the temporary that is named after the pointer."""
        values = temporary(pointer)
        yield op(vector_load(x.dtype, self._lane_bits), values, Mem(pointer, self._lanes * x.dtype.itemsize, "after"))
        if x.encoding.zero_point:
            yield op(f"vsub.i{self._lane_bits}", values, values, zero)
