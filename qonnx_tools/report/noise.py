"""Where the quantization noise of a model comes from, from a few samples."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from qonnx_tools.calibrate.batches import in_batches
from qonnx_tools.calibrate.dataset import Dataset, complete_feeds
from qonnx_tools.calibrate.gradients import Gradients
from qonnx_tools.calibrate.network import Network, only_moves
from qonnx_tools.data import Samples
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, is_op, producer, readers
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.report.sqnr import MAX_DECIBELS, power, sqnr_db

MAX_SAMPLES = 48
PLOTTED_VALUES = 600
_MAX_NAMED_OPERATORS = 3
"""Of a layer of many nodes, the report names the first few."""


@dataclass(frozen=True)
class LayerNoise:
    name: str
    operator: str
    nodes: tuple[str, ...]
    """The ONNX nodes that it consists of."""
    only_moves: bool
    encoding: str
    sqnr_db: float
    """Of its output, with the noise of all earlier layers."""
    share: float | None
    """Of the noise at the model's outputs, what its own rounding causes. An estimate. A loop has one for its body."""
    clipped: float
    """The share of its values that lie beyond its range."""
    wanted: Array
    got: Array
    """Some of its values in the float and in the quantized model."""
    weights: Array | None


@dataclass(frozen=True)
class Noise:
    samples: int
    sqnr_db: float
    """Of the worst output, taken before a final Softmax or ArgMax."""
    layers: list[LayerNoise]


@dataclass(frozen=True)
class _Values:
    """One tensor, on the traced samples."""

    wanted: Array
    """In the float model."""
    unrounded: Array
    """From its float layer, given the inputs of the quantized one."""
    got: Array
    """In the quantized model."""


def trace_noise(original: Model, quantized: Model, data: Dataset | Samples) -> Noise:
    """`original` is the model just before its quantizers went in."""
    network = Network(original)
    dequantizers = _dequantizers(quantized, network)
    batch = _first_batch(original, data, size=min(max(network.batch_size, 2), MAX_SAMPLES))
    gradients = Gradients(network)

    wanted = Runner(network.parts.proto, [*gradients.needs, *dequantizers], optimize=True).run(batch)
    dequantized = Runner(quantized.to_proto(), [node.outputs[0].name for node in dequantizers.values()]).run(batch)
    got = {name: dequantized[node.outputs[0].name] for name, node in dequantizers.items()}
    slopes = gradients.of(wanted)
    outside_loops = {name: values for name, values in got.items() if not network.in_loop(name)}
    unrounded = wanted | _from_quantized_inputs(network, batch, outside_loops)

    caused = {name: _output_noise(slopes.pop(name, None), got[name] - unrounded[name]) for name in outside_loops}
    total = sum(caused.values()) or 1
    shares = {name: round(noise / total, 4) for name, noise in caused.items()}
    layers = []
    for name, dequantizer in dequantizers.items():
        values = _Values(wanted=wanted[name], unrounded=unrounded[name], got=got[name])
        layers.append(_layer_noise(name, network.makers.get(name), dequantizer, values, share=shares.get(name)))

    scored = [value.name for value in network.scored if value.name in got]
    if not scored:  # No output is quantized, so the last tensor that is stands in for them.
        scored = list(outside_loops)[-1:]
    worst = min((sqnr_db(wanted[name], got[name]) for name in scored), default=MAX_DECIBELS)
    first_input, *_ = batch.values()
    return Noise(samples=len(first_input), sqnr_db=worst, layers=layers)


def _first_batch(model: Model, data: Dataset | Samples, size: int) -> Batch:
    feeds = data.fitting(size) if isinstance(data, Dataset) else complete_feeds(model, data)
    return next(in_batches(feeds, size))


def _dequantizers(quantized: Model, network: Network) -> dict[str, Node]:
    """For each quantized tensor, the node that gives its rounded values."""
    found = {node.outputs[0].name: node for _, node in quantized.walk() if is_op(node, "DequantizeLinear")}
    for value in quantized.inputs:
        if dequantizer := _input_dequantizer(value):
            found[value.name] = dequantizer
    return {name: found[name] for name in network.tensors if name in found}


def _input_dequantizer(value: Value) -> Node | None:
    """An input keeps its own name, so its dequantizer is found by following its quantizer."""
    nodes = [node for node in readers(value) if is_op(node, "QuantizeLinear")] or readers(value)
    while nodes and is_op(nodes[0], "Clip", "QuantizeLinear"):
        nodes = readers(nodes[0].outputs[0])
    if nodes and is_op(nodes[0], "DequantizeLinear"):
        return nodes[0]
    return None


def _from_quantized_inputs(network: Network, batch: Batch, got: Mapping[str, Array]) -> Batch:
    """What each float layer makes of the inputs that it had when quantized. The rest is that layer's own error."""
    aliases = {name: f"{name} as quantized" for name in got}
    proto = onnx.ModelProto()
    proto.CopyFrom(network.parts.proto)
    for node in proto.graph.node:
        node.input[:] = [aliases.get(name, name) for name in node.input]
    for name, alias in aliases.items():
        proto.graph.input.append(onnx.helper.make_tensor_value_info(alias, onnx.TensorProto.FLOAT, got[name].shape[1:]))
    feed = batch | {alias: got[name] for name, alias in aliases.items()}
    return Runner(proto, got, optimize=True).run(feed)


def _output_noise(slope: Array | None, error: Array) -> float:
    """The power, to first order, that an error in one tensor has at the model's outputs."""
    if slope is None:
        return 0.0
    per_sample = (slope * error).reshape(len(error), -1).sum(axis=1)
    return power(np.nan_to_num(per_sample))


def _layer_noise(name: str, layer: Layer | None, dequantizer: Node, values: _Values, share: float | None) -> LayerNoise:
    """`layer` computes the tensor of that name. An input has none."""
    scale = np.asarray(constant_of(dequantizer.inputs[1]))
    zero_point = np.asarray(constant_of(dequantizer.inputs[2]))
    operator = "input"
    if layer:
        operator = "+".join(node.op for node in layer.nodes[:_MAX_NAMED_OPERATORS])
    plotted = np.random.default_rng(0).integers(0, values.got.size, PLOTTED_VALUES)
    return LayerNoise(
        name=layer.head.name if layer else name,
        operator=operator,
        nodes=_node_names(layer, dequantizer),
        only_moves=layer is not None and only_moves(layer),
        encoding=describe_encoding(zero_point.dtype, float(scale), int(zero_point)),
        sqnr_db=sqnr_db(values.wanted, values.got),
        share=share,
        clipped=_clipped_share(values, scale),
        wanted=values.wanted.ravel()[plotted],
        got=values.got.ravel()[plotted],
        weights=_weights(layer),
    )


def _node_names(layer: Layer | None, dequantizer: Node) -> tuple[str, ...]:
    """Those of the layer, and of the quantizer after it."""
    names = [node.name for node in layer.nodes] if layer else []
    node = producer(dequantizer.inputs[0])
    while node and is_op(node, "Clip", "QuantizeLinear") and node.name not in names:
        names.append(node.name)
        node = producer(node.inputs[0])
    return tuple(names)


def _clipped_share(values: _Values, scale: Array) -> float:
    """Rounded weights move a value by a few steps too, so only a value at an end of the range can have been clipped."""
    got = values.got
    at_top = (got == got.max()) & (values.unrounded > got + scale)
    at_bottom = (got == got.min()) & (values.unrounded < got - scale)
    return round(float(np.mean(at_top | at_bottom)), 6)


def _weights(layer: Layer | None) -> Array | None:
    if layer is None or layer.role is not Role.LINEAR:
        return None
    layout = traits.weights(layer.head)
    return constant_of(layer.head.inputs[layout.index]) if layout else None


def describe_encoding(dtype: np.dtype, scale: float, zero_point: int) -> str:
    return f"{dtype}, scale {scale:.4g}, zero {zero_point}"
