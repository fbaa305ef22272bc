"""Element-wise ops as runs, along which each operand either moves on or stays. Broadcasting is the loops round them."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, OpType
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.program import Tensor
from qonnx_tools.targets import Work

ELEMENTWISE = ("const void *first", "const void *second", "void *y", "int32_t count")


class Stream(NamedTuple):
    """An operand that broadcasts to the output: a tensor, or a table with a record for each element."""

    shape: tuple[int, ...]
    size: int
    """The bytes of an element."""
    alignment: int = 4

    @classmethod
    def of(cls, tensor: Tensor) -> "Stream":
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
        group = list(same)
        strides = (
            stream.size * math.prod(sizes[group[0] + 1 :]) for stream, sizes in zip(streams, shapes, strict=True)
        )
        steps = tuple(stride * move for stride, move in zip(strides, moves, strict=True))
        levels.append(Level(math.prod(shape[axis] for axis in group), steps))
    return levels or [Level(1, tuple(stream.size for stream in streams))]


@dataclass(frozen=True, eq=False)
class ElementwiseKernel(Tuned[OpType]):
    """A core supplies one routine for the two innermost levels. An op with one input has its table as the second."""

    @property
    def streams(self) -> Sequence[Stream]:
        """The first operand, the second and the output."""
        first, *second = map(Stream.of, self.op.inputs)
        return first, *(second or [Stream((), 0)]), Stream.of(self.op.output)

    @cached_property
    def levels(self) -> list[Level]:
        return levels_of(self.streams)

    @property
    @abstractmethod
    def routine(self) -> Routine:
        """Takes ELEMENTWISE."""

    @property
    @abstractmethod
    def count(self) -> int:
        """Its last argument."""

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [self.routine]

    @property
    def work(self) -> Work:
        return self.routines[0].work(self.count) * math.prod(level.count for level in self.levels[2:])

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        first, second, *_ = (*call.inputs, *(unit.constant("table", table) for table in self.tables), "0")
        pointers, loops = [first, second, call.output], []
        for number, level in reversed(list(enumerate(self.levels[2:]))):
            loops.append(f"for (int32_t i{number} = 0; i{number} < {level.count}; i{number}++)")
            for operand, step in enumerate(level.steps):
                cast = "(uint8_t *)" if operand == 2 else "(const uint8_t *)"
                pointers[operand] = f"{cast}{pointers[operand]} + i{number} * {step}" if step else pointers[operand]
        lines = [*loops, f"{self.routines[0].add_to(unit)}({', '.join(pointers)}, {self.count});"]
        return "\n".join("    " * depth + line for depth, line in enumerate(lines))
