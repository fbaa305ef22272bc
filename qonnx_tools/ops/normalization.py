"""LayerNormalization, and scaling to unit length, which the root-mean-square form is written with."""

import math
from dataclasses import dataclass, replace

import numpy as np

from qonnx_tools.fixedpoint import Array, Multipliers
from qonnx_tools.graph import Node, input_at, shape_of
from qonnx_tools.graph.nodes import epsilon_of
from qonnx_tools.ops.description import AlongOneAxis, axis_of
from qonnx_tools.ops.lowering import Computed, Lowering, RefusalError, View, compress
from qonnx_tools.ops.operator import Operator, Role, why_not_constant
from qonnx_tools.ops.registry import register
from qonnx_tools.program import Op, Tensor
from qonnx_tools.program.ops import Normalize
from qonnx_tools.program.ops.normalization import UNIT_BITS

_LONGEST_ROW = 1 << 14  # Keeps deviations within 32 bits, and the spread within 62.


@dataclass(frozen=True, eq=False)
class _Norm:
    """A normalization whose output has no encoding yet."""

    name: str
    x: Tensor
    subtracts_mean: bool
    epsilon: float
    gain: Array
    offset: Array

    def result(self) -> Computed:
        max_abs = float((np.abs(self.gain) * math.sqrt(self.x.shape[1]) + np.abs(self.offset)).max())
        return Computed(self.x.shape, (-max_abs, max_abs), self._build, fold=self._fold)

    def _fold(self, gain: Array, offset: Array) -> Computed | None:
        if len(gain) > 1 or len(offset) > 1:
            return None
        return replace(self, gain=self.gain * gain[0], offset=self.offset * gain[0] + offset[0]).result()

    def _build(self, output: Tensor) -> Op:
        count = self.x.shape[1]
        given = self.x.encoding
        step = output.encoding.scale
        epsilon = self.epsilon * (count / given.scale) ** 2
        largest = (count * given.reach) ** 2 + epsilon
        if largest >= 2**61:
            raise RefusalError("its input is far too small for its epsilon. Lower the epsilon, or scale the input")
        fraction = min(math.floor(math.log2(2**61 / largest) / 2), 8)
        factors = compress(self.gain).ravel() / step / 2**UNIT_BITS
        swing = float(np.abs(factors).max()) * math.sqrt(count) * 2**UNIT_BITS + output.encoding.reach + 1
        offsets = np.clip(compress(self.offset).ravel() / step, -swing, swing)
        shift = min(Multipliers.fitting(factors).shift, math.floor(60 - math.log2(swing)))
        gains, added = (Multipliers.at_shift(array, shift) for array in (factors, offsets))
        floor = max(round(epsilon * 4**fraction), 1)
        return Normalize(self.name, (self.x,), output, self.subtracts_mean, floor, fraction, gains, added.values)


def _normalized(node: Node, lowering: Lowering, axes: list[int], epsilon: float, gain: Array, offset: Array) -> View:
    view = lowering.view(node.inputs[0])
    order = sorted(view.memory_order(), key=lambda axis: axis in axes)
    rows = view.transpose(order)
    count = math.prod(view.shape[axis] for axis in axes)
    if count > _LONGEST_ROW:
        raise RefusalError(f"it spans more than {_LONGEST_ROW} elements. Normalize over fewer axes")
    x = lowering.tensor(rows.reshape(-1, count))
    if x.encoding.bits > 16:
        raise RefusalError("its input is not quantized. Put a QuantizeLinear and a DequantizeLinear before it")
    gain, offset = (np.broadcast_to(array, view.shape).transpose(order).reshape(x.shape) for array in (gain, offset))
    if (gain != gain[0]).any() or (offset != offset[0]).any():
        raise RefusalError("its scale or bias differs from row to row. Apply them in nodes of their own")
    subtracts_mean = node.op == "LayerNormalization"
    norm = _Norm(node.name, x, subtracts_mean, epsilon, gain=gain[0], offset=offset[0])
    return View.of(norm.result()).reshape(*rows.shape).untranspose(order)


@register
class LayerNormalization(Operator):
    """As a node, or written out in any way, which `simplify` turns into the node."""

    types = ("LayerNormalization",)
    role = Role.COMPUTE

    def why_not(self, node: Node) -> str | None:
        if any(value.name and value.outputs for value in node.outputs[1:]):
            return "its mean and deviation are not computed as tensors. Remove those outputs"
        return why_not_constant(node, 1)

    def map_axis(self, node: Node, index: int, axis: int) -> int | None:
        return axis if index == 0 and axis < axis_of(node, -1) else None

    def fuses(self, node: Node, following: Node) -> bool:
        return True

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        rank = len(shape_of(node.inputs[0]))
        bias = input_at(node, 2)
        axes = list(range(axis_of(node, -1), rank))
        gain = lowering.view(node.inputs[1]).constants()
        offset = np.zeros(()) if bias is None else lowering.view(bias).constants()
        return [_normalized(node, lowering, axes, epsilon_of(node), gain, offset)]


@register
class UnitLength(AlongOneAxis, Operator):
    """With p=2. `simplify` writes a root-mean-square normalization with it."""

    types = ("LpNormalization",)
    role = Role.COMPUTE

    def why_not(self, node: Node) -> str | None:
        return None if node.attrs.get("p", 2) == 2 else "only p=2 is supported. Write it with Abs, ReduceSum and Div"

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        shape = shape_of(node.inputs[0])
        axis = axis_of(node, -1)
        gain = np.array(shape[axis] ** -0.5)  # From a root mean square of 1 to a length of 1.
        return [_normalized(node, lowering, [axis], epsilon=0.0, gain=gain, offset=np.zeros(()))]
