"""Writing encodings and rounded weights into a model as QuantizeLinear and DequantizeLinear nodes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from qonnx_tools.calibrate.fallback import FALLBACK_KEY
from qonnx_tools.calibrate.network import FLOAT_ROLES, Network
from qonnx_tools.calibrate.thresholds import find_thresholds
from qonnx_tools.fixedpoint import SIGNED_BYTES, Array, Encoding
from qonnx_tools.graph import Model, Node, Value, producer, readers
from qonnx_tools.graph.editor import redirect
from qonnx_tools.graph.float_steps import FloatSteps
from qonnx_tools.graph.input_ports import KEPT_SIGNS_KEY
from qonnx_tools.graph.nodes import position_of
from qonnx_tools.graph.quirks import resize_all_axes
from qonnx_tools.ops import Layer, Role
from qonnx_tools.ops.runtime_kernels import rounds_its_input
from qonnx_tools.quantizer.barriers import add_barriers
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.energies import Energies, Guard
from qonnx_tools.quantizer.floats import has_quantizer, integer_layers
from qonnx_tools.quantizer.overrides import weight_format
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.rounding import RoundedWeights
from qonnx_tools.quantizer.weights import round_to_nearest

INT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)


def write_qdq(network: Network, plan: Plan, encodings: Encodings, fitted: Mapping[str, RoundedWeights]) -> None:
    """Changes the network's model. Layers that are not among `fitted` get their weights rounded to nearest.

    A dequantized tensor keeps the name of the float one, so the two models can be compared name by name.
    """
    is_for_runtime = FALLBACK_KEY in network.model.metadata
    with_integer_weights = integer_layers(network, plan, encodings)
    for layer in with_integer_weights:
        rounded = fitted.get(layer.head.name) or round_to_nearest(layer, network, plan, encodings)
        source = encodings.read_by(layer)
        chosen = weight_format(layer, plan)
        dtype = INT4 if chosen.weight_bits <= 4 and plan.has_int4 else rounded.codes.dtype
        if is_for_runtime and source.bits > 8 and rounds_its_input(layer):
            dtype = np.dtype(np.int16)
        rounded = replace(rounded, codes=rounded.codes.astype(dtype))
        _write_weights(network.scopes[layer.outputs[0].name], layer, rounded, chosen.per_channel, source)
    unrounded_readers = _unrounded_readers(network, encodings.energies)
    floats = encodings.floats
    for name in network.tensors:  # One float step reads another's result from before any quantizer.
        if (maker := network.makers.get(name)) and maker.head.name in floats.layers:
            unrounded_readers[name] += [node for node in readers(network.tensors[name]) if node.name in floats.nodes]
    for name, guard in encodings.energies.guards.items():
        if not floats.nodes.issuperset(guard.readers):
            _add_guard(network, name, guard, encodings.tensors.get(name))
    for name, thresholds in find_thresholds(network).items():
        if has_quantizer(name, network, plan, encodings):
            for threshold in thresholds:
                threshold.snap(network.scopes[name], encodings.tensors[name], name in encodings.of_bytes)
    for name, value in network.tensors.items():
        if not has_quantizer(name, network, plan, encodings):
            continue
        scope = network.scopes[name]
        real = _quantize_in_place(scope, value, encodings.tensors[name], unrounded_readers[name])
        if narrow := encodings.narrowed.get(name):
            narrowed = scope.variable(f"{name}_narrowed", value.shape, value.dtype)
            for layer in network.readers[name]:
                if layer.role is Role.LINEAR and layer.head.name not in floats.layers:
                    redirect([layer.head], real, narrowed)
            _add_pair(scope, real, narrowed, narrow, narrowed.name)
    _write_byte_ports(network, plan, encodings)
    if is_for_runtime:
        _suit_runtime(network, with_integer_weights)
    FloatSteps(frozenset(floats.nodes)).record(network.model.metadata)


def _write_byte_ports(network: Network, plan: Plan, encodings: Encodings) -> None:
    """Puts their quantizers ahead of all others."""
    for value in network.model.inputs:
        is_done = value.name in encodings.of_bytes and has_quantizer(value.name, network, plan, encodings)
        if value.name in encodings.byte_ports and not is_done:
            _quantize_in_place(network.model, value, encodings.byte_ports[value.name], bypassing=[])
        elif encodings.tensors.get(value.name) == SIGNED_BYTES:
            network.model.metadata[KEPT_SIGNS_KEY] = "true"


def _suit_runtime(network: Network, with_integer_weights: list[Layer]) -> None:
    """Steers a default onnxruntime session clear of the rewrites that it gets wrong."""
    in_float = [layer for layer in network.all_layers if layer.role in FLOAT_ROLES]
    in_float += [layer for layer in network.linear_layers if layer not in with_integer_weights]
    add_barriers(network.model, {node.name for layer in in_float for node in layer.nodes})
    if not network.model.has_open_sizes:  # The export does it for those, without fixing a size.
        for scope, node in network.model.walk():
            resize_all_axes(scope, node)


def quantized_copy(network: Network, plan: Plan, encodings: Encodings, fitted: Mapping[str, RoundedWeights]) -> Model:
    copy = Network(network.model.copy())
    write_qdq(copy, plan, encodings, fitted)
    copy.model.tidy()
    return copy.model


def _add_guard(network: Network, name: str, guard: Guard, encoding: Encoding | None) -> None:
    if encoding and guard.high == np.inf and encoding.span[0] * encoding.scale >= guard.low:
        return
    scope = network.scopes[name]
    value = network.tensors.get(name) or next(each for each in scope.inputs if each.name == name)
    guarded = [node for node in readers(value) if node.name in guard.readers]
    source = scope.add("Abs", [value], f"{name}_magnitude") if guard.takes_magnitude else value
    limits = [scope.constant(np.float32(end), f"{name}_limit") for end in (guard.low, guard.high) if end < np.inf]
    redirect(guarded, value, scope.add("Clip", [source, *limits], f"{name}_guard"))


def _unrounded_readers(network: Network, energies: Energies) -> dict[str, list[Node]]:
    """The nodes that read a tensor from before its quantizer: in a chain of functions, in float, or as an energy."""
    found = defaultdict(list)
    for name, names in energies.direct_readers.items():
        found[name] = [node for node in readers(network.tensors[name]) if node.name in names]
    for layer in network.all_layers:
        if layer.role not in (Role.TABLE, Role.INDEX, Role.UNSUPPORTED):
            continue
        for node in layer.nodes:
            for value in node.inputs:
                maker = network.makers.get(value.name)
                in_float = layer.role is Role.UNSUPPORTED and (maker is None or maker.role in FLOAT_ROLES)
                if in_float or not any(value is given for given in layer.inputs):
                    found[value.name].append(node)
    return found


def _quantize_in_place(scope: Model, value: Value, encoding: Encoding, bypassing: list[Node]) -> Value:
    """Returns what its readers, other than `bypassing`, read from now on."""
    if source := producer(value):
        unrounded = scope.variable(f"{value.name}_float", value.shape, value.dtype)
        source.outputs[position_of(value, source.outputs)] = unrounded
        redirect(bypassing, value, unrounded)
        _add_pair(scope, unrounded, value, encoding, value.name)
        return value
    real = scope.variable(f"{value.name}_dequantized", value.shape, value.dtype)
    redirect(readers(value), value, real)
    redirect(bypassing, real, value)
    _add_pair(scope, value, real, encoding, value.name)
    return real


def _add_pair(scope: Model, source: Value, result: Value, encoding: Encoding, name: str) -> None:
    scale = scope.constant(np.float32(encoding.scale), f"{name}_scale")
    zero_point = scope.constant(encoding.dtype.type(encoding.zero_point), f"{name}_zero_point")
    is_narrow = encoding != Encoding.of(encoding.scale, encoding.zero_point, encoding.dtype)
    ends = np.array([encoding.low, encoding.high], encoding.dtype)

    def add(op: str, inputs: list[Value], suffix: str, dtype: np.dtype) -> Value:
        made = scope.variable(f"{name}_{suffix}", result.shape, dtype)
        scope.add_node(op, inputs, [made], f"{name}_{op}")
        return made

    # onnxruntime cannot clip 16-bit integers, so those are clipped while they are still floats.
    if is_narrow and encoding.bits == 16:
        bounds = [scope.constant(end, f"{name}_limit") for end in encoding.dequantize(ends)]
        source = add("Clip", [source, *bounds], "clipped", source.dtype)
    codes = add("QuantizeLinear", [source, scale, zero_point], "quantized", encoding.dtype)
    if is_narrow and encoding.bits == 8:
        bounds = [scope.constant(end, f"{name}_limit") for end in ends]
        codes = add("Clip", [codes, *bounds], "clipped", encoding.dtype)
    scope.add_node("DequantizeLinear", [codes, scale, zero_point], [result], f"{name}_DequantizeLinear")


def _write_weights(scope: Model, layer: Layer, rounded: RoundedWeights, per_channel: bool, source: Encoding) -> None:
    node = layer.head
    weights = layer.weights
    scales = rounded.scales if per_channel else rounded.scales[0]
    if weights.has_plain_bias:
        # onnxruntime fuses a layer only if this product, taken in float32, is the scale of its bias.
        steps = scales * np.float32(source.scale)
        bias = np.clip(np.rint(rounded.bias.astype(np.float64) / steps), 1 - 2**31, 2**31 - 1).astype(np.int32)
        node.inputs[weights.bias_index] = _dequantized(scope, bias, steps, 0, f"{node.name}_bias")
    codes = weights.from_rows(rounded.codes)
    name = f"{node.name}_weights"
    if per_channel and weights.repeats > 1:
        node.inputs[weights.index] = _dequantized_by_group(scope, codes, scales.reshape(weights.groups, -1), name)
    else:
        node.inputs[weights.index] = _dequantized(scope, codes, scales, weights.axis, name)


def _dequantized(scope: Model, codes: Array, scales: Array, axis: int, name: str) -> Value:
    """`scales` is one number, or has one for each position on the axis."""
    inputs = [
        scope.constant(codes, f"{name}_quantized"),
        scope.constant(scales, f"{name}_scale"),
        scope.constant(np.zeros(scales.shape, codes.dtype), f"{name}_zero_point"),
    ]
    made = scope.variable(name, codes.shape, np.dtype(np.float32))
    attributes = {"axis": axis} if scales.ndim else {}
    scope.add_node("DequantizeLinear", inputs, [made], f"{name}_DequantizeLinear", **attributes)
    return made


def _dequantized_by_group(scope: Model, codes: Array, scales: Array, name: str) -> Value:
    """The weights of a grouped ConvTranspose, given scales as [group, output of the group].

    Their first two axes together say which output channel a weight is for, and scales run along one axis only. So the
    two are stored as one, and a Reshape parts them.
    """
    inputs, outputs, *taps = codes.shape
    repeated = np.repeat(scales, inputs // len(scales), axis=0)
    merged = _dequantized(scope, codes.reshape(-1, 1, *taps), repeated.ravel(), 0, name)
    if outputs == 1:
        return merged
    return scope.add("Reshape", [merged, scope.constant(np.array(codes.shape, np.int64), f"{name}_shape")], name)
