"""The loops of element-wise kernels."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from qonnx_tools.codegen.asm.cursor import WORD, Cursor
from qonnx_tools.codegen.drivers.elementwise import ElementwiseKernel, ElementwiseWriter
from qonnx_tools.codegen.isa.scalar.assembler import Scalar, Type, assembler_for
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
    @abstractmethod
    def element(self, asm: Scalar, free: Sequence[Reg]) -> Element:
        """May emit code that runs once. Of the five free registers, the first keeps nothing between elements."""

    def writer(self) -> ElementwiseWriter:
        return _Writer(self)


class _Writer(ElementwiseWriter):
    asm: Scalar
    chunk = _UNROLLED

    def __init__(self, kernel: Elementwise[Any]) -> None:
        self.asm = asm = assembler_for(kernel.core)()
        self._kernel = kernel
        *pointers, self._spare = asm.arguments
        free = [self._spare, *asm.take(4)]
        self._cursors = [Cursor(asm, pointer) for pointer in pointers]
        self._count = asm.keep(self._spare)
        self._chunks = asm.keep() if kernel.has_several_runs else self._count
        self._element = kernel.element(asm, free)

    def over_runs(self) -> AbstractContextManager[None]:
        return self.asm.count_down(self._count, self._spare)

    def over_chunks(self, trips: int | None) -> AbstractContextManager[None]:
        if trips:
            return self.asm.repeat(trips, self._chunks, self._spare)
        return self.asm.count_down(self._chunks, self._spare)

    def compute(self, elements: int, moves: Sequence[int] | None) -> None:
        for number in range(elements):
            offsets = [number * step for step in self._kernel.levels[0].steps]
            result = self._element(Operands(self._cursors, offsets))
            self._cursors[2].store(result, offsets[2], self._kernel.op.output.dtype)
        for cursor, move in zip(self._cursors, moves or (0, 0, 0), strict=True):
            cursor.restart(move, self._spare)
