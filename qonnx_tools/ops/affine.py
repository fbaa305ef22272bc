"""Scaling and shifting by constants that differ from element to element, and PRelu."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, has_shape, is_op, present, shape_of
from qonnx_tools.graph.nodes import epsilon_of
from qonnx_tools.graph.training import why_not_for_inference
from qonnx_tools.ops.algebra import Algebra
from qonnx_tools.ops.description import Broadcasting, Vjp
from qonnx_tools.ops.gradients import binary_vjp
from qonnx_tools.ops.lowering import Computed, Lowering, RefusalError, Scaled, Stored, View, affine_op, compress
from qonnx_tools.ops.lowering.floats import mapped
from qonnx_tools.ops.operator import (
    Operator,
    Role,
    activations,
    evaluate_constant,
    is_constant,
    is_float,
    why_not_constant,
)
from qonnx_tools.ops.registry import register


class AffineTerms(NamedTuple):
    gain: Array
    offset: Array


def affine_input(node: Node | None) -> Value | None:
    """The `x` of a node that is `gain * x + offset` with constant gains and offsets."""
    if node is None or not is_op(node, *ConstantAffine.types, "Neg") or len(present(node.outputs)) != 1:
        return None
    tensors = activations(node)
    if len(tensors) != 1:
        return None
    (x,) = tensors
    if node.op in ("BatchNormalization", "Div") and x is not node.inputs[0]:
        return None
    keeps_shape = has_shape(x) and has_shape(node.outputs[0]) and shape_of(x) == shape_of(node.outputs[0])
    return x if keeps_shape and is_float(x) else None


def is_affine(node: Node) -> bool:
    """Whether the node is lowered as a gain and an offset. A Neg is a table, as other functions are."""
    return node.op != "Neg" and affine_input(node) is not None


def fold_affine(node: Node, lowering: Lowering) -> View | None:
    """The node's result with no op of its own, where what gives its input can take the gain and offset."""
    view = lowering.view(activations(node)[0])
    if view.source is None or isinstance(view.source, Stored) or not view.covers_source:
        return None
    laid_out = []
    for array in _coefficients(node, lowering):
        scattered = np.empty(view.index.size)
        scattered[view.index] = array
        laid_out.append(compress(scattered.reshape(view.source.layout)))
    folded = view.source.scaled(*laid_out)
    return view.with_source(folded) if folded else None


def affine_terms(node: Node, is_first: bool, constants: Sequence[Array]) -> AffineTerms | None:
    """The gain and the offset that a node applies to its one tensor, which `is_first` or not. None unless finite."""
    gain = np.ones(())
    offset = np.zeros(())
    with np.errstate(all="ignore"):
        match node.op:
            case "Add":
                offset = constants[0]
            case "Sub" if is_first:
                offset = -constants[0]
            case "Sub":
                offset = constants[0]
                gain = -gain
            case "Mul":
                gain = constants[0]
            case "Div":
                gain = 1 / constants[0]
            case "Neg":
                gain = -gain
            case "BatchNormalization":
                trailing = (1,) * (len(shape_of(node.outputs[0])) - 2)
                scale, bias, mean, variance = (array.reshape(-1, *trailing) for array in constants)
                gain = scale / np.sqrt(variance + epsilon_of(node))
                offset = bias - mean * gain
    return AffineTerms(gain, offset) if np.isfinite(gain).all() and np.isfinite(offset).all() else None


def constant_terms(node: Node) -> AffineTerms | None:
    """Those of an affine node in a float graph."""
    constants = [evaluate_constant(value).astype(np.float64) for value in node.inputs if is_constant(value)]
    return affine_terms(node, is_first=not is_constant(node.inputs[0]), constants=constants)


def _coefficients(node: Node, lowering: Lowering) -> AffineTerms:
    constants = [lowering.view(value).constants() for value in node.inputs if is_constant(value)]
    terms = affine_terms(node, is_first=not is_constant(node.inputs[0]), constants=constants)
    if terms is None:
        raise RefusalError("its constants make some results infinite. Use finite ones, and do not divide by zero")
    return terms


def scale_and_shift(view: View, gain: Array, offset: Array, lowering: Lowering) -> View:
    """As an op of its own. The arrays broadcast to the view."""
    order = view.memory_order()
    gain, offset = (_in_memory_order(array, view, order) for array in (gain, offset))
    return View.of(Scaled(lowering.tensor(view.transpose(order)), gain, offset)).untranspose(order)


def _only_scales_an_output(node: Node, model: Model) -> bool:
    """Whether nothing but further gains and offsets lies between the node and an output."""
    (result,) = present(node.outputs)
    if model.is_output(result):
        return True
    following = model.only_reader(result)
    return following is not None and is_affine(following) and _only_scales_an_output(following, model)


def _in_memory_order(array: Array, view: View, order: tuple[int, ...]) -> Array:
    return compress(np.broadcast_to(array, view.shape).transpose(order))


@register
class ConstantAffine(Algebra, Operator):
    """With constants that broadcast to the input. Folded into the layer before it or the input where possible."""

    types = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
    role = Role.COMPUTE

    def matches(self, node: Node) -> bool:
        return node.op == "BatchNormalization" or is_affine(node)

    def why_not(self, node: Node) -> str | None:
        if node.op != "BatchNormalization":
            return None
        return why_not_for_inference(node) or why_not_constant(node, 1)

    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        if node.op == "BatchNormalization":
            return axis if index == 0 and axis != 1 else None
        return super().map_axis(node, index, axis)

    def broadcast_inputs(self, node: Node) -> list[int]:
        return [] if node.op == "BatchNormalization" else super().broadcast_inputs(node)

    def fuses(self, node: Node, following: Node) -> bool:
        return is_affine(node)

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        gain, offset = _coefficients(node, lowering)
        view = lowering.view(activations(node)[0])
        if lowering.in_float:
            return [mapped(lowering, lambda x, factor, term: x * factor + term, view, gain, offset)]
        if not view.covers_source and _only_scales_an_output(node, lowering.model):
            # It has to be copied together, and the port wants it row-major whatever a layer would prefer.
            view = View.of(Stored(lowering.tensor(view)))
        return [scale_and_shift(view, gain, offset, lowering)]


@register
class PRelu(Broadcasting, Operator):
    """With constant slopes."""

    types = ("PRelu",)
    role = Role.COMPUTE

    def why_not(self, node: Node) -> str | None:
        return why_not_constant(node, 1)

    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        return positive and inputs == {0}

    def vjp(self, node: Node) -> Vjp | None:
        return binary_vjp(node, lambda x, slope, g: (np.where(x > 0, g, g * slope), g * np.minimum(x, 0)))

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        view = lowering.view(node.inputs[0])
        order = view.memory_order()
        x = lowering.tensor(view.transpose(order))
        slope = _in_memory_order(lowering.view(node.inputs[1]).constants(), view, order)
        max_abs = x.encoding.reach * x.encoding.scale * max(float(np.abs(slope).max()), 1)
        result = Computed(
            x.shape,
            (-max_abs, max_abs),
            lambda output: affine_op(node.name, x, output, gain=1, offset=0, slope=slope),
            is_loose=x.encoding.bits > 16,
        )
        return [View.of(result).untranspose(order)]
