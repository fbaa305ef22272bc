"""Casts to and from integers, where they are no part of a table."""

import numpy as np

from qonnx_tools.graph import Node
from qonnx_tools.ops.affine import is_affine
from qonnx_tools.ops.elementwise import Pointwise, is_wide_integer
from qonnx_tools.ops.integers import calculate, constant_view
from qonnx_tools.ops.logic import compare
from qonnx_tools.ops.lowering import Lowering, Stored, View
from qonnx_tools.ops.lowering.whole import INT32, type_encoding, whole_range
from qonnx_tools.ops.operator import Role, has_c_type, is_float
from qonnx_tools.ops.registry import register
from qonnx_tools.program import Float, Tensor
from qonnx_tools.program.ops import Operation, Truncate


class _Cast(Pointwise):
    types = ("Cast",)
    is_special_case = True

    def is_discontinuous(self, node: Node) -> bool:
        return True


@register
class ToIntegers(_Cast):
    """To bool and to any integer type. Floats are cut towards zero, and integers that do not fit wrap as in C."""

    role = Role.INDEX

    def matches(self, node: Node) -> bool:
        return bool(node.outputs[0].dtype != np.float32)

    def why_not(self, node: Node) -> str | None:
        (result,) = node.outputs
        kind = "for text" if result.dtype == np.object_ else np.dtype(result.dtype)
        return None if has_c_type(result) else f"C has no type {kind}. Cast to float, bool or an integer type"

    def why_not_float(self, node: Node) -> str | None:
        return self.why_not(node)

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        (result,) = node.outputs
        view = lowering.view(node.inputs[0])
        if np.dtype(result.dtype).kind == "b":
            return [compare("!=", view, constant_view(0), lowering)]
        if is_float(node.inputs[0]) and not whole_range(view):
            view = _truncated(view, lowering)
        low, high = view.bounds
        limits = type_encoding(result)
        if limits.low <= low and high <= limits.high:
            return [view]
        return [calculate(Operation.COPY, [view], lowering, like=result)]


def _truncated(view: View, lowering: Lowering) -> View:
    order = view.memory_order()
    x = lowering.floats(view.transpose(order))
    output = Tensor.new(lowering.name, x.shape, INT32)
    lowering.steps.append(Truncate(lowering.name, (x,), output))
    return View.of(Stored(output)).untranspose(order)


@register
class CountsToFloats(_Cast):
    """From integers of 32 or 64 bits to float. A scale and an offset behind it apply before any bit is lost."""

    role = Role.COMPUTE

    def matches(self, node: Node) -> bool:
        return is_wide_integer(node.inputs[0]) and is_float(node.outputs[0])

    def fuses(self, node: Node, following: Node) -> bool:
        return is_affine(following)

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        view = lowering.settle(lowering.view(node.inputs[0]))
        return [lowering.quantize(view, Float()) if lowering.in_float else view]
