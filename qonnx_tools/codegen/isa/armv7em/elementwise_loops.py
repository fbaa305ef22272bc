"""The loops of element-wise kernels. Several elements advance in lockstep, so that their loads are adjacent."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.elementwise import ElementwiseKernel, ElementwiseWriter
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em
from qonnx_tools.codegen.kernel import OpType
from qonnx_tools.targets.instructions import Instruction, Mem, Reg

POINTERS = R[:3]
_COUNT = R[3]
_UNROLLED = 80
"""About how many instructions a loop's body has."""

Places = Sequence[Mem]
"""Where the first operand, the second and the output of a piece are."""


class Piece(NamedTuple):
    """How to compute some adjacent elements. All loads of the operands come before the first store."""

    elements: int
    registers: int
    code: Callable[[Places, Sequence[Reg]], list[Instruction]]


class Pinned:
    """Gives out the registers that keep one value throughout a routine."""

    def __init__(self, asm: Armv7em) -> None:
        self.asm, self.free = asm, list(R[4:])
        self._constants: dict[int, Reg] = {}

    def take(self) -> Reg:
        register = self.free.pop()
        self.asm.reserve(register)
        return register

    def constant(self, value: int) -> Reg:
        if value not in self._constants:
            self._constants[value] = self.take()
            self.asm.set(self._constants[value], value)
        return self._constants[value]


@dataclass(frozen=True, eq=False)
class Elementwise(ElementwiseKernel[OpType]):
    @abstractmethod
    def pieces(self, pinned: Pinned) -> list[Piece]:
        """Largest first, and the last for one element. May emit code that runs once."""

    @property
    def is_streaming(self) -> bool:
        """Whether both operands move along a run."""
        return all(self.levels[0].steps)

    def writer(self) -> ElementwiseWriter:
        return _Writer(self)


class _Writer(ElementwiseWriter):
    asm: Armv7em
    least_chunks = 2

    def __init__(self, kernel: Elementwise[Any]) -> None:
        self.asm = Armv7em()
        self._kernel = kernel
        pinned = Pinned(self.asm)
        self._counter = pinned.take() if kernel.has_several_runs else _COUNT
        self._pieces = kernel.pieces(pinned)
        self._free = pinned.free
        largest = self._pieces[0]
        abreast = len(self._free) // largest.registers
        length = len(largest.code([Mem(pointer) for pointer in POINTERS], self._free))
        self.chunk = largest.elements * abreast * max(_UNROLLED // (length * abreast), 1)

    def over_runs(self) -> AbstractContextManager[None]:
        return self.asm.count_down(_COUNT)

    def over_chunks(self, trips: int | None) -> AbstractContextManager[None]:
        return self.asm.repeat(trips, self._counter) if trips else self.asm.count_down(self._counter)

    def compute(self, elements: int, moves: Sequence[int] | None) -> None:
        asm, free, kernel = self.asm, self._free, self._kernel
        done, steps = 0, kernel.levels[0].steps
        for piece in self._pieces:
            while abreast := min(len(free) // piece.registers, (elements - done) // piece.elements):
                lanes = []
                for lane in range(abreast):
                    places = [Mem(pointer, done * step) for pointer, step in zip(POINTERS, steps, strict=True)]
                    lanes.append(piece.code(places, free[lane * piece.registers :][: piece.registers]))
                    done += piece.elements
                asm.extend(line for lines in zip(*lanes, strict=True) for line in lines)
                for operand, stream in enumerate(kernel.streams[:2] if piece.elements > 1 else ()):
                    strides = [level.steps[operand] for level in kernel.levels[1:]]
                    asm.charge_unaligned(abreast, 1 if any(step % 4 for step in strides) else stream.alignment)
        for pointer, amount in zip(POINTERS, moves or (), strict=False):
            asm.add(pointer, amount)
