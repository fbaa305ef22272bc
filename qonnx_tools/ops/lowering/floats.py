"""Lowering a node to ops that compute in float32."""

import math

from qonnx_tools.ops.lowering.context import Lowering
from qonnx_tools.ops.lowering.sources import Bounds, Computed
from qonnx_tools.ops.lowering.view import View
from qonnx_tools.program import Float, Tensor
from qonnx_tools.program.ops import FromFloat, ToFloat


def to_floats(view: View, lowering: Lowering) -> Tensor:
    """The view's real values as a row-major float tensor."""
    codes = lowering.tensor(view)
    floats = Tensor.new(lowering.name, codes.shape, Float())
    lowering.steps.append(ToFloat(lowering.name, (codes,), floats))
    return floats


def from_floats(floats: Tensor, bounds: Bounds = (-math.inf, math.inf)) -> View:
    """A float tensor as a node's result. Without finite `bounds` on its values, a quantizer has to follow."""
    name = floats.buffer.name
    return View.of(Computed(floats.shape, bounds, lambda output: FromFloat(name, (floats,), output), is_loose=True))
