"""Element-wise arithmetic between two tensors, with broadcasting."""

import math

import numpy as np

from qonnx_tools.fixedpoint import Encoding, Multipliers, signed_bits
from qonnx_tools.graph import Node, shape_of
from qonnx_tools.ops.affine import is_affine
from qonnx_tools.ops.algebra import Algebra
from qonnx_tools.ops.lowering import Computed, Constant, Lowering, Stored, View
from qonnx_tools.ops.lowering.constant_tables import LARGE_TABLE, byte_encoding, compress
from qonnx_tools.ops.lowering.floats import leading_order
from qonnx_tools.ops.lowering.requantize import TOLERANCE, multipliers_into
from qonnx_tools.ops.operator import Operator, Role
from qonnx_tools.ops.registry import register
from qonnx_tools.program import Op, Tensor
from qonnx_tools.program.ops import Add, Divide, Maximum, Multiply

_NARROW_MULTIPLIER_BITS = 15
_LONGEST_NARROW_SHIFT = 22
"""With such multipliers and at most this shift, the sum of two 8-bit operands fits 32 bits."""
_SHARERS = 4
"""From so many elements for each divisor on, their products cost less than the divisions that they save."""
_RECIPROCAL_BITS = 31
_LONGEST_SHIFT = 60


def _weights(inputs: tuple[Tensor, Tensor], output: Tensor, gains: tuple[float, float]) -> Multipliers:
    factors = [gain * x.encoding.scale / output.encoding.scale for x, gain in zip(inputs, gains, strict=True)]
    max_codes = np.array([x.encoding.reach for x in inputs])
    # Where one step of an input saturates the output, as a mask's does, more would only cost the other its precision.
    larger = int(np.argmax(np.abs(factors)))
    smaller = 1 - larger
    saturating = 2 * output.encoding.reach + abs(factors[smaller]) * max_codes[smaller]
    factors[larger] = float(np.clip(factors[larger], -saturating, saturating))
    narrow = Multipliers.fitting(factors, _NARROW_MULTIPLIER_BITS)
    if narrow.shift > _LONGEST_NARROW_SHIFT:
        narrow = Multipliers.at_shift(factors, _LONGEST_NARROW_SHIFT)
    is_byte_wide = all(x.encoding.bits == 8 for x in (*inputs, output))
    worst_error = np.abs(narrow.factors - factors) @ max_codes
    if is_byte_wide and worst_error <= TOLERANCE:
        return narrow
    return Multipliers.fitting(factors, min(31, 61 - signed_bits(max_codes.max())))


def _quotient(name: str, inputs: tuple[Tensor, Tensor], output: Tensor, lowering: Lowering) -> Op:
    """A divisor that many elements share, such as a peak or a norm, is inverted once and then multiplies them."""
    dividend, divisor = inputs
    factor = dividend.encoding.scale / divisor.encoding.scale / output.encoding.scale
    shift = _RECIPROCAL_BITS - math.ceil(math.log2(factor))
    is_narrow = max(tensor.encoding.bits for tensor in (*inputs, output)) <= 16
    if output.size < _SHARERS * divisor.size or not is_narrow or not 0 <= shift <= _LONGEST_SHIFT:
        return Divide(name, inputs, output, Multipliers.fitting(factor))
    one = Tensor.holding(name, np.ones([1] * len(divisor.shape)), Encoding.of(1, 0, np.int8))
    largest = (1 << _RECIPROCAL_BITS) - 1
    inverse = Tensor.new(name, divisor.shape, Encoding(1, 0, np.dtype(np.int32), -largest, largest))
    lowering.steps.append(Divide(name, (one, divisor), inverse, Multipliers.at_shift(factor * 2.0**shift, 1)))
    return Multiply(name, (dividend, inverse), output, Multipliers.at_shift(2.0**-shift, shift))


def _combine(
    name: str, kind: str, inputs: tuple[Tensor, Tensor], gains: tuple[float, float], lowering: Lowering
) -> Computed:
    first, second = (x.encoding for x in inputs)

    def build(output: Tensor) -> Op:
        if kind == "Mul":
            product = multipliers_into(output.encoding, first.scale * second.scale, first.reach * second.reach)
            return Multiply(name, inputs, output, product)
        if kind == "Div":
            return _quotient(name, inputs, output, lowering)
        if kind in ("Max", "Min"):
            return Maximum(name, inputs, output, _weights(inputs, output, gains), least=kind == "Min")
        return Add(name, inputs, output, _weights(inputs, output, gains))

    left, right = (max(map(abs, Stored(x).bounds)) for x in inputs)
    if kind == "Mul":
        max_abs = left * right
    elif kind == "Div":
        max_abs = math.inf
    else:
        max_abs = left + right
    shape = np.broadcast_shapes(inputs[0].shape, inputs[1].shape)
    return Computed(shape, (-max_abs, max_abs), build, is_loose=max(first.bits, second.bits) > 8)


def _operand(view: View, other: View, lowering: Lowering) -> Tensor:
    """A large constant is stored once along the axes that the other operand spans, and in bytes if they hold it."""
    if not view.is_constant or view.index.size < LARGE_TABLE:
        return lowering.tensor(view)
    values = compress(view.constants())
    shape = tuple(
        own if theirs == 1 else least for own, theirs, least in zip(view.shape, other.shape, values.shape, strict=True)
    )
    table = View.of(Constant(np.broadcast_to(values, shape)))
    encoding = byte_encoding(values)
    return lowering.held_as(table, encoding) if encoding else lowering.tensor(table)


@register
class Arithmetic(Algebra, Operator):
    """Between tensors, with broadcasting. Either side may be a constant."""

    types = ("Add", "Div", "Max", "Mean", "Min", "Mul", "Sub", "Sum")
    role = Role.COMPUTE

    def matches(self, node: Node) -> bool:
        return not is_affine(node)

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        rank = len(shape_of(node.outputs[0]))
        views = [lowering.view(value).with_rank(rank) for value in node.inputs]
        order = leading_order(views)
        result, *others = (view.transpose(order) for view in views)
        share = 1 / len(views) if node.op == "Mean" else 1.0
        for position, other in enumerate(others):
            first_gain = 1.0 if position else share
            second_gain = -1.0 if node.op == "Sub" else share
            operands = _operand(result, other, lowering), _operand(other, result, lowering)
            result = View.of(_combine(node.name, node.op, operands, (first_gain, second_gain), lowering))
        return [result.untranspose(order)]
