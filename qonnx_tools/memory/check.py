"""The overlap check. It shares no logic with the planner: it runs the plan, noting who last wrote each byte."""

from collections.abc import Iterable, Mapping

import numpy as np

from qonnx_tools.memory.arena import Arena, Needs
from qonnx_tools.program import If, Loop, MemorySpace, Op, Program, Step, Tensor

_NOBODY = -1


class OverlapError(AssertionError):
    """A fault in the memory plan, which is ours and never the user's."""


def check_plan(program: Program, needs: Mapping[Op, Needs], arena: Arena) -> None:
    """Raises unless every op finds the bytes of its inputs as their writers left them, in every turn of every loop."""
    run = _Run(program, needs, arena)
    for port in program.inputs:
        run.write(port.tensor, 0, port.name)
    for port in program.inputs:
        run.read(port.tensor, 0, port.name)
    run.execute(program.steps, 0)
    for port in program.outputs:
        run.read(port.tensor, 0, port.name)


class _Run:
    def __init__(self, program: Program, needs: Mapping[Op, Needs], arena: Arena) -> None:
        self._needs, self._arena = needs, arena
        self._numbers = {buffer: number for number, buffer in enumerate(program.buffers(MemorySpace.ARENA))}
        self._owners = np.full(arena.size, _NOBODY, np.int32)
        self._written = {buffer: np.zeros(buffer.size, bool) for buffer in self._numbers}
        for buffer in self._numbers:
            self._inside(arena.offsets[buffer], buffer.size, f'the buffer "{buffer.name}"')

    def execute(self, steps: Iterable[Step], turn: int) -> None:
        for step in steps:
            if isinstance(step, Loop):
                for inner in range(step.count):
                    self.execute(step.body, inner)
            elif isinstance(step, If):
                self._either_way(step, turn)
            else:
                self._op(step, turn)

    def read(self, tensor: Tensor, turn: int, place: str) -> None:
        number = self._numbers.get(tensor.buffer)
        if number is not None and (self._owners[self._bytes(tensor, turn, place)] != number).any():
            raise OverlapError(f'{place}: "{tensor.buffer.name}" is overwritten before it is read')

    def write(self, tensor: Tensor, turn: int, place: str) -> None:
        if tensor.buffer in self._numbers:
            self._owners[self._bytes(tensor, turn, place)] = self._numbers[tensor.buffer]
            self._written[tensor.buffer][tensor.extent(turn)] = True

    def _op(self, op: Op, turn: int) -> None:
        need, y = self._needs[op], self._bytes(op.output, turn, op.name)
        scratch = self._inside(self._arena.scratch[op], need.scratch, op.name) if need.scratch else slice(0, 0)
        self._owners[scratch] = _NOBODY
        if op.output.buffer in self._numbers and _share(scratch, y):
            raise OverlapError(f"{op.name}: its scratch overlaps its output")
        for tensor, lead in zip(op.inputs, need.overlap_offsets, strict=True):
            self.read(tensor, turn, op.name)
            x = self._bytes(tensor, turn, op.name)
            together = (
                tensor.buffer is op.output.buffer or tensor.buffer.space is op.output.buffer.space is MemorySpace.ARENA
            )
            if together and _share(x, y) and (lead is None or y.start + lead > x.start):
                raise OverlapError(f"{op.name}: its output overlaps an input further than its kernel allows")
        self.write(op.output, turn, op.name)

    def _either_way(self, step: If, turn: int) -> None:
        """Old contents that the body would replace count as lost afterwards, unless they were intact before it."""
        self.read(step.flag, turn, step.name)
        lost = {
            buffer: written & (self._owners[start : start + buffer.size] != self._numbers[buffer])
            for buffer, written in self._written.items()
            for start in [self._arena.offsets[buffer]]
        }
        self.execute(step.body, turn)
        for buffer, where in lost.items():
            owners = self._owners[self._arena.offsets[buffer] :][: buffer.size]
            owners[where & (owners == self._numbers[buffer])] = _NOBODY

    def _bytes(self, tensor: Tensor, turn: int, place: str) -> slice:
        """In the arena, or in its own buffer if that lies elsewhere."""
        extent, base = tensor.extent(turn), self._arena.offsets.get(tensor.buffer, 0)
        if extent.start < 0 or extent.stop > tensor.buffer.size:
            raise OverlapError(f'{place}: a tensor does not fit the buffer "{tensor.buffer.name}"')
        return slice(base + extent.start, base + extent.stop)

    def _inside(self, start: int, size: int, place: str) -> slice:
        if start < 0 or start + size > self._arena.size or start % 4:
            raise OverlapError(f"{place}: lies outside the arena, or off a word boundary")
        return slice(start, start + size)


def _share(first: slice, second: slice) -> bool:
    return bool(max(first.start, second.start) < min(first.stop, second.stop))
