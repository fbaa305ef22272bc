"""Padding: reading it from a Pad, writing it out, and moving it into convolutions."""

from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, input_at, is_op, producer, shape_of
from qonnx_tools.graph.nodes import has_open_sizes
from qonnx_tools.graph.windows import WindowAttributes, pad_widths
from qonnx_tools.ops import traits
from qonnx_tools.passes.rules.axes import trace
from qonnx_tools.passes.rules.driver import for_any_size


class Padding(NamedTuple):
    widths: Array
    value: float


def constant_padding(node: Node | None) -> Padding | None:
    """The widths and the value of a Pad that adds a constant and crops nothing."""
    if node is None or not is_op(node, "Pad") or node.attrs.get("mode", "constant") != "constant":
        return None
    widths = pad_widths(node)
    fill = np.zeros(()) if input_at(node, 2) is None else constant_of(node.inputs[2])
    if widths is None or fill is None or (widths < 0).any():
        return None
    return Padding(widths, float(fill.item()))


def pads_by_size(node: Node) -> bool:
    """Whether a convolution or pool pads otherwise at other sizes that it may be given."""
    window = WindowAttributes(node)
    return has_open_sizes(node) and ("output_shape" in node.attrs or (window.is_same and max(window.strides) > 1))


def can_pad_with(model: Model, fill: Array) -> bool:
    """Borders that are joined on have the sizes of the tensor."""
    return fill.size == 1 or not model.has_open_sizes


def pad_with(model: Model, value: Value, widths: Array, fill: Array, hint: str) -> Value:
    """`fill` broadcasts against the value. Pad takes one number, so borders that differ by channel are joined on."""
    fill = fill.astype(value.dtype)
    if fill.size == 1:
        settings = model.integers(widths.ravel(), f"{hint}_pads"), model.constant(fill.reshape(()), f"{hint}_value")
        return model.add("Pad", [value, *settings], hint)
    for axis in np.flatnonzero(widths.any(axis=0)).tolist():
        shape = shape_of(value)
        before, after = (np.broadcast_to(fill, (*shape[:axis], width, *shape[axis + 1 :])) for width in widths[:, axis])
        parts = [value]
        if before.shape[axis]:
            parts.insert(0, model.constant(before, hint))
        if after.shape[axis]:
            parts.append(model.constant(after, hint))
        value = model.add("Concat", parts, hint, axis=axis)
    return value


@for_any_size
def merge_zero_pad(model: Model, node: Node) -> str | None:
    """Only into a Conv: a MaxPool pads with the lowest value, and an AveragePool may not count its padding."""
    if node.op != "Conv" or pads_by_size(node):
        return None
    padded, axes, _ = trace(node.inputs[0])
    pad = producer(padded)
    if pad is None or not (padding := constant_padding(pad)) or padding.value:
        return None
    widths = axes.move_widths(padding.widths)
    if widths[:, :2].any() or widths.sum() != padding.widths.sum():
        return None
    window = WindowAttributes(node)
    window.set_pads(window.pads + widths[:, 2:])
    model.rewire(node, [axes.build(model, pad.inputs[0], f"{node.name}_layout"), *node.inputs[1:]])
    return f'took over the zeros of Pad "{pad.name}"'


@for_any_size
def explicit_pads(model: Model, node: Node) -> str | None:
    if not traits.is_spatial(node) or traits.reduces(node) or pads_by_size(node):
        return None
    window = WindowAttributes(node)
    if not window.has_auto_pad and "output_shape" not in node.attrs:
        return None
    is_odd_pool = traits.weights(node) is None and (node.attrs.get("ceil_mode") or max(window.dilations) > 1)
    if window.pads.min() < 0 or is_odd_pool:
        return None  # Runtimes differ on these, so they stay as they were written.
    window.set_pads(window.pads)
    return "its padding is written out"
