"""Rearrangements whose innermost loops copy adjacent bytes."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, byte_pointer
from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call
from qonnx_tools.codegen.nests import Nest, find_nests, stride_of
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program.ops import Rearrange
from qonnx_tools.targets import Core, Work

COPY = ("const void *x", "void *y", "int32_t runs")


class Stride(NamedTuple):
    """A loop, with the bytes by which it moves on each side."""

    trips: int
    source: int
    result: int


class Runs(NamedTuple):
    """Runs of `length` bytes, each a step in bytes after the one before."""

    length: int
    x_step: int
    y_step: int
    x_alignment: int
    y_alignment: int


@dataclass(frozen=True, eq=False)
class _Part:
    """Offsets are (in the output, in the input), in bytes."""

    input: int
    start: Integers
    loops: tuple[Integers, ...]
    runs: Runs
    count: int


@dataclass(frozen=True, eq=False)
class CopyKernel(Tuned[Rearrange]):
    parts: tuple[_Part, ...]

    @classmethod
    def candidates(cls, op: Rearrange, core: Core) -> Iterator[Self]:
        if all(x.encoding.shares_codes(op.output.encoding) for x in op.inputs):
            yield cls(op, core, tuple(_part(op, nest) for nest in find_nests(op)))

    @abstractmethod
    def routine(self, runs: Runs) -> Routine:
        """Takes COPY, and copies in rising order."""

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [self.routine(part.runs) for part in self.parts]

    @property
    def tables(self) -> Sequence[Array]:
        sides = (offsets for part in self.parts for loop in part.loops for offsets in loop)
        return [offsets.astype("i4") for offsets in sides if stride_of(offsets) is None]

    @property
    def work(self) -> Work:
        total = Work()
        for part, routine in zip(self.parts, self.routines, strict=True):
            calls = math.prod(loop.shape[1] for loop in part.loops)
            total += (routine.work(part.count) + Work(operations=4 * len(part.loops))) * calls
        return total

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index) if self.op.is_copy else None

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        statements = []
        for part, routine in zip(self.parts, self.routines, strict=True):
            lines = [f"for (int32_t i{n} = 0; i{n} < {loop.shape[1]}; i{n}++)" for n, loop in enumerate(part.loops)]
            y, x = (
                " + ".join([str(start), *(_term(unit, loop[side], f"i{n}") for n, loop in enumerate(part.loops))])
                for side, start in enumerate(part.start)
            )
            pointers = (
                f"{byte_pointer(call.inputs[part.input])} + ({x})",
                f"{byte_pointer(call.output, is_output=True)} + ({y})",
            )
            lines.append(f"{routine.add_to(unit)}({', '.join(pointers)}, {part.count});")
            statements += ["    " * depth + line for depth, line in enumerate(lines)]
        return "\n".join(statements)


def _term(unit: TranslationUnit, offsets: Integers, index: str) -> str:
    stride = stride_of(offsets)
    return f"{unit.constant('offsets', offsets.astype('i4'))}[{index}]" if stride is None else f"{index} * {stride}"


def _part(op: Rearrange, nest: Nest) -> _Part:
    size = op.output.dtype.itemsize
    start, loops, length, steps, count = nest.start * size, [level * size for level in nest.levels], size, [0, 0], 1
    if loops and all(stride_of(offsets) == size for offsets in loops[-1]):
        length *= loops.pop().shape[1]
    # No two runs share a byte, so any loop may be the innermost.
    loops.sort(key=lambda loop: loop.shape[1] * (None not in map(stride_of, loop)))
    y_alignment, x_alignment = (
        math.gcd(alignment_of(tensor), int(start[side]), *(math.gcd(*loop[side].tolist()) for loop in loops))
        for side, tensor in enumerate((op.output, op.inputs[nest.input]))
    )
    if loops and None not in map(stride_of, loops[-1]):
        steps, count = loops[-1][:, 1].tolist(), loops.pop().shape[1]
    return _Part(nest.input, start, tuple(loops), Runs(length, steps[1], steps[0], x_alignment, y_alignment), count)
