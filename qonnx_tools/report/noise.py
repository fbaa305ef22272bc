"""Where the quantization noise of a model comes from, from a few samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx

from qonnx_tools.calibrate.batches import in_batches, sample_count
from qonnx_tools.calibrate.dataset import complete_feeds
from qonnx_tools.calibrate.gradients import Gradients
from qonnx_tools.calibrate.network import Network, only_moves
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, is_op, producer, readers
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.quality.blame import Blame
from qonnx_tools.quality.effort import affordable_calls, work_of_tracing
from qonnx_tools.quality.meaning import Meaning
from qonnx_tools.quality.probe import Probe
from qonnx_tools.quality.sqnr import MAX_DECIBELS, decibels, power, sqnr_db
from qonnx_tools.quality.tally import View, kinds_of_views

MAX_SAMPLES = 48
PLOTTED_VALUES = 600
_TRACING_WORK = 3e8
"""About a third of a second."""
_THOROUGH_WORK = 3e9
_CHEAP_SAMPLES = 8
"""A model is small if so many samples can be traced in the usual work."""
_LINEAR_TOLERANCE = 4
"""Gradients explain the noise if they are within this factor of it. They come from one random projection a sample."""
_MAX_NAMED_OPERATORS = 3
"""Of a layer of many nodes, the report names the first few."""


@dataclass(frozen=True)
class LayerNoise:
    name: str
    operator: str
    nodes: tuple[str, ...]
    """The ONNX nodes that it consists of."""
    inputs: list[str]
    """The tensors that it reads."""
    only_moves: bool
    encoding: str
    sqnr_db: float
    """Of its output, with the noise of all earlier layers."""
    share: float | None
    """Of the noise at the model's outputs, what its own rounding causes. None if its loop has one for all its body."""
    is_mostly_weights: bool
    """Whether that is known to come from its weights more than from its values."""
    clipped: float
    """The share of its values that lie beyond its range."""
    wanted: Array
    got: Array
    """Some of its values in the float and in the quantized model."""
    weights: Array | None


@dataclass(frozen=True)
class Noise:
    samples: int
    traced_db: float
    """The SQNR of the QDQ model, in its worst view on the traced samples."""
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


class _Shares(NamedTuple):
    """Of each tensor."""

    total: dict[str, float]
    of_weights: dict[str, float]
    traced_db: float


def trace_noise(
    original: Model, quantized: Model, meanings: Sequence[Meaning], probe: Probe, *, thorough: bool = False
) -> Noise:
    """`original` is the model just before its quantizers went in.

    Shares are measured, one quantizer at a time. Only in a large model whose noise gradients explain, they are taken
    from those. `thorough` measures them in any case, and looks for clipping in the rare samples too.
    """
    network = Network(original)
    dequantizers = _dequantizers(quantized, network)
    batch = _first_batch(original, probe, size=min(max(network.batch_size, 2), MAX_SAMPLES), with_rare=thorough)
    is_small = work_of_tracing(network) * _CHEAP_SAMPLES <= _TRACING_WORK
    is_measured = thorough or is_small or bool(probe.state)
    gradients = Gradients(network)

    wanted = Runner(network.parts.proto, [*gradients.needs, *dequantizers], optimize=True).run(batch)
    dequantized = Runner(quantized.to_proto(), [node.outputs[0].name for node in dequantizers.values()]).run(batch)
    got = {name: dequantized[node.outputs[0].name] for name, node in dequantizers.items()}
    outside_loops = {name: values for name, values in got.items() if not network.in_loop(name)}
    unrounded = wanted | _from_quantized_inputs(network, batch, outside_loops)
    values = {name: _Values(wanted[name], unrounded[name], got[name]) for name in dequantizers}

    shares = None if is_measured else _linear_shares(network, values, gradients.of(wanted))
    if shares is None:
        calls = affordable_calls(network, probe, _THOROUGH_WORK if thorough else _TRACING_WORK)
        shares = _measured_shares(Blame(network, quantized, meanings, calls, in_loops=thorough or is_small), meanings)
    layers = [
        _layer_noise(name, network.makers.get(name), node, values[name], shares) for name, node in dequantizers.items()
    ]
    return Noise(samples=sample_count(batch), traced_db=shares.traced_db, layers=layers)


def _first_batch(model: Model, probe: Probe, size: int, with_rare: bool) -> Batch:
    """State is that of the float model."""
    rare = set(sorted(probe.rare)[: size // 2] if with_rare else ())
    chosen = rare | set(sorted(probe.usual)[: size - len(rare)])
    feeds = islice(complete_feeds(model, probe.samples), max(chosen) + 1)
    return next(in_batches((feed for index, feed in enumerate(feeds) if index in chosen), size))


def _linear_shares(network: Network, values: Mapping[str, _Values], slopes: Batch) -> _Shares | None:
    """To first order. None if that is far from the noise that the outputs really have."""
    scored = {value.name: values[value.name] for value in network.scored if value.name in values}
    outside_loops = {name: each for name, each in values.items() if not network.in_loop(name)}
    caused = {name: _output_noise(slopes.get(name), each.got - each.unrounded) for name, each in outside_loops.items()}
    total = sum(caused.values())
    real = sum(power(each.got - each.wanted) / network.size_of(name, each.wanted) ** 2 for name, each in scored.items())
    if scored and not real / _LINEAR_TOLERANCE <= total <= real * _LINEAR_TOLERANCE:
        return None
    worst = min((sqnr_db(each.wanted, each.got) for each in scored.values()), default=MAX_DECIBELS)
    return _Shares({name: noise / (total or 1) for name, noise in caused.items()}, of_weights={}, traced_db=worst)


def _measured_shares(blame: Blame, meanings: Sequence[Meaning]) -> _Shares:
    """Of the noise of whole outputs, and of the view that has the most."""
    weights = kinds_of_views(meanings) == View.POOLED
    weights[blame.total.argmax()] = True
    caused = {source: float(noise @ weights) for source, noise in blame.by_source(weights).items()}
    all_noise = sum(caused.values()) or 1
    total = dict.fromkeys(blame.network.tensors, 0.0)
    for source, noise in caused.items():
        total[source.tensor] = total.get(source.tensor, 0) + noise / all_noise
    of_weights = {source.tensor: noise / all_noise for source, noise in caused.items() if source.is_weights}
    return _Shares(total, of_weights, traced_db=decibels(float(blame.total.max(initial=0))))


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


def _layer_noise(name: str, layer: Layer | None, dequantizer: Node, values: _Values, shares: _Shares) -> LayerNoise:
    """`layer` computes the tensor of that name. An input has none."""
    scale = np.asarray(constant_of(dequantizer.inputs[1]))
    zero_point = np.asarray(constant_of(dequantizer.inputs[2]))
    operator = "input"
    if layer:
        operator = "+".join(node.op for node in layer.nodes[:_MAX_NAMED_OPERATORS])
    share = shares.total.get(name)
    plotted = np.random.default_rng(0).integers(0, values.got.size, PLOTTED_VALUES)
    return LayerNoise(
        name=layer.head.name if layer else name,
        operator=operator,
        nodes=_node_names(layer, dequantizer),
        inputs=[value.name for value in layer.inputs] if layer and layer.role is not Role.PRELUDE else [],
        only_moves=layer is not None and only_moves(layer),
        encoding=describe_encoding(zero_point.dtype, float(scale), int(zero_point)),
        sqnr_db=sqnr_db(values.wanted, values.got),
        share=None if share is None else round(share, 4),
        is_mostly_weights=shares.of_weights.get(name, 0) > (share or 0) / 2,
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
