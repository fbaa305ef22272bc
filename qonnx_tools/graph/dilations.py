"""Dilated windows that onnxruntime refuses or pads wrongly, in forms that it computes as the standard says."""

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, describe, has_shape, present, shape_of
from qonnx_tools.graph.windows import WindowAttributes, is_same_and_dilated, pads_beyond_kernel


def drop_ceil_mode(node: Node) -> None:
    """SAME padding sets the size of the result, however it is rounded."""
    if is_same_and_dilated(node):
        node.attrs.pop("ceil_mode", None)


def write_out_padding(model: Editor, node: Node) -> None:
    if not node.inputs or not has_shape(node.inputs[0]) or not has_shape(node.outputs[0]):
        return
    window = WindowAttributes(node)
    if is_same_and_dilated(node):
        window.set_pads(np.maximum(window.pads, 0))
    if pads_beyond_kernel(node):
        if node.op == "MaxPool":
            _gather_taps(model, node)
        else:
            _pad_first(model, node)


def _taps(node: Node, axis: int) -> Array:
    """A row for each window along a spatial axis: the positions that it reads, which are negative in the padding."""
    window = WindowAttributes(node)
    starts = np.arange(shape_of(node.outputs[0])[2 + axis]) * window.strides[axis] - window.pads[0, axis]
    return np.asarray(starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis])


def _taps_inside(node: Node, axis: int) -> Array:
    taps = _taps(node, axis)
    inside = (taps >= 0) & (taps < shape_of(node.inputs[0])[2 + axis])
    if not inside.any(axis=1).all():
        raise QonnxError(f"{describe(node)} has a window that holds only padding. Give it a larger input.")
    return np.asarray(inside)


def _gather_taps(model: Editor, node: Node) -> None:
    """A tap in the padding reads another of its window, which leaves the maximum as it is."""
    if any(map(model.is_used, present(node.outputs[1:]))):
        raise QonnxError(
            f"{describe(node)} gives positions, and pads by its kernel's size or more. Give it less padding."
        )
    kernel = WindowAttributes(node).kernel
    source = node.inputs[0]
    for axis in range(len(kernel)):
        taps = _taps(node, axis)
        inside = _taps_inside(node, axis)
        first_inside = np.take_along_axis(taps, inside.argmax(axis=1, keepdims=True), axis=1)
        positions = model.integers(np.where(inside, taps, first_inside).ravel(), f"{node.name}_taps")
        source = model.add("Gather", [source, positions], f"{node.name}_windows", axis=2 + axis)
    node.inputs = [source]
    node.outputs = node.outputs[:1]
    node.attrs = {"kernel_shape": kernel, "strides": kernel}


def _pad_first(model: Editor, node: Node) -> None:
    """With zeros. An average is then corrected for the taps that it should not have counted."""
    window = WindowAttributes(node)
    source = node.inputs[0]
    widths = np.zeros((2, len(source.shape)), np.int64)
    correction = np.ones(())
    for axis, size in enumerate(source.shape[2:]):
        taps = _taps(node, axis)
        widths[:, 2 + axis] = window.pads[0, axis], max(taps.max() + 1 - size, 0)
        if node.op == "AveragePool":
            # What `ceil_mode` adds beyond the padding never counts.
            is_in_padded = taps < size + window.pads[1, axis]
            counted = is_in_padded if node.attrs.get("count_include_pad") else _taps_inside(node, axis)
            correction = np.multiply.outer(correction, window.kernel[axis] / counted.sum(axis=1))
    node.inputs = [model.add("Pad", [source, model.integers(widths.ravel(), f"{node.name}_pads")], f"{node.name}_pad")]
    node.attrs = {key: value for key, value in node.attrs.items() if key not in ("ceil_mode", "pads")}
    if (correction != 1).any():
        result = node.outputs[0]
        node.outputs = [model.variable(result.name, result.shape, result.dtype)]
        factors = model.constant(correction.astype(result.dtype), f"{node.name}_counts")
        model.add_node("Mul", [node.outputs[0], factors], [result], f"{node.name}_counts")
