"""Newer operators, spelled out in those of opset 13. The one node is faster, so this is done only on request."""

import math
from collections.abc import Callable

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, constant_of, epsilon_of, input_at, present

_GELU_CUBIC = 0.044715
"""From the definition of the approximate Gelu."""


def can_spell_out(node: Node) -> bool:
    if node.domain or node.op not in _SPELLINGS or len(present(node.outputs)) != 1:
        return False
    if node.op == "Reshape":
        return bool(node.attrs.get("allowzero")) and constant_of(node.inputs[1]) is None
    source = node.inputs[0]
    return source.dtype == np.float32 and (source.shape is not None or not node.op.endswith("Normalization"))


def spell_out(model: Editor, node: Node) -> list[Node]:
    """Returns the nodes that take its place. The last has its name."""
    first = len(model.graph.nodes)
    result = _SPELLINGS[node.op](_Terms(model, node.name), node)
    added = model.nodes[first:]
    added[-1].name = node.name
    model.compute_as(node.outputs[0], result)
    return added


class _Terms:
    """Adds nodes that are named after one, and takes plain numbers for float constants."""

    def __init__(self, model: Editor, name: str) -> None:
        self.model = model
        self.name = name

    def __call__(self, op: str, *operands: Value | float, **attributes: float) -> Value:
        inputs = [
            self.model.constant(np.float32(each), f"{self.name}_constant") if isinstance(each, float) else each
            for each in operands
        ]
        return self.model.add(op, inputs, f"{self.name}_{op}", **attributes)  # type: ignore[arg-type]

    def integers(self, values: list[int]) -> Value:
        return self.model.integers(values, f"{self.name}_integers")


def _hard_swish(add: _Terms, node: Node) -> Value:
    x = node.inputs[0]
    return add("Mul", x, add("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _mish(add: _Terms, node: Node) -> Value:
    x = node.inputs[0]
    return add("Mul", x, add("Tanh", add("Softplus", x)))


def _gelu(add: _Terms, node: Node) -> Value:
    x = node.inputs[0]
    if node.attrs.get("approximate") == "tanh":
        cubic = add("Add", x, add("Mul", add("Pow", x, 3.0), _GELU_CUBIC))
        step = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = add("Erf", add("Div", x, math.sqrt(2)))
    return add("Mul", add("Mul", x, add("Add", step, 1.0)), 0.5)


def _standardized(add: _Terms, x: Value, axes: list[int], epsilon: float) -> Value:
    """In the order that exporters write it, which is the one that runtimes fuse."""
    along = add.integers(axes)
    centred = add("Sub", x, add("ReduceMean", x, along))
    variance = add("ReduceMean", add("Pow", centred, 2.0), along)
    return add("Div", centred, add("Sqrt", add("Add", variance, epsilon)))


def _layer_normalization(add: _Terms, node: Node) -> Value:
    x, scale = node.inputs[:2]
    rank = len(x.shape)
    axes = list(range(node.attrs.get("axis", -1) % rank - rank, 0))
    scaled = add("Mul", _standardized(add, x, axes, epsilon_of(node)), scale)
    bias = input_at(node, 2)
    return scaled if bias is None else add("Add", scaled, bias)


def _group_normalization(add: _Terms, node: Node) -> Value:
    x, scale, bias = node.inputs
    groups = add("Reshape", x, add.integers([0, node.attrs["num_groups"], -1]))
    y = add("Reshape", _standardized(add, groups, [-1], epsilon_of(node)), add("Shape", x))
    per_channel = add.integers([-1] + [1] * (len(x.shape) - 2))
    return add("Add", add("Mul", y, add("Reshape", scale, per_channel)), add("Reshape", bias, per_channel))


def _reshape(add: _Terms, node: Node) -> Value:
    """PyTorch's exporter sets `allowzero` on every Reshape. With computed sizes, it matters only to an empty tensor."""
    return add("Reshape", *node.inputs)


_SPELLINGS: dict[str, Callable[[_Terms, Node], Value]] = {
    "Gelu": _gelu,
    "GroupNormalization": _group_normalization,
    "HardSwish": _hard_swish,
    "LayerNormalization": _layer_normalization,
    "Mish": _mish,
    "Reshape": _reshape,
}
