"""Element-wise arithmetic between two tensors, with broadcasting."""

import math

import numpy as np

from qonnx_tools.fixedpoint import Multipliers, signed_bits
from qonnx_tools.graph import Node, shape_of
from qonnx_tools.ops.affine import is_affine
from qonnx_tools.ops.algebra import Algebra
from qonnx_tools.ops.lowering import Computed, Lowering, Stored, View
from qonnx_tools.ops.lowering.requantize import TOLERANCE, multipliers_into
from qonnx_tools.ops.operator import Operator, Role, is_float
from qonnx_tools.ops.registry import register
from qonnx_tools.program import Op, Tensor
from qonnx_tools.program.ops import Add, Divide, Maximum, Multiply

_LONGEST_NARROW_SHIFT = 22


def _weights(inputs: tuple[Tensor, Tensor], output: Tensor, gains: tuple[float, float]) -> Multipliers:
    factors = [gain * x.encoding.scale / output.encoding.scale for x, gain in zip(inputs, gains, strict=True)]
    max_codes = np.array([x.encoding.reach for x in inputs])
    # Where one step of an input saturates the output, as a mask's does, more would only cost the other its precision.
    larger = int(abs(factors[1]) > abs(factors[0]))
    saturating = 2 * output.encoding.reach + abs(factors[1 - larger]) * max_codes[1 - larger]
    factors[larger] = float(np.clip(factors[larger], -saturating, saturating))
    narrow = Multipliers.fitting(factors, 15)
    if narrow.shift > _LONGEST_NARROW_SHIFT:
        narrow = Multipliers.at_shift(factors, _LONGEST_NARROW_SHIFT)
    if (
        max(x.encoding.bits for x in (*inputs, output)) == 8
        and np.abs(narrow.factors - factors) @ max_codes <= TOLERANCE
    ):
        return narrow
    return Multipliers.fitting(factors, min(31, 61 - signed_bits(max_codes.max())))


def _combine(name: str, kind: str, inputs: tuple[Tensor, Tensor], gains: tuple[float, float]) -> Computed:
    first, second = (x.encoding for x in inputs)

    def build(output: Tensor) -> Op:
        if kind == "Mul":
            product = multipliers_into(output.encoding, first.scale * second.scale, first.reach * second.reach)
            return Multiply(name, inputs, output, product)
        if kind == "Div":
            factor = first.scale / second.scale / output.encoding.scale
            return Divide(name, inputs, output, Multipliers.fitting(factor))
        if kind in ("Max", "Min"):
            return Maximum(name, inputs, output, _weights(inputs, output, gains), least=kind == "Min")
        return Add(name, inputs, output, _weights(inputs, output, gains))

    left, right = (max(map(abs, Stored(x).bounds)) for x in inputs)
    max_abs = {"Mul": left * right, "Div": math.inf}.get(kind, left + right)
    shape = np.broadcast_shapes(inputs[0].shape, inputs[1].shape)
    return Computed(shape, (-max_abs, max_abs), build, is_loose=max(first.bits, second.bits) > 8)


@register
class Arithmetic(Algebra, Operator):
    """Between tensors, with broadcasting. Either side may be a constant."""

    types = ("Add", "Div", "Max", "Mean", "Min", "Mul", "Sub", "Sum")
    role = Role.COMPUTE

    def matches(self, node: Node) -> bool:
        return not is_affine(node)

    def why_not(self, node: Node) -> str | None:
        if is_float(node.outputs[0]):
            return None
        return "it computes on integers. Cast them to float first, or cut it off with `outputs:`"

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        rank = len(shape_of(node.outputs[0]))
        views = [lowering.view(value).with_rank(rank) for value in node.inputs]
        order = max(views, key=lambda view: (not view.is_constant, view.index.size, bool(view.source))).memory_order()
        result, *others = (view.transpose(order) for view in views)
        share = 1 / len(views) if node.op == "Mean" else 1.0
        for position, other in enumerate(others):
            first_gain = 1.0 if position else share
            second_gain = -1.0 if node.op == "Sub" else share
            gains = first_gain, second_gain
            result = View.of(_combine(node.name, node.op, (lowering.tensor(result), lowering.tensor(other)), gains))
        return [result.untranspose(order)]
