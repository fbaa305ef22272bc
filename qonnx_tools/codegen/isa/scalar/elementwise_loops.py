"""The loops of element-wise kernels."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.elementwise import ELEMENTWISE, ElementwiseKernel
from qonnx_tools.codegen.isa.scalar.assembler import WORD, Cursor, Scalar, Type, assembler_for
from qonnx_tools.codegen.kernel import OpType
from qonnx_tools.targets.instructions import Reg

_UNROLLED = 4


@dataclass(frozen=True)
class Operands:
    """Loads what belongs to one element."""

    cursors: Sequence[Cursor]
    offsets: Sequence[int]

    def load(self, operand: int, result: Reg, dtype: Type = WORD, field: int = 0) -> None:
        self.cursors[operand].load(result, self.offsets[operand] + field * dtype.itemsize, dtype)


Element = Callable[[Operands], Reg]
"""Computes one output, and returns the register that holds it."""


@dataclass(frozen=True, eq=False)
class Elementwise(ElementwiseKernel[OpType]):
    """The count is of runs, or if there is only one, of its elements. Bands of one op therefore share their code."""

    @abstractmethod
    def element(self, asm: Scalar, free: Sequence[Reg]) -> Element:
        """May emit code that runs once. Of the five free registers, the first keeps nothing between elements."""

    @property
    def count(self) -> int:
        return self.levels[1].count if self.levels[1:] else self.levels[0].count // _UNROLLED

    @cached_property
    def routine(self) -> Routine:
        asm, (run, *outer) = assembler_for(self.core)(), self.levels
        *pointers, spare = asm.arguments
        free, cursors = [spare, *asm.take(4)], [Cursor(asm, pointer) for pointer in pointers]
        count, chunks = asm.keep(spare), asm.keep() if outer else None
        element, (trips, rest) = self.element(asm, free), divmod(run.count, _UNROLLED)

        def compute(elements: int, moves: Sequence[int]) -> None:
            for number in range(elements):
                offsets = [number * step for step in run.steps]
                cursors[2].store(element(Operands(cursors, offsets)), offsets[2], self.op.output.dtype)
            for cursor, move in zip(cursors, moves, strict=True):
                cursor.restart(move, spare)

        whole = [_UNROLLED * step for step in run.steps]
        if chunks:
            with asm.count_down(count, spare):
                if trips:
                    with asm.repeat(trips, chunks, spare):
                        compute(_UNROLLED, whole)
                compute(rest, [step - trips * moved for step, moved in zip(outer[0].steps, whole, strict=True)])
        else:
            if trips:
                with asm.count_down(count, spare):
                    compute(_UNROLLED, whole)
            compute(rest, [0, 0, 0])
        return asm.finish(self.hint, ELEMENTWISE)
