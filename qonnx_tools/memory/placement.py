"""Packing items into as few bytes as a short search finds, given the distances that pairs of them must avoid.

An output that overlaps its input lies below it, so a chain of layers drifts down the arena until one of them can
jump back to the top. The search fixes a capacity, places items in order of time, and takes back choices that fail.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qonnx_tools.fixedpoint import round_up

_WORD = 4
# The budget of one search, in placements: this many for each item, and some to spare.
_TRIES_AN_ITEM = 3
_SPARE_TRIES = 200
_PRECISION = 1 / 128  # Of the capacity, at which the bisection ends.


class Distances(NamedTuple):
    """An open interval of one item's offset less another's."""

    low: int
    high: int


@dataclass(eq=False)
class Item:
    size: int
    is_scratch: bool = False
    first_use: float = math.inf
    last_use: float = -math.inf
    forbidden: "dict[Item, Distances]" = field(default_factory=dict)

    def used_at(self, time: int) -> None:
        """Times must come in rising order."""
        self.first_use = min(self.first_use, time)
        self.last_use = time

    def avoid(self, other: "Item", distances: Distances) -> None:
        known = self.forbidden.get(other, distances)
        low = min(distances.low, known.low) // _WORD * _WORD
        high = _whole_words(max(distances.high, known.high))
        self.forbidden[other] = Distances(low, high)
        other.forbidden[self] = Distances(-high, -low)


Offsets = dict[Item, int]


def place(items: Sequence[Item], least: int) -> Offsets:
    """No plan is expected to need less than `least` bytes. That capacity is tried first, and then it bisects."""
    best = _largest_first(items)
    searches = [
        _Search(_ordered(items, lambda item: item.first_use), prefers_high=True),
        _Search(_ordered(items, lambda item: -item.last_use), prefers_high=False),
        _Search(_ordered(items, lambda item: -item.first_use), prefers_high=False),
    ]
    capacity = _whole_words(max([least, *(item.size for item in items)]))
    too_small = capacity - _WORD
    while _end(best) - too_small > max(_WORD, too_small * _PRECISION):
        for search in searches:
            if found := search.within(capacity):
                best = _compacted(found)
                break
        else:
            too_small = capacity
        capacity = _whole_words(too_small + (_end(best) - too_small) // 2)
    return best


def _ordered(items: Sequence[Item], time: Callable[[Item], float]) -> list[Item]:
    """Scratch comes right after the last buffer that it must avoid, where any free place will do for it."""
    buffers = sorted((item for item in items if not item.is_scratch), key=time)
    ranks = {item: rank for rank, item in enumerate(buffers)}
    for item in items:
        if item.is_scratch:
            ranks[item] = max((ranks[other] for other in item.forbidden), default=0)
    return sorted(ranks, key=lambda item: ranks[item])


def _whole_words(size: int) -> int:
    return round_up(size, _WORD)


def _end(offsets: Offsets) -> int:
    return max((offset + _whole_words(item.size) for item, offset in offsets.items()), default=0)


def _free_ends(blocked: list[tuple[int, int]], highest: int) -> list[int]:
    """Both ends of each run of offsets up to `highest` that no open interval blocks, in rising order."""
    ends: list[int] = []
    start = 0
    for low, high in sorted(blocked):
        if start > highest:
            break
        if low >= start:
            ends += [start, min(low, highest)]
        start = max(start, high)
    if start <= highest:
        ends += [start, highest]
    return list(dict.fromkeys(ends))


def _lowest(item: Item, offsets: Offsets) -> int:
    """The lowest offset that the items placed so far leave free."""
    blocked = [
        (offsets[other] + low, offsets[other] + high)
        for other, (low, high) in item.forbidden.items()
        if other in offsets
    ]
    offset = 0
    for low, high in sorted(blocked):
        if low >= offset:
            break
        offset = max(offset, high)
    return offset


def _largest_first(items: Sequence[Item]) -> Offsets:
    offsets: Offsets = {}
    for item in sorted(items, key=lambda item: -item.size):
        offsets[item] = _lowest(item, offsets)
    return offsets


def _compacted(offsets: Offsets) -> Offsets:
    """With the slack of the capacity squeezed out."""
    for item in sorted(offsets, key=lambda item: offsets[item]):
        offsets[item] = _lowest(item, offsets)
    return offsets


class _Search:
    """Depth first, with a budget. An item's depth is its place in the order."""

    def __init__(self, order: list[Item], prefers_high: bool) -> None:
        """High places suit an order that goes forwards in time, and low ones an order that goes backwards."""
        self._order = order
        self._prefers_high = prefers_high
        depths = {item: depth for depth, item in enumerate(order)}
        self._constraints: list[list[tuple[int, Distances]]] = []
        """For each depth, the shallower items that it must avoid."""
        self._needed_until: list[int] = []
        """For each depth, the deepest item that must avoid it."""
        for depth, item in enumerate(order):
            neighbours = [(depths[other], distances) for other, distances in item.forbidden.items()]
            self._constraints.append([(other, distances) for other, distances in neighbours if other < depth])
            self._needed_until.append(max((other for other, _ in neighbours), default=0))
        self._frontiers: list[list[int]] = [[]]
        """For each depth, the placed items that items yet to come depend on."""
        for depth in range(len(order)):
            self._frontiers.append([n for n in (*self._frontiers[-1], depth) if self._needed_until[n] > depth])

    def within(self, capacity: int) -> Offsets | None:
        count = len(self._order)
        offsets = [0] * count
        seen: set[tuple[int, ...]] = set()
        choices = [self._choices(0, offsets, capacity)]
        tries_left = _TRIES_AN_ITEM * count + _SPARE_TRIES
        while choices and tries_left:
            if not choices[-1]:
                choices.pop()
                continue
            tries_left -= 1
            depth = len(choices)
            offsets[depth - 1] = choices[-1].pop()
            if depth == count:
                return dict(zip(self._order, offsets, strict=True))
            # The rest of the search depends on the frontier alone, so one that failed before would fail again.
            state = (depth, *[offsets[n] for n in self._frontiers[depth]])
            if state not in seen:
                seen.add(state)
                choices.append(self._choices(depth, offsets, capacity))
        return None

    def _choices(self, depth: int, offsets: list[int], capacity: int) -> list[int]:
        """The favourite comes last."""
        blocked = [(offsets[other] + low, offsets[other] + high) for other, (low, high) in self._constraints[depth]]
        ends = _free_ends(blocked, highest=capacity - _whole_words(self._order[depth].size))
        if not self._prefers_high:
            ends.reverse()
        constrains_others = self._needed_until[depth] > depth
        return ends if constrains_others else ends[-1:]
