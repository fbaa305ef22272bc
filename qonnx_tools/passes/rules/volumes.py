"""Convolutions and pools over three spatial axes, written with those over two."""

from typing import Any

import numpy as np

from qonnx_tools.graph import Model, Node, Value, is_op, present, shape_of
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.ops.pool import why_count_is_disputed
from qonnx_tools.passes.rules.axes import has_constant_settings
from qonnx_tools.passes.rules.padding import pad_with

_PER_AXIS = ("dilations", "kernel_shape", "strides")


def flatten_volume(model: Model, node: Node) -> str | None:
    if not is_op(node, "AveragePool", "Conv", "MaxPool") or len(shape_of(node.inputs[0])) != 5:
        return None
    if WindowAttributes(node).is_same or len(present(node.outputs)) > 1 or why_count_is_disputed(node):
        return None
    if not has_constant_settings(node):
        return None
    result = _convolution(model, node) if node.op == "Conv" else _pool(model, node)
    model.substitute(node.outputs[0], result)
    return "written with two spatial axes"


def _window(node: Node, axes: slice) -> dict[str, Any]:
    """The node's attributes for some of its spatial axes."""
    pads = WindowAttributes(node).pads[:, axes]
    cut = {key: node.attrs[key][axes] for key in _PER_AXIS if key in node.attrs}
    return {**node.attrs, **cut, "auto_pad": "NOTSET", "pads": pads.ravel().tolist()}


def _convolution(model: Model, node: Node) -> Value:
    """Each slice of the result is a 2D convolution, whose channels are those of all the slices that it reads."""
    x, weights, *bias = node.inputs
    name = node.name
    window = WindowAttributes(node)
    count, _, _, height, width = shape_of(x)
    _, filters, depth, *plane = shape_of(node.outputs[0])
    _, group_channels, taps, *kernel = shape_of(weights)
    widths = np.zeros((2, 5), np.int64)
    widths[:, 2] = window.pads[:, 0]
    starts = np.arange(depth) * window.strides[0]
    read = model.integers(np.add.outer(starts, np.arange(taps) * window.dilations[0]), f"{name}_slices")
    slices = model.add("Gather", [pad_with(model, x, widths, np.zeros(()), name), read], f"{name}_slices", axis=2)
    slices = model.add("Transpose", [slices], f"{name}_layout", perm=[0, 2, 1, 3, 4, 5])
    images = model.reshape(slices, (count * depth, shape_of(x)[1] * taps, height, width), f"{name}_images")
    flat = model.constant(weights.values.reshape(filters, group_channels * taps, *kernel), f"{name}_weights")
    y = model.add("Conv", [images, flat, *bias], name, node_name=name, **_window(node, slice(1, 3)))
    y = model.reshape(y, (count, depth, filters, *plane), f"{name}_shape")
    return model.add("Transpose", [y], f"{name}_layout", perm=[0, 2, 1, 3, 4])


def _pool(model: Model, node: Node) -> Value:
    """Within each slice, and then across the slices."""
    x = node.inputs[0]
    name = node.name
    result = shape_of(node.outputs[0])
    count, channels, depth, *plane = shape_of(x)
    y = model.reshape(x, (count, channels * depth, *plane), f"{name}_slices")
    y = model.add(node.op, [y], name, **_window(node, slice(1, 3)))
    y = model.reshape(y, (count, channels, depth, result[3] * result[4]), f"{name}_columns")
    across = _window(node, slice(1))
    across |= {key: [*across[key], 1] for key in _PER_AXIS if key in across}
    across["pads"] = [across["pads"][0], 0, across["pads"][1], 0]
    return model.reshape(model.add(node.op, [y], name, **across), result, f"{name}_shape")
