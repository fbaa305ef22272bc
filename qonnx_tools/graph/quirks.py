"""Valid ONNX that onnxruntime or the kernels refuse, or on which it and onnx's checker disagree, in plainer forms."""

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import (
    Node,
    RecurrentInput,
    constant_of,
    epsilon_of,
    has_shape,
    input_at,
    is_op,
    is_recurrent,
    present,
    shape_of,
)
from qonnx_tools.graph.windows import WindowAttributes


def put_time_first(model: Editor, node: Node) -> None:
    """onnxruntime has no recurrent layers with `layout=1`."""
    if not is_recurrent(node) or not node.attrs.pop("layout", 0):
        return
    for index in (RecurrentInput.SEQUENCE, RecurrentInput.INITIAL_HIDDEN, RecurrentInput.INITIAL_CELL):
        if given := input_at(node, index):
            node.inputs[index] = model.add("Transpose", [given], f"{node.name}_layout", perm=[1, 0, 2])
    for position, result in enumerate(list(node.outputs)):
        if result.name:
            time_first = model.variable(result.name)
            node.outputs[position] = time_first
            # The first output is the whole sequence, and the others are final states.
            order = [2, 0, 1, 3] if position == 0 else [1, 0, 2]
            model.add_node("Transpose", [time_first], [result], f"{node.name}_layout", perm=order)


def resize_by_sizes(model: Editor, node: Node) -> None:
    """12 times a scale of 7/12 is 7 to onnxruntime, which multiplies in float32, and just short of 7 to the checker."""
    scales = constant_of(input_at(node, 2)) if is_op(node, "Resize") else None
    if scales is None or not scales.size or not (has_shape(node.inputs[0]) and has_shape(node.outputs[0])):
        return
    axes = np.array(node.attrs.get("axes", range(len(scales))))
    before, after = (np.array(shape_of(value))[axes] for value in (node.inputs[0], node.outputs[0]))
    same_scales = ((after / before).astype(np.float32) == scales).all()
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if same_scales and not crops and (np.floor(before * scales.astype(np.float64)) != after).any():
        node.attrs["axes"] = axes[scales != 1].tolist()
        sizes = model.integers(after[scales != 1], f"{node.name}_sizes")
        model.rewire(node, [node.inputs[0], None, None, sizes])


def resize_all_axes(model: Editor, node: Node) -> None:
    """onnxruntime moves a Resize between integer convolutions to channels last, and fails if it has `axes`."""
    if not is_op(node, "Resize") or "axes" not in node.attrs:
        return
    scales = constant_of(input_at(node, 2))
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return
    if scales is not None and scales.size:
        all_scales = np.ones(len(shape_of(node.inputs[0])), np.float32)
        all_scales[node.attrs.pop("axes")] = scales
        model.rewire(node, [node.inputs[0], None, model.constant(all_scales, f"{node.name}_scales")])
    elif constant_of(input_at(node, 3)) is not None:
        del node.attrs["axes"]
        sizes = model.integers(shape_of(node.outputs[0]), f"{node.name}_sizes")
        model.rewire(node, [node.inputs[0], None, None, sizes])


def drop_windows_in_padding(node: Node) -> None:
    """With `ceil_mode`, runtimes skip a last window that starts in the padding, but opset 21's checker counts it."""
    is_pool = is_op(node, "AveragePool", "LpPool", "MaxPool")
    if not is_pool or not node.attrs.get("ceil_mode") or not has_shape(node.outputs[0]):
        return
    window = WindowAttributes(node)
    if window.has_auto_pad:
        return
    sizes = np.array(shape_of(node.inputs[0])[2:])
    counts = np.array(shape_of(node.outputs[0])[2:])
    before, after = window.pads
    covered = (counts - 1) * window.strides + window.spans - sizes - before
    if (covered <= after).all():
        del node.attrs["ceil_mode"]
    else:
        window.set_pads(np.stack([before, np.clip(covered, 0, after)]))


def add_axis_for_parts(model: Editor, node: Node) -> None:
    """PyTorch's older exporter gives an STFT its signal as (batch, samples), which only onnxruntime takes."""
    if is_op(node, "STFT") and has_shape(node.inputs[0]) and len(node.inputs[0].shape) == 2:
        node.inputs[0] = model.add("Unsqueeze", [node.inputs[0], model.integers([2], node.name)], f"{node.name}_parts")


def compute_statistics_apart(model: Editor, node: Node) -> None:
    """The optional outputs of a LayerNormalization, which no kernel gives, as nodes of their own."""
    if not is_op(node, "LayerNormalization") or not any(map(model.is_used, present(node.outputs[1:]))):
        return
    source = node.inputs[0]
    rank = len(shape_of(source))
    axes = model.integers(range(node.attrs.get("axis", -1) % rank, rank), f"{node.name}_axes")
    mean = model.add("ReduceMean", [source, axes], f"{node.name}_mean")
    centred = model.add("Sub", [source, mean], node.name)
    variance = model.add("ReduceMean", [model.add("Mul", [centred, centred], node.name), axes], node.name)
    epsilon = model.constant(np.float32(epsilon_of(node)), f"{node.name}_epsilon")
    deviation = model.add("Sqrt", [model.add("Add", [variance, epsilon], node.name)], node.name)
    for old, new in zip(node.outputs[1:], [mean, model.add("Reciprocal", [deviation], node.name)], strict=False):
        if old.name:
            model.compute_as(old, new)
    node.outputs = node.outputs[:1]
