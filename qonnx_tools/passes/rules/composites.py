"""Operators that have no kernel of their own, written with those that have."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qonnx_tools.graph import Model, Node, Value, constant_of, shape_of
from qonnx_tools.ops.operator import is_constant
from qonnx_tools.ops.pool import reduced_axes
from qonnx_tools.ops.registry import operator_for
from qonnx_tools.passes.rules.axes import reshape

_LONGEST_RUNNING_SUM = 256  # Its matrix grows with the square of the length.


def expand_composite(model: Model, node: Node) -> str | None:
    if node.op not in _EXPANSIONS or np.dtype(node.outputs[0].dtype) != np.float32:
        return None
    if operator_for(node):  # A user has given it a kernel.
        return None
    if any(value.name and constant_of(value) is None for value in node.inputs[1:]):
        return None
    if not math.prod(shape_of(node.inputs[0])) or (result := _EXPANSIONS[node.op](model, node)) is None:
        return None
    model.substitute(node.outputs[0], result)
    return "written with simpler operators"


def expand_computed_statistics(model: Model, node: Node) -> str | None:
    """tf2onnx writes a layer normalization as a BatchNormalization that is given its input's own statistics."""
    if node.op != "BatchNormalization" or len(node.outputs) > 1 or np.dtype(node.outputs[0].dtype) != np.float32:
        return None
    if all(map(is_constant, node.inputs[1:])):
        return None
    x = node.inputs[0]
    name = node.name
    shape = (1, shape_of(x)[1], *[1] * (len(shape_of(x)) - 2))
    scale, bias, mean, variance = (reshape(model, value, shape, name) for value in node.inputs[1:])
    deviation = model.add("Sqrt", [_with_number(model, "Add", variance, node.attrs.get("epsilon", 1e-5), name)], name)
    for op, operand in (("Sub", mean), ("Div", deviation), ("Mul", scale), ("Add", bias)):
        x = model.add(op, [x, operand], name)
    model.substitute(node.outputs[0], x)
    return "written as arithmetic, since its statistics are computed"


def _with_number(model: Model, op: str, x: Value, number: float, hint: str) -> Value:
    return model.add(op, [x, model.constant(np.float32(number), f"{hint}_constant")], hint)


def _magnitude(model: Model, x: Value, power: float, hint: str) -> Value:
    return _with_number(model, "Pow", x if power % 2 == 0 else model.add("Abs", [x], hint), power, hint)


def _group_normalization(model: Model, node: Node) -> Value:
    """An instance normalization has a group for each channel."""
    (x, scale, bias) = node.inputs
    name = node.name
    shape = shape_of(x)
    groups = node.attrs.get("num_groups", shape[1])
    rows = reshape(model, x, (shape[0], groups, shape[1] // groups, math.prod(shape[2:])), f"{name}_groups")
    ones = model.constant(np.ones(1, np.float32), f"{name}_scale")
    y = model.add("LayerNormalization", [rows, ones], name, axis=-2, epsilon=node.attrs.get("epsilon", 1e-5))
    # Directly behind the normalization, scale and bias need no quantizer of their own.
    for op, given in (("Mul", scale), ("Add", bias)):
        y = model.add(op, [y, model.constant(given.values.reshape(groups, -1, 1), given.name)], name)
    return reshape(model, y, shape, f"{name}_shape")


def _local_response(model: Model, node: Node) -> Value:
    x = node.inputs[0]
    name = node.name
    size = node.attrs["size"]
    shape = shape_of(x)
    squares = reshape(model, _magnitude(model, x, 2, name), (shape[0], 1, shape[1], math.prod(shape[2:])), name)
    window: dict[str, Any] = {
        "kernel_shape": [size, 1],
        "pads": [(size - 1) // 2, 0, size // 2, 0],
        "count_include_pad": 1,
    }
    y = reshape(model, model.add("AveragePool", [squares], name, **window), shape, f"{name}_shape")
    for op, key, default in (("Mul", "alpha", 1e-4), ("Add", "bias", 1.0)):
        y = _with_number(model, op, y, node.attrs.get(key, default), name)
    return model.add("Mul", [x, _with_number(model, "Pow", y, -node.attrs.get("beta", 0.75), name)], name)


def _power_pool(model: Model, node: Node) -> Value | None:
    window = dict(node.attrs)
    name = node.name
    power = window.pop("p", 2)
    if window.get("ceil_mode"):  # An average would divide the last window by fewer cells.
        return None
    x = _magnitude(model, node.inputs[0], power, name)
    if node.op == "LpPool":
        mean = model.add("AveragePool", [x], name, count_include_pad=1, **window)
    else:
        mean = model.add("GlobalAveragePool", [x], name)
    total = _with_number(model, "Mul", mean, math.prod(window.get("kernel_shape", shape_of(x)[2:])), name)
    return _with_number(model, "Pow", total, 1 / power, name)


def _reduction(model: Model, node: Node) -> Value | None:
    x = node.inputs[0]
    name = node.name
    if not (axes := reduced_axes(node)):
        return None
    along = model.integers(axes, f"{name}_axes")
    keep = node.attrs.get("keepdims", 1)
    if node.op == "ReduceLogSumExp":
        top = model.add("ReduceMax", [x, along], name)
        total = model.add("ReduceSum", [model.add("Exp", [model.add("Sub", [x, top], name)], name), along], name)
        y = model.add("Add", [model.add("Log", [total], name), top], name)
        return reshape(model, y, shape_of(node.outputs[0]), f"{name}_shape")
    power = 1 if node.op == "ReduceL1" else 2
    terms = x if node.op == "ReduceLogSum" else _magnitude(model, x, power, name)
    total = model.add("ReduceSum", [terms, along], name, keepdims=keep)
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(node.op)
    return model.add(last, [total], name) if last else total


def _running_sum(model: Model, node: Node) -> Value | None:
    x = node.inputs[0]
    name = node.name
    shape = shape_of(x)
    axis = node.inputs[1].values.item() % len(shape)
    if shape[axis] > _LONGEST_RUNNING_SUM:
        return None
    matrix = np.triu(np.ones((shape[axis],) * 2, np.float32), node.attrs.get("exclusive", 0))
    order = sorted(range(len(shape)), key=lambda other: other == axis)
    rows = model.add("Transpose", [x], f"{name}_layout", perm=order)
    sums = model.add("MatMul", [rows, model.constant(matrix.T if node.attrs.get("reverse") else matrix, name)], name)
    return model.add("Transpose", [sums], f"{name}_layout", perm=np.argsort(order).tolist())


_EXPANSIONS: dict[str, Callable[[Model, Node], Value | None]] = {
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _group_normalization),
    **dict.fromkeys(("GlobalLpPool", "LpPool"), _power_pool),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"), _reduction),
    "CumSum": _running_sum,
    "LRN": _local_response,
}
