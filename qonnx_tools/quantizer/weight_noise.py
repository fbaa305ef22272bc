"""The output noise that each channel's weights would make at each width.

Every layer is rounded once at a narrow width, as `round_weights` would round it. What that changes in its result on
held-out samples is weighed by the gradient of the outputs. Other widths follow from how the weights round to nearest.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qonnx_tools.calibrate.batches import sample_count
from qonnx_tools.calibrate.dataset import Dataset
from qonnx_tools.calibrate.gradients import Gradients
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import TINY, Statistics
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.ops import Layer
from qonnx_tools.quantizer.allocation import WIDTHS
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.fitting import Fitter, constants_of
from qonnx_tools.quantizer.floats import integer_layers
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.weights import rounder_of
from qonnx_tools.quantizer.widths import weight_sensitivity

PROBED_BITS = 5


def weight_noise(
    network: Network, plan: Plan, encodings: Encodings, statistics: Statistics, dataset: Dataset | None
) -> dict[Layer, Array]:
    """For each layer with integer weights, [output channel, width in `WIDTHS`], in the unit of sensitivities.

    Without data, it follows from the statistics, and is left out for the layers that those say nothing of.
    """
    plans = [with_width(network, plan, bits) for bits in WIDTHS]
    errors = {
        layer: np.stack([rounder_of(layer, network, each, encodings).errors(layer.weights.rows) for each in plans], 1)
        for layer in integer_layers(network, plan, encodings)
    }
    if dataset:
        probe = WIDTHS.index(PROBED_BITS)
        probed = _measured(network, plans[probe], encodings, dataset)
        return {
            layer: errors[layer] * (noise / (errors[layer][:, probe] + TINY))[:, None]
            for layer, noise in probed.items()
        }
    groups = {name: group for group in encodings.groups for name in group}
    found = {}
    for layer, squared in errors.items():
        if (sensitivity := weight_sensitivity(layer, groups, statistics)) is not None:
            found[layer] = squared / layer.weights.rows.shape[1] * sensitivity[:, None] / statistics.samples
    return found


def _measured(network: Network, plan: Plan, encodings: Encodings, dataset: Dataset) -> dict[Layer, Array]:
    """For each channel, at the plan's widths."""
    gptq = bool(plan.fit and plan.fit.compensate)
    fitter = Fitter(network, plan, encodings, refit=False, gptq=gptq, in_isolation=True)
    fitted = fitter.fit(dataset)
    runners = {
        each: (layer, network.parts.runner(layer.inputs, layer.outputs, constants_of(each, fitted[each.head.name])))
        for layer in network.layers
        for each in fitter.linear_within(layer)
    }
    noise = {layer: np.zeros(len(layer.weights.rows)) for layer in runners}
    samples = 0
    for values, gradients in _with_gradients(network, dataset):
        samples += sample_count(values)
        for layer, (outer, runner) in runners.items():
            noise[layer] += _noise(layer, outer, runner.run(values), values, gradients)
    return {layer: total / samples for layer, total in noise.items()}


def with_width(network: Network, plan: Plan, bits: int) -> Plan:
    return replace(plan, weight_bits={layer.head.name: bits for layer in network.linear_layers}, channel_bits={})


def _with_gradients(network: Network, dataset: Dataset) -> Iterator[tuple[Batch, Batch]]:
    gradients = Gradients(network)
    inputs = [value.name for layer in network.layers for value in layer.inputs]
    runner = Runner(network.parts.proto, list(dict.fromkeys([*gradients.needs, *inputs])), optimize=True)
    for batch in dataset.batches("Weighing the weights", held_out=True if dataset.held_out_count else None):
        values = batch | runner.run(batch)
        yield values, gradients.of(values)


def _noise(layer: Layer, outer: Layer, changed: Batch, values: Batch, gradients: Batch) -> Array:
    """Summed over the samples. A channel's positions share its weights, so they add up before they are squared."""
    channels = len(layer.weights.rows)
    noise = np.zeros(channels)
    for name in changed.keys() & gradients.keys():
        effects = np.nan_to_num((changed[name] - values[name]) * gradients[name])
        # The axes of a linear layer's result are the sample, its own batch or rows, and the channel.
        if layer is outer and layer.weights.is_canonical:
            by_channel = np.moveaxis(effects, 2, 1).reshape(len(effects), channels, -1).sum(2)
            noise += np.square(by_channel, dtype=np.float64).sum(0)
        else:
            noise += np.square(effects, dtype=np.float64).sum() / channels
    return noise
