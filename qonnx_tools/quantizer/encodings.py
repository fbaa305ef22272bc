"""From statistics and formats to an encoding for each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeVar

import numpy as np

from qonnx_tools.calibrate.grid import UNLIMITED, Grid, Range
from qonnx_tools.calibrate.network import Network, only_moves
from qonnx_tools.calibrate.ranges import SPARE_ROOM, RangeRule, choose_range, observed_range
from qonnx_tools.calibrate.statistics import Statistics, TensorStatistics
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.graph import constant_of
from qonnx_tools.ops import Layer, Role
from qonnx_tools.ops.embedding import is_embedding
from qonnx_tools.partition import Partition
from qonnx_tools.quantizer.formats import Format, Options, Selector
from qonnx_tools.quantizer.groups import necessary_ties
from qonnx_tools.quantizer.plan import Plan, Room

WIDE_BITS = 16
SIMILAR_RANGES = 2.0
MASKED = -5000.0
MASK_DEPTH = 16.0
LEVELS_OF_RAW_DATA = 32
INNER_ALLOWANCE = 0.05
"""The share of the noise that room for unseen values may add, over all inner tensors."""
OUTER_ALLOWANCE = 0.02
"""The same for each input and output. They get no other room, being often the noisiest tensors."""

Settings = TypeVar("Settings", bound=Options)


@dataclass
class Encodings:
    tensors: dict[str, Encoding] = field(default_factory=dict)
    narrowed: dict[str, Encoding] = field(default_factory=dict)
    """Wide tensors that linear layers read through a second, narrower quantizer."""
    groups: list[list[str]] = field(default_factory=list)
    """The tensors that share each encoding."""
    dead: list[str] = field(default_factory=list)
    """Tensors that were always zero."""

    def read_as(self, group: Sequence[str]) -> Encoding:
        """The coarsest encoding that a reader of the group sees."""
        return next((self.narrowed[name] for name in group if name in self.narrowed), self.tensors[group[0]])

    def read_by(self, layer: Layer) -> Encoding:
        name = layer.inputs[0].name
        return self.narrowed.get(name, self.tensors[name])


def choose_encodings(network: Network, plan: Plan, statistics: Statistics) -> Encodings:
    return _Chooser(network, plan, statistics).choose()


def weight_format(layer: Layer, plan: Plan) -> Format:
    chosen = plan.format
    if bits := plan.weight_bits.get(layer.head.name):
        chosen = chosen.model_copy(update={"weight_bits": bits})
    return _overridden(chosen, plan.format_overrides, [(layer, layer.outputs[0].name)])


def require_matches(network: Network, overrides: Sequence[Selector]) -> None:
    """An override that matches nothing is a typing mistake."""
    for override in overrides:
        if not any(_selects(override, network.makers.get(name), name) for name in network.tensors):
            raise override.unmatched([node for layer in network.all_layers for node in layer.nodes])


def _selects(override: Selector, maker: Layer | None, tensor: str) -> bool:
    return override.matches(maker.nodes if maker else (), [tensor])


def _overridden(base: Settings, overrides: Sequence[Selector], made: Sequence[tuple[Layer | None, str]]) -> Settings:
    for override in overrides:
        if any(_selects(override, maker, name) for maker, name in made):
            base = base.model_copy(update=override.settings)
    return base


class _Chooser:
    def __init__(self, network: Network, plan: Plan, statistics: Statistics) -> None:
        self.network, self.plan, self.statistics = network, plan, statistics
        sizes = [size for tensor in statistics.tensors.values() if (size := max(-tensor.low, tensor.high)) > 0]
        self.noise = {
            name: tensor.effect.gain * (max(tensor.high, 0) - min(tensor.low, 0)) ** 2
            for name, tensor in statistics.tensors.items()
            if tensor.effect
        }
        self.total_noise = sum(self.noise.values())
        self.ties = necessary_ties(network)
        self.recurrent = self._recurrent_tensors(self.ties)
        self.usual_size = float(np.median(sizes)) if sizes else 1.0

    def choose(self) -> Encodings:
        self._tie_merges(self.ties)
        found = Encodings(groups=self.ties.sets(self.network.tensors))
        for group in found.groups:
            seen, grid = observed_range(self._observations(group)), self._grid(group)
            encoding = self._given_encoding(group, seen) or self._encoding(group, grid)
            found.tensors.update(dict.fromkeys(group, encoding))
            if seen.low == seen.high:
                found.dead.append(group[0])
            if group[0] in self.recurrent and self.plan.format.activation_bits <= 8 < grid.bits:
                for name in group:
                    linear = any(layer.role is Role.LINEAR for layer in self.network.readers[name])
                    if linear and not self.network.in_loop(name) and name not in self.plan.activation_bits:
                        found.narrowed[name] = self._encoding([name], self.plan.format.grid)
        return found

    def _observations(self, group: Sequence[str]) -> list[TensorStatistics]:
        return [self.statistics.tensors[name] for name in group if name in self.statistics.tensors]

    def _made(self, group: Sequence[str]) -> list[tuple[Layer | None, str]]:
        return [(self.network.makers.get(name), name) for name in group]

    def _recurrent_tensors(self, ties: Partition[str]) -> set[str]:
        """Those in loops, where errors pile up from step to step, and what is only joined together from them."""
        roots = {ties.find(name) for name in self.network.tensors if self.network.in_loop(name)}
        for layer in self.network.layers:
            if layer.role is Role.MOVE and all(ties.find(value.name) in roots for value in layer.inputs):
                roots.update(ties.find(value.name) for value in layer.outputs)
        return {name for name in self.network.tensors if ties.find(name) in roots}

    def _grid(self, group: Sequence[str]) -> Grid:
        chosen = [self.plan.activation_bits[name] for name in group if name in self.plan.activation_bits]
        bits = WIDE_BITS if group[0] in self.recurrent else max(chosen, default=self.plan.format.activation_bits)
        base = self.plan.format.model_copy(update={"activation_bits": bits})
        return _overridden(base, self.plan.format_overrides, self._made(group)).grid

    def _tie_merges(self, ties: Partition[str]) -> None:
        """A Concat is free for the inputs that have its encoding. One that nothing else reads loses nothing by it."""
        members = {ties.find(group[0]): group for group in ties.sets(self.network.tensors)}
        for layer in self.network.all_layers:
            names = [value.name for value in layer.inputs if value.name in self.network.tensors]
            if layer.role is Role.MOVE and not only_moves(layer):
                anchor = layer.outputs[0].name
            elif layer.head.op in ("Add", "Sub") and names and self.plan.tie_merges and self.plan.format.power_of_two:
                anchor = names[0]
            else:
                continue
            for name in names:
                first, second = members[ties.find(anchor)], members[ties.find(name)]
                if first is not second and self._may_share(layer, first, second):
                    ties.join(anchor, name)
                    first += second

    def _may_share(self, merge: Layer, group: Sequence[str], joining: Sequence[str]) -> bool:
        grid, ranges = self._grid(group), [observed_range(self._observations(names)) for names in (group, joining)]
        if grid != self._grid(joining) or any(self._given_encoding(names, Range(0, 0)) for names in (group, joining)):
            return False
        both = ranges[0].union(ranges[1])

        def loses_little(names: Sequence[str], own: Range) -> bool:
            readers = (layer for name in names for layer in self.network.readers[name])
            shown = any(map(self.network.is_output, names))
            if not shown and all(each is merge or only_moves(each) for each in readers):
                return True
            return own == both or (self.plan.tie_merges and both.width <= SIMILAR_RANGES * own.width)

        return loses_little(group, ranges[0]) and loses_little(joining, ranges[1])

    def _given_encoding(self, group: Sequence[str], seen: Range) -> Encoding | None:
        """That of an integer input which is cast to float, unless the group has other values too."""
        for name in group:
            node = self.network.tensors[name].inputs[0] if self.network.tensors[name].inputs else None
            if node and node.op == "Cast" and (dtype := np.dtype(node.inputs[0].dtype)).kind in "iu":
                given = Encoding.of(1, 0, dtype)
                if dtype.itemsize <= 2 and given.low <= seen.low and seen.high <= given.high:
                    return given
        return None

    def _encoding(self, group: Sequence[str], grid: Grid) -> Encoding:
        observations = self._observations(group)
        seen = observed_range(observations)
        makers = [layer for layer, _ in self._made(group) if layer and not only_moves(layer)]
        if tables := [_whole_table(layer) for layer in makers if is_embedding(layer.head)]:
            seen = reduce(Range.union, tables, seen)
        if seen.low == seen.high:
            return grid.encoding(Range(0, self.usual_size))
        if tables:
            return grid.encoding(seen)
        if on_steps := self._on_steps(group, grid, seen):
            return on_steps
        probabilities = bool(makers) and all(layer.head.op == "Softmax" for layer in makers) and seen.low == 0
        if probabilities and seen.high <= 1 and any(map(self.network.is_output, group)):
            return grid.encoding(Range(0, 1))
        options = _overridden(self.plan.ranges, self.plan.range_overrides, self._made(group))
        rule = RangeRule(options.method, options.percentile, self._room(group))
        limits = self._limits(group, grid, seen)
        if rule.method == "output" and (grid.bits > 12 or any(map(self.network.in_loop, group))):
            rule = RangeRule("minmax")
        low, high = choose_range(observations, rule, grid, limits)
        # Wide tensors can spare up to a bit for values that the data did not show.
        advised = max(self.plan.room.get(name, Room()).advised for name in group)
        room = advised * 2 ** (max(grid.bits - 8, 0) / 8) if rule.method == "minmax" else 1
        chosen = Range(low * room, high * room).within(limits)
        return grid.encoding(chosen if chosen.low < chosen.high else seen)

    def _room(self, group: Sequence[str]) -> float:
        """What rescaling gained may be spent, and a tensor that adds little to the noise may add a little more."""
        gained = min((self.plan.room.get(name, Room()).gained for name in group if name in self.noise), default=1)
        own = sum(self.noise.get(name, 0) for name in group)
        if all(map(self.network.is_inner, group)):
            gained, allowance = gained * SPARE_ROOM, INNER_ALLOWANCE / len(self.noise or [0])
        else:
            allowance = OUTER_ALLOWANCE
        return float(np.sqrt(gained**2 + (allowance * (self.total_noise - own) / own if own else 0)))

    def _on_steps(self, group: Sequence[str], grid: Grid, seen: Range) -> Encoding | None:
        """An encoding that holds each value of a stepped input exactly."""
        steps = [self.plan.input_steps[name] for name in group if name in self.plan.input_steps]
        encoding = grid.encoding(seen)
        if len(steps) != 1 or grid.power_of_two or encoding.scale > steps[0] * 1.001:
            return None
        coarse = seen.width < LEVELS_OF_RAW_DATA * steps[0]
        codes_a_step = int(steps[0] * 1.001 / encoding.scale) if coarse else 1
        return replace(encoding, scale=float(np.float32(steps[0] / codes_a_step)))

    def _limits(self, group: Sequence[str], grid: Grid, seen: Range) -> Range:
        """Where tables have stopped changing, as a sigmoid has far from zero, and no other reader has values."""
        needed, is_limited = Range(0, 0), False
        for name in (name for name in group if name in self.statistics.tensors):
            # What a loop or a movement reads turns up again as another tensor of the group.
            readers = [
                each for each in self.network.readers[name] if not only_moves(each) and each.role is not Role.LOOP
            ]
            own = observed_range(self._observations([name]))
            scores = self._observations([value.name for x in readers for value in x.inputs if value.name != name])
            if scores and own.low < MASKED and {(x.head.op, x.nodes[-1].op) for x in readers} == {("Add", "Softmax")}:
                # A mask need only take a score far enough below the others to vanish in the Softmax.
                depth = observed_range(scores).width + own.high + MASK_DEPTH
                needed, is_limited = needed.union(Range(-depth, own.high)), True
                continue
            if self.network.is_output(name) or any(layer.role is not Role.TABLE for layer in readers):
                needed = needed.union(Range(2 * own.low, 2 * own.high))
                continue
            for layer in readers:
                bits = max(grid.bits, self._grid([layer.outputs[0].name]).bits)
                needed, is_limited = needed.union(_unsaturated(layer, seen, bits)), True
        return needed if is_limited and needed.low < needed.high else UNLIMITED


def _whole_table(embedding: Layer) -> Range:
    """Calibration shows few of an embedding's rows, but all of them are known."""
    table = constant_of(embedding.head.inputs[0])
    return Range(0, 0) if table is None else Range(*np.clip([table.min(), table.max()], *embedding.clamp).tolist())


def _unsaturated(table: Layer, seen: Range, bits: int) -> Range:
    points = np.linspace(2 * seen.low, 2 * seen.high, 2049, dtype=np.float32)
    values = np.asarray(table.function(points), np.float64)
    inside = values[(points >= seen.low) & (points <= seen.high)]
    if not np.isfinite(values).all():
        return UNLIMITED
    tolerance = np.ptp(inside) / 2 ** (bits + 2)
    first = np.argmax(np.abs(values - values[0]) > tolerance) - 1
    last = len(points) - np.argmax(np.abs(values[::-1] - values[-1]) > tolerance)
    return UNLIMITED if first < 0 else Range(float(points[first]), float(points[last]))
