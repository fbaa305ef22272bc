"""The vector-Jacobian products that several operator families share. Every array has a first axis for samples."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, Value, constant_of, present, shape_of
from qonnx_tools.graph.positions import index_map, positions
from qonnx_tools.graph.runner import Runner
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.graph.writer import OPSET
from qonnx_tools.ops.description import Vjp
from qonnx_tools.ops.operator import activations, evaluate_constant, is_constant, is_float

Partials = Callable[[Array, Array, Array], tuple[Array, Array]]
"""From two operands and the gradient of their result, to the gradient of each before broadcasting is undone."""


def binary_vjp(node: Node, partials: Partials) -> Vjp | None:
    """For a node with two inputs, each a float tensor or a plain constant."""
    is_plain = all(constant_of(value) is not None if is_constant(value) else is_float(value) for value in node.inputs)
    if len(present(node.inputs)) != 2 or not is_plain:
        return None

    def vjp(values: Mapping[str, Array], given: list[Array]) -> list[tuple[Value, Array]]:
        def batch_of(operand: Value) -> Array:
            constant = constant_of(operand)
            return aligned(values[operand.name] if constant is None else constant[None], given[0].ndim)

        first, second = map(batch_of, node.inputs)
        pairs = zip(node.inputs, partials(first, second, given[0]), strict=True)
        return [(value, summed_to(part, values[value.name])) for value, part in pairs if constant_of(value) is None]

    return vjp


def matmul_vjp(node: Node) -> Vjp | None:
    if any(len(shape_of(value)) < 2 for value in node.inputs):
        return None
    return binary_vjp(node, lambda a, b, g: (g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g))


def convolution_vjp(node: Node, weights: Array, groups: int) -> Vjp | None:
    """The gradient, spread out by the strides, is convolved with the mirrored weights."""
    window = WindowAttributes(node)
    if window.has_auto_pad:
        return None
    source = node.inputs[0]
    rows, channels, *results = shape_of(node.outputs[0])
    sizes = np.array(shape_of(source)[2:])
    strides = window.strides
    before = window.pads[0]
    spread = (np.array(results) - 1) * strides + 1
    pads = np.array([np.array(window.spans) - 1 - before, sizes + before - spread])
    grouped = np.flip(weights, tuple(range(2, weights.ndim))).reshape(groups, -1, *weights.shape[1:])
    mirrored = grouped.swapaxes(1, 2).reshape(-1, channels // groups, *weights.shape[2:])
    padding = np.maximum(pads, 0).ravel().tolist()
    back = helper.make_node("Conv", ["x", "w"], ["y"], group=groups, dilations=window.dilations, pads=padding)
    runner = _runner_of(back, [rows, channels, *spread.tolist()], "y", w=mirrored)
    leading = [slice(None)] * 3
    kept = [slice(start, start + size) for start, size in zip(np.maximum(-pads[0], 0), sizes, strict=True)]

    def vjp(_: Mapping[str, Array], given: list[Array]) -> list[tuple[Value, Array]]:
        gradient = given[0]
        if max(strides) > 1:
            gradient = np.zeros((len(gradient), rows, channels, *spread), np.float32)
            gradient[(*leading, *(slice(None, None, stride) for stride in strides))] = given[0]
        return [(source, runner.run({"x": gradient})["y"][(*leading, *kept)])]

    return vjp


def max_pool_vjp(node: Node) -> Vjp:
    source = node.inputs[0]
    finder = helper.make_node("MaxPool", ["x"], ["y", "winners"], **{**node.attrs, "storage_order": 0})
    runner = _runner_of(finder, shape_of(source), "winners")

    def vjp(values: Mapping[str, Array], given: list[Array]) -> list[tuple[Value, Array]]:
        taken = values[source.name]
        winners = runner.run({"x": taken})["winners"].reshape(len(taken), -1)
        gradient = np.zeros(taken.size, np.float32)
        sample_starts = taken[0].size * np.arange(len(taken))[:, None]
        np.add.at(gradient, (winners + sample_starts).ravel(), given[0].ravel())
        return [(source, gradient.reshape(taken.shape))]

    return vjp


def sum_vjp(node: Node, axes: list[int], is_mean: bool) -> Vjp:
    source = node.inputs[0]
    kept = _kept_shape(source, axes)
    share = np.float32(math.prod(kept) / math.prod(shape_of(source)) if is_mean else 1)

    def vjp(values: Mapping[str, Array], given: list[Array]) -> list[tuple[Value, Array]]:
        return [(source, np.broadcast_to(given[0].reshape(-1, *kept) * share, values[source.name].shape))]

    return vjp


def extreme_vjp(node: Node, axes: list[int]) -> Vjp:
    """For the largest or the least value along some axes."""
    source = node.inputs[0]
    kept = _kept_shape(source, axes)

    def vjp(values: Mapping[str, Array], given: list[Array]) -> list[tuple[Value, Array]]:
        is_chosen = values[source.name] == values[node.outputs[0].name].reshape(-1, *kept)
        return [(source, given[0].reshape(-1, *kept) * is_chosen)]

    return vjp


def _kept_shape(source: Value, axes: list[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape_of(source))]


def trace_movement(node: Node) -> list[Array]:
    """For each element of each output, its position in the node's tensors laid end to end, or -1 for a constant."""
    if not activations(node):  # It gives a constant the name of an output.
        return [np.full(shape_of(value), -1) for value in node.outputs]
    start = 0
    numbered = {}
    for value in activations(node):
        numbered[value.name] = start + positions(shape_of(value))
        start += numbered[value.name].size
    given = {index: numbered[value.name] for index, value in enumerate(node.inputs) if value.name in numbered}
    with np.errstate(invalid="ignore"):  # A constant may be infinite.
        found = index_map(node, given, evaluate_constant)
        # Only a copy follows when its source changes.
        shifted = index_map(node, {index: array + 1 for index, array in given.items()}, evaluate_constant)
    return [np.where(first != second, first, -1) for first, second in zip(found, shifted, strict=True)]


def movement_vjp(node: Node) -> Vjp:
    """For a node whose results are copies of its tensors' elements, whatever their values."""
    tensors = activations(node)
    sources = np.concatenate([trace.ravel() for trace in trace_movement(node)])
    sizes = [math.prod(shape_of(value)) for value in tensors]
    in_order = np.array_equal(sources, np.arange(sum(sizes)))

    def vjp(_: Mapping[str, Array], given: list[Array]) -> list[tuple[Value, Array]]:
        flat = np.concatenate([gradient.reshape(len(gradient), -1) for gradient in given], axis=1)
        if not in_order:
            flat = np.stack([np.bincount(sources + 1, row, sum(sizes) + 1)[1:] for row in flat], dtype=np.float32)
        pieces = zip(tensors, np.split(flat, np.cumsum(sizes)[:-1], axis=1), strict=True)
        return [(value, piece.reshape(len(flat), *shape_of(value))) for value, piece in pieces]

    return vjp


def aligned(array: Array, rank: int) -> Array:
    """With the axes that broadcasting adds, behind that of the samples."""
    return array.reshape(len(array), *[1] * (rank - array.ndim), *array.shape[1:])


def summed_to(gradient: Array, operand: Array) -> Array:
    """The gradient of an operand that was broadcast."""
    sizes = aligned(operand, gradient.ndim).shape
    spread = tuple(axis for axis in range(1, gradient.ndim) if sizes[axis] < gradient.shape[axis])
    return np.asarray(gradient.sum(spread) if spread else gradient).reshape(operand.shape)


def _runner_of(node: NodeProto, shape: Sequence[int], output: str, **constants: Array) -> Runner:
    """For one node whose input is called x."""
    declared = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    tensors = [numpy_helper.from_array(np.ascontiguousarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph([node], "gradient", [declared], [], tensors)
    return Runner(helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)]), [output], optimize=True)
