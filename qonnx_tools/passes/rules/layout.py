"""Merging Transposes and Reshapes, and sinking them until they meet their inverses."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qonnx_tools.graph import Model, Node, Value, constant_of, has_shape, input_at, is_op, present, producer, shape_of
from qonnx_tools.graph.windows import pad_widths
from qonnx_tools.ops import traits
from qonnx_tools.passes.rules.axes import MAX_DISTANCE, AxisMap, has_constant_settings, trace
from qonnx_tools.passes.rules.driver import for_any_size
from qonnx_tools.passes.rules.revisions import may_change_layout


def merge_reshapes(model: Model, node: Node) -> str | None:
    first = producer(node.inputs[0]) if traits.is_reshape(node) else None
    if first is None or not traits.is_reshape(first) or not has_shape(first.inputs[0]):
        return None
    model.substitute(node.outputs[0], model.reshape(first.inputs[0], shape_of(node.outputs[0]), node.name))
    return f'merged with "{first.name}"'


@for_any_size
def merge_transposes(model: Model, node: Node) -> str | None:
    """Replaces a run of axis maps by a shorter one."""
    if AxisMap.of(node) is None:
        return None
    source, merged, count = trace(node.outputs[0])
    if count <= merged.cost(model):
        return None
    model.substitute(node.outputs[0], merged.build(model, source, node.name))
    return f"merged with the {count - 1} before it" if count > 1 else "removed, as it changes nothing"


@for_any_size
def sink_axis_map(model: Model, node: Node, revision: int) -> str | None:
    """Runs a node in the layout that its operands had before they were rearranged."""
    operands = _operands(node, revision)
    variables = [node.inputs[index] for index in operands if constant_of(node.inputs[index]) is None]
    if not variables or len(node.outputs) != 1:
        return None
    if model.has_open_sizes and is_op(node, "Slice") and not has_constant_settings(node):
        return None
    rank = len(shape_of(node.inputs[0] if traits.reduces(node) else node.outputs[0]))
    if any(len(shape_of(value)) != rank for value in variables):
        return None
    axes = _layout(variables, revision)
    if axes is None or not _new_axes_stay_single(axes, [*variables, node.outputs[0]]):
        return None
    sunk = _in_source_layout(model, node, axes)
    if sunk is None:
        return None
    for index in operands:
        sunk.inputs[index] = _undo(model, node.inputs[index], axes, node.name)
    result = model.add_like(node, sunk.inputs, sunk.attributes)
    model.substitute(node.outputs[0], sunk.after.build(model, result, f"{node.name}_layout"))
    return "runs before its input is rearranged"


def _operands(node: Node, revision: int) -> list[int]:
    """The inputs that change their layout with the node. Empty if it cannot run in another."""
    if not may_change_layout(node, revision):
        return []
    if is_op(node, "Concat"):
        return list(range(len(node.inputs)))
    if is_op(node, "Pad", "Slice") or traits.reduces(node):
        return [0]
    return traits.broadcast_inputs(node)


def _new_axes_stay_single(axes: AxisMap, values: list[Value]) -> bool:
    new = [axis for axis, source in enumerate(axes.sources) if source is None]
    shapes = [shape for shape in map(shape_of, values) if len(shape) == len(axes.sources)]
    return all(shape[axis] == 1 for shape in shapes for axis in new)


def _layout(variables: list[Value], revision: int) -> AxisMap | None:
    """The map that all operands went through, or else the one that leads back to a convolution's layout."""
    traces = [trace(value) for value in variables]
    if all(each.node_count and each.axes == traces[0].axes for each in traces):
        return traces[0].axes
    spatial = [each for each in traces if _is_channels_first(each.source, revision)]
    return spatial[0].axes if spatial and all(each.node_count for each in spatial) else None


def _is_channels_first(value: Value, revision: int) -> bool:
    for _ in range(MAX_DISTANCE):
        source = producer(value)
        if source is None:
            return False
        if traits.is_spatial(source) or is_op(source, "BatchNormalization"):
            return True
        if traits.reduces(source) or not _operands(source, revision):
            return False
        computed = [operand for operand in source.inputs if producer(operand) and not AxisMap.of(producer(operand))]
        value = computed[0] if computed else source.inputs[0]
    return True


def _undo(model: Model, value: Value, axes: AxisMap, hint: str) -> Value:
    if (array := constant_of(value)) is not None:
        return value if array.ndim == 0 else model.constant(axes.inverse().apply(array), value.name)
    source, went, _ = trace(value)
    return source if went == axes else went.then(axes.inverse()).build(model, source, f"{hint}_operand")


@dataclass(frozen=True)
class _Sunk:
    """A node's settings in the layout of the source. Its operands are still the old ones."""

    inputs: list[Value]
    attributes: dict[str, Any]
    after: AxisMap
    """What must follow it."""


def _in_source_layout(model: Model, node: Node, axes: AxisMap) -> _Sunk | None:
    if is_op(node, "Concat"):
        axis = axes.sources[node.attrs["axis"]]
        return None if axis is None else _Sunk(list(node.inputs), {"axis": axis}, axes)
    if is_op(node, "Pad"):
        return _pad(model, node, axes)
    if is_op(node, "Slice"):
        return _slice(model, node, axes)
    if traits.reduces(node):
        return _reduction(model, node, axes)
    return _Sunk(list(node.inputs), dict(node.attrs), axes)


def _pad(model: Model, node: Node, axes: AxisMap) -> _Sunk | None:
    widths = pad_widths(node)
    if widths is None or any(widths[:, axis].any() for axis, source in enumerate(axes.sources) if source is None):
        return None
    pads = model.integers(axes.inverse().move_widths(widths).ravel(), f"{node.name}_pads")
    return _Sunk([node.inputs[0], pads, *present(node.inputs[2:3])], dict(node.attrs), axes)


def _slice(model: Model, node: Node, axes: AxisMap) -> _Sunk | None:
    given = np.arange(shape_of(node.inputs[1])[0]) if input_at(node, 3) is None else constant_of(node.inputs[3])
    if given is None:
        return None
    cut = [axes.sources[axis] for axis in given]
    if None in cut:
        return None
    chosen = model.constant(np.array(cut, node.inputs[1].dtype), f"{node.name}_axes")
    return _Sunk([*node.inputs[:3], chosen, *present(node.inputs[4:])], {}, axes)


def _reduction(model: Model, node: Node, axes: AxisMap) -> _Sunk | None:
    given = constant_of(input_at(node, 1))
    if given is None or not given.size:
        return None
    reduced = [axes.sources[axis] for axis in given]
    if None in reduced:
        return None
    left = axes.sources
    if not node.attrs.get("keepdims", 1):
        left = tuple(axis for axis in left if axis not in reduced)
    chosen = model.integers(np.sort(np.array(reduced)), f"{node.name}_axes")
    return _Sunk([node.inputs[0], chosen], {"keepdims": 1}, AxisMap(left, axes.source_rank))
