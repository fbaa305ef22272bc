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
from qonnx_tools.calibrate.statistics import TINY
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.ops import Layer
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.fitting import Fitter, constants_of
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.weights import rounder_of

WIDTHS = range(2, 9)
_PROBED_BITS = 5


def weight_noise(network: Network, plan: Plan, encodings: Encodings, dataset: Dataset) -> dict[Layer, Array]:
    """For each layer with integer weights, [output channel, width in `WIDTHS`], over the power of the outputs."""
    probing = _with_width(network, plan, _PROBED_BITS)
    fitter = Fitter(network, probing, encodings, refit=False, gptq=bool(plan.fit and plan.fit.compensate), in_isolation=True)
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
    plans = [_with_width(network, plan, bits) for bits in WIDTHS]
    found = {}
    for layer, probed in noise.items():
        errors = np.stack([rounder_of(layer, network, each, encodings).errors(layer.weights.rows) for each in plans], 1)
        errors = errors / (errors[:, [WIDTHS.index(_PROBED_BITS)]] + TINY)
        found[layer] = probed[:, None] * errors / samples
    return found


def _with_width(network: Network, plan: Plan, bits: int) -> Plan:
    return replace(plan, weight_bits={layer.head.name: bits for layer in network.linear_layers})


def _with_gradients(network: Network, dataset: Dataset) -> Iterator[tuple[Batch, Batch]]:
    gradients = Gradients(network)
    inputs = [value.name for layer in network.layers for value in layer.inputs]
    runner = Runner(network.parts.proto, list(dict.fromkeys([*gradients.needs, *inputs])), optimize=True)
    for batch in dataset.batches("Weighing the weights", held_out=True if dataset.held_out_count else None):
        values = batch | runner.run(batch)
        yield values, gradients.of(values)


def _noise(layer: Layer, outer: Layer, changed: Batch, values: Batch, gradients: Batch) -> Array:
    """Summed over the samples. A channel has one error at all its positions, so those add up before they are squared."""
    channels = len(layer.weights.rows)
    noise = np.zeros(channels)
    for name in changed.keys() & gradients.keys():
        effects = np.nan_to_num((changed[name] - values[name]) * gradients[name])
        if layer is outer:  # The axes are the sample, the layer's own batch or rows, and the channel.
            by_channel = np.moveaxis(effects, 2, 1).reshape(len(effects), channels, -1).sum(2)
            noise += np.square(by_channel, dtype=np.float64).sum(0)
        else:
            noise += np.square(effects, dtype=np.float64).sum() / channels
    return noise
