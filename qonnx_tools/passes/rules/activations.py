"""One canonical form for clamps, and one place: directly behind the node that computes their input."""

import math

import numpy as np

from qonnx_tools.graph import Model, Node, Value, describe, has_shape, is_op, present, producer
from qonnx_tools.ops import is_float, traits
from qonnx_tools.ops.elementwise import Clamp, match_clamp
from qonnx_tools.passes.rules.driver import for_any_size


def _float_clamp(node: Node | None) -> Clamp | None:
    """One that keeps the shape of a float tensor. A Clip to the largest float, as exporters write it, has no limit."""
    clamp = match_clamp(node)
    if node is None or clamp is None or not has_shape(clamp.source) or not is_float(clamp.source):
        return None
    if clamp.source.shape != node.outputs[0].shape:
        return None
    largest = float(np.finfo(clamp.source.dtype).max) if node.op == "Clip" else math.inf
    low = -math.inf if clamp.low <= -largest else clamp.low
    high = math.inf if clamp.high >= largest else clamp.high
    return Clamp(clamp.source, low, high)


def _clamp(model: Model, value: Value, low: float, high: float, hint: str) -> Value:
    if (low, high) == (0, math.inf):
        return model.add("Relu", [value], hint)
    bounds = [
        None if math.isinf(bound) else model.constant(value.dtype.type(bound), f"{hint}_bound") for bound in (low, high)
    ]
    return model.add("Clip", [value, *bounds], hint)


@for_any_size
def merge_clamps(model: Model, node: Node) -> str | None:
    if not (found := _float_clamp(node)):
        return None
    source, low, high = found
    inner = _float_clamp(producer(source))
    if inner and model.only_reader(source):
        source = inner.source
        low, high = (min(max(end, found.low), found.high) for end in (inner.low, inner.high))
    elif node.op == "Relu" or (node.op == "Clip" and (low, high) != (0, math.inf)):
        return None
    if low == math.inf or high == -math.inf:
        return None
    model.substitute(node.outputs[0], _clamp(model, source, low, high, node.name))
    return f"written as one clamp to [{low:g}, {high:g}]"


@for_any_size
def hoist_clamp(model: Model, node: Node) -> str | None:
    """A clamp directly behind a layer costs nothing, and narrows the range that the layer's output must cover."""
    if not (clamp := _float_clamp(node)):
        return None
    first = None
    value = clamp.source
    while model.only_reader(value) and (mover := producer(value)) and _lets_clamp_pass(mover):
        first = mover
        value = mover.inputs[0]
    origin = producer(value)
    if origin is None:
        return None
    if is_op(origin, "Concat") and all(model.only_reader(part) and producer(part) for part in (value, *origin.inputs)):
        first = origin
    if first is None:
        return None
    count = len(first.inputs) if first is origin else 1
    clamped = [_clamp(model, part, clamp.low, clamp.high, node.name) for part in first.inputs[:count]]
    model.rewire(first, [*clamped, *first.inputs[count:]])
    model.substitute(node.outputs[0], clamp.source)
    return f"moved ahead of {describe(first)}"


def _lets_clamp_pass(node: Node) -> bool:
    return traits.commutes_with_clamp(node) and len(present(node.outputs)) == 1 and has_shape(node.inputs[0])
