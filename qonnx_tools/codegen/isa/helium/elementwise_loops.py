"""The loops of element-wise ops, round a formula for one vector."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.elementwise import ELEMENTWISE, ElementwiseKernel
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

    @property
    def count(self) -> int:
        """The runs. If there is only one, the turns of its loop, so that runs of other lengths share the code."""
        return self.levels[1].count if self.levels[1:] else self._turns

    @property
    def _turns(self) -> int:
        return self.levels[0].count // (_UNROLLED * 128 // self.lane_bits)

    @cached_property
    def routine(self) -> Routine:
        asm, formula, (inner, *outer) = Helium(), Formula(R[4:12], self.lane_bits), self.levels
        lanes = 128 // self.lane_bits
        body, rest = (self._vectors(formula, size) for size in (_UNROLLED * lanes, inner.count % (_UNROLLED * lanes)))
        turn = {pointer: _UNROLLED * lanes * step for pointer, step in zip(_POINTERS, inner.steps, strict=True)}
        asm.extend(formula.constants(_SPARE))
        if inner.count % lanes:
            asm.choose_lanes(inner.count % lanes, self.lane_bits, _SPARE)
        with asm.count_down(_COUNT) if outer else nullcontext():
            asm.extend(formula.elements(_SPARE))
            if self._turns:
                with asm.tight_loop(self._turns) if outer else asm.tight_count(_COUNT, 1, is_counted=True):
                    asm.block(body, formula.free, turn)
            ends = zip(_POINTERS, outer[0].steps if outer else (), strict=False)
            asm.block(rest, formula.free, {pointer: end - self._turns * turn[pointer] for pointer, end in ends})
        return asm.finish(self.hint, ELEMENTWISE)

    def _vectors(self, formula: Formula, length: int) -> list[Instruction]:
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
