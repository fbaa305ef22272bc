"""From statistics and formats to an encoding for each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from qonnx_tools.calibrate.fallback import FALLBACK_KEY
from qonnx_tools.calibrate.grid import Grid, Range
from qonnx_tools.calibrate.network import Network, only_moves
from qonnx_tools.calibrate.ranges import RangeRule, choose_range, observed_range
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.calibrate.thresholds import find_thresholds, inputs_cut_to_integers, reaching
from qonnx_tools.calibrate.tuning import DEFAULT_HEADROOM
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.graph import constant_of, producer
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.ops.description import OutputKind
from qonnx_tools.ops.elementwise import cast_from_integers
from qonnx_tools.ops.embedding import is_embedding
from qonnx_tools.ops.whole_numbers import holds_whole_numbers
from qonnx_tools.partition import Partition
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.byte_inputs import ByteInputs
from qonnx_tools.quantizer.energies import Energies, find_energies
from qonnx_tools.quantizer.float_steps import FloatPart, find_float_part
from qonnx_tools.quantizer.groups import necessary_ties
from qonnx_tools.quantizer.overrides import overridden
from qonnx_tools.quantizer.plan import Headroom, Plan
from qonnx_tools.quantizer.saturation import clamp_limits, saturation_limits
from qonnx_tools.quantizer.signals import Signals

WIDE_BITS = 16


@dataclass
class Encodings:
    tensors: dict[str, Encoding] = field(default_factory=dict)
    narrowed: dict[str, Encoding] = field(default_factory=dict)
    """Wide tensors that linear layers read through a second, narrower quantizer."""
    groups: list[list[str]] = field(default_factory=list)
    """The tensors that share each encoding."""
    dead: list[str] = field(default_factory=list)
    """Tensors that were always zero."""
    of_bytes: set[str] = field(default_factory=set)
    """Tensors whose codes are the bytes of an input, so that more bits would gain nothing."""
    byte_ports: dict[str, Encoding] = field(default_factory=dict)
    """The inputs that firmware writes as bytes, whatever encoding the first layers read them in."""
    energies: Energies = field(default_factory=Energies)
    floats: FloatPart = field(default_factory=FloatPart)

    def read_as(self, group: Sequence[str]) -> Encoding:
        """The coarsest encoding that a reader of the group sees."""
        for name in group:
            if name in self.narrowed:
                return self.narrowed[name]
        return self.tensors[group[0]]

    def read_by(self, layer: Layer) -> Encoding:
        name = layer.inputs[0].name
        return self.narrowed.get(name, self.tensors[name])


def choose_encodings(network: Network, plan: Plan, statistics: Statistics) -> Encodings:
    return _Chooser(network, plan, statistics).choose()


class _Chooser:
    def __init__(self, network: Network, plan: Plan, statistics: Statistics) -> None:
        self.network = network
        self.plan = plan
        self.statistics = statistics
        self.energies = find_energies(network, statistics, plan.input_steps) if plan.keep_energies else Energies()
        self.signals = Signals(network)
        for layer in self.signals.filtered() if plan.keep_energies else ():
            self.energies.unquantized.update(value.name for value in layer.outputs)
            self.energies.layers.add(layer.head.name)
        self.floors = {floor.table.outputs[0].name: floor.result for floor in network.floors}
        self.noise = {
            name: tensor.sensitivity.total * observed_range([tensor]).width ** 2
            for name, tensor in statistics.tensors.items()
            if tensor.sensitivity and name not in self.energies.unquantized
        }
        """In proportion to the output noise that rounding each tensor causes."""
        self.total_noise = sum(self.noise.values())
        self.thresholds = find_thresholds(network)
        self.cut_inputs = inputs_cut_to_integers(network)
        self.ties = necessary_ties(network)
        self.recurrent = self._recurrent_tensors(self.ties)
        peaks = [max(-tensor.low, tensor.high) for tensor in statistics.tensors.values()]
        live_peaks = [peak for peak in peaks if peak > 0]
        self.usual_peak = float(np.median(live_peaks)) if live_peaks else 1.0

    def choose(self) -> Encodings:
        self._tie_merges(self.ties)
        found = Encodings(groups=self.ties.sets(self.network.tensors), energies=self.energies)
        found.floats = find_float_part(self.network, self.plan)
        wider = self.signals.wide | self.cut_inputs
        inputs = ByteInputs(self.network, self.plan, self.statistics, self.thresholds, found.groups, wider)
        found.byte_ports = inputs.ports
        for group in found.groups:
            seen = self._seen(group)
            if of_bytes := inputs.encoding_of(group, seen):
                found.tensors.update(dict.fromkeys(group, of_bytes))
                found.of_bytes.update(group)
                continue
            grid = self._grid(group)
            encoding = self._given_encoding(group, seen) or self._encoding(group, grid)
            found.tensors.update(dict.fromkeys(group, encoding))
            if seen.low == seen.high:
                found.dead.append(group[0])
            if group[0] in self.recurrent and self.plan.format.activation_bits <= 8 < grid.bits:
                for name in filter(self._may_be_read_narrow, group):
                    found.narrowed[name] = self._encoding([name], self.plan.format.grid)
        return found

    def _seen(self, group: Sequence[str]) -> Range:
        return observed_range(self.statistics.of(group))

    def _may_be_read_narrow(self, name: str) -> bool:
        """Whether a linear layer reads the tensor outside any loop, and no width was chosen for it."""
        has_linear_reader = any(layer.role is Role.LINEAR for layer in self.network.readers[name])
        return has_linear_reader and not self.network.in_loop(name) and name not in self.plan.activation_bits

    def _recurrent_tensors(self, ties: Partition[str]) -> set[str]:
        """Those in loops, where errors pile up from step to step, and what is only joined together from them."""
        roots = {ties.find(name) for name in self.network.tensors if self.network.in_loop(name)}
        for layer in self.network.layers:
            if layer.role is Role.MOVE and all(ties.find(value.name) in roots for value in layer.inputs):
                roots.update(ties.find(value.name) for value in layer.outputs)
        return {name for name in self.network.tensors if ties.find(name) in roots}

    def _grid(self, group: Sequence[str]) -> Grid:
        chosen = [self.plan.activation_bits[name] for name in group if name in self.plan.activation_bits]
        is_for_c = FALLBACK_KEY not in self.network.model.metadata
        spans_much = any(name in self.energies.wide or name in self.signals.wide for name in group)
        is_wide = group[0] in self.recurrent or (is_for_c and spans_much) or self._is_tested_finely(group)
        bits = WIDE_BITS if is_wide else max(chosen, default=self.plan.format.activation_bits)
        base = self.plan.format.model_copy(update={"activation_bits": bits})
        grid = overridden(base, self.plan.format_overrides, self.network, group).grid
        return grid if self.signals.transformed.isdisjoint(group) else replace(grid, symmetric=True)

    def _is_tested_finely(self, group: Sequence[str]) -> bool:
        """Whether it is tested for a marker, which all values within half a step would be taken for, or for indices."""
        is_on_steps = any(name in self.plan.input_steps for name in group)
        has_marker = any(each.is_marker for name in group for each in self.thresholds[name])
        return not is_on_steps and (has_marker or not self.cut_inputs.isdisjoint(group))

    def _tie_merges(self, ties: Partition[str]) -> None:
        """A Concat is free for the inputs that have its encoding. One that nothing else reads loses nothing by it."""
        members = {ties.find(group[0]): group for group in ties.sets(self.network.tensors)}
        for layer in self.network.all_layers:
            names = [value.name for value in layer.inputs if value.name in self.network.tensors]
            if (layer.role is Role.MOVE and not only_moves(layer)) or layer.copied:
                anchor = layer.outputs[0].name
            elif traits.signs_of_sum(layer.head) and names and self.plan.tie_merges and self.plan.format.power_of_two:
                anchor = names[0]
            else:
                continue
            for name in names:
                first = members[ties.find(anchor)]
                second = members[ties.find(name)]
                if first is not second and self._may_share(layer, first, second):
                    ties.join(anchor, name)
                    first += second

    def _may_share(self, merge: Layer, group: Sequence[str], joining: Sequence[str]) -> bool:
        if self._grid(group) != self._grid(joining):
            return False
        if any(self._given_encoding(names, Range(0, 0)) for names in (group, joining)):
            return False
        # onnxruntime fuses a layer with its clamp only if the range ends within that.
        if self.network.only_faster and clamp_limits(self.network, group) != clamp_limits(self.network, joining):
            return False
        both = self._seen(group).union(self._seen(joining))

        def loses_little(names: Sequence[str]) -> bool:
            readers = (layer for name in names for layer in self.network.readers[name])
            shown = any(map(self.network.is_output, names))
            if not shown and all(each is merge or only_moves(each) for each in readers):
                return True
            own = self._seen(names)
            return own == both or (self.plan.tie_merges and both.width <= tuning.SIMILAR_RANGES * own.width)

        return loses_little(group) and loses_little(joining)

    def _given_encoding(self, group: Sequence[str], seen: Range) -> Encoding | None:
        """That of an integer input which is cast to float, unless the group has other values too."""
        for name in group:
            dtype = cast_from_integers(producer(self.network.tensors[name]))
            if dtype is not None:
                given = Encoding.of(1, 0, dtype)
                if dtype.itemsize <= 2 and given.low <= seen.low and seen.high <= given.high:
                    return given
        return None

    def _encoding(self, group: Sequence[str], grid: Grid) -> Encoding:
        seen = self._seen(group)
        makers = [self.network.makers[name] for name in group if name in self.network.makers]
        makers = [layer for layer in makers if not only_moves(layer)]
        tables = [_whole_table(layer) for layer in makers if _reads_table(layer)]
        seen = reduce(Range.union, tables, seen)
        if seen.low == seen.high:
            return grid.encoding(Range(0, self.usual_peak))
        if tables:
            return grid.encoding(seen)
        if grid.bits == WIDE_BITS and (pcm := self.signals.pcm_encoding(group, self.statistics)):
            return pcm
        thresholds = [each for name in group for each in self.thresholds[name]]
        needed = reaching(thresholds, seen, seen, grid)
        if on_steps := self._on_steps(group, grid, needed):
            return on_steps
        is_whole = all(holds_whole_numbers(self.network.tensors[name]) for name in group)
        if is_whole and (counting := _counting_encoding(grid, needed, tuning.COUNTING_HEADROOM)):
            return counting
        is_cut = not self.cut_inputs.isdisjoint(group)
        if is_cut and (counting := _counting_encoding(grid, needed, tuning.CUT_HEADROOM)):
            return counting
        kinds = {traits.output_kind(layer.head) for layer in makers}
        are_probabilities = kinds == {OutputKind.DISTRIBUTION} and seen.low == 0 and seen.high <= 1
        if are_probabilities and any(map(self.network.is_output, group)):
            # Among many classes, every score may be only a few steps of 1/255.
            is_wide = grid.bits > tuning.MAX_NARROW_BITS
            return grid.encoding(Range(0, 1 if is_wide else min(tuning.PROBABILITY_HEADROOM * seen.high, 1)))
        chosen = self._calibrated_range(group, grid, seen)
        chosen = reaching(thresholds, chosen if chosen.low < chosen.high else seen, seen, grid)
        return self._with_floor(group, grid, chosen)

    def _with_floor(self, group: Sequence[str], grid: Grid, chosen: Range) -> Encoding:
        """A logarithm gives exactly its floor on silence, even if calibration heard none."""
        floors = [self.floors[name] for name in group if name in self.floors]
        if not floors:
            return grid.encoding(chosen)
        widened = chosen.union(Range(min(floors), max(floors)))
        is_dear = grid.bits <= tuning.MAX_NARROW_BITS and widened.width > tuning.FLOOR_WIDENING * chosen.width
        if is_dear and not any(map(self.network.is_output, group)):
            return grid.encoding(chosen)
        encoding = grid.encoding(widened)
        return encoding if grid.power_of_two else _with_code_at(encoding, min(floors))

    def _calibrated_range(self, group: Sequence[str], grid: Grid, seen: Range) -> Range:
        def bits_of(table: Layer) -> int:
            return max(grid.bits, self._grid([table.outputs[0].name]).bits)

        limits = saturation_limits(self.network, self.statistics, group, seen, bits_of)
        limits = limits.within(clamp_limits(self.network, group).union(seen))
        options = overridden(self.plan.ranges, self.plan.range_overrides, self.network, group)
        rule = RangeRule(options.method, options.percentile, self._affordable_headroom(group))
        if rule.method == "output" and (grid.bits > tuning.MAX_NARROW_BITS or any(map(self.network.in_loop, group))):
            rule = RangeRule("minmax")
        chosen = choose_range(self.statistics.of(group), rule, grid, limits)
        if rule.method == "minmax":
            advised = max(self.plan.headroom.get(name, Headroom()).advised for name in group)
            # Wide tensors can spare up to a bit for values that the data did not show.
            spare_bits = max(grid.bits - 8, 0) / 8
            headroom = advised * 2**spare_bits
            chosen = Range(chosen.low * headroom, chosen.high * headroom)
        further = [self.plan.least_ranges[name] for name in group if name in self.plan.least_ranges]
        if grid.bits == WIDE_BITS:
            further += map(self._with_spare_range, group)
            further += map(self.signals.silence, group)
        return reduce(Range.union, further, chosen.within(limits))

    def _with_spare_range(self, name: str) -> Range:
        """Mostly from the usual extremes, as an outlier has taken such room already."""
        if name not in self.plan.spare_ranges or name not in self.statistics.tensors:
            return Range(0, 0)
        tensor = self.statistics.tensors[name]
        # Room for louder values must not take the steps that a logarithm needs for the quiet ones.
        factor = min(self.plan.spare_ranges[name], self.energies.needs.get(name, np.inf) / tuning.WIDE_NEED)
        usual = Range(*sorted(float(np.median(each)) for each in (tensor.extremes.lows, tensor.extremes.highs)))
        of_peaks = _extended(Range(tensor.low, tensor.high), min(factor, tuning.PEAK_SPARE_RANGE))
        return _extended(usual, factor).union(of_peaks)

    def _affordable_headroom(self, group: Sequence[str]) -> float:
        """What rescaling gained may be spent, and a tensor that adds little to the noise may add a little more."""
        measured = [name for name in group if name in self.noise]
        gained = min((self.plan.headroom.get(name, Headroom()).gained for name in measured), default=1)
        if all(map(self.network.is_inner, group)):
            gained *= DEFAULT_HEADROOM
            allowance = tuning.INNER_HEADROOM_NOISE / max(len(self.noise), 1)
        else:
            allowance = tuning.OUTER_HEADROOM_NOISE
        own = sum(self.noise[name] for name in measured)
        extra = allowance * (self.total_noise - own) / own if own else 0
        return float(np.sqrt(gained**2 + extra))

    def _on_steps(self, group: Sequence[str], grid: Grid, seen: Range) -> Encoding | None:
        """An encoding that holds each value of a stepped input exactly."""
        steps = [self.plan.input_steps[name] for name in group if name in self.plan.input_steps]
        if len(steps) != 1 or grid.power_of_two:
            return None
        (step,) = steps
        encoding = grid.encoding(seen)
        if encoding.scale > step * tuning.STEP_SLACK:
            return None
        is_coarse = seen.width < tuning.COARSE_INPUT_LEVELS * step
        codes_per_step = int(step * tuning.STEP_SLACK / encoding.scale) if is_coarse else 1
        return replace(encoding, scale=float(np.float32(step / codes_per_step)))


def _with_code_at(encoding: Encoding, value: float) -> Encoding:
    """With a slightly coarser scale, at which a code stands for the value exactly."""
    steps = int(np.clip(np.trunc(value / encoding.scale), *encoding.span))
    if abs(steps) < tuning.FEWEST_FLOOR_STEPS:
        return encoding
    return replace(encoding, scale=float(np.float32(value / steps)))


def _extended(seen: Range, factor: float) -> Range:
    """By multiples of its width, or of its peak if that is less. It does not cross zero anew."""
    beyond = max(factor - 1, 0) * min(seen.width, max(-seen.low, seen.high))
    return Range(seen.low - beyond if seen.low < 0 else 0, seen.high + beyond if seen.high > 0 else 0)


def _counting_encoding(grid: Grid, seen: Range, headroom: float) -> Encoding | None:
    """With a code for each whole number, unless they are too many for the grid. Fractions get what headroom leaves."""
    tight = grid.encoding(seen)
    if tight.scale > 1:
        return None
    return replace(tight, scale=min(float(2 ** np.ceil(np.log2(tight.scale * headroom))), 1.0))


def _reads_table(layer: Layer) -> bool:
    picks_constants = bool(layer.copied) and layer.copied[0] is layer.head.inputs[0] and len(layer.copied) == 1
    return is_embedding(layer.head) or (picks_constants and constant_of(layer.copied[0]) is not None)


def _whole_table(embedding: Layer) -> Range:
    """Calibration shows few of an embedding's rows, but all of them are known."""
    table = constant_of(embedding.head.inputs[0])
    if table is None:
        return Range(0, 0)
    return Range(*np.clip([table.min(), table.max()], *embedding.clamp).tolist())
