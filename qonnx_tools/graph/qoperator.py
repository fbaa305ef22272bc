"""Writing onnxruntime's integer operators as float operators between quantizers, with their encodings untouched."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, constant_of, has_shape, input_at, shape_of
from qonnx_tools.graph.opsets import convert_by_shape

_RUNTIME = "com.microsoft"


def standardize_quantizers(node: Node) -> None:
    """onnxruntime has its own pair for the types that old opsets lack."""
    if node.domain == _RUNTIME and node.op in ("QuantizeLinear", "DequantizeLinear"):
        node.domain = None


def write_as_qdq(model: Editor, node: Node) -> None:
    form = _FORMS.get(node.op)
    if form and node.domain in (None, _RUNTIME) and has_shape(node.outputs[0]):
        form(_Rewrite(model, node))


class _Rewrite:
    def __init__(self, model: Editor, node: Node) -> None:
        self.model = model
        self.node = node

    def real(self, first: int, axis: int = 1) -> Value:
        """The float meaning of the integers, scale and zero point that start at this input."""
        inputs = [input_at(self.node, index) for index in range(first, first + 3)]
        return self._dequantize(inputs if inputs[2] else inputs[:2], axis)

    def bias(self, index: int, factor: float = 1.0) -> list[Value]:
        """An int32 bias counts in steps of input scale times weight scale."""
        if (bias := input_at(self.node, index)) is None:
            return []
        scales = (self.node.inputs[1], self.node.inputs[4])
        hint = f"{self.node.name}_bias_scale"
        first, second = map(constant_of, scales)
        if first is None or second is None:
            scale = self.model.add(
                "Mul", [self.model.add("Mul", scales, hint), self.model.constant(np.float32(factor), hint)], hint
            )
        else:
            scale = self.model.constant(np.squeeze(first * second * np.float32(factor)), hint)
        return [self._dequantize([bias, scale], max(len(shape_of(bias)) - 1, 0))]

    def compute(self, op: str, inputs: list[Value], **attributes: Any) -> Value:
        return self.model.add(op, inputs, self.node.name, node_name=self.node.name, **attributes)

    def in_layout(self, op: str, others: list[Value]) -> Value:
        """For the operators that may have their channels last."""
        source = self.real(0)
        attributes = dict(self.node.attrs)
        if not attributes.pop("channels_last", 0):
            return self.compute(op, [source, *others], **attributes)
        last = len(shape_of(source)) - 1
        hint = f"{self.node.name}_layout"
        source = self.model.add("Transpose", [source], hint, perm=[0, last, *range(1, last)])
        return self.model.add(
            "Transpose", [self.compute(op, [source, *others], **attributes)], hint, perm=[0, *range(2, last + 1), 1]
        )

    def finish(self, result: Value, scale_index: int) -> None:
        """Makes the quantized result the node's output."""
        output = self.node.outputs[0]
        name = self.node.name
        self.node.outputs.clear()
        scale = input_at(self.node, scale_index)
        zero_point = input_at(self.node, scale_index + 1)
        if scale is None:
            result.inputs[0].outputs = [output]
            return
        zero_point = zero_point or self.model.constant(np.zeros((), output.dtype), f"{name}_zero_point")
        self.model.add_node("QuantizeLinear", [result, scale, zero_point], [output], f"{name}_quantize")

    def _dequantize(self, inputs: list[Value | None], axis: int) -> Value:
        per_axis = inputs[1] is not None and np.prod(shape_of(inputs[1])) > 1
        if per_axis and len(inputs) > 2 and (zero := constant_of(inputs[2])) is not None and zero.size == 1:
            inputs[2] = self.model.constant(
                np.full(shape_of(inputs[1]), zero.item(), zero.dtype), f"{self.node.name}_zero_point"
            )
        attributes: dict[str, Any] = {"axis": axis} if per_axis else {}
        return self.model.add("DequantizeLinear", inputs, f"{self.node.name}_dequantize", **attributes)


def _convolution(rewrite: _Rewrite) -> None:
    rewrite.finish(rewrite.in_layout("Conv", [rewrite.real(3, axis=0), *rewrite.bias(8)]), 6)


def _gemm(rewrite: _Rewrite) -> None:
    attributes = rewrite.node.attrs
    weights = rewrite.real(3, axis=0 if attributes.get("transB") else 1)
    rewrite.finish(
        rewrite.compute(
            "Gemm", [rewrite.real(0), weights, *rewrite.bias(6, attributes.get("alpha", 1.0))], **attributes
        ),
        7,
    )


def _binary(rewrite: _Rewrite) -> None:
    second = rewrite.real(3, axis=len(shape_of(rewrite.node.inputs[3])) - 1)
    rewrite.finish(rewrite.compute(rewrite.node.op.removeprefix("QLinear"), [rewrite.real(0), second]), 6)


def _unary(rewrite: _Rewrite) -> None:
    rewrite.finish(rewrite.in_layout(rewrite.node.op.removeprefix("QLinear"), []), 3)


def _softmax(rewrite: _Rewrite) -> None:
    attributes = rewrite.node.attrs
    result = rewrite.compute("Softmax", [rewrite.real(0)], axis=attributes.get("axis", -1))
    rewrite.finish(result, 3)
    convert_by_shape(rewrite.model, result.inputs[0], attributes["opset"])


def _concat(rewrite: _Rewrite) -> None:
    parts = [rewrite.real(first) for first in range(2, len(rewrite.node.inputs), 3)]
    rewrite.finish(rewrite.compute("Concat", parts, axis=rewrite.node.attrs["axis"]), 0)


def _where(rewrite: _Rewrite) -> None:
    rewrite.finish(rewrite.compute("Where", [rewrite.node.inputs[0], rewrite.real(1), rewrite.real(4)]), 7)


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
