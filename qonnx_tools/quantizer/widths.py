"""Mixed precision: ranking tensors by what 16 bits would gain, and layers by what 4-bit weights would lose."""

import math
from dataclasses import dataclass

import numpy as np

from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Sensitivity, Statistics
from qonnx_tools.graph import shape_of
from qonnx_tools.ops import Layer, Role
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.channels import is_fixed_movement
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.overrides import weight_format
from qonnx_tools.quantizer.plan import Plan

NARROW_WEIGHT_BITS = 4


@dataclass(frozen=True)
class Candidate:
    names: list[str]
    """The tensors of one encoding."""
    noise: float
    """Their share of the output noise that all activations cause."""
    work: float
    """The share of the model's arithmetic that reads or writes them."""
    size: int


def tensors_worth_widening(
    network: Network, plan: Plan, encodings: Encodings, statistics: Statistics
) -> list[Candidate]:
    """Those of 8 bits or fewer, with the best gain for its cost first."""

    def noise(group: list[str]) -> float:
        if any(name in plan.input_steps for name in group):
            return 0
        sensitivity = sum(tensor.sensitivity.total for tensor in statistics.of(group) if tensor.sensitivity)
        return sensitivity * encodings.read_as(group).scale ** 2

    def size(group: list[str]) -> int:
        return math.prod(shape_of(network.tensors[group[0]]))

    def work(group: list[str]) -> int:
        readers = {layer for name in group for layer in network.readers[name]}
        return sum(map(_work, readers)) + tuning.ELEMENT_WORK * size(group)

    groups = [group for group in encodings.groups if encodings.read_as(group).bits == 8]
    all_noise = sum(map(noise, groups)) or 1
    all_work = sum(map(_work, network.layers)) or 1
    found = [Candidate(group, noise(group) / all_noise, work(group) / all_work, size(group)) for group in groups]
    return sorted(found, key=lambda each: -each.noise / (each.work + tuning.MIN_WIDENING_WORK))


def _work(layer: Layer) -> int:
    """Roughly, in multiply-accumulates."""
    made = math.prod(shape_of(layer.outputs[0]))
    if layer.role is Role.LINEAR:
        return made * (int(layer.weights.rows.shape[1]) + tuning.ELEMENT_WORK)
    if layer.role is Role.PRELUDE or is_fixed_movement(layer):
        return 0
    return tuning.ELEMENT_WORK * max(made, math.prod(shape_of(layer.inputs[0])))


def layers_worth_narrowing(network: Network, plan: Plan, encodings: Encodings, statistics: Statistics) -> list[Layer]:
    """Those with wide weights, with the least noise for each byte saved first."""
    groups = {name: group for group in encodings.groups for name in group}

    def sensitivity_of(name: str) -> Sensitivity | None:
        """That of a tensor, or of one that it is moved to."""
        observed = statistics.of([name, *groups[name]])
        return observed[0].sensitivity if observed else None

    def noise_per_weight(layer: Layer) -> float:
        source = sensitivity_of(layer.inputs[0].name)
        result = sensitivity_of(layer.outputs[0].name)
        if not (source and result and result.total):
            return math.inf
        rows = layer.weights.rows
        input_power = source.power / math.prod(shape_of(layer.inputs[0]))
        per_row = result.per_channel
        if len(per_row) != len(rows):
            per_row = np.full(len(rows), result.total / len(rows))
        return float(input_power * per_row @ rows.var(1) / len(rows))

    wide = (layer for layer in network.linear_layers if weight_format(layer, plan).weight_bits > NARROW_WEIGHT_BITS)
    return sorted(wide, key=noise_per_weight)
