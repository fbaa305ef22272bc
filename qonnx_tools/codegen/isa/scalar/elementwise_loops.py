"""The loops of element-wise microkernels, which do four elements an iteration, one after the other.

Registers:

    first, second   the two inputs, or one input and its table
    y               the output
    temporaries     five, for the arithmetic; the call's count arrives in the first

The counts of runs and of iterations, and then hoisted constants, take the registers that are left, and then the stack.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from qonnx_tools.codegen.asm.cursor import WORD, Cursor
from qonnx_tools.codegen.drivers.elementwise import ElementwiseKernel, ElementwiseWriter
from qonnx_tools.codegen.isa.scalar.assembler import DType, Scalar, assembler_for
from qonnx_tools.codegen.kernel import OpType
from qonnx_tools.targets.instructions import Reg

NEGATIVE_SHARE = 0.5
"""Of the inputs of a PRelu, for estimates."""
_UNROLL = 4


class Element(NamedTuple):
    """Where one element of an operand lies. That of a table is a record of several fields."""

    cursor: Cursor
    offset: int

    def load(self, result: Reg, dtype: DType = WORD, field: int = 0) -> None:
        self.cursor.load(result, self.offset + field * dtype.itemsize, dtype)


ComputeElement = Callable[[Element, Element], Reg]
"""Emits the code for one output from the first and the second operand, and returns the register that holds it."""


@dataclass(frozen=True, eq=False)
class ScalarElementwise(ElementwiseKernel[OpType]):
    @abstractmethod
    def prepare(self, asm: Scalar, temporaries: Sequence[Reg]) -> ComputeElement:
        """May emit code that runs once, and keep its results in any of the five temporaries but the first."""

    def writer(self) -> ElementwiseWriter:
        return _Writer(self)


class _Writer(ElementwiseWriter):
    asm: Scalar
    chunk = _UNROLL

    def __init__(self, kernel: ScalarElementwise[Any]) -> None:
        asm = assembler_for(kernel.core)()
        self.asm = asm
        self._kernel = kernel
        *pointers, count = asm.arguments
        temporaries = [count, *asm.reserve_general(4)]
        self._spare = temporaries[0]
        self._cursors = [Cursor(asm, pointer) for pointer in pointers]
        self._count = asm.variable(count)
        self._chunks_left = asm.variable() if kernel.has_several_runs else self._count
        self._compute_element = kernel.prepare(asm, temporaries)

    def over_runs(self) -> AbstractContextManager[None]:
        return self.asm.count_down(self._count, self._spare)

    def over_chunks(self, trips: int | None) -> AbstractContextManager[None]:
        if trips:
            return self.asm.repeat(trips, self._chunks_left, self._spare)
        return self.asm.count_down(self._chunks_left, self._spare)

    def compute(self, elements: int, moves: Sequence[int] | None) -> None:
        steps = self._kernel.levels[0].steps
        for number in range(elements):
            first, second, y = (
                Element(cursor, number * step) for cursor, step in zip(self._cursors, steps, strict=True)
            )
            result = self._compute_element(first, second)
            y.cursor.store(result, y.offset, self._kernel.op.output.dtype)
        for cursor, move in zip(self._cursors, moves or (0, 0, 0), strict=True):
            cursor.restart(move, self._spare)
