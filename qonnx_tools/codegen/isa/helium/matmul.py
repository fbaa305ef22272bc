"""The product of two computed matrices, by the GEMM microkernel.

The right matrix is packed in scratch as if it were a layer's weights, and the left one goes through im2col. Both are
centred into 16-bit lanes on the way. The scratch holds `ChunkedWeights` with no multipliers, and then the patches:

    for each two columns:  int32 bias[2], and for each step int16 weights[2][8]

It is cleared once. The biases, and the weights beyond the depth, stay zero.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.blocks import Im2colBlocks
from qonnx_tools.codegen.drivers.copy import Stride
from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, ISA, VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.copy_loops import CopyRun, Offsets, copy_routine, fill_routine
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.im2col import im2col_patches, im2col_routine
from qonnx_tools.codegen.isa.helium.microkernels import Layout, VmladavMicrokernel
from qonnx_tools.codegen.isa.helium.packing import ChunkedWeights, Panel
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.fixedpoint import divide_up, round_up
from qonnx_tools.program import Tensor
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Core, Work

_STARTING = Work(operations=30)

_DRIVER = """
    void NAME(const uint8_t *left, const uint8_t *right, uint8_t *y, uint8_t *table, int32_t items) {
        {{clear}}(table);
        for (; items--; left += {{left_step}}, right += {{right_step}}, y += {{y_step}}) {
    % for statement in statements
            {{statement}}
    % endfor
        }
    }
"""


class _PackCall(NamedTuple):
    """Copies some steps of one column into each of so many panels."""

    routine: Routine
    start: Offsets
    panels: int


@implements(MatMul, ISA)
@dataclass(frozen=True, eq=False)
class TensorMatMul(Tuned[MatMul]):
    weights: ChunkedWeights
    blocks: Im2colBlocks

    algorithm = "matmul"
    driver_bytes = 140
    driver_stack = 40

    @classmethod
    def candidates(cls, op: MatMul, core: Core) -> Iterator[Self]:
        fits_halfwords = all(x.encoding.bits <= 16 and x.encoding.reach < 1 << 15 for x in op.inputs)
        epilogue = RequantizeEpilogue.of(op.multipliers, np.array([op.bound]), op.output.encoding)
        if not (fits_halfwords and epilogue and op.multipliers.values.size == 1):
            return
        left = op.inputs[0]
        _, rows, depth = left.shape
        columns = op.output.shape[2]
        # With a depth of whole vectors, no step overlaps another, so packing is a plain copy.
        panel = Panel(nr=2, kc=round_up(depth, HALFWORD_LANES), lane_bits=16, weight_bits=16)
        weights = ChunkedWeights(panel, columns, has_multipliers=False)
        layout = Layout(weights, epilogue, shared_multiplier=epilogue.constants(op.multipliers).item())

        row_bytes = depth * left.dtype.itemsize
        alignment = math.gcd(alignment_of(left), row_bytes)
        source = PatchSource(dtype=left.dtype, length=depth, pixel_step=row_bytes, alignment=alignment)
        im2col = im2col_routine(source, panel, addend=-left.encoding.zero_point)
        out_bytes = columns * op.output.dtype.itemsize
        for microkernel in VmladavMicrokernel.variants(layout, im2col_patches(panel), out_bytes):
            yield cls(op, core, weights, Im2colBlocks(microkernel, im2col, row_bytes, rows))

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [self._clear, *(pack.routine for pack in self._pack_calls), *self.blocks.routines]

    @property
    def scratch(self) -> int:
        return self._weight_bytes + self.blocks.scratch

    @property
    def work(self) -> Work:
        packing = Work.total(pack.routine.work(pack.panels) for pack in self._pack_calls)
        return _STARTING + self._clear.work() + self.op.output.shape[0] * (packing + self.blocks.work)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        statements = [
            f"{pack.routine.add_to(unit)}(right + {pack.start.source}, table + {pack.start.result}, {pack.panels});"
            for pack in self._pack_calls
        ]
        statements += self.blocks.statements(unit, "left", "y", "table", f"table + {self._weight_bytes}")
        left, right = self.op.inputs
        text = render(
            _DRIVER,
            clear=self._clear.add_to(unit),
            left_step=_item_step(left),
            right_step=_item_step(right),
            y_step=_item_step(self.op.output),
            statements=statements,
        )
        pointers = f"(const void *){call.inputs[0]}, (const void *){call.inputs[1]}, (void *){call.output}"
        return f"{unit.function(self.hint, text)}({pointers}, {call.scratch}, {self.op.output.shape[0]});"

    @property
    def _weight_bytes(self) -> int:
        return round_up(self.weights.nbytes, VECTOR_BYTES)

    @property
    def _clear(self) -> Routine:
        return fill_routine(code=0, bits=8, size=self._weight_bytes)

    @cached_property
    def _pack_calls(self) -> list[_PackCall]:
        depth = self.op.inputs[1].shape[2]
        whole_steps, rest = divmod(depth, HALFWORD_LANES)
        calls = []
        if whole_steps:
            calls += self._pack_steps(range(whole_steps), taps=HALFWORD_LANES)
        if rest:
            calls += self._pack_steps(range(whole_steps, whole_steps + 1), taps=rest)
        return calls

    def _pack_steps(self, steps: range, taps: int) -> list[_PackCall]:
        """One call for the first column of every panel, and one for the second. Each step has so many taps."""
        right = self.op.inputs[1]
        panel = self.weights.panel
        _, columns, depth = right.shape
        column_bytes = depth * right.dtype.itemsize
        run = CopyRun(
            length=taps,
            dtype=right.dtype,
            lane_bits=panel.lane_bits,
            alignment=math.gcd(alignment_of(right), column_bytes),
            addend=-right.encoding.zero_point,
        )
        over_steps = Stride(len(steps), run.loaded_bytes, panel.step_bytes)
        routine = copy_routine("pack", run, Offsets(panel.nr * column_bytes, panel.nbytes), (over_steps,))
        calls = []
        for column in range(min(columns, panel.nr)):
            first_step = Offsets(column * column_bytes, panel.bias_bytes + column * VECTOR_BYTES)
            panels = divide_up(columns - column, panel.nr)
            calls.append(_PackCall(routine, first_step.after(steps.start, over_steps), panels))
        return calls


def _item_step(tensor: Tensor) -> int:
    """The bytes from one matrix to the next. A single one is broadcast."""
    items = tensor.shape[0]
    return tensor.nbytes // items if items > 1 else 0
