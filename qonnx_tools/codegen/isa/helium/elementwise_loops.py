"""The loops of element-wise ops, round a formula for one vector."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.elementwise import ElementwiseKernel, ElementwiseWriter
from qonnx_tools.codegen.isa.helium.assembler import Helium, load_of, predicated, store_of
from qonnx_tools.codegen.isa.helium.formula import Field, Formula
from qonnx_tools.codegen.kernel import OpType
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, op

FIRST, SECOND, _Y = _POINTERS = R[:3]
_COUNT, _SPARE = R[3], R[12]
_UNROLLED = 4
"""Vectors in a loop's body."""


@dataclass(frozen=True, eq=False)
class VectorStream(ElementwiseKernel[OpType]):
    @property
    def lane_bits(self) -> int:
        return 32

    @property
    def fields(self) -> Sequence[Field]:
        return [Field(pointer, x.dtype) for pointer, x in zip((FIRST, SECOND), self.op.inputs, strict=False)]

    @abstractmethod
    def compute(self, formula: Formula, *values: Operand) -> Operand:
        """From a vector of each field to one of codes."""

    def vectors(self, formula: Formula, length: int) -> list[Instruction]:
        lanes, steps = 128 // self.lane_bits, dict(zip(_POINTERS, self.levels[0].steps, strict=True))
        code = []
        for first in range(0, length, lanes):
            values = [
                formula.new(load_of(each.dtype, self.lane_bits), Mem(each.pointer, each.offset + first * step))
                if (step := steps[each.pointer])
                else formula.vector(each)
                for each in self.fields
            ]
            store, codes = store_of(self.op.output.encoding.bits, self.lane_bits), self.compute(formula, *values)
            lines = [*formula.taken(), op(store, codes, Mem(_Y, first * steps[_Y]))]
            # Gathers too, since the zero in a lane that is left out may be no code, and so lie outside a table.
            is_last = first + lanes > length
            code += [predicated(line) if is_last and line.name.startswith(("vld", "vst")) else line for line in lines]
        return code

    def writer(self) -> ElementwiseWriter:
        return _Writer(self)


class _Writer(ElementwiseWriter):
    asm: Helium

    def __init__(self, kernel: VectorStream[Any]) -> None:
        self.asm = Helium()
        self._formula = Formula(R[4:12], kernel.lane_bits)
        lanes = 128 // kernel.lane_bits
        length = kernel.levels[0].count
        self.chunk = _UNROLLED * lanes
        # The code comes first, since it decides which constants there are to set.
        self._code = {size: kernel.vectors(self._formula, size) for size in (self.chunk, length % self.chunk)}
        self.asm.extend(self._formula.constants(_SPARE))
        if length % lanes:
            self.asm.choose_lanes(length % lanes, kernel.lane_bits, _SPARE)

    def over_runs(self) -> AbstractContextManager[None]:
        return self.asm.count_down(_COUNT)

    def over_chunks(self, trips: int | None) -> AbstractContextManager[None]:
        return self.asm.tight_loop(trips) if trips else self.asm.tight_count(_COUNT, 1, is_counted=True)

    def start_run(self) -> None:
        self.asm.extend(self._formula.elements(_SPARE))

    def compute(self, elements: int, moves: Sequence[int] | None) -> None:
        self.asm.block(self._code[elements], self._formula.free, dict(zip(_POINTERS, moves or (), strict=False)))
