"""Which nodes treat each frame on its own, and what becomes of their constants."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, is_op, producer, shape_of
from qonnx_tools.ops import Role, traits
from qonnx_tools.ops.registry import role_of
from qonnx_tools.passes.streaming.signals import CannotStreamError, Signal


def time_axis_after(node: Node, signals: Mapping[int, Signal]) -> int | None:
    """Where time lies in the result of a node that reads signals. None unless it treats each frame on its own."""
    # Time is never the batch or the channels of a convolution, a pool, a Resize or a recurrent layer.
    if len(node.outputs) != 1 or traits.is_spatial(node) or is_op(node, "Resize") or role_of(node) is Role.LOOP:
        return None
    found = set()
    for index, value in enumerate(node.inputs):
        if signal := signals.get(id(value)):
            found.add(None if signal.axis is None else traits.map_axis(node, index, signal.axis))
    return found.pop() if len(found) == 1 else None


def for_frames(model: Model, node: Node, index: int, axis: int, count: int = 1) -> Value:
    """A constant input for so many frames. Time is that axis of the node's result."""
    constant = node.inputs[index]
    if not constant.name:
        return constant
    length = shape_of(node.outputs[0])[axis]
    for own, size in enumerate(shape_of(constant)):
        if size == length > 1 and traits.map_axis(node, index, own) == axis:
            return _shortened(model, node, constant, own, count)
    return constant


def _shortened(model: Model, node: Node, constant: Value, axis: int, count: int) -> Value:
    array = constant_of(constant)
    if array is not None and (array == array.take([0], axis)).all():
        return model.constant(array.take(range(count), axis), constant.name)
    source = producer(constant)
    if (
        source
        and is_op(source, "QuantizeLinear", "Clip", "DequantizeLinear")
        and traits.map_axis(source, 0, axis) == axis
    ):
        codes = _shortened(model, node, source.inputs[0], axis, count)
        return model.add(source.op, [codes, *source.inputs[1:]], source.name, **source.attrs)
    raise CannotStreamError(
        node, "its constant differs from frame to frame, but a frame has no fixed place in a stream"
    )


class FrameSelection(NamedTuple):
    axis: int
    """Where time lies in the result."""
    frames: range
    within: Array
    """The positions within each frame."""


def frame_selection(index: Array, shape: tuple[int, ...], axis: int) -> FrameSelection | None:
    """For positions in a tensor with time on that axis, if they take the same elements from evenly spaced frames."""
    if not index.size:
        return None
    inner = math.prod(shape[axis + 1 :])
    outer, rest = np.divmod(index, shape[axis] * inner)
    times = rest // inner
    within = np.asarray(outer * inner + rest % inner)
    if not np.ptp(times):
        return FrameSelection(0, range(int(times.flat[0]), int(times.flat[0]) + 1), within)
    for new_axis, size in enumerate(index.shape):
        if size == 1:
            continue
        steps = np.diff(times, axis=new_axis)
        is_even = steps.min() == steps.max() > 0 and not np.ptp(times.take(0, new_axis))
        if is_even and not np.diff(within, axis=new_axis).any():
            frames = range(int(times.min()), int(times.max()) + 1, int(steps.max()))
            return FrameSelection(new_axis, frames, within.take([0], new_axis))
    return None
