"""Which bytes of which buffers are still needed, at each point of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qonnx_tools.program import Buffer, If, Loop, MemorySpace, Op, Program, Step, Tensor, all_ops

_MOST_POINTS_IN_A_LOOP = 4096  # A longer loop is not followed iteration by iteration.


class Extent(NamedTuple):
    """Bytes of a buffer: the first, and one past the last."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def hull(self, other: "Extent") -> "Extent":
        return Extent(min(self.start, other.start), max(self.stop, other.stop))

    def overlaps(self, other: "Extent") -> bool:
        return self.start < other.stop and other.start < self.stop


Extents = dict[Buffer, Extent]


def extent_of(tensor: Tensor, iterations: range = range(1)) -> Extent:
    """All that it covers in these iterations of the enclosing loop."""
    first = tensor.offset + iterations[0] * tensor.step
    last = tensor.offset + iterations[-1] * tensor.step
    return Extent(min(first, last), max(first, last) + tensor.nbytes)


def include(extents: Extents, buffer: Buffer, extent: Extent) -> None:
    """Widens the buffer's extent to hold another."""
    known = extents.get(buffer)
    extents[buffer] = known.hull(extent) if known else extent


@dataclass(frozen=True)
class ProgramPoint:
    """One run of one op."""

    op: Op
    reads: tuple[Extent, ...]
    write: Extent
    live_out: Extents
    """What later ops, or the caller, will read of what is in the arena once the op is done."""
    is_exact: bool
    """If not, it stands for all iterations of a loop, and the extents of moving tensors cover all of them."""

    @cached_property
    def in_use(self) -> Extents:
        """The op's operands in the arena, and all that outlives it."""
        extents = dict(self.live_out)
        for x, extent in zip(self.op.operands, (*self.reads, self.write), strict=True):
            if x.buffer.space is MemorySpace.ARENA:
                include(extents, x.buffer, extent)
        return extents

    @cached_property
    def bytes_in_use(self) -> int:
        """If no operand overlaps another."""
        return sum(extent.size for extent in self.in_use.values())


def program_points(program: Program) -> list[ProgramPoint]:
    """In the order in which they happen."""
    walk = _BackwardWalk()
    for port in program.outputs:
        walk.read(port.tensor, extent_of(port.tensor))
    walk.through(program.steps, range(1))
    points = walk.points[::-1]
    # A buffer that is written in no simple order, or under a condition, seems needed from the very start.
    written = {port.tensor.buffer for port in program.inputs}
    for point in points:
        written.add(point.op.output.buffer)
        for buffer in point.live_out.keys() - written:
            del point.live_out[buffer]
    return points


class _BackwardWalk:
    def __init__(self) -> None:
        self.points: list[ProgramPoint] = []
        self._live: Extents = {}

    def read(self, tensor: Tensor, extent: Extent) -> None:
        if tensor.buffer.space is MemorySpace.ARENA:
            include(self._live, tensor.buffer, extent)

    def through(self, steps: Sequence[Step], iterations: range) -> None:
        for step in reversed(steps):
            if isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, If):
                self._branch(step, iterations)
            else:
                self._op(step, iterations)

    def _loop(self, loop: Loop) -> None:
        if loop.count * len(list(all_ops(loop.body))) <= _MOST_POINTS_IN_A_LOOP:
            for iteration in reversed(range(loop.count)):
                self.through(loop.body, range(iteration, iteration + 1))
        else:
            for _ in range(2):  # The second time round sees what one iteration leaves for the next.
                self.through(loop.body, range(loop.count))

    def _branch(self, branch: If, iterations: range) -> None:
        live_if_skipped = dict(self._live)
        self.through(branch.body, iterations)
        for buffer, extent in live_if_skipped.items():
            include(self._live, buffer, extent)
        self.read(branch.flag, extent_of(branch.flag, iterations))

    def _op(self, op: Op, iterations: range) -> None:
        reads = tuple(extent_of(x, iterations) for x in op.inputs)
        write = extent_of(op.output, iterations)
        is_exact = len(iterations) == 1 or not any(x.step for x in op.operands)
        self.points.append(ProgramPoint(op, reads, write, dict(self._live), is_exact))
        if op.output.buffer in self._live and write.size == op.output.nbytes:
            self._kill(op.output.buffer, write)
        for x, extent in zip(op.inputs, reads, strict=True):
            self.read(x, extent)

    def _kill(self, buffer: Buffer, write: Extent) -> None:
        """What is live is one run of bytes, so a write can only shorten it from an end."""
        start, stop = self._live.pop(buffer)
        if write.start <= start < write.stop:
            start = write.stop
        if write.start < stop <= write.stop:
            stop = write.start
        if start < stop:
            self._live[buffer] = Extent(start, stop)
