"""What exporters make of a choice by a mask, brought back to one Where."""

import math
from itertools import permutations
from typing import NamedTuple

import numpy as np

from qonnx_tools.graph import Model, Node, Value, constant_of, has_shape, is_op, producer, shape_of
from qonnx_tools.ops import traits
from qonnx_tools.ops.elementwise import scalar_of
from qonnx_tools.ops.masks import MASK_THRESHOLD
from qonnx_tools.ops.operator import is_constant, is_float
from qonnx_tools.passes.rules.axes import MAX_DISTANCE
from qonnx_tools.passes.rules.driver import Rule, for_any_size


class _Gated(NamedTuple):
    """A value times a flag."""

    flag: Value
    is_negated: bool
    shape: tuple[int, ...]
    """The one in which the flag is broadcast."""
    value: Value

    def complements(self, other: "_Gated") -> bool:
        return self.flag is other.flag and self.shape == other.shape and self.is_negated != other.is_negated


def product_to_choice(model: Model, node: Node) -> str | None:
    """tf2onnx writes a choice as `flag * a + (not flag) * b`, which would round a state that should only be kept."""
    gated = _gating(node)
    if gated is None:
        return None
    result = node.outputs[0]
    adding = model.only_reader(result)
    terms = adding.inputs if adding is not None and is_op(adding, "Add") else []
    others = (_gating(producer(term)) for term in terms if term is not result)
    if adding is not None and (other := next((each for each in others if each and each.complements(gated)), None)):
        result = adding.outputs[0]
        rest = other.value
    elif scalar_of(gated.value) == 0:
        model.substitute(result, model.constant(np.zeros(shape_of(result), result.dtype), node.name))
        return "is zero"
    elif _gains_by_choice(model, gated, result):
        rest = model.constant(np.zeros((), result.dtype), "zero")
    else:
        return None
    flag = model.reshape(gated.flag, gated.shape, f"{node.name}_flag")
    branches = [rest, gated.value] if gated.is_negated else [gated.value, rest]
    model.substitute(result, model.add("Where", [flag, *branches], node.name))
    return "written as a Where"


def _gains_by_choice(model: Model, gated: _Gated, result: Value) -> bool:
    """Whole rows are copied faster than multiplied, and what is masked out of an input need not fit its range."""
    if is_constant(gated.value) or not is_float(result):
        return False
    return math.prod(gated.shape) < math.prod(shape_of(result)) or any(gated.value is x for x in model.inputs)


def _gating(node: Node | None) -> _Gated | None:
    for factor, value in permutations(node.inputs) if node is not None and is_op(node, "Mul") else ():
        flag = factor
        is_negated = False
        while (maker := producer(flag)) and (is_op(maker, "Not") or traits.is_reshape(maker) or _casts_flags(maker)):
            is_negated ^= is_op(maker, "Not")
            flag = maker.inputs[0]
        if flag.dtype == np.bool_ and has_shape(flag):
            return _Gated(flag, is_negated, shape_of(factor), value)
    return None


def _casts_flags(node: Node) -> bool:
    return is_op(node, "Cast") and bool(node.inputs[0].dtype == np.bool_)


def _operand_of(value: Value, op: str) -> Value | None:
    """The first input of the node that makes a value, if that is such a node."""
    maker = producer(value)
    return None if maker is None or not is_op(maker, op) else maker.inputs[0]


@for_any_size
def swap_branches(model: Model, node: Node) -> str | None:
    flag = _operand_of(node.inputs[0], "Not") if is_op(node, "Where") else None
    if flag is None or not model.only_reader(node.inputs[0]):
        return None
    model.rewire(node, [flag, node.inputs[2], node.inputs[1]])
    return "swaps its branches in place of a Not"


@for_any_size
def drop_nan_guard(model: Model, node: Node) -> str | None:
    """PyTorch sets to zero the NaNs that attention gives for a row which minus infinity masks throughout."""
    weights = _operand_of(node.inputs[0], "IsNaN") if is_op(node, "Where") else None
    if weights is None or weights is not node.inputs[2] or scalar_of(node.inputs[1]) != 0:
        return None
    scores = _operand_of(weights, "Softmax")
    adding = None if scores is None else producer(scores)
    terms = adding.inputs if adding is not None and is_op(adding, "Add") else []
    infinite = [term for term in terms if _may_be_infinite(term)]
    if scores is None or len(infinite) > 1:
        return None
    if not infinite:
        model.substitute(node.outputs[0], weights)
        return "removed, as its Softmax gives no NaN"
    # A weight is zero wherever it is masked, which covers those rows.
    (mask,) = infinite
    maker = producer(mask)
    if maker and is_op(maker, "Where") and all(scalar_of(value) is not None for value in maker.inputs[1:]):
        branches = [node.inputs[1] if _may_be_infinite(value) else weights for value in maker.inputs[1:]]
        model.rewire(node, [maker.inputs[0], *branches])
    else:
        limit = model.constant(np.float32(MASK_THRESHOLD), "mask_threshold")
        model.rewire(node, [model.add("Less", [mask, limit], f"{node.name}_is_masked"), *node.inputs[1:]])
    return "reads the mask itself"


def _may_be_infinite(value: Value, depth: int = MAX_DISTANCE) -> bool:
    """Whether it is made from a constant that is."""
    if (array := constant_of(value)) is not None:
        return array.dtype.kind == "f" and bool(np.isinf(array).any())
    maker = producer(value)
    passes_on = maker is not None and (traits.motion(maker) is not None or is_op(maker, "Add"))
    return bool(depth and maker and passes_on and any(_may_be_infinite(given, depth - 1) for given in maker.inputs))


RULES: tuple[Rule, ...] = (product_to_choice, swap_branches, drop_nan_guard)
