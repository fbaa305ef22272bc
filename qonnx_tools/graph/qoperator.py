"""Writing onnxruntime's integer operators as float operators between quantizers, with their encodings untouched."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, constant_of, has_shape, input_at, shape_of
from qonnx_tools.graph.opsets import convert_by_shape

RUNTIME_DOMAIN = "com.microsoft"


def standardize_quantizers(node: Node) -> None:
    """onnxruntime has its own pair for the types that old opsets lack."""
    if node.domain == RUNTIME_DOMAIN and node.op in ("QuantizeLinear", "DequantizeLinear"):
        node.domain = None


def write_as_qdq(model: Editor, node: Node) -> None:
    form = _FORMS.get(node.op)
    if form and node.domain in (None, RUNTIME_DOMAIN) and has_shape(node.outputs[0]):
        form(_Rewrite(model, node))


class _Rewrite:
    """Builds the QDQ form of one node. Its operands come as three inputs in a row: codes, scale and zero point."""

    def __init__(self, model: Editor, node: Node) -> None:
        self.model = model
        self.node = node

    def dequantized(self, first: int, axis: int = 1) -> Value:
        """The operand that starts at this input. `axis` is that of its scales, if it has several."""
        codes, scale, zero_point = (input_at(self.node, index) for index in range(first, first + 3))
        return self._dequantize(codes, scale, zero_point, axis)

    def bias(self, index: int, factor: float = 1.0) -> list[Value]:
        """Empty if there is none. An int32 bias counts in steps of input scale times weight scale."""
        bias = input_at(self.node, index)
        if bias is None:
            return []
        model = self.model
        scales = [self.node.inputs[1], self.node.inputs[4]]
        hint = f"{self.node.name}_bias_scale"
        input_scale, weight_scale = map(constant_of, scales)
        if input_scale is None or weight_scale is None:
            product = model.add("Mul", scales, hint)
            scale = model.add("Mul", [product, model.constant(np.float32(factor), hint)], hint)
        else:
            scale = model.constant(np.squeeze(input_scale * weight_scale * np.float32(factor)), hint)
        last_axis = max(len(shape_of(bias)) - 1, 0)
        return [self._dequantize(bias, scale, zero_point=None, axis=last_axis)]

    def compute(self, op: str, inputs: list[Value], **attributes: Any) -> Value:
        return self.model.add(op, inputs, self.node.name, node_name=self.node.name, **attributes)

    def in_layout(self, op: str, others: list[Value]) -> Value:
        """For the operators that may have their channels last."""
        source = self.dequantized(0)
        attributes = dict(self.node.attrs)
        if not attributes.pop("channels_last", 0):
            return self.compute(op, [source, *others], **attributes)
        last = len(shape_of(source)) - 1
        hint = f"{self.node.name}_layout"
        source = self.model.add("Transpose", [source], hint, perm=[0, last, *range(1, last)])
        result = self.compute(op, [source, *others], **attributes)
        return self.model.add("Transpose", [result], hint, perm=[0, *range(2, last + 1), 1])

    def finish(self, result: Value, scale_index: int) -> None:
        """Makes the quantized result the node's output."""
        output = self.node.outputs[0]
        name = self.node.name
        self.node.outputs.clear()
        scale = input_at(self.node, scale_index)
        zero_point = input_at(self.node, scale_index + 1)
        if scale is None:  # A QGemm may give floats.
            result.inputs[0].outputs = [output]
            return
        zero_point = zero_point or self.model.constant(np.zeros((), output.dtype), f"{name}_zero_point")
        self.model.add_node("QuantizeLinear", [result, scale, zero_point], [output], f"{name}_quantize")

    def _dequantize(self, codes: Value | None, scale: Value | None, zero_point: Value | None, axis: int) -> Value:
        per_axis = scale is not None and np.prod(shape_of(scale)) > 1
        zero = constant_of(zero_point)
        if per_axis and zero is not None and zero.size == 1:
            # DequantizeLinear wants as many zero points as scales.
            repeated = np.full(shape_of(scale), zero.item(), zero.dtype)
            zero_point = self.model.constant(repeated, f"{self.node.name}_zero_point")
        inputs = [codes, scale] if zero_point is None else [codes, scale, zero_point]
        attributes: dict[str, Any] = {"axis": axis} if per_axis else {}
        return self.model.add("DequantizeLinear", inputs, f"{self.node.name}_dequantize", **attributes)


def _convolution(rewrite: _Rewrite) -> None:
    weights = rewrite.dequantized(3, axis=0)
    result = rewrite.in_layout("Conv", [weights, *rewrite.bias(8)])
    rewrite.finish(result, scale_index=6)


def _gemm(rewrite: _Rewrite) -> None:
    attributes = rewrite.node.attrs
    weights = rewrite.dequantized(3, axis=0 if attributes.get("transB") else 1)
    source = rewrite.dequantized(0)
    bias = rewrite.bias(6, factor=attributes.get("alpha", 1.0))
    result = rewrite.compute("Gemm", [source, weights, *bias], **attributes)
    rewrite.finish(result, scale_index=7)


def _binary(rewrite: _Rewrite) -> None:
    second = rewrite.dequantized(3, axis=len(shape_of(rewrite.node.inputs[3])) - 1)
    first = rewrite.dequantized(0)
    result = rewrite.compute(rewrite.node.op.removeprefix("QLinear"), [first, second])
    rewrite.finish(result, scale_index=6)


def _unary(rewrite: _Rewrite) -> None:
    result = rewrite.in_layout(rewrite.node.op.removeprefix("QLinear"), [])
    rewrite.finish(result, scale_index=3)


def _softmax(rewrite: _Rewrite) -> None:
    attributes = rewrite.node.attrs
    result = rewrite.compute("Softmax", [rewrite.dequantized(0)], axis=attributes.get("axis", -1))
    softmax = result.inputs[0]
    rewrite.finish(result, scale_index=3)
    convert_by_shape(rewrite.model, softmax, attributes["opset"])


def _concat(rewrite: _Rewrite) -> None:
    parts = [rewrite.dequantized(first) for first in range(2, len(rewrite.node.inputs), 3)]
    result = rewrite.compute("Concat", parts, axis=rewrite.node.attrs["axis"])
    rewrite.finish(result, scale_index=0)


def _where(rewrite: _Rewrite) -> None:
    condition = rewrite.node.inputs[0]
    result = rewrite.compute("Where", [condition, rewrite.dequantized(1), rewrite.dequantized(4)])
    rewrite.finish(result, scale_index=7)


_FORMS: dict[str, Callable[[_Rewrite], None]] = {
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearAveragePool": _unary,
    "QLinearConcat": _concat,
    "QLinearConv": _convolution,
    "QLinearGlobalAveragePool": _unary,
    "QLinearLeakyRelu": _unary,
    "QLinearMatMul": _binary,
    "QLinearMul": _binary,
    "QLinearSigmoid": _unary,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
