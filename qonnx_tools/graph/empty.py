"""Tensors without elements. Loading takes them out, so that no pass and no kernel meets one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, has_shape, input_at, is_op, present, readers
from qonnx_tools.graph.reader import declared_dtype, declared_shape


def is_empty(value: Value) -> bool:
    return has_shape(value) and 0 in value.shape


def empty_inputs(graph: onnx.GraphProto) -> dict[str, tuple[int, ...]]:
    """The shapes of those that are declared with a size of 0, in which any dynamic size is 1.

    Some exporters write 0 for a dynamic size. That shows in all inputs having one, or in a batch that goes through.
    """
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    found = {value.name: _stated_sizes(value) for value in inputs if 0 in _stated_sizes(value)}
    if len(found) == len(inputs) or not graph.output:
        return {}
    first_size = (declared_shape(graph.output[0]) or [None])[0]
    if _stated_sizes(inputs[0])[:1] == (0,) and not isinstance(first_size, int):
        return {}
    return found


def _stated_sizes(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    sizes = value.type.tensor_type.shape.dim
    return tuple(size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else 1 for size in sizes)


def remove_empty_values(model: Editor) -> None:
    """What is computed from them alone becomes a constant, and other nodes do without them."""
    changed = False
    for graph, node in model.walk():
        for value in filter(is_empty, present(node.outputs)):
            if readers(value) and value.dtype is not None:
                graph.replace(value, graph.constant(np.zeros(value.shape, value.dtype), value.name))
                changed = True
    for graph, node in model.walk():
        if not all(map(is_empty, present(node.outputs))):
            changed |= _do_without(graph, node)
    if changed:
        model.refresh()


def _do_without(model: Editor, node: Node) -> bool:
    """Whether the node, which has a result with elements, is changed."""
    if is_op(node, "Concat") and any(map(is_empty, node.inputs)):
        node.inputs = [value for value in node.inputs if not is_empty(value)]
        if len(node.inputs) == 1:
            _become(node, "Identity", node.inputs[:1])
    elif is_op(node, "ScatterElements", "ScatterND") and is_empty(node.inputs[2]):
        _become(node, "Identity", node.inputs[:1])
    elif is_op(node, "Gemm") and is_empty(node.inputs[0]) and (bias := input_at(node, 2)):
        beta = np.full(node.outputs[0].shape, node.attrs.get("beta", 1), bias.dtype)
        _become(node, "Mul", [bias, model.constant(beta, f"{node.name}_beta")])
    elif is_op(node, "Split") and any(map(is_empty, node.outputs)) and has_shape(node.inputs[0]):
        _drop_empty_parts(model, node)
    else:
        return False
    return True


def _become(node: Node, op: str, inputs: Sequence[Value]) -> None:
    node.op = op
    node.attrs = {}
    node.inputs = list(inputs)


def _drop_empty_parts(model: Editor, split: Node) -> None:
    for part in filter(is_empty, list(split.outputs)):
        model.replace(part, model.constant(np.zeros(part.shape, part.dtype), part.name))
    split.outputs = [part for part in split.outputs if not is_empty(part)]
    split.attrs.pop("num_outputs", None)
    sizes = [part.shape[split.attrs.get("axis", 0)] for part in split.outputs]
    split.inputs = [split.inputs[0], model.integers(sizes, f"{split.name}_sizes")]


def compute_empty(graph: onnx.GraphProto, output: onnx.ValueInfoProto, declared: Sequence[int | str | None]) -> None:
    """Adds the nodes that give an empty output. A size that is declared with the name of an input's follows that."""
    name = output.name
    sizes = output.type.tensor_type.shape.dim
    places = {
        size: (value.name, axis)
        for value in graph.input
        for axis, size in enumerate(declared_shape(value) or [])
        if isinstance(size, str)
    }

    def add(op: str, inputs: list[str], result: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(op, inputs, [result], result, **attributes))
        return result

    def constant(values: list[int], result: str) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), result))
        return result

    parts = []
    for axis, size in enumerate(sizes):
        label = declared[axis] if len(declared) == len(sizes) else None
        if size.dim_value and isinstance(label, str) and label in places:
            source, position = places[label]
            shape = add("Shape", [source], f"{name}/source_{axis}")
            parts.append(add("Gather", [shape, constant([position], f"{name}/axis_{axis}")], f"{name}/size_{axis}"))
            size.dim_param = label
        else:
            parts.append(constant([size.dim_value], f"{name}/size_{axis}"))
    shape = add("Concat", parts, f"{name}/shape", axis=0)
    add("ConstantOfShape", [shape], name, value=numpy_helper.from_array(np.zeros(1, declared_dtype(output))))
