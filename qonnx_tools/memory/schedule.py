"""Ordering independent steps for the lowest peak of memory, by a beam search."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from qonnx_tools.memory.liveness import Extent, extent_of
from qonnx_tools.program import Buffer, MemorySpace, Program, Step
from qonnx_tools.program.optimize.uses import Use, Uses

_BEAM_WIDTH = 8
_CHOICES = 6  # Of the steps that are ready, those that became so last are tried.


@dataclass
class _Node:
    """A step at the top level, known by its number. Sets of nodes are bit masks."""

    waits_for: int = 0
    followers: list[int] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    """Those of the arena that it uses."""


class _Touch(NamedTuple):
    node: int
    extent: Extent


class _Prefix(NamedTuple):
    """The start of a schedule, as a list that is linked backwards."""

    peak: int
    live_bytes: int
    done: int
    ready: tuple[int, ...]
    last: int = -1
    before: "_Prefix | None" = None

    def order(self) -> list[int]:
        backwards = []
        prefix = self
        while prefix.before:
            backwards.append(prefix.last)
            prefix = prefix.before
        return backwards[::-1]


def schedule(program: Program) -> Program:
    """The steps keep their order unless another needs less memory."""
    graph = _Graph(program)
    given = graph.start
    beam = [graph.start]
    for number in range(len(program.steps)):
        given = graph.extended(given, number)
        longer = [graph.extended(prefix, node) for prefix in beam for node in prefix.ready[:_CHOICES]]
        best: dict[int, _Prefix] = {}
        for prefix in sorted(longer, key=lambda prefix: (prefix.peak, prefix.live_bytes)):
            best.setdefault(prefix.done, prefix)
        beam = list(best.values())[:_BEAM_WIDTH]
    if beam[0].peak >= given.peak:
        return program
    return replace(program, steps=tuple(program.steps[number] for number in beam[0].order()))


class _Graph:
    """A step waits for each earlier one that touches the same bytes, unless both only read them."""

    def __init__(self, program: Program) -> None:
        self._nodes = [_Node() for _ in program.steps]
        self._users: defaultdict[Buffer, int] = defaultdict(int)
        self._inputs = set() if program.keeps_inputs else {port.tensor.buffer for port in program.inputs}
        self._outputs = {port.tensor.buffer for port in program.outputs}
        numbers = {step: number for number, step in enumerate(program.steps)}
        uses = Uses(program)
        structures: dict[int, Step] = {span.first: step for step, span in uses.spans.items()}

        def top_level_step(use: Use) -> Step | None:
            """None for a port. The use of a flag has the position of its `If`."""
            return use.scope[0] if use.scope else use.op or structures.get(use.position)

        for buffer, found in uses.of.items():
            reads: list[_Touch] = []
            writes: list[_Touch] = []
            for use in found:
                step = top_level_step(use)
                if step is None:
                    continue
                iterations = range(use.loop.count if use.loop else 1)
                touch = _Touch(numbers[step], extent_of(use.tensor, iterations))
                self._add_user(buffer, touch.node)
                if use.writes:
                    self._order_after(touch, writes + reads)
                    writes.append(touch)
                else:
                    self._order_after(touch, writes)
                    reads.append(touch)
        ready = tuple(number for number, node in enumerate(self._nodes) if not node.waits_for)
        self.start = _Prefix(peak=0, live_bytes=sum(buffer.size for buffer in self._inputs), done=0, ready=ready)

    def _add_user(self, buffer: Buffer, number: int) -> None:
        if buffer.space is MemorySpace.ARENA and not _contains(self._users[buffer], number):
            self._users[buffer] |= 1 << number
            self._nodes[number].buffers.append(buffer)

    def _order_after(self, touch: _Touch, earlier: list[_Touch]) -> None:
        node = self._nodes[touch.node]
        for other, extent in earlier:
            if other != touch.node and extent.overlaps(touch.extent) and not _contains(node.waits_for, other):
                node.waits_for |= 1 << other
                self._nodes[other].followers.append(touch.node)

    def extended(self, prefix: _Prefix, number: int) -> _Prefix:
        """An output is taken to overlap the largest input that it is the last to read."""
        node = self._nodes[number]
        done = prefix.done | 1 << number
        born = sum(x.size for x in node.buffers if not self._users[x] & prefix.done and x not in self._inputs)
        freed = [x.size for x in node.buffers if not self._users[x] & ~done and x not in self._outputs]
        growth = max(born - max(freed, default=0), 0)
        newly_ready = sorted(other for other in node.followers if not self._nodes[other].waits_for & ~done)
        at = prefix.ready.index(number)
        return _Prefix(
            peak=max(prefix.peak, prefix.live_bytes + growth),
            live_bytes=prefix.live_bytes + born - sum(freed),
            done=done,
            ready=(*newly_ready, *prefix.ready[:at], *prefix.ready[at + 1 :]),
            last=number,
            before=prefix,
        )


def _contains(nodes: int, number: int) -> bool:
    return bool(nodes >> number & 1)
