"""The overlap check. It shares no logic with the planner: it replays the plan, noting who last wrote each byte."""

from collections.abc import Iterable, Mapping

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.memory.arena import Arena, Needs
from qonnx_tools.program import Buffer, If, Loop, MemorySpace, Op, Program, Step, Tensor, all_ops

_NOBODY = -1


class OverlapError(AssertionError):
    """A fault in the memory plan, which is ours and never the user's."""


def check_plan(program: Program, needs: Mapping[Op, Needs], arena: Arena) -> None:
    """Raises unless every op finds the bytes of its inputs as their writers left them, in every iteration.

    Inputs that stay the caller's must not be written, whether they lie elsewhere or in the arena's place for them.
    """
    _check_kept_inputs(program, arena)
    replay = _Replay(program, needs, arena)
    for port in program.inputs:
        replay.write(port.tensor, 0, port.name)
    for port in program.inputs:
        replay.read(port.tensor, 0, port.name)
    replay.execute(program.steps, 0)
    for port in program.outputs:
        replay.read(port.tensor, 0, port.name)


def _check_kept_inputs(program: Program, arena: Arena) -> None:
    """The replay confines every other write to the working part of the arena, or to the state."""
    kept = program.buffers(MemorySpace.INPUT)
    for op, _ in all_ops(program.steps):
        if op.output.buffer in kept:
            raise OverlapError(f'{op.name}: writes "{op.output.buffer.name}", which is the caller\'s')
    for port in program.outputs:
        if port.tensor.buffer in kept:
            raise OverlapError(f"{port.name}: lies in an input, and so not in the arena")
    free_from = arena.working_size
    for buffer in sorted(kept, key=arena.offsets.__getitem__):
        start = arena.offsets[buffer]
        if start < free_from or start + buffer.size > arena.size or start % 4:
            raise OverlapError(f'the input "{buffer.name}" has no place of its own at the end of the arena')
        free_from = start + buffer.size


class _Replay:
    def __init__(self, program: Program, needs: Mapping[Op, Needs], arena: Arena) -> None:
        self._needs = needs
        self._arena = arena
        self._numbers = {buffer: number for number, buffer in enumerate(program.buffers(MemorySpace.ARENA))}
        self._owners = np.full(arena.working_size, _NOBODY, np.int32)
        """For each byte of the arena, the number of the buffer that wrote it last."""
        self._written = {buffer: np.zeros(buffer.size, bool) for buffer in self._numbers}
        for buffer in self._numbers:
            self._inside(arena.offsets[buffer], buffer.size, f'the buffer "{buffer.name}"')

    def execute(self, steps: Iterable[Step], iteration: int) -> None:
        for step in steps:
            if isinstance(step, Loop):
                for inner in range(step.count):
                    self.execute(step.body, inner)
            elif isinstance(step, If):
                self._either_way(step, iteration)
            else:
                self._op(step, iteration)

    def read(self, tensor: Tensor, iteration: int, place: str) -> None:
        number = self._numbers.get(tensor.buffer)
        if number is not None and (self._owners[self._bytes(tensor, iteration, place)] != number).any():
            raise OverlapError(f'{place}: "{tensor.buffer.name}" is overwritten before it is read')

    def write(self, tensor: Tensor, iteration: int, place: str) -> None:
        if tensor.buffer in self._numbers:
            self._owners[self._bytes(tensor, iteration, place)] = self._numbers[tensor.buffer]
            self._written[tensor.buffer][tensor.extent(iteration)] = True

    def _op(self, op: Op, iteration: int) -> None:
        need = self._needs[op]
        y = self._bytes(op.output, iteration, op.name)
        if need.scratch:
            scratch = self._inside(self._arena.scratch[op], need.scratch, op.name)
            self._owners[scratch] = _NOBODY
            if op.output.buffer in self._numbers and _share(scratch, y):
                raise OverlapError(f"{op.name}: its scratch overlaps its output")
        for tensor, overlap_offset in zip(op.inputs, need.overlap_offsets, strict=True):
            self.read(tensor, iteration, op.name)
            x = self._bytes(tensor, iteration, op.name)
            both_in_arena = tensor.buffer in self._numbers and op.output.buffer in self._numbers
            overlaps = (both_in_arena or tensor.buffer is op.output.buffer) and _share(x, y)
            if overlaps and (overlap_offset is None or y.start + overlap_offset > x.start):
                raise OverlapError(f"{op.name}: its output overlaps an input further than its kernel allows")
        self.write(op.output, iteration, op.name)

    def _either_way(self, step: If, iteration: int) -> None:
        """Old contents that the body would replace count as lost afterwards, unless they were intact before it."""
        self.read(step.flag, iteration, step.name)
        lost = {
            buffer: self._written[buffer] & (self._owners_of(buffer) != number)
            for buffer, number in self._numbers.items()
        }
        self.execute(step.body, iteration)
        for buffer, number in self._numbers.items():
            owners = self._owners_of(buffer)
            owners[lost[buffer] & (owners == number)] = _NOBODY

    def _owners_of(self, buffer: Buffer) -> Array:
        """A view of the owners of its bytes."""
        start = self._arena.offsets[buffer]
        return self._owners[start : start + buffer.size]

    def _bytes(self, tensor: Tensor, iteration: int, place: str) -> slice:
        """In the arena, or in its own buffer if that lies elsewhere."""
        extent = tensor.extent(iteration)
        base = self._arena.offsets.get(tensor.buffer, 0)
        if extent.start < 0 or extent.stop > tensor.buffer.size:
            raise OverlapError(f'{place}: a tensor does not fit the buffer "{tensor.buffer.name}"')
        return slice(base + extent.start, base + extent.stop)

    def _inside(self, start: int, size: int, place: str) -> slice:
        if start < 0 or start + size > self._arena.working_size or start % 4:
            raise OverlapError(f"{place}: lies outside the arena, or off a word boundary")
        return slice(start, start + size)


def _share(first: slice, second: slice) -> bool:
    return bool(max(first.start, second.start) < min(first.stop, second.stop))
