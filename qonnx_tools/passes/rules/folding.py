"""Folding constant scales and shifts into the linear layers around them."""

from qonnx_tools.graph import Model, Node, Value, describe, producer
from qonnx_tools.passes.rules.affine import Affine, match_affine
from qonnx_tools.passes.rules.axes import MAX_DISTANCE
from qonnx_tools.passes.rules.carrying import Carry
from qonnx_tools.passes.rules.driver import Kept, for_any_size
from qonnx_tools.passes.rules.input_rescaling import is_raw
from qonnx_tools.passes.rules.layers import LinearLayer


@for_any_size
def fold_bias(model: Model, node: Node) -> str | None:
    found = match_affine(node) if node.op in ("Add", "Sub") else None
    outcome = fold_backward(model, node) if found and not found.affine.scales else None
    return outcome if isinstance(outcome, str) else None


@for_any_size
def fold_backward(model: Model, node: Node) -> str | Kept | None:
    if not (found := match_affine(node)):
        return None
    traced = _layer_before(model, *found)
    if isinstance(traced, Kept):
        return traced
    layer, affine = traced
    if affine.axes - {1}:
        return Kept(f"it varies along another axis than the channels of {describe(layer.node)}")
    if not layer.scale_outputs(model, *affine.per_channel(len(layer.bias))):
        return Kept(f"the weights of {describe(layer.node)} would overflow")
    model.substitute(node.outputs[0], found.source)
    return f"folded into {describe(layer.node)}"


def _layer_before(model: Model, value: Value, affine: Affine) -> tuple[LinearLayer, Affine] | Kept:
    for _ in range(MAX_DISTANCE):
        if (source := producer(value)) is None:
            break
        if model.only_reader(value) is None:
            return Kept(f"the result of {describe(source)} is also needed as it is")
        if layer := LinearLayer.of(source):
            return layer, affine
        if (moved := affine.across(source, forward=False)) is None:
            return Kept(f"it cannot move into or past {describe(source)}")
        value = source.inputs[0]
        affine = moved
    return Kept("no linear layer comes before it")


@for_any_size
def fold_forward(model: Model, node: Node) -> str | Kept | None:
    """Only where that leaves nothing behind: without data, a border value may lie far outside the tensor's range."""
    if not (found := match_affine(node)) or model.is_output(node.outputs[0]):
        return None
    if is_raw(found.source):
        return Kept("it rescales an input, which is for fold_rescaling")
    carry = Carry(model)
    carry.follow(found.source, Affine.identity(found.source), [node])
    if carry.stops or not carry.layers:
        return Kept(carry.obstacles[0]) if carry.obstacles else None
    if carry.fills:
        return Kept("the zeros that pad its result would be shifted too")
    carry.commit()
    return f"folded forward into {carry.destination}"


@for_any_size
def merge_affines(model: Model, node: Node) -> str | None:
    """A run of scales and shifts that stays needs two nodes at most."""
    if not (found := match_affine(node)):
        return None
    source, total = found
    count = 1
    while count < MAX_DISTANCE and model.only_reader(source) and (earlier := match_affine(producer(source))):
        source = earlier.source
        total = earlier.affine.then(total)
        count += 1
    if count <= max(total.node_count, 1) or not total.fits_float32:
        return None
    model.substitute(node.outputs[0], total.build(model, source, node.name))
    return f"merged with the {count - 1} before it"
