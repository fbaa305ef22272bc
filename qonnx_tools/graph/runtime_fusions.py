"""Taking apart the fused nodes that onnxruntime's optimizer saves."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, input_at, present
from qonnx_tools.graph.qoperator import RUNTIME_DOMAIN
from qonnx_tools.graph.writer import schema_of

_ACTIVATION_ATTRIBUTES = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
"""What the `activation_params` of a FusedConv are."""


class _Parts:
    """Builds the standard form of one node."""

    def __init__(self, scope: Editor, node: Node) -> None:
        self.scope = scope
        self.node = node

    def add(self, op: str, *operands: Value | float, **attributes: Any) -> Value:
        hint = f"{self.node.name}_{op}"
        inputs = [self.scope.constant(np.float32(x), hint) if isinstance(x, float) else x for x in operands]
        return self.scope.add(op, inputs, hint, **attributes)

    def main(self, op: str, *operands: Value, **attributes: Any) -> Value:
        """The part that keeps the node's name."""
        return self.scope.add(op, operands, self.node.name, node_name=self.node.name, **attributes)

    def plus(self, value: Value, index: int) -> Value:
        """With the node's input of that index added, if it has one."""
        other = input_at(self.node, index)
        return value if other is None else self.add("Add", value, other)

    def own_attributes(self) -> dict[str, Any]:
        return {key: value for key, value in self.node.attrs.items() if not key.startswith("activation")}


def _convolution(parts: _Parts) -> Value:
    node = parts.node
    result = parts.plus(parts.main("Conv", *present(node.inputs[:3]), **parts.own_attributes()), 3)
    activation = node.attrs.get("activation")
    parameters = [float(each) for each in node.attrs.get("activation_params", ())]
    if activation == "Clip":
        return parts.add("Clip", result, *parameters)
    attributes = dict(zip(_ACTIVATION_ATTRIBUTES.get(activation, ()), parameters, strict=False))
    return parts.add(activation, result, **attributes) if activation else result


def _gemm(parts: _Parts) -> Value:
    node = parts.node
    result = parts.main("Gemm", *present(node.inputs), **parts.own_attributes())
    attributes = {key.removeprefix("activation_"): x for key, x in node.attrs.items() if key.startswith("activation_")}
    return parts.add(node.attrs["activation"], result, **attributes) if node.attrs.get("activation") else result


def _product(parts: _Parts) -> Value:
    node = parts.node
    operands = []
    for value, side in zip(node.inputs, "AB", strict=True):
        order = list(range(len(value.shape)))
        if node.attrs.get(f"transBatch{side}"):  # Its rows are along its first axis.
            order = [*order[1:-1], 0, order[-1]]
        if node.attrs.get(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        operands.append(value if order == sorted(order) else parts.add("Transpose", value, perm=order))
    result = parts.main("MatMul", *operands)
    alpha = float(node.attrs.get("alpha", 1))
    return result if alpha == 1 else parts.add("Mul", result, alpha)


def _gelu(parts: _Parts) -> Value:
    approximate = "tanh" if parts.node.op == "FastGelu" else "none"
    return parts.main("Gelu", parts.plus(parts.node.inputs[0], 1), approximate=approximate)


def _sigmoid_gate(parts: _Parts) -> Value:
    source = parts.node.inputs[0]
    alpha = float(parts.node.attrs.get("alpha", 1.702))
    return parts.main("Mul", source, parts.add("Sigmoid", source if alpha == 1 else parts.add("Mul", source, alpha)))


def _normalized_sum(parts: _Parts) -> Value:
    node = parts.node
    is_centred = node.op == "SkipLayerNormalization"
    total = parts.plus(parts.plus(node.inputs[0], 4 if is_centred else 3), 1)
    epsilon = float(node.attrs.get("epsilon", 1e-12))
    if is_centred:
        result = parts.main("LayerNormalization", total, *present(node.inputs[2:4]), epsilon=epsilon)
    else:
        result = _divided_by_rms(parts, total, node.inputs[2], [-1], epsilon)
    for output in present(node.outputs[3:]):
        parts.scope.compute_as(output, total)
    return result


def _rms_normalization(parts: _Parts) -> Value:
    node = parts.node
    source, gains = node.inputs
    rank = len(source.shape)
    axes = list(range(node.attrs.get("axis", -1) % rank, rank))
    return _divided_by_rms(parts, source, gains, axes, float(node.attrs.get("epsilon", 1e-5)))


def _divided_by_rms(parts: _Parts, source: Value, gains: Value, axes: list[int], epsilon: float) -> Value:
    power = parts.add(
        "ReduceMean", parts.add("Pow", source, 2.0), parts.scope.integers(axes, f"{parts.node.name}_axes")
    )
    return parts.main("Mul", parts.add("Div", source, parts.add("Sqrt", parts.add("Add", power, epsilon))), gains)


def _pool_with_channels_last(parts: _Parts) -> Value:
    last = len(parts.node.attrs["kernel_shape"]) + 1
    source = parts.add("Transpose", parts.node.inputs[0], perm=[0, last, *range(1, last)])
    return parts.add("Transpose", parts.main("MaxPool", source, **parts.node.attrs), perm=[0, *range(2, last + 1), 1])


_FORMS: dict[tuple[str | None, str], Callable[[_Parts], Value]] = {
    (RUNTIME_DOMAIN, "BiasGelu"): _gelu,
    (RUNTIME_DOMAIN, "FastGelu"): _gelu,
    (RUNTIME_DOMAIN, "FusedConv"): _convolution,
    (RUNTIME_DOMAIN, "FusedGemm"): _gemm,
    (RUNTIME_DOMAIN, "FusedMatMul"): _product,
    (RUNTIME_DOMAIN, "Gelu"): _gelu,
    (RUNTIME_DOMAIN, "NhwcMaxPool"): _pool_with_channels_last,
    (RUNTIME_DOMAIN, "QuickGelu"): _sigmoid_gate,
    (RUNTIME_DOMAIN, "SkipLayerNormalization"): _normalized_sum,
    (RUNTIME_DOMAIN, "SkipSimplifiedLayerNormalization"): _normalized_sum,
    (RUNTIME_DOMAIN, "TransposeMatMul"): _product,
    (None, "SimplifiedLayerNormalization"): _rms_normalization,
}


def is_runtime_fusion(node: Node) -> bool:
    activation = node.attrs.get("activation")
    return (node.domain, node.op) in _FORMS and (not activation or schema_of(activation) is not None)


def write_runtime_fusions(model: Editor, found: Sequence[tuple[Editor, Node]]) -> None:
    """A node whose statistics are read, as they are in training, stays as it is."""
    for scope, node in found:
        form = _FORMS[node.domain, node.op]
        needs_rank = form in (_product, _rms_normalization)
        if needs_rank and any(value.shape is None for value in node.inputs):
            model.refresh()  # Nothing told the shapes behind a node that has just been replaced.
        lacks_rank = needs_rank and any(value.shape is None for value in node.inputs)
        if node.inputs and not lacks_rank and not any(map(scope.is_used, node.outputs[1:3])):
            scope.compute_as(node.outputs[0], form(_Parts(scope, node)))
