"""The forms that operators had before our opset, for the nodes that say nothing that those cannot.

Loading undoes each of these, so the back end gets the same model from a file of any opset.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, constant_of, input_at
from qonnx_tools.graph.writer import element_type


class OlderForm(NamedTuple):
    """How to write a node for the opsets below `until`."""

    until: int
    rewrite: Callable[[Editor, Node], object]
    replaces: tuple[str, ...] = ()
    """The names, in the newer schema, of the attributes and inputs that it does without."""


def older_form(node: Node) -> OlderForm | None:
    """None if the node is written as it is, or has no exact older form."""
    if node.op.startswith("Reduce") and node.op != "ReduceSum":
        return _reduction(node)
    find = _FORMS.get(node.op)
    return find(node) if find else None


def _without(until: int, key: str) -> OlderForm:
    return OlderForm(until, lambda _, node: node.attrs.pop(key, None), (key,))


def _rank(value: Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _reduction(node: Node) -> OlderForm | None:
    given = input_at(node, 1)
    axes = np.zeros(0) if given is None else constant_of(given)
    if axes is None or (not axes.size and node.attrs.get("noop_with_empty_axes")):
        return None

    def rewrite(model: Editor, node: Node) -> None:
        node.attrs.pop("noop_with_empty_axes", None)
        if axes.size:
            node.attrs["axes"] = axes.ravel().tolist()
        node.inputs = node.inputs[:1]

    return OlderForm(18, rewrite, ("axes", "noop_with_empty_axes"))


def _split(node: Node) -> OlderForm | None:
    """Without sizes, the older one needs parts of one size."""
    count = node.attrs.get("num_outputs")
    shape = node.inputs[0].shape
    length = None if shape is None else shape[node.attrs.get("axis", 0)]
    if count is None or not isinstance(length, int):
        return None
    if length % count == 0:
        return _without(18, "num_outputs")

    def rewrite(model: Editor, node: Node) -> None:
        part = -(-length // count)
        sizes = [part] * (count - 1) + [length - part * (count - 1)]
        del node.attrs["num_outputs"]
        node.inputs = [node.inputs[0], model.integers(sizes, f"{node.name}_sizes")]

    return OlderForm(18, rewrite, ("num_outputs",))


def _reshape(node: Node) -> OlderForm | None:
    sizes = constant_of(node.inputs[1])
    return _without(14, "allowzero") if sizes is not None and sizes.all() else None


def _pool(node: Node) -> OlderForm | None:
    is_dense = set(node.attrs.get("dilations", [1])) == {1}
    return _without(19 if node.op == "AveragePool" else 18, "dilations") if is_dense else None


def _overwritten(model: Editor, defaults: Value, positions: list[int], given: Value, hint: str) -> Value:
    """A vector that has the given values at these positions, and its defaults elsewhere."""
    count = defaults.shape[0]
    picks = np.arange(count)
    picks[positions] = count + np.arange(len(positions))
    arrays = [array for array in map(constant_of, (defaults, given)) if array is not None]
    if len(arrays) == 2:
        return model.constant(np.concatenate(arrays)[picks], hint)
    joined = model.add("Concat", [defaults, given], hint, axis=0)
    return model.add("Gather", [joined, model.integers(picks, f"{hint}_order")], hint)


def _pad(node: Node) -> OlderForm | None:
    axes = constant_of(input_at(node, 3))
    rank = _rank(node.inputs[0])
    if axes is None or rank is None:
        return None

    def rewrite(model: Editor, node: Node) -> None:
        hint = f"{node.name}_pads"
        starts = [int(axis) % rank for axis in axes]
        ends = [rank + axis for axis in starts]
        pads = _overwritten(model, model.integers([0] * 2 * rank, hint), starts + ends, node.inputs[1], hint)
        node.inputs = [node.inputs[0], pads, node.inputs[2]]

    return OlderForm(18, rewrite, ("axes",))


def _resize(node: Node) -> OlderForm | None:
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    rank = _rank(node.inputs[0])
    if "axes" not in node.attrs or crops or not stretches or rank is None:
        return None

    def rewrite(model: Editor, node: Node) -> None:
        source = node.inputs[0]
        axes = [axis % rank for axis in node.attrs.pop("axes")]
        sizes = input_at(node, 3)
        if sizes is None:
            hint = f"{node.name}_scales"
            ones = model.constant(np.ones(rank, np.float32), hint)
            model.rewire(node, [source, None, _overwritten(model, ones, axes, node.inputs[2], hint)])
            return
        hint = f"{node.name}_sizes"
        kept = [0 if axis in axes else size for axis, size in enumerate(source.shape)]
        if all(isinstance(size, int) for size in kept):
            before = model.integers(kept, hint)
        else:
            before = model.variable(hint, [rank], np.dtype(np.int64))
            model.add_node("Shape", [source], [before], hint)
        model.rewire(node, [source, None, None, _overwritten(model, before, axes, sizes, hint)])

    return OlderForm(18, rewrite, ("axes",))


def _shape(node: Node) -> OlderForm | None:
    if "start" not in node.attrs and "end" not in node.attrs:
        return None

    def rewrite(model: Editor, node: Node) -> None:
        start = model.integers([node.attrs.pop("start", 0)], f"{node.name}_start")
        end = model.integers([node.attrs.pop("end", np.iinfo(np.int64).max)], f"{node.name}_end")
        node.op = "Slice"
        node.inputs = [model.add("Shape", node.inputs, f"{node.name}_all"), start, end]

    return OlderForm(15, rewrite, ("start", "end"))


def _cast(node: Node) -> OlderForm:
    return _without(19, "saturate")  # It matters only to float8, which needs that opset by its type.


def _quantize(node: Node) -> OlderForm | None:
    if not node.attrs.get("output_dtype"):
        return _cast(node)
    scale = constant_of(node.inputs[1])
    dtype = node.outputs[0].dtype
    if scale is None or dtype not in (np.int8, np.uint8):
        return None

    def rewrite(model: Editor, node: Node) -> None:
        del node.attrs["output_dtype"]
        node.attrs.pop("saturate", None)
        if input_at(node, 2) is None:
            node.inputs = [*node.inputs[:2], model.constant(np.zeros(scale.shape, dtype), f"{node.name}_zero_point")]

    return OlderForm(21, rewrite, ("output_dtype", "saturate"))


def _fourier(node: Node) -> OlderForm | None:
    given = input_at(node, 2)
    axis = np.array(-2) if given is None else constant_of(given)
    rank = _rank(node.inputs[0])
    if axis is None or rank is None:
        return None

    def rewrite(model: Editor, node: Node) -> None:
        node.attrs["axis"] = axis.item() % rank
        node.inputs = node.inputs[:2]

    return OlderForm(20, rewrite, ("axis",))


def _grid_sample(node: Node) -> OlderForm | None:
    if _rank(node.inputs[0]) != 4:
        return None

    def rewrite(model: Editor, node: Node) -> None:
        mode = node.attrs.get("mode", "linear")
        node.attrs["mode"] = mode if mode == "nearest" else f"bi{mode}"

    return OlderForm(20, rewrite, ("mode",))


def _roi_align(node: Node) -> OlderForm | None:
    key = "coordinate_transformation_mode"
    return _without(16, key) if node.attrs.get(key) == "output_half_pixel" else None


def _cast_like(node: Node) -> OlderForm | None:
    def rewrite(model: Editor, node: Node) -> None:
        node.op = "Cast"
        node.attrs["to"] = element_type(node.inputs[1].dtype)
        node.inputs = node.inputs[:1]

    return None if node.inputs[1].dtype is None else OlderForm(19, rewrite, ("saturate",))


_FORMS: dict[str, Callable[[Node], OlderForm | None]] = {
    "AveragePool": _pool,
    "Cast": _cast,
    "CastLike": _cast_like,
    "DFT": _fourier,
    "GridSample": _grid_sample,
    "LpPool": _pool,
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Reshape": _reshape,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Shape": _shape,
    "Split": _split,
}
