"""The loops of element-wise microkernels, round the arithmetic for one vector.

Registers:

    r0, r1   the first operand, and the second or the table
    r2       the output
    r3       the call's count
    r4-r11   constants
    r12      spare
    lr       the counter of the loop along a run
    p0       the lanes of a run's last vector
    q0 on    constants, and operands that stay along a run; then temporaries
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.elementwise import ElementwiseKernel, ElementwiseWriter
from qonnx_tools.codegen.isa.helium.assembler import Helium, lanes_of, predicated, vector_load, vector_store
from qonnx_tools.codegen.isa.helium.elementwise_builder import InputArray, VectorBuilder
from qonnx_tools.codegen.kernel import OpType
from qonnx_tools.targets.instructions import Instruction, Mem, Operand

FIRST, SECOND, _Y, _COUNT = R[:4]
_POINTERS = FIRST, SECOND, _Y
_CONSTANTS = R[4:12]
_SPARE = R[12]
_VECTORS_IN_LOOP = 4


@dataclass(frozen=True, eq=False)
class VectorElementwise(ElementwiseKernel[OpType]):
    @property
    def lane_bits(self) -> int:
        return 32

    @property
    def arrays(self) -> Sequence[InputArray]:
        """What `compute` is given a vector of."""
        return [InputArray(pointer, x.dtype) for pointer, x in zip((FIRST, SECOND), self.op.inputs, strict=False)]

    @abstractmethod
    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        """From a vector of each array to one of the output's codes."""

    def writer(self) -> ElementwiseWriter:
        return _Writer(self)


class _Writer(ElementwiseWriter):
    asm: Helium

    def __init__(self, kernel: VectorElementwise[Any]) -> None:
        run = kernel.levels[0]
        self._kernel = kernel
        self._lanes = lanes_of(kernel.lane_bits)
        self._steps = dict(zip(_POINTERS, run.steps, strict=True))
        self._builder = VectorBuilder(_CONSTANTS, kernel.lane_bits)
        self.chunk = _VECTORS_IN_LOOP * self._lanes
        # The code comes first, since it decides which constants there are to set.
        self._code = {elements: self._straight(elements) for elements in (self.chunk, run.count % self.chunk)}

        self.asm = Helium()
        self.asm.reserve(*_POINTERS, _COUNT)
        self._builder.set_constants(self.asm, _SPARE)
        if tail := run.count % self._lanes:
            self.asm.set_tail_predicate(tail, kernel.lane_bits, _SPARE)

    def over_runs(self) -> AbstractContextManager[None]:
        return self.asm.count_down(_COUNT)

    def over_chunks(self, trips: int | None) -> AbstractContextManager[None]:
        if trips is None:
            return self.asm.low_overhead_loop(_COUNT, trips=1, is_counted=True)
        return self.asm.low_overhead_repeat(trips)

    def start_run(self) -> None:
        self._builder.load_broadcasts(self.asm, _SPARE)

    def compute(self, elements: int, moves: Sequence[int] | None) -> None:
        pointer_moves = None if moves is None else dict(zip(_POINTERS, moves, strict=True))
        self.asm.extend_scheduled(self._code[elements], self._builder.free_vectors, pointer_moves)

    def _straight(self, elements: int) -> list[Instruction]:
        code = []
        for first in range(0, elements, self._lanes):
            lines = self._one_vector(first)
            if first + self._lanes > elements:
                # Gathers too, since the zero in a lane that is left out may be no code, and so lie outside a table.
                lines = [predicated(line) if line.name.startswith(("vld", "vst")) else line for line in lines]
            code += lines
        return code

    def _one_vector(self, first: int) -> list[Instruction]:
        """From element number `first` on."""
        kernel = self._kernel
        values = [self._vector_of(array, first) for array in kernel.arrays]
        codes = kernel.compute(self._builder, *values)
        store = vector_store(kernel.op.output.encoding.bits, kernel.lane_bits)
        self._builder.emit(store, codes, Mem(_Y, first * self._steps[_Y]))
        return self._builder.take_code()

    def _vector_of(self, array: InputArray, first: int) -> Operand:
        step = self._steps[array.pointer]
        if not step:
            return self._builder.broadcast(array)
        load = vector_load(array.dtype, self._kernel.lane_bits)
        return self._builder.new(load, Mem(array.pointer, array.offset + first * step))
