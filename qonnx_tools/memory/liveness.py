"""Which bytes of which buffers are still needed, at each moment of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from qonnx_tools.program import Buffer, If, Loop, MemorySpace, Op, Program, Step, Tensor, all_ops

Extent = tuple[int, int]
"""Bytes of a buffer: the first, and one past the last."""
Live = dict[Buffer, Extent]

_MOST_MOMENTS = 4096  # A longer loop is not followed turn by turn.


@dataclass(frozen=True)
class Moment:
    """One run of one op."""

    op: Op
    reads: tuple[Extent, ...]
    write: Extent
    after: Live
    """What later ops, or the caller, will read of what is in the arena once the op is done."""
    is_exact: bool
    """If not, it stands for all turns of a loop, and the extents of moving tensors cover all of them."""


def moments_of(program: Program) -> list[Moment]:
    """In the order in which they happen."""
    walk = _Backwards()
    for port in program.outputs:
        walk.read(port.tensor, extent_of(port.tensor))
    walk.through(program.steps, (0, 0))
    moments = walk.moments[::-1]
    # A buffer that is written in no simple order, or under a condition, seems needed from the very start.
    written = {port.tensor.buffer for port in program.inputs}
    for moment in moments:
        written.add(moment.op.output.buffer)
        for buffer in moment.after.keys() - written:
            del moment.after[buffer]
    return moments


def extent_of(tensor: Tensor, turns: tuple[int, int] = (0, 0)) -> Extent:
    """All that it covers from the first of the turns to the last."""
    first, last = (tensor.offset + turn * tensor.step for turn in turns)
    return min(first, last), max(first, last) + tensor.nbytes


def hull(first: Extent, second: Extent) -> Extent:
    return min(first[0], second[0]), max(first[1], second[1])


class _Backwards:
    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self._live: Live = {}

    def read(self, tensor: Tensor, extent: Extent) -> None:
        if tensor.buffer.space is MemorySpace.ARENA:
            self._live[tensor.buffer] = hull(self._live.get(tensor.buffer, extent), extent)

    def through(self, steps: Sequence[Step], turns: tuple[int, int]) -> None:
        for step in reversed(steps):
            if isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, If):
                skipped = dict(self._live)
                self.through(step.body, turns)
                self._live |= {buffer: hull(self._live.get(buffer, old), old) for buffer, old in skipped.items()}
                self.read(step.flag, extent_of(step.flag, turns))
            else:
                self._op(step, turns)

    def _loop(self, loop: Loop) -> None:
        if loop.count * len(list(all_ops(loop.body))) <= _MOST_MOMENTS:
            for turn in reversed(range(loop.count)):
                self.through(loop.body, (turn, turn))
        else:
            for _ in range(2):  # The second time round sees what one turn leaves for the next.
                self.through(loop.body, (0, loop.count - 1))

    def _op(self, op: Op, turns: tuple[int, int]) -> None:
        reads, write = tuple(extent_of(x, turns) for x in op.inputs), extent_of(op.output, turns)
        is_exact = turns[0] == turns[1] or not any(x.step for x in (*op.inputs, op.output))
        self.moments.append(Moment(op, reads, write, dict(self._live), is_exact))
        if op.output.buffer in self._live and write[1] - write[0] == op.output.nbytes:
            start, stop = self._live.pop(op.output.buffer)
            start = write[1] if write[0] <= start < write[1] else start
            stop = write[0] if write[0] < stop <= write[1] else stop
            if start < stop:
                self._live[op.output.buffer] = start, stop
        for x, extent in zip(op.inputs, reads, strict=True):
            self.read(x, extent)
