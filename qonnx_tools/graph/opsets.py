"""Rewriting the nodes of any opset in ours.

onnx's converter copies every weight, rejects custom operators and BatchNormalization with `spatial=0`, and changes the
meaning of GroupNormalization-18 and Resize-10. Few operators ever changed other than by gaining types.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import (
    Node,
    Value,
    constant_of,
    describe,
    epsilon_of,
    has_shape,
    input_at,
    is_op,
    present,
    shape_of,
)
from qonnx_tools.graph.reader import ONNX_DOMAINS, all_graphs, bodies_of, read_attribute
from qonnx_tools.graph.writer import OPSET, schema_of

OLDEST_OPSET = 7


class _BecameInputs(NamedTuple):
    """Attributes that a later opset takes as inputs."""

    since: int
    attributes: dict[str, Callable[[Any], Any]]
    """In the order of the inputs, each with what makes an array of its value."""


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_BECAME_INPUTS = {
    "Clip": _BecameInputs(11, {"min": np.float32, "max": np.float32}),
    "Dropout": _BecameInputs(12, {"ratio": np.float32}),
    "Pad": _BecameInputs(11, {"pads": np.int64, "value": np.float32}),
    "ReduceSum": _BecameInputs(13, {"axes": np.int64}),
    "Slice": _BecameInputs(10, {"starts": np.int64, "ends": np.int64, "axes": np.int64}),
    "Split": _BecameInputs(13, {"split": np.int64}),
    "Squeeze": _BecameInputs(13, {"axes": np.int64}),
    "TopK": _BecameInputs(10, {"k": lambda count: np.array([count], np.int64)}),
    "Unsqueeze": _BecameInputs(13, {"axes": np.int64}),
    "Upsample": _BecameInputs(9, {"scales": np.float32}),
    **{f"Reduce{kind}": _BecameInputs(18, {"axes": np.int64}) for kind in _REDUCTIONS},
}

_ONLY_PRECISION = ("output_dtype", "precision", "round_mode", "stash_type")
"""Newer attributes that mean nothing once every float is float32."""


def opset_of(proto: onnx.ModelProto | onnx.FunctionProto) -> int:
    versions = [entry.version for entry in proto.opset_import if entry.domain in ONNX_DOMAINS]
    # A model may import other domains only. One that imports none dates from before opsets were stated.
    unstated = OPSET if proto.opset_import else 1
    version = versions[0] if versions else unstated
    if version < OLDEST_OPSET:
        _require_unchanged(proto, version)
        return OLDEST_OPSET
    if version > onnx.defs.onnx_opset_version():
        raise QonnxError(
            f"the model has opset {version}, which onnx {onnx.__version__} does not know. Run: pip install -U onnx"
        )
    return version


def _require_unchanged(proto: onnx.ModelProto | onnx.FunctionProto, opset: int) -> None:
    """An older opset will do if it defines each operator as the oldest supported one does."""
    outermost = proto.graph.node if isinstance(proto, onnx.ModelProto) else proto.node
    bodies = [graph for node in outermost for body in bodies_of(node) for graph in all_graphs(body)]
    for node in (*outermost, *(node for body in bodies for node in body.node)):
        if node.domain in ONNX_DOMAINS and version_of(node, opset) != version_of(node, OLDEST_OPSET):
            raise QonnxError(
                f'{node.op_type} "{node.name}": the model has opset {opset}, and the oldest supported is'
                f" {OLDEST_OPSET}. Export it again."
            )


def version_of(node: onnx.NodeProto, opset: int) -> int | None:
    """The opset that last changed the node's operator."""
    schema = schema_of(node.op_type, opset)
    return schema.since_version if schema else None


def convert(model: Editor, node: Node, opset: int) -> None:
    """The changes that need no shapes. `opset` is the model's."""
    opset = getattr(node, "opset", opset)
    if node.domain or not schema_of(node.op, opset):
        return
    if opset > OPSET:
        _convert_newer(model, node, opset)
        return
    change = _BECAME_INPUTS.get(node.op)
    if change and opset < change.since:
        _attributes_to_inputs(model, node, change)
    match node.op:
        case "Upsample" | "Resize" if opset < 11:
            _old_resize(model, node)
        case "Resize" if opset < 13:
            _resize_without_placeholders(model, node)
        case "Split" if opset < 18 and input_at(node, 1) is None:
            node.attrs["num_outputs"] = len(node.outputs)
        case "BatchNormalization":
            is_spatial = node.attrs.pop("spatial", 1)
            if opset < 14 and present(node.outputs[1:]):  # Its outputs are all that tell training mode.
                node.attrs["training_mode"] = 1
                node.outputs = [*node.outputs, model.variable(f"{node.name}_variance")][:3]
            elif not is_spatial:
                _expand_normalization(model, node)
            elif opset < 14:
                node.outputs = node.outputs[:1]
        case "Scatter":
            node.op = "ScatterElements"
        case "RoiAlign" if opset < 16:
            node.attrs["coordinate_transformation_mode"] = "output_half_pixel"
        case "GridSample" if opset < 20:
            node.attrs["mode"] = node.attrs.get("mode", "bilinear").removeprefix("bi")
        case "DFT" if opset < 20:
            axis = model.integers(node.attrs.pop("axis", 1), f"{node.name}_axis")
            model.rewire(node, [node.inputs[0], input_at(node, 1), axis])
        case "Softmax" | "LogSoftmax" | "Hardmax" if opset < 13:
            node.attrs.setdefault("axis", 1)
        case "Scan" if opset < 9:
            raise QonnxError(f"{describe(node)} has the batched form of opset 8. Export with opset 9 or later.")


def convert_by_shape(model: Editor, node: Node, opset: int) -> None:
    """The changes that leave every shape as it is, but need to know it."""
    opset = getattr(node, "opset", opset)
    if is_op(node, "Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        _span_trailing_axes(model, node)
    elif is_op(node, "GroupNormalization") and opset < 21:
        _parameters_per_channel(model, node)
    elif is_op(node, "Mod") and not node.attrs.get("fmod") and node.outputs[0].dtype == np.float32:
        _floored_remainder(model, node)


def _attributes_to_inputs(model: Editor, node: Node, change: _BecameInputs) -> None:
    added: list[Value | None] = []
    for key, to_array in change.attributes.items():
        if key in node.attrs:
            added.append(model.constant(to_array(node.attrs.pop(key)), f"{node.name}_{key}"))
        else:
            added.append(None)
    while added and added[-1] is None:
        added.pop()
    model.rewire(node, [*node.inputs, *added])


def _parameters_per_channel(model: Editor, node: Node) -> None:
    """Before opset 21, a GroupNormalization has a scale and a bias for each group."""
    channels = shape_of(node.inputs[0])[1]
    for index in (1, 2):
        parameter = node.inputs[index]
        groups = shape_of(parameter)[0]
        group_of_channel = model.integers(np.arange(channels) * groups // channels, f"{node.name}_groups")
        node.inputs[index] = model.add("Gather", [parameter, group_of_channel], f"{node.name}_per_channel")


def _floored_remainder(model: Editor, node: Node) -> None:
    """Of floats, our opset has only the remainder with the sign of the dividend."""
    divisor = node.inputs[1]
    remainder = model.add("Mod", node.inputs, node.name, fmod=1)
    agreement = model.add("Mul", [remainder, model.add("Sign", [divisor], node.name)], node.name)
    has_other_sign = model.add("Less", [agreement, model.constant(np.float32(0), f"{node.name}_zero")], node.name)
    node.op = "Where"
    node.attrs = {}
    node.inputs = [has_other_sign, model.add("Add", [remainder, divisor], node.name), remainder]


def _convert_newer(model: Editor, node: Node, opset: int) -> None:
    _drop_newer_attributes(node, opset)
    match node.op:
        case "Log1p":
            one = model.constant(np.float32(1), f"{node.name}_one")
            node.op = "Log"
            node.inputs = [model.add("Add", [node.inputs[0], one], node.name)]
        case "Expm1":
            one = model.constant(np.float32(1), f"{node.name}_one")
            node.op = "Sub"
            node.inputs = [model.add("Exp", node.inputs, node.name), one]
        case "Gemm" if node.inputs[0].shape is not None and len(node.inputs[0].shape) != 2:
            _expand_gemm(model, node)
        case "ScatterElements" | "ScatterND" if node.attrs.get("reduction") == "mean":
            raise QonnxError(f'{describe(node)}: opset {OPSET} has no reduction "mean". Export with that opset.')
        case "GatherND" | "ScatterND" if node.inputs[1].dtype != np.int64:
            node.inputs[1] = model.add("Cast", [node.inputs[1]], f"{node.name}_indices", to=onnx.TensorProto.INT64)
        case "HammingWindow" if opset >= 29:
            raise QonnxError(f"{describe(node)} has other coefficients in opset {OPSET}. Export with that opset.")


def _expand_gemm(model: Editor, node: Node) -> None:
    """The newest Gemm takes an input of any rank."""

    def times(value: Value, key: str) -> Value:
        factor = np.float32(node.attrs.get(key, 1))
        return value if factor == 1 else model.add("Mul", [value, model.constant(factor, key)], node.name)

    rows = node.inputs[0]
    rank = len(node.inputs[0].shape)
    if node.attrs.get("transA") and rank > 1:
        rows = model.add("Transpose", [rows], node.name, perm=[*range(rank - 2), rank - 1, rank - 2])
    weights = node.inputs[1]
    if node.attrs.get("transB"):
        weights = model.add("Transpose", [weights], node.name)
    product = times(model.add("MatMul", [rows, weights], node.name), "alpha")
    bias = input_at(node, 2)
    if bias is None:
        node.op = "Identity"
        node.inputs = [product]
    else:
        node.op = "Add"
        node.inputs = [product, times(bias, "beta")]
    node.attrs = {}


def _drop_newer_attributes(node: Node, opset: int) -> None:
    theirs = schema_of(node.op, opset)
    ours = schema_of(node.op)
    if theirs is None or ours is None:
        return  # It is listed with the other operators that we do not know.
    newer = set(theirs.attributes) - set(ours.attributes)
    for key in sorted(newer.intersection(node.attrs)):
        given = node.attrs.pop(key)
        default = read_attribute(theirs.attributes[key].default_value)
        if given != default and key not in _ONLY_PRECISION:
            raise QonnxError(f'{describe(node)}: opset {OPSET} has no attribute "{key}". Export with that opset.')


def _old_resize(model: Editor, node: Node) -> None:
    scales = constant_of(node.inputs[1])
    shrinks = scales is not None and bool((scales < 1).any())
    grows = scales is not None and bool((scales > 1).any())
    mode = node.attrs.get("mode", "nearest")
    if shrinks and grows and mode == "nearest":
        raise QonnxError(
            f"{describe(node)} both grows and shrinks, which opset 10 leaves open. Export with a later one."
        )
    node.op = "Resize"
    node.attrs["mode"] = mode.removeprefix("bi")
    node.attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="ceil" if shrinks else "floor")
    model.rewire(node, [node.inputs[0], None, node.inputs[1]])


def _resize_without_placeholders(model: Editor, node: Node) -> None:
    """Opset 11 wants an empty tensor for an input that is left out."""
    inputs = [input_at(node, index) for index in range(len(node.inputs))]
    if input_at(node, 3) is not None:
        inputs[2] = None  # The sizes are given, so the scales are a placeholder.
    if node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        inputs[1] = None  # No other mode reads the region of interest.
    model.rewire(node, inputs)


def _expand_normalization(model: Editor, node: Node) -> None:
    """With `spatial=0` the statistics have the shape of a whole sample."""
    source, gamma, beta, mean, variance = node.inputs
    epsilon = model.constant(np.float32(epsilon_of(node)), f"{node.name}_epsilon")
    deviation = model.add("Sqrt", [model.add("Add", [variance, epsilon], node.name)], node.name)
    centered = model.add("Sub", [source, mean], node.name)
    scaled = model.add("Mul", [centered, model.add("Div", [gamma, deviation], node.name)], node.name)
    node.op = "Add"
    node.attrs = {}
    node.inputs = [scaled, beta]
    node.outputs = node.outputs[:1]


def _span_trailing_axes(model: Editor, node: Node) -> None:
    """Before opset 13, these operators work on all axes from `axis` on, as one."""
    source = node.inputs[0]
    result = node.outputs[0]
    axis = node.attrs["axis"]
    if source.shape is not None:
        later_sizes = source.shape[axis:][1:]
        if all(size == 1 for size in later_sizes):
            return
    if has_shape(source) and not model.has_open_sizes:
        rows = model.integers([*source.shape[:axis], math.prod(source.shape[axis:])], f"{node.name}_sizes")
        flat = model.add("Reshape", [source, rows], f"{node.name}_rows")
    else:
        flat = model.add("Flatten", [source], f"{node.name}_rows", axis=axis)
    inner = model.variable(f"{node.name}_output")
    node.attrs["axis"] = -1
    node.inputs = [flat]
    node.outputs = [inner]
    model.add_node("Reshape", [inner, model.add("Shape", [source], node.name)], [result], f"{node.name}_shape")
