"""Mixed precision: ranking tensors and weights by what 16 bits would gain."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qonnx_tools.calibrate.batches import loop_steps
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import shape_of
from qonnx_tools.ops import Layer, Role
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.channels import is_fixed_movement
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.float_steps import can_be_float_step, computes
from qonnx_tools.quantizer.overrides import weight_format
from qonnx_tools.quantizer.plan import Plan


@dataclass(frozen=True)
class Candidate:
    """For 16 bits: the tensors of one encoding, or the weights of one layer. For float: some layers."""

    names: tuple[str, ...]
    weights: str | None = None
    """The name of the layer's node."""
    float_layers: tuple[str, ...] = ()
    """The names of their first nodes."""
    work: float = field(default=0, compare=False)
    """What it is expected to add to the cycles, as a share."""
    size: int = field(default=0, compare=False)
    """The values that it holds in RAM."""
    flash: float = field(default=0, compare=False)
    """What it is expected to add to the flash, as a share."""
    noise: float = field(default=0, compare=False)
    """The share of the output noise that it is expected to remove."""

    @property
    def price(self) -> float:
        """As a share of the model."""
        return self.work + self.flash + tuning.MIN_WIDENING_WORK


class Candidates:
    def __init__(self, network: Network, plan: Plan, encodings: Encodings, growth: Mapping[str, float] | None) -> None:
        """`growth` is what each node adds to the cycles with 16-bit operands, as a share. Else that is guessed."""
        self._network = network
        self._plan = plan
        self._encodings = encodings
        self._growth = growth
        self._groups = {name: group for group in encodings.groups for name in group}
        self._steps = max((loop_steps(layer.head) for layer in network.layers), default=1)
        self._all_work = sum(map(self._work, network.all_layers)) or 1
        self._all_weights = tuning.SPARE_WEIGHTS + sum(layer.weights.rows.size for layer in network.linear_layers)

    def _work(self, layer: Layer) -> int:
        return _work(layer) * (self._steps if self._network.in_loop(layer.outputs[0].name) else 1)

    def _added(self, layer: Layer) -> float:
        if self._growth is None:
            return self._work(layer) / self._all_work
        return max(sum(self._growth.get(node.name, 0) for node in layer.nodes), 0)

    def for_tensor(self, name: str, any_width: bool = False) -> Candidate | None:
        """None if it has 16 bits already, or holds bytes."""
        group = None if name in self._encodings.of_bytes else self._groups.get(name)
        if group is None or (self._encodings.energies.unquantized | self._encodings.floats.tensors).issuperset(group):
            return None
        if self._encodings.read_as(group).bits > 8 and not any_width:
            return None
        size = max(math.prod(shape_of(self._network.tensors[each])) for each in group)
        readers = {layer for each in group for layer in self._network.readers[each]}
        reading = math.fsum(map(self._added, readers))
        return Candidate(tuple(group), work=reading + tuning.WIDE_STORE_WORK * size / self._all_work, size=size)

    def for_weights(self, layer: Layer) -> Candidate | None:
        """None if they have 16 bits already."""
        if weight_format(layer, self._plan).weight_bits > 8 or layer.head.name in self._encodings.energies.layers:
            return None
        if layer.head.name in self._encodings.floats.layers:
            return None
        return Candidate(
            (), layer.head.name, work=self._added(layer), flash=layer.weights.rows.size / self._all_weights
        )

    def for_float(self, name: str, is_weights: bool) -> Candidate | None:
        """The layers that have to be float steps for a tensor, or the weights that make it, not to be rounded."""
        network = self._network
        group = self._groups.get(name, [name])
        layers = [network.makers[each] for each in ([name] if is_weights else group) if each in network.makers]
        if not is_weights:
            layers += [layer for each in group for layer in network.readers[each]]
        layers = list(dict.fromkeys(filter(computes, layers)))
        if not layers or not all(map(can_be_float_step, layers)):
            return None
        added = [layer for layer in layers if layer.head.name not in self._encodings.floats.layers]
        weights = sum(layer.weights.rows.size for layer in added if layer.role is Role.LINEAR)
        return Candidate(
            (),
            float_layers=tuple(layer.head.name for layer in layers),
            work=tuning.FLOAT_WORK * sum(map(self._work, added)) / self._all_work,
            size=max(math.prod(shape_of(layer.outputs[0])) for layer in layers),
            flash=tuning.FLOAT_WEIGHT_BYTES * weights / self._all_weights,
        )

    def by_sensitivity(self, statistics: Statistics, with_weights: bool) -> list[Candidate]:
        """All that have 8 bits or fewer, with the best gain for its cost first."""
        groups = (self.for_tensor(group[0]) for group in self._encodings.groups)
        noises = {each: self._tensor_noise(each.names, statistics) for each in groups if each}
        for layer in self._network.linear_layers if with_weights else ():
            per_step = weight_sensitivity(layer, self._groups, statistics)
            if (candidate := self.for_weights(layer)) and per_step is not None:
                steps = np.abs(layer.weights.rows).max(1) / 2 ** (weight_format(layer, self._plan).weight_bits - 1)
                noises[candidate] = tuning.FITTED_NOISE_SHARE * float(per_step @ np.square(steps))
        all_noise = sum(noises.values()) or 1
        found = [replace(each, noise=noise / all_noise) for each, noise in noises.items()]
        return sorted(found, key=lambda each: -each.noise / each.price)

    def activation_noise(self, statistics: Statistics) -> float:
        """What rounding all tensors adds to one sample's outputs, in the unit of their sensitivity."""
        groups = (group for group in self._encodings.groups if self.for_tensor(group[0], any_width=True))
        return sum(self._tensor_noise(group, statistics) for group in groups) / 12 / statistics.samples

    def _tensor_noise(self, group: Sequence[str], statistics: Statistics) -> float:
        if any(name in self._plan.input_steps for name in group):
            return 0
        sensitivity = sum(tensor.sensitivity.total for tensor in statistics.of(group) if tensor.sensitivity)
        return sensitivity * self._encodings.read_as(group).scale ** 2


def _work(layer: Layer) -> int:
    """Roughly, in multiply-accumulates."""
    made = math.prod(shape_of(layer.outputs[0]))
    if layer.role is Role.LINEAR:
        return made * (int(layer.weights.rows.shape[1]) + tuning.ELEMENT_WORK)
    if layer.role is Role.PRELUDE or is_fixed_movement(layer):
        return 0
    return tuning.ELEMENT_WORK * max(made, math.prod(shape_of(layer.inputs[0])))


def weight_sensitivity(layer: Layer, groups: Mapping[str, list[str]], statistics: Statistics) -> Array | None:
    """For each output channel, the output noise that errors of unit variance in its weights cause, if that is known."""
    # A tensor that is only moved was observed where it arrives.
    sources, results = (
        statistics.of([name, *groups.get(name, ())]) for name in (layer.inputs[0].name, layer.outputs[0].name)
    )
    source = sources[0].sensitivity if sources else None
    result = results[0].sensitivity if results else None
    if not (source and result and result.total):
        return None
    channels, depth = layer.weights.rows.shape
    input_power = source.power / sources[0].extremes.samples / math.prod(shape_of(layer.inputs[0]))
    per_row = result.per_channel if len(result.per_channel) == channels else np.full(channels, result.total / channels)
    return np.asarray(depth * input_power * per_row)
