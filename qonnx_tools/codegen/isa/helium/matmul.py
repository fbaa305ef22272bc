"""The product of two computed matrices: the right one is laid out in scratch as if it were a layer's weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.blocks import Im2colBlocks
from qonnx_tools.codegen.drivers.copy import Stride
from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.isa.helium.assembler import ISA, VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.copy_loops import Run, filling, move
from qonnx_tools.codegen.isa.helium.epilogue import LANES, RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.im2col import gather, gathered
from qonnx_tools.codegen.isa.helium.microkernels import Layout, VmladavMicrokernel
from qonnx_tools.codegen.isa.helium.packing import Filters
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Core, Work

_BIAS_BYTES = 8
_DRIVER = """
    void NAME(const uint8_t *left, const uint8_t *right, uint8_t *y, uint8_t *table, int32_t items) {
        {{clear}}(table);
        for (; items--; left += {{steps[0]}}, right += {{steps[1]}}, y += {{steps[2]}}) {
    % for line in lines
            {{line}}
    % endfor
        }
    }
"""


@implements(MatMul, ISA)
@dataclass(frozen=True, eq=False)
class TensorMatMul(Tuned[MatMul]):
    """Both sides are centred into 16-bit lanes. The biases, and the weights beyond the depth, stay zero."""

    filters: Filters
    blocks: Im2colBlocks

    algorithm = "matmul"
    driver_bytes = 140
    driver_stack = 40

    @classmethod
    def candidates(cls, op: MatMul, core: Core) -> Iterator[Self]:
        left, y = op.inputs[0], op.output.encoding
        (_, rows, depth), columns = left.shape, op.output.shape[2]
        fits = all(x.encoding.bits <= 16 and x.encoding.reach < 1 << 15 for x in op.inputs)
        output = RequantizeEpilogue.of(op.multipliers, np.array([op.bound]), y)
        if not (fits and output and op.multipliers.values.size == 1):
            return
        filters = Filters(round_up(depth, LANES), columns, 16, 16, 2, False, output.constants(op.multipliers).item())
        step = depth * left.dtype.itemsize
        source = PatchSource(
            dtype=left.dtype, length=depth, pixel_step=step, alignment=math.gcd(alignment_of(left), step)
        )
        im2col = gather(source, filters, -left.encoding.zero_point)
        for microkernel in VmladavMicrokernel.variants(
            Layout(filters, output), gathered(filters), columns * y.dtype.itemsize
        ):
            yield cls(op, core, filters, Im2colBlocks(microkernel, im2col, step, rows))

    @cached_property
    def routines(self) -> Sequence[Routine]:
        packers = (routine for routine, *_ in self._packing)
        return [filling(0, 8, self._table_bytes), *packers, *self.blocks.routines]

    @property
    def scratch(self) -> int:
        return self._table_bytes + self.blocks.scratch

    @property
    def work(self) -> Work:
        packing = Work.total(routine.work(count) for routine, _, _, count in self._packing)
        return Work(operations=30) + self.routines[0].work() + self.op.output.shape[0] * (packing + self.blocks.work)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        tensors = *self.op.inputs, self.op.output
        lines = [f"{each.add_to(unit)}(right + {at}, table + {to}, {count});" for each, at, to, count in self._packing]
        lines += self.blocks.statements(unit, "left", "y", "table", f"table + {self._table_bytes}")
        steps = [x.nbytes // x.shape[0] * (x.shape[0] > 1) for x in tensors]
        text = render(_DRIVER, clear=self.routines[0].add_to(unit), steps=steps, lines=lines)
        pointers = f"(const void *){call.inputs[0]}, (const void *){call.inputs[1]}, (void *){call.output}"
        return f"{unit.function('multiply_tensors', text)}({pointers}, {call.scratch}, {self.op.output.shape[0]});"

    @property
    def _pass_bytes(self) -> int:
        filters = self.filters
        return _BIAS_BYTES + len(filters.starts) * filters.step_bytes

    @property
    def _table_bytes(self) -> int:
        return round_up((self.op.output.shape[2] + 1) // 2 * self._pass_bytes, VECTOR_BYTES)

    @cached_property
    def _packing(self) -> list[tuple[Routine, int, int, int]]:
        """For the even and the odd columns, and for their whole vectors and the rest: a copy, its offsets and count."""
        right = self.op.inputs[1]
        (_, columns, depth), x = right.shape, right.encoding
        line, vector = depth * x.dtype.itemsize, LANES * x.dtype.itemsize
        (whole, rest), copies = divmod(depth, LANES), []
        for first, vectors, length in ((0, whole, LANES), (whole, int(rest > 0), rest)):
            if vectors:
                run = Run(length, x.dtype, 16, math.gcd(alignment_of(right), line), -x.zero_point)
                routine = move("pack", run, (2 * line, self._pass_bytes), (Stride(vectors, vector, 2 * VECTOR_BYTES),))
                for odd in range(min(columns, 2)):
                    to = _BIAS_BYTES + (2 * first + odd) * VECTOR_BYTES
                    copies.append((routine, odd * line + first * vector, to, (columns + 1 - odd) // 2))
        return copies
