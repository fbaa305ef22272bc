"""One canonical form for the scale and the mask of attention."""

import math
from typing import NamedTuple

import numpy as np

from qonnx_tools.graph import Model, Node, Value, constant_of, is_op, producer, shape_of
from qonnx_tools.ops import traits
from qonnx_tools.ops.elementwise import scalar_of
from qonnx_tools.ops.masks import FINITE_MASK, MASK_THRESHOLD, masked_softmax
from qonnx_tools.ops.movement import is_permutation
from qonnx_tools.passes.rules.axes import MAX_DISTANCE
from qonnx_tools.passes.rules.driver import for_any_size


@for_any_size
def finite_mask(model: Model, node: Node) -> str | None:
    if node.op != "Add" or not masked_softmax(model, node):
        return None
    constants = [value for value in node.inputs if constant_of(value) is not None]
    if not constants or constants[0].values.min() >= FINITE_MASK:
        return None
    mask = constants[0]
    finite = model.constant(np.maximum(mask.values, np.float32(FINITE_MASK)), mask.name)
    model.rewire(node, [finite if value is mask else value for value in node.inputs])
    return f"its mask is cut off at {FINITE_MASK:g}"


@for_any_size
def plain_mask(model: Model, node: Node) -> str | None:
    """Makes a mask that is subtracted, or scaled afterwards, the Add or Where directly before its Softmax."""
    if not is_op(model.only_reader(node.outputs[0]), "Softmax"):
        return None
    name = node.name
    if node.op == "Sub" and _is_huge(node.inputs[1]):
        result = model.add("Add", [node.inputs[0], model.add("Neg", [node.inputs[1]], f"{name}_mask")], name)
    elif (scaling := _scaling(node)) and (mask := producer(scaling.source)) and is_op(mask, "Add", "Where"):
        if not model.only_reader(scaling.source) or not any(map(_is_huge, mask.inputs[-2:])):
            return None
        factor = model.constant(np.float32(scaling.factor), "scale")
        scaled = [model.add("Mul", [value, factor], name) for value in mask.inputs[-2:]]
        result = model.add(mask.op, [*mask.inputs[:-2], *scaled], mask.name)
    else:
        return None
    model.substitute(node.outputs[0], result)
    return "written as a mask directly before its Softmax"


def _is_huge(value: Value) -> bool:
    """Whether the value is, or is multiplied by, a constant that only a mask would hold."""
    source = producer(value)
    arrays = map(constant_of, source.inputs if source and source.op == "Mul" else [value])
    return any(array is not None and np.abs(array).max(initial=0) >= -MASK_THRESHOLD for array in arrays)


def softmax_to_mask(model: Model, node: Node) -> str | None:
    """Moves a Softmax ahead of what rearranges its masked scores, so that no quantizer comes after the mask."""
    if node.op != "Softmax" or (move := producer(node.inputs[0])) is None or not _rearranges_mask(model, move):
        return None
    before = shape_of(move.inputs[0])
    after = shape_of(node.inputs[0])
    axis = node.attrs.get("axis", -1) % len(after)
    if move.op == "Transpose":
        source = move.attrs.get("perm", range(len(after))[::-1])[axis]
    else:
        # An axis outlives a Reshape if it keeps its size, and the product of the sizes before it.
        places = [(size, math.prod(before[:index])) for index, size in enumerate(before)]
        place = after[axis], math.prod(after[:axis])
        if place not in places:
            return None
        source = places.index(place)
    weights = model.add("Softmax", [move.inputs[0]], node.name, axis=source, node_name=node.name)
    model.substitute(node.outputs[0], model.add(move.op, [weights, *move.inputs[1:]], move.name, **move.attrs))
    return "runs directly after its mask"


def _rearranges_mask(model: Model, node: Node | None, depth: int = MAX_DISTANCE) -> bool:
    if not (depth and node and is_permutation(node) and model.only_reader(node.outputs[0])):
        return False
    source = producer(node.inputs[0])
    if is_op(source, "Add", "Sub", "Where"):
        return model.only_reader(node.inputs[0]) is node
    return _rearranges_mask(model, source, depth - 1)


@for_any_size
def gather_scales(model: Model, node: Node) -> str | None:
    """Puts the constant factors round a product of two tensors directly behind it, where they cost nothing."""
    if node.op != "MatMul" or any(constant_of(value) is not None for value in node.inputs):
        return None
    result = node.outputs[0]
    while (following := model.only_reader(result)) and traits.is_reshape(following):
        if model.has_open_sizes:
            break
        result = following.outputs[0]
    before = [_scaling(producer(value)) for value in node.inputs]
    after = _scaling(following)
    is_in_place = following and following.op == "Mul" and following.inputs[0] is node.outputs[0]
    if not any(before) and (is_in_place or not after):
        return None
    factor = math.prod(found.factor for found in (*before, after) if found)
    operands = [found.source if found else x for found, x in zip(before, node.inputs, strict=True)]
    unscaled = f"{node.name}_unscaled"
    product = model.add("MatMul", operands, unscaled, node_name=node.name, output_name=unscaled)
    scaled = model.add("Mul", [product, model.constant(np.float32(factor), "scale")], f"{node.name}_scale")
    end = following.outputs[0] if following and after else node.outputs[0]
    model.substitute(end, model.reshape(scaled, shape_of(end), f"{node.name}_shape"))
    return "takes the constant factors round it as one"


class _Scaling(NamedTuple):
    source: Value
    factor: float


def _scaling(node: Node | None) -> _Scaling | None:
    """For a node that multiplies a tensor by a positive number."""
    if node is None or not is_op(node, "Mul", "Div") or np.dtype(node.outputs[0].dtype) != np.float32:
        return None
    for side in (0, 1) if node.op == "Mul" else (0,):
        source = node.inputs[side]
        number = scalar_of(node.inputs[1 - side])
        if number is not None and number > 0 and source.shape == node.outputs[0].shape:
            return _Scaling(source, float(number if node.op == "Mul" else 1 / number))
    return None
