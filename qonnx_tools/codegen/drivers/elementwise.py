"""The element-wise driver, and the loops inside its microkernels.

Broadcasting makes levels of nested loops, along each of which an operand either moves on or stays. The innermost level
is a run. A microkernel does the two innermost levels, and the driver does any others.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, groupby
from typing import NamedTuple, Self

from qonnx_tools.codegen.asm.assembler import Assembler
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.drivers.packing import code_records
from qonnx_tools.codegen.drivers.tables import lookup_alignment, random_reads
from qonnx_tools.codegen.emit.unit import TranslationUnit, nested
from qonnx_tools.codegen.kernel import Call, OpType
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import MemorySpace, Tensor
from qonnx_tools.program.ops import Affine
from qonnx_tools.targets import Reads, Work, passes_over

ELEMENTWISE = ("const void *first", "const void *second", "void *y", "int32_t count")


class Stream(NamedTuple):
    """An operand that broadcasts to the output: a tensor, or a table with a record for each element."""

    shape: tuple[int, ...]
    size: int
    """The bytes of an element."""
    alignment: int = 4

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape, tensor.dtype.itemsize, alignment_of(tensor))


@dataclass(frozen=True)
class Level:
    count: int
    steps: tuple[int, ...]
    """The bytes by which the first operand, the second and the output move."""


def levels_of(streams: Sequence[Stream]) -> list[Level]:
    """As few nested loops as broadcasting allows, innermost first. The last stream is the output."""
    shape = streams[-1].shape
    shapes = [(1,) * (len(shape) - len(stream.shape)) + stream.shape for stream in streams]
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    levels = []
    for moves, same in groupby(axes, key=lambda axis: [sizes[axis] > 1 for sizes in shapes]):
        merged = list(same)
        steps = tuple(
            stream.size * math.prod(sizes[merged[0] + 1 :]) if is_moving else 0
            for stream, sizes, is_moving in zip(streams, shapes, moves, strict=True)
        )
        levels.append(Level(math.prod(shape[axis] for axis in merged), steps))
    return levels or [Level(1, tuple(stream.size for stream in streams))]


class ElementwiseWriter(ABC):
    """An instruction set's part in a microkernel: its loops, and straight code for some elements of a run."""

    asm: Assembler
    chunk: int
    """The elements in the body of the loop along a run."""
    least_chunks = 1
    """A run with fewer is straight code."""

    @abstractmethod
    def over_runs(self) -> AbstractContextManager[None]:
        """The loop over several runs, whose trips are the call's count."""

    @abstractmethod
    def over_chunks(self, trips: int | None) -> AbstractContextManager[None]:
        """The loop along a run. With no `trips`, they are the call's count."""

    def start_run(self) -> None:  # noqa: B027
        """May load the operands that stay along a run."""

    @abstractmethod
    def compute(self, elements: int, moves: Sequence[int] | None) -> None:
        """Leaves the three pointers so many bytes further on, or with None, anywhere."""


class _Microkernel(NamedTuple):
    routine: Routine
    argument: int


@dataclass(frozen=True, eq=False)
class ElementwiseKernel(Tuned[OpType]):
    """An op with one input has its table as the second."""

    @abstractmethod
    def writer(self) -> ElementwiseWriter:
        """It may have emitted code that runs once."""

    @property
    def streams(self) -> Sequence[Stream]:
        """The first operand, the second and the output."""
        inputs = [Stream.of(x) for x in self.op.inputs]
        second = inputs[1] if len(inputs) > 1 else Stream((), 0)
        return inputs[0], second, Stream.of(self.op.output)

    @cached_property
    def levels(self) -> list[Level]:
        return levels_of(self.streams)

    @property
    def has_several_runs(self) -> bool:
        return len(self.levels) > 1

    @property
    def routines(self) -> Sequence[Routine]:
        return [self._microkernel.routine]

    @property
    def work(self) -> Work:
        routine, count = self._microkernel
        return routine.work(count).in_loop(math.prod(level.count for level in self.levels[2:]))

    @property
    def lookups(self) -> float:
        """The reads of a call at places in its table that depend on the data."""
        return 0

    @property
    def table_passes(self) -> float:
        if self.lookups:  # Each read gets some more of the table than it needs.
            return self.lookups * self.core.memory.read_width / self.table_bytes
        return self._passes_over(1) if self.tables else 1

    @property
    def table_reads(self) -> Sequence[Reads]:
        """With those of constant operands, which are in flash too."""
        reads = [
            each
            for operand, x in enumerate(self.op.inputs)
            if x.buffer.space is MemorySpace.FLASH
            for each in passes_over(x.nbytes, self._passes_over(operand))
        ]
        if self.lookups:
            return [*reads, random_reads(self.core.memory, self.table_bytes, self.lookups)]
        return [*reads, *super().table_reads]

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        alignment = lookup_alignment(self.core.memory) if self.lookups and self.method.isa else None
        operands = [*call.inputs, *(unit.constant("table", table, alignment) for table in self.tables)]
        pointers = [operands[0], operands[1] if len(operands) > 1 else "0", call.output]
        casts = "(const uint8_t *)", "(const uint8_t *)", "(uint8_t *)"
        loops = []
        for number, level in reversed(list(enumerate(self.levels[2:]))):
            loops.append(f"for (int32_t i{number} = 0; i{number} < {level.count}; i{number}++)")
            for operand, step in enumerate(level.steps):
                if step:
                    pointers[operand] = f"{casts[operand]}{pointers[operand]} + i{number} * {step}"
        routine, count = self._microkernel
        return nested([*loops, f"{routine.add_to(unit)}({', '.join(pointers)}, {count});"])

    def _passes_over(self, operand: int) -> int:
        """The levels inside the first along which it moves read one element again and again, which is no new pass."""
        outer = dropwhile(lambda level: not level.steps[operand], self.levels)
        return math.prod(level.count for level in outer if not level.steps[operand])

    @cached_property
    def _microkernel(self) -> _Microkernel:
        """Its count is of runs. If there is only one, it is of chunks, so that the row tiles of an op share code."""
        writer = self.writer()
        run = self.levels[0]
        trips = run.count // writer.chunk
        if trips < writer.least_chunks:
            trips = 0
        looped = trips * writer.chunk
        with writer.over_runs() if self.has_several_runs else nullcontext():
            writer.start_run()
            if trips:
                with writer.over_chunks(trips if self.has_several_runs else None):
                    writer.compute(writer.chunk, [writer.chunk * step for step in run.steps])
            to_next_run = None
            if self.has_several_runs:
                steps = zip(self.levels[1].steps, run.steps, strict=True)
                to_next_run = [outer - looped * inner for outer, inner in steps]
            writer.compute(run.count - looped, to_next_run)
        count = self.levels[1].count if self.has_several_runs else trips
        return _Microkernel(writer.asm.finish(self.hint, ELEMENTWISE), count)


@dataclass(frozen=True, eq=False)
class CodedRecords(ElementwiseKernel[Affine]):
    """Its table has a record for each element, with a byte or a halfword for each of the op's coded tables."""

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [code_records(self.op)]

    @property
    def streams(self) -> Sequence[Stream]:
        x, _, y = super().streams
        (records,) = self.tables
        return x, Stream(records.shape[:-1], records.shape[-1] * records.itemsize), y
