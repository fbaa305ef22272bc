"""Ordering independent steps for the lowest peak of memory, by a beam search."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from qonnx_tools.memory.liveness import Extent, extent_of
from qonnx_tools.program import Buffer, Loop, MemorySpace, Program
from qonnx_tools.program.optimize.uses import Uses

_BEAM = 8
_CHOICES = 6  # Of the steps that are ready, those that became so last are tried.


@dataclass
class _Node:
    """A step at the top level. Sets of nodes are bit masks."""

    waits_for: int
    followers: list[int]
    buffers: list[Buffer]


class _Prefix(NamedTuple):
    peak: int
    live: int
    done: int
    ready: tuple[int, ...]
    chosen: "tuple[int, _Prefix] | None"


def schedule(program: Program) -> Program:
    """The steps keep their order unless another needs less memory."""
    graph = _Graph(program)
    given, beam = graph.start, [graph.start]
    for number in range(len(program.steps)):
        given = graph.extended(given, number)
        longer = [graph.extended(prefix, node) for prefix in beam for node in prefix.ready[:_CHOICES]]
        best: dict[int, _Prefix] = {}
        for prefix in sorted(longer, key=lambda prefix: (prefix.peak, prefix.live)):
            best.setdefault(prefix.done, prefix)
        beam = list(best.values())[:_BEAM]
    if beam[0].peak >= given.peak:
        return program
    return replace(program, steps=tuple(program.steps[number] for number in _backwards(beam[0]))[::-1])


def _backwards(prefix: _Prefix) -> Iterator[int]:
    while prefix.chosen:
        number, prefix = prefix.chosen
        yield number


class _Graph:
    def __init__(self, program: Program) -> None:
        self._nodes = [_Node(0, [], []) for _ in program.steps]
        self._users: defaultdict[Buffer, int] = defaultdict(int)
        self._inputs = {port.tensor.buffer for port in program.inputs}
        self._outputs = {port.tensor.buffer for port in program.outputs}
        numbers, uses = {step: number for number, step in enumerate(program.steps)}, Uses(program)
        guards = {first: step for step, (first, _) in uses.spans.items()}
        for buffer, found in uses.of.items():
            reads: list[tuple[int, Extent]] = []
            writes: list[tuple[int, Extent]] = []
            for use in found:
                if step := use.scope[0] if use.scope else use.op or guards.get(use.position):
                    turns = max((inner.count for inner in use.scope if isinstance(inner, Loop)), default=1)
                    access = numbers[step], extent_of(use.tensor, (0, turns - 1))
                    self._link(buffer, *access, writes + reads if use.writes else writes)
                    (writes if use.writes else reads).append(access)
        ready = tuple(number for number, node in enumerate(self._nodes) if not node.waits_for)
        self.start = _Prefix(0, sum(buffer.size for buffer in self._inputs), 0, ready, None)

    def _link(self, buffer: Buffer, number: int, extent: Extent, earlier: list[tuple[int, Extent]]) -> None:
        node = self._nodes[number]
        for other, (start, stop) in earlier:
            if other != number and start < extent[1] and extent[0] < stop and not node.waits_for >> other & 1:
                node.waits_for |= 1 << other
                self._nodes[other].followers.append(number)
        if buffer.space is MemorySpace.ARENA and not self._users[buffer] >> number & 1:
            self._users[buffer] |= 1 << number
            node.buffers.append(buffer)

    def extended(self, prefix: _Prefix, number: int) -> _Prefix:
        """An output is taken to overlap the largest input that it is the last to read."""
        node, done = self._nodes[number], prefix.done | 1 << number
        born = sum(x.size for x in node.buffers if not self._users[x] & prefix.done and x not in self._inputs)
        freed = [x.size for x in node.buffers if self._users[x] & done == self._users[x] and x not in self._outputs]
        peak = max(prefix.peak, prefix.live + max(born - max(freed, default=0), 0))
        fresh = sorted(other for other in node.followers if not self._nodes[other].waits_for & ~done)
        at = prefix.ready.index(number)
        ready = (*fresh, *prefix.ready[:at], *prefix.ready[at + 1 :])
        return _Prefix(peak, prefix.live + born - sum(freed), done, ready, (number, prefix))
