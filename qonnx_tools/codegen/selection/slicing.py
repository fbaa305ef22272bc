"""Cutting the layers of a build that take longer than a step, in the way that costs the least."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from qonnx_tools.codegen.build import Build
from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.portable.resumable import resumable_kernels
from qonnx_tools.codegen.selection.footprint import CALL_BYTES
from qonnx_tools.codegen.selection.offers import Demand, Offer, Prices, best_deal, by_weights, least_bound, likeness
from qonnx_tools.codegen.slices import Charges
from qonnx_tools.fixedpoint import divide_up, round_up
from qonnx_tools.memory import plan_arena
from qonnx_tools.memory.arena import pressure
from qonnx_tools.memory.liveness import program_points
from qonnx_tools.memory.loops import roll_loops
from qonnx_tools.memory.reversed_tiles import reversed_tiles_of
from qonnx_tools.program import If, Loop, Op, Step, all_ops, map_ops
from qonnx_tools.program.cutting import Cutter, has_channel_groups, is_per_channel
from qonnx_tools.program.ops import Conv, FloatConv

_CHANNEL_MULTIPLE = 4
_MOST_CALLS = 256
"""That one op may become in the source, apart from those for its first and last rows."""
_MOST_TILES_IN_A_ROW = 32
_MANY_PIXELS = 64
"""With so many in a tile, reading the weights for each tile hardly counts, and channel groups can gain nothing."""
_DETOUR = 1.2
"""Prices may rise by this factor on the way to tiles of whole rows, which the fastest kernels need."""
_FINER = 1.15
"""The least factor by which the number of tiles rises, each time that they are too slow."""

Kernels = Mapping[Op, Kernel[Any]]


@dataclass(frozen=True, eq=False)
class Catalogue:
    """The kernels that pieces can have. A search for a build keeps it, as it cuts the same layers many times."""

    candidates: Callable[[Op], Sequence[Kernel[Any]]]
    examples: dict[Hashable, list[Offer]] = field(default_factory=dict)
    """For one piece of each kind, of each layer."""


def in_slices(build: Build, bound: int, catalogue: Catalogue, prices: Prices) -> Build:
    """If some layer cannot be cut finely enough, the result's `step_cycles` is the least above `bound` that works.

    The room in `prices` is that by which the arena may grow for free.
    """
    layers = _layers(build, catalogue, prices)
    cuts: dict[_Layer, tuple[_Cut, Kernels]] = {}
    bottleneck = None
    # Those that cannot be cut at all come first, as the rest would be cut again if they raised the bound.
    waiting = sorted(layers, key=lambda layer: layer.uncut_bound > bound and layer.can_be_cut)
    while layer := next((each for each in waiting if each not in cuts and each.uncut_bound > bound), None):
        if found := layer.best_cut(bound):
            cuts[layer] = found
        else:
            bound = layer.least_bound
            bottleneck = layer.kernels[layer.largest]
            cuts.clear()
    in_steps = replace(build, step_cycles=bound, bottleneck=bottleneck)
    if not cuts:
        return in_steps
    pieces = {op: steps for cut, _ in cuts.values() for op, steps in cut.steps.items()}
    chosen = {**build.kernels, **{op: kernel for _, each in cuts.values() for op, kernel in each.items()}}
    program = replace(build.program, steps=map_ops(build.program.steps, lambda op: pieces.get(op, [op])))
    kernels = {op: chosen[op] for op, _ in all_ops(program.steps)}
    arena = plan_arena(program, {op: kernel.needs for op, kernel in kernels.items()})
    return replace(in_steps, program=program, kernels=kernels, arena=arena, uncut=build)


def _layers(build: Build, catalogue: Catalogue, prices: Prices) -> "list[_Layer]":
    """The row tiles of a fused layer count as one, since they must go on sharing their weights."""
    runs = dict(all_ops(build.program.steps))
    looped = set(_looped_ops(build.program.steps))
    reversed_ops = reversed_tiles_of(build.program)
    rooms: dict[Op, int] = {}
    for point in program_points(build.program):
        kernel = build.kernels[point.op]
        room = build.arena.size - pressure(point, kernel.needs) + Offer(kernel).working_bytes
        rooms[point.op] = min(rooms.get(point.op, room), room)
    return [
        _Layer(
            kernels={op: build.kernels[op] for op in ops},
            runs=runs,
            looped=looped,
            is_reversed=reversed_ops.issuperset(ops),
            catalogue=catalogue,
            prices=prices._replace(room=prices.room + min(rooms[op] for op in ops)),
        )
        for ops in by_weights(runs, key=_weights_key)
    ]


def _weights_key(op: Conv | FloatConv) -> Hashable:
    return id(op.weights), id(op.bias)


def _looped_ops(steps: Sequence[Step]) -> Iterator[Op]:
    for step in steps:
        if isinstance(step, Loop):
            yield from (op for op, _ in all_ops(step.body))
        elif isinstance(step, If):
            yield from _looped_ops(step.body)


@dataclass(frozen=True, eq=False)
class _Cut:
    steps: Mapping[Op, Sequence[Step]]
    """What takes the place of each op."""
    runs: Mapping[Op, int]
    """Of each piece, in an inference."""
    temporary_bytes: int

    @cached_property
    def kinds(self) -> dict[Op, Op]:
        """For each piece, the first that is like it."""
        firsts: dict[Hashable, Op] = {}
        return {op: firsts.setdefault(likeness(op), op) for op in self.runs}

    @cached_property
    def groups(self) -> list[list[Op]]:
        """The pieces that share their weights."""
        return by_weights(self.runs, key=lambda op: id(op.weights))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Layer:
    kernels: Kernels
    """Its ops as they are."""
    runs: Mapping[Op, int]
    looped: set[Op]
    is_reversed: bool
    catalogue: Catalogue
    prices: Prices

    @cached_property
    def uncut_bound(self) -> int:
        return max(Offer(kernel).least_bound for kernel in self.kernels.values())

    @property
    def can_be_cut(self) -> bool:
        return has_channel_groups(self.largest) or Cutter().rows(self.largest) > 1

    @cached_property
    def least_bound(self) -> int:
        """`best_cut` finds one for this bound, and for any greater."""
        cut = self._finest
        finest = max(least_bound([Demand(self._offers(op), 1) for op in group]) for group in cut.groups)
        return int(min(finest, self.uncut_bound))

    def best_cut(self, bound: int) -> tuple[_Cut, Kernels] | None:
        """Cuts are compared by one piece of each kind. Only the best gets a kernel for every piece."""
        for _, cut, examples in sorted(self._estimates(bound), key=lambda estimate: estimate[0]):
            if kernels := self._kernels_for(cut, bound, examples):
                return cut, kernels
        kernels = self._kernels_for(self._finest, bound, {})
        return (self._finest, kernels) if kernels else None

    @cached_property
    def largest(self) -> Op:
        return max(self.kernels, key=lambda op: op.macs)

    def _estimates(self, bound: int) -> Iterator[tuple[float, _Cut, Kernels]]:
        """With ever fewer channels in a piece, and so more pixels, for as long as that gains."""
        y = self.largest.output
        pixels = y.size // y.channels
        pieces = self.kernels[self.largest].cost.cycles / bound
        lowest_price = math.inf
        for channels in self._channel_counts(least_groups=pieces / pixels):
            tiles = max(math.ceil(pieces * (channels or y.channels) / y.channels), 1)
            price = math.inf
            for cut in self._fitting_cuts(channels, tiles, bound):
                if estimate := self._estimate(cut, bound):
                    price = min(price, estimate[0])
                    yield estimate[0], cut, estimate[1]
            has_whole_rows = tiles <= y.shape[0] // 2
            can_gain = 1 < pixels < _MANY_PIXELS * tiles and not is_per_channel(self.largest)
            if price < math.inf and not can_gain:
                return
            if price > lowest_price * (1 if has_whole_rows else _DETOUR):
                return
            lowest_price = min(lowest_price, price)

    def _channel_counts(self, least_groups: float) -> Iterator[int | None]:
        if least_groups <= 1 or is_per_channel(self.largest) or not has_channel_groups(self.largest):
            yield None
        if not has_channel_groups(self.largest):
            return
        y = self.largest.output
        growth = _FINER if y.size == y.channels else 2
        groups = max(math.ceil(least_groups), 2)
        count = y.channels
        while count > self._fewest_channels:
            multiple = 2 * _CHANNEL_MULTIPLE if y.channels > 2 * _CHANNEL_MULTIPLE * groups else _CHANNEL_MULTIPLE
            fewer = max(round_up(divide_up(y.channels, groups), multiple), self._fewest_channels)
            if fewer < count:
                count = fewer
                yield count
            groups = math.ceil(groups * growth)

    @cached_property
    def _fewest_channels(self) -> int:
        return round_up(divide_up(self.largest.output.channels, _MOST_CALLS), _CHANNEL_MULTIPLE)

    def _most_tiles(self, channels: int | None) -> int:
        """Loops do not nest, so the tiles of a row, and all those within a loop, are each a call in the source."""
        op = self.largest
        calls = _MOST_CALLS // divide_up(op.output.channels, channels or op.output.channels)
        if op in self.looped:
            return calls
        return Cutter().rows(op) * min(calls, _MOST_TILES_IN_A_ROW)

    def _fitting_cuts(self, channels: int | None, tiles: int, bound: int) -> Iterator[_Cut]:
        """The coarsest that fits with any kernels. Then a finer one, if the cheapest kernels may need that."""
        most = self._most_tiles(channels)
        while True:
            cut = self._cut(channels, min(tiles, most))
            demands = [each for _, each in self._demands(cut)]
            excess = max(map(least_bound, demands)) / bound
            if excess <= 1:
                yield cut
                deals = (best_deal(each, math.inf, self.prices) for each in demands)
                excess = max(offer.least_bound for deal in deals if deal for offer in deal.offers) / bound
                if excess > 1 and tiles < most:
                    yield self._cut(channels, min(math.ceil(tiles * max(excess, _FINER)), most))
                return
            if tiles >= most:
                return
            tiles = math.ceil(tiles * min(max(excess, _FINER), 2))

    @cached_property
    def _finest(self) -> _Cut:
        op = self.largest
        has_groups = has_channel_groups(op) and op.output.channels > self._fewest_channels
        channels = self._fewest_channels if has_groups else None
        return self._cut(channels, self._most_tiles(channels))

    def _cut(self, channels: int | None, tiles: int) -> _Cut:
        """`tiles` are those of the largest op."""
        cutter = Cutter(channels, self.is_reversed)
        steps: dict[Op, Sequence[Step]] = {}
        for op in self.kernels:
            bands = cutter.bands(op, divide_up(tiles * op.macs, self.largest.macs) if op.macs else tiles)
            steps[op] = [piece for band in bands for piece in band] if op in self.looped else list(roll_loops(bands))
        runs = {piece: count for op, own in steps.items() for piece, count in all_ops(own, self.runs[op])}
        return _Cut(steps, runs, cutter.temporary_bytes)

    def _demands(self, cut: _Cut) -> Iterator[tuple[list[Op], list[Demand]]]:
        """For one piece of each kind. The first channel group stands for all of its size."""
        runs = Counter[Op]()
        for op, kind in cut.kinds.items():
            runs[kind] += cut.runs[op]
        for group in cut.groups:
            if kinds := [op for op in group if op in runs]:
                yield kinds, [Demand(self._example_offers(op), runs[op]) for op in kinds]

    def _estimate(self, cut: _Cut, bound: int) -> tuple[float, Kernels] | None:
        """Its price, and a kernel for each kind of piece."""
        prices = self._prices_for(cut)
        charges = Charges(self.kernels[self.largest].core)
        price = prices.flash * CALL_BYTES * len(cut.runs) + (charges.part + charges.call) * sum(cut.runs.values())
        examples: dict[Op, Kernel[Any]] = {}
        for kinds, demands in self._demands(cut):
            copies = sum(cut.kinds[group[0]] is kinds[0] for group in cut.groups)
            deal = best_deal(demands, bound, prices, copies)
            if deal is None:
                return None
            price += deal.price
            examples |= {op: offer.kernel for op, offer in zip(kinds, deal.offers, strict=True)}
        return price, examples

    def _kernels_for(self, cut: _Cut, bound: int, examples: Kernels) -> Kernels | None:
        """Like the examples where that fits. Other weights may rule a kernel out, or make it slower."""
        prices = self._prices_for(cut)
        kernels: dict[Op, Kernel[Any]] = {}
        for group in cut.groups:
            alike = [Demand(self._offers(op, examples.get(cut.kinds[op])), cut.runs[op]) for op in group]
            deal = best_deal(alike, bound, prices)
            if deal is None and examples:
                deal = best_deal([Demand(self._offers(op), cut.runs[op]) for op in group], bound, prices)
            if deal is None:
                return None
            kernels |= {op: offer.kernel for op, offer in zip(group, deal.offers, strict=True)}
        return kernels

    def _prices_for(self, cut: _Cut) -> Prices:
        return self.prices._replace(room=self.prices.room - cut.temporary_bytes)

    def _offers(self, op: Op, example: Kernel[Any] | None = None) -> list[Offer]:
        kernels = list(self.catalogue.candidates(op))
        if self.largest not in self.looped:  # The cursor counts either iterations or phases.
            kernels += resumable_kernels(op, kernels[0].core)
        if example:
            kernels = [each for each in kernels if each.method == example.method]
            kernels = [each for each in kernels if each.cost.scratch == example.cost.scratch] or kernels
        return list(map(Offer, kernels))

    def _example_offers(self, op: Op) -> list[Offer]:
        layer = self.largest
        key = _weights_key(layer) if isinstance(layer, Conv | FloatConv) else layer, likeness(op)
        examples = self.catalogue.examples
        if key not in examples:
            examples[key] = self._offers(op)
        return examples[key]
