"""The loops of element-wise kernels. Several elements advance in lockstep, so that their loads are adjacent."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.elementwise import ELEMENTWISE, ElementwiseKernel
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
        return self.free.pop()

    def constant(self, value: int) -> Reg:
        if value not in self._constants:
            self._constants[value] = self.take()
            self.asm.set(self._constants[value], value)
        return self._constants[value]


@dataclass(frozen=True, eq=False)
class Elementwise(ElementwiseKernel[OpType]):
    """With one level, the count is of loop bodies, so that bands share their code. Otherwise it is of runs."""

    @abstractmethod
    def pieces(self, pinned: Pinned) -> list[Piece]:
        """Largest first, and the last for one element. May emit code that runs once."""

    @property
    def is_streaming(self) -> bool:
        """Whether both operands move along a run."""
        return all(self.levels[0].steps)

    @property
    def routine(self) -> Routine:
        return self._built[0]

    @property
    def count(self) -> int:
        return self._built[1]

    @cached_property
    def _built(self) -> tuple[Routine, int]:
        asm, (run, *outer) = Armv7em(), self.levels
        pinned = Pinned(asm)
        counter = pinned.take() if outer else _COUNT
        pieces = self.pieces(pinned)
        largest, free = pieces[0], pinned.free
        abreast = len(free) // largest.registers
        length = len(largest.code([Mem(pointer) for pointer in POINTERS], free))
        chunk = largest.elements * abreast * max(_UNROLLED // (length * abreast), 1)
        trips, rest = divmod(run.count, chunk) if run.count >= 2 * chunk else (0, run.count)

        def compute(elements: int, advance: Sequence[int]) -> None:
            self._straight(asm, pieces, free, elements)
            for pointer, amount in zip(POINTERS, advance, strict=True):
                asm.add(pointer, amount)

        def chunks() -> None:
            if trips:
                with asm.repeat(trips, counter) if outer else asm.count_down(counter):
                    compute(chunk, [chunk * step for step in run.steps])

        if outer:
            with asm.count_down(_COUNT):
                chunks()
                compute(rest, [big - trips * chunk * step for big, step in zip(outer[0].steps, run.steps, strict=True)])
        else:
            chunks()
            compute(rest, [0, 0, 0])
        return asm.finish(self.hint, ELEMENTWISE), outer[0].count if outer else trips

    def _straight(self, asm: Armv7em, pieces: list[Piece], free: Sequence[Reg], elements: int) -> None:
        done, steps = 0, self.levels[0].steps
        for piece in pieces:
            while abreast := min(len(free) // piece.registers, (elements - done) // piece.elements):
                lanes = []
                for lane in range(abreast):
                    places = [Mem(pointer, done * step) for pointer, step in zip(POINTERS, steps, strict=True)]
                    lanes.append(piece.code(places, free[lane * piece.registers :][: piece.registers]))
                    done += piece.elements
                asm.extend(line for lines in zip(*lanes, strict=True) for line in lines)
                for operand, stream in enumerate(self.streams[:2] if piece.elements > 1 else ()):
                    strides = [level.steps[operand] for level in self.levels[1:]]
                    asm.charge_unaligned(abreast, 1 if any(step % 4 for step in strides) else stream.alignment)
