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
from qonnx_tools.graph import Model, Node, constant_of, is_op, producer, readers
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.report.accuracy import decibels, power

MOST_SAMPLES = 48
PLOTTED_VALUES = 600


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


def trace_noise(original: Model, quantized: Model, data: Dataset | Samples) -> Noise:
    """`original` is the model just before its quantizers went in."""
    network = Network(original)
    dequantizers = _dequantizers(quantized, network)
    count = min(max(network.batch_size, 2), MOST_SAMPLES)
    feeds = data.fitting(count) if isinstance(data, Dataset) else complete_feeds(original, data)
    batch, gradients = next(in_batches(feeds, count)), Gradients(network)
    wanted = Runner(network.parts.proto, [*gradients.needs, *dequantizers], optimize=True).run(batch)
    results = Runner(quantized.to_proto(), [node.outputs[0].name for node in dequantizers.values()]).run(batch)
    got = {name: results[node.outputs[0].name] for name, node in dequantizers.items()}
    slopes = gradients.of(wanted)
    outer = {name: values for name, values in got.items() if not network.in_loop(name)}
    unrounded = wanted | _from_quantized_inputs(network, batch, outer)
    caused = {name: _output_noise(slopes.pop(name, None), got[name] - unrounded[name]) for name in outer}
    total = sum(caused.values()) or 1
    shares = {name: round(noise / total, 4) for name, noise in caused.items()}
    layers = [
        _layer(name, network.makers.get(name), node, shares.get(name), wanted[name], unrounded[name], got[name])
        for name, node in dequantizers.items()
    ]
    scored = [value.name for value in network.scored if value.name in got] or list(outer)[-1:]
    worst = min((_sqnr(wanted[name], got[name]) for name in scored), default=decibels(1, 0))
    return Noise(len(next(iter(batch.values()))), worst, layers)


def _dequantizers(quantized: Model, network: Network) -> dict[str, Node]:
    """For each quantized tensor, the node that gives its rounded values."""
    found = {node.outputs[0].name: node for _, node in quantized.walk() if is_op(node, "DequantizeLinear")}
    for value in quantized.inputs:
        for node in readers(value)[:1]:
            while is_op(node, "Clip", "QuantizeLinear") and readers(node.outputs[0]):
                node = readers(node.outputs[0])[0]
            if is_op(node, "DequantizeLinear"):
                found[value.name] = node
    return {name: found[name] for name in network.tensors if name in found}


def _from_quantized_inputs(network: Network, batch: Batch, got: Mapping[str, Array]) -> Batch:
    """What each float layer makes of the inputs that its quantized twin had. The rest is that layer's own error."""
    proto, fed = onnx.ModelProto(), {name: f"{name} as quantized" for name in got}
    proto.CopyFrom(network.parts.proto)
    for node in proto.graph.node:
        node.input[:] = [fed.get(name, name) for name in node.input]
    for name, alias in fed.items():
        proto.graph.input.append(onnx.helper.make_tensor_value_info(alias, onnx.TensorProto.FLOAT, got[name].shape[1:]))
    return Runner(proto, got, optimize=True).run(batch | {alias: got[name] for name, alias in fed.items()})


def _output_noise(slope: Array | None, error: Array) -> float:
    return 0.0 if slope is None else power(np.nan_to_num((slope * error).reshape(len(error), -1).sum(axis=1)))


def _sqnr(wanted: Array, got: Array) -> float:
    return decibels(power(wanted), power(got - wanted))


def _layer(
    name: str, maker: Layer | None, dequantizer: Node, share: float | None, wanted: Array, unrounded: Array, got: Array
) -> LayerNoise:
    scale, zero_point = (np.asarray(constant_of(value)) for value in dequantizer.inputs[1:3])
    # Rounded weights move a value by a few steps too, so only a value at an end of the range can have been clipped.
    at_top, at_bottom = (got == got.max()) & (unrounded > got + scale), (got == got.min()) & (unrounded < got - scale)
    nodes, source = [node.name for node in maker.nodes] if maker else [], producer(dequantizer.inputs[0])
    while source and is_op(source, "Clip", "QuantizeLinear") and source.name not in nodes:
        nodes.append(source.name)
        source = producer(source.inputs[0])
    chosen = np.random.default_rng(0).integers(0, got.size, PLOTTED_VALUES)
    layout = traits.weights(maker.head) if maker and maker.role is Role.LINEAR else None
    return LayerNoise(
        name=maker.head.name if maker else name,
        operator="+".join(node.op for node in maker.nodes[:3]) if maker else "input",
        nodes=tuple(nodes),
        only_moves=bool(maker and only_moves(maker)),
        encoding=describe_encoding(zero_point.dtype, float(scale), int(zero_point)),
        sqnr_db=_sqnr(wanted, got),
        share=share,
        clipped=round(float(np.mean(at_top | at_bottom)), 6),
        wanted=wanted.ravel()[chosen],
        got=got.ravel()[chosen],
        weights=constant_of(maker.head.inputs[layout.index]) if maker and layout else None,
    )


def describe_encoding(dtype: np.dtype, scale: float, zero_point: int) -> str:
    return f"{dtype}, scale {scale:.4g}, zero {zero_point}"
