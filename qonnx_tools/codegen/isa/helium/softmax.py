"""Softmax of 8-bit rows, where 32 bits are enough throughout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.isa.helium.assembler import ISA, Helium, load_of, store_of
from qonnx_tools.codegen.isa.helium.formula import Formula
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Softmax
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Mem, Operand, Reg, op

_X, _Y, _TABLE, _ROWS, _TOTAL, _CURSOR, _TOP, _LENGTH = R[:8]


@implements(Softmax, ISA)
@dataclass(frozen=True, eq=False)
class RowSoftmax(Tuned[Softmax]):
    algorithm = "softmax"

    @classmethod
    def candidates(cls, op: Softmax, core: Core) -> Iterator[Self]:
        is_narrow = op.exponentials.bits < 16 and op.numerator < 1 << 31 and op.shift < 32
        if is_narrow and op.inputs[0].encoding.bits == op.output.encoding.bits == 8:
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.exponentials.fine.astype(np.uint16)]

    @cached_property
    def routines(self) -> Sequence[Routine]:
        asm, formula, x, length = Helium(), Formula(R[8:12]), self.op.inputs[0].encoding, self.op.output.shape[1]
        formula.code.append(op(f"vmaxv.{'s' if x.signed else 'u'}8", _TOP, self._load(formula, _CURSOR, 8)))
        greatest = formula.taken()
        formula.code.append(op("vaddva.u16", _TOTAL, self._power(formula, _CURSOR, 16)))
        summing = formula.taken()
        share = formula.new("vmul.i32", self._power(formula, _X, 32), _TOTAL)
        codes = formula.finished(share, self.op.output.encoding, self.op.shift)
        formula.code.append(op(store_of(8, 32), codes, Mem(_Y, 4, "after")))
        asm.extend(formula.constants(_TOP))
        asm.set(_LENGTH, length)
        with asm.count_down(_ROWS):
            asm.set(_TOP, x.low)
            asm.set(_TOTAL, 0)
            for code, lane_bits in ((greatest, 8), (summing, 16)):
                asm.emit("mov", _CURSOR, _X)
                with asm.over_lanes(_LENGTH, length, lane_bits):
                    asm.block(code, formula.free[:4])
            asm.set(_CURSOR, self.op.numerator)
            asm.emit("udiv", _TOTAL, _CURSOR, _TOTAL)
            with asm.over_lanes(_LENGTH, length, 32):
                asm.block(formula.code, formula.free[:4])
            for pointer in (_X, _Y):
                asm.add(pointer, -(-length % 4))
        return [asm.finish("softmax", ("const void *x", "void *y", "const void *table", "int32_t rows"))]

    def _load(self, formula: Formula, pointer: Reg, lane_bits: int) -> Operand:
        load = load_of(self.op.inputs[0].dtype, lane_bits)
        return formula.new(load, Mem(pointer, 128 // lane_bits, "after"))

    def _power(self, formula: Formula, pointer: Reg, lane_bits: int) -> Operand:
        below = formula.new(f"vsub.i{lane_bits}", self._load(formula, pointer, lane_bits), _TOP)
        offsets = formula.new(f"vmul.i{lane_bits}", below, formula.scalar(-2))
        return formula.new(f"vldrh.u{lane_bits}", Mem(_TABLE), offsets)

    @property
    def work(self) -> Work:
        return self.routines[0].work(self.op.output.shape[0])

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        table, rows = unit.constant("exponentials", self.tables[0]), self.op.output.shape[0]
        return f"{self.routines[0].add_to(unit)}({call.inputs[0]}, {call.output}, {table}, {rows});"
