"""Linear layers with constant float weights, and the canonical form of each."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, input_at, shape_of
from qonnx_tools.ops import traits
from qonnx_tools.ops.weights import LinearWeights
from qonnx_tools.passes.rules.driver import for_any_size


@dataclass(frozen=True)
class LinearLayer:
    """The float parameters of a layer whose input and output have their channels on axis 1, for rescaling them."""

    layout: LinearWeights
    weights: Array
    bias: Array

    @classmethod
    def of(cls, node: Node | None) -> Self | None:
        layout = None if node is None else traits.weights(node)
        if layout is None or not layout.has_canonical_axes or layout.is_scaled:
            return None
        weights = _float_constant(layout.value)
        if weights is None or constant_of(layout.node.inputs[0]) is not None:
            return None
        bias = np.zeros(layout.channels, weights.dtype) if layout.bias_value is None else constant_of(layout.bias_value)
        return cls(layout, weights, bias) if bias is not None and bias.shape == (layout.channels,) else None

    @property
    def node(self) -> Node:
        return self.layout.node

    def scale_outputs(self, model: Model, scale: Array, shift: Array) -> bool:
        """Makes the layer give `scale * y + shift`, unless its weights would overflow."""
        scaled = self._with(self._grouped() * scale.reshape(self.layout.groups, -1, 1, 1), self.bias * scale + shift)
        if scaled:
            scaled.store(model)
        return scaled is not None

    def scale_inputs(self, model: Model, scale: Array, shift: Array) -> bool:
        """Makes the layer act on `scale * x + shift`, unless its weights would overflow."""
        scaled = self.with_inputs_scaled(scale, shift)
        if scaled:
            scaled.store(model)
        return scaled is not None

    def with_inputs_scaled(self, scale: Array, shift: Array) -> Self | None:
        """The layer that acts on `scale * x + shift`. The shift is exact only where every tap meets real input."""
        weights = self._grouped()
        added = np.einsum("goik,gi->go", weights, shift.reshape(len(weights), -1)).ravel()
        return self._with(weights * scale.reshape(len(weights), 1, -1, 1), self.bias + added)

    def store(self, model: Model) -> None:
        """Gives the node these weights as new constants, since other layers may share the old ones."""
        source, weights = self.node.inputs[:2]
        if not np.array_equal(self.weights, weights.values):
            weights = model.constant(self.weights, f"{self.node.name}_weights")
        model.rewire(self.node, [source, weights, model.constant(self.bias, f"{self.node.name}_bias")])

    def _grouped(self) -> Array:
        """The weights by group, output channel, input channel and tap."""
        rows = self.layout.as_rows(self.weights.astype(np.float64))
        groups = self.layout.groups
        return rows.reshape(groups, len(rows) // groups, -1, math.prod(self.weights.shape[2:]))

    def _with(self, grouped: Array, bias: Array) -> Self | None:
        with np.errstate(over="ignore"):
            weights = self.layout.from_rows(grouped).astype(self.weights.dtype)
            bias = bias.astype(self.weights.dtype)
        if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
            return None
        return type(self)(self.layout, weights, bias)


def _float_constant(value: Value | None) -> Array | None:
    array = constant_of(value)
    return array if array is not None and array.dtype.kind == "f" else None


def add_gemm(model: Model, x: Value, weights: Array, bias: Array, name: str, *, node_name: str | None = None) -> Value:
    """In canonical form, with a row of weights for each output."""
    parameters = model.constant(weights, f"{name}_weights"), model.constant(bias, f"{name}_bias")
    return model.add("Gemm", [x, *parameters], name, node_name=node_name, transB=1)


@for_any_size
def matmul_to_gemm(model: Model, node: Node) -> str | None:
    if node.op != "MatMul" or (weights := _float_constant(node.inputs[1])) is None:
        return None
    source = node.inputs[0]
    result = node.outputs[0]
    name = node.name
    if math.prod(weights.shape[:-2]) != 1 or not math.prod(shape_of(source)):
        return None
    depth = shape_of(source)[-1]
    matrix = weights.reshape(depth, -1).T
    if model.has_open_sizes:
        return _to_gemm_at_any_size(model, node, matrix) if weights.ndim == 2 else None
    rows = model.reshape(source, (math.prod(shape_of(source)) // depth, depth), f"{name}_rows")
    product = add_gemm(model, rows, matrix, np.zeros(len(matrix), matrix.dtype), name, node_name=name)
    model.substitute(result, model.reshape(product, shape_of(result), f"{name}_shape"))
    return "written as a Gemm"


def _to_gemm_at_any_size(model: Model, node: Node, matrix: Array) -> str:
    source = node.inputs[0]
    result = node.outputs[0]
    name = node.name
    outputs, depth = matrix.shape
    is_matrix = len(shape_of(source)) == 2
    rows = source
    if not is_matrix:
        rows = model.add("Reshape", [source, model.integers([-1, depth], f"{name}_rows_sizes")], f"{name}_rows")
    product = add_gemm(model, rows, matrix, np.zeros(outputs, matrix.dtype), name, node_name=name)
    if not is_matrix:
        leading = model.add("Shape", [source], f"{name}_leading", end=-1)
        sizes = model.add("Concat", [leading, model.integers([outputs], f"{name}_outputs")], f"{name}_sizes", axis=0)
        product = model.add("Reshape", [product, sizes], f"{name}_shape")
        product.shape = list(result.shape)
    model.substitute(result, product)
    return "written as a Gemm"


@for_any_size
def plain_gemm(model: Model, node: Node) -> str | None:
    """Moves alpha, beta and both transpositions out of the attributes, and gives the bias one value per output."""
    if node.op != "Gemm" or (weights := _float_constant(node.inputs[1])) is None or LinearLayer.of(node):
        return None
    source = node.inputs[0]
    result = node.outputs[0]
    addend = input_at(node, 2)
    name = node.name
    if node.attrs.get("transA"):
        source = model.add("Transpose", [source], f"{name}_rows", perm=[1, 0])
    matrix = (weights if node.attrs.get("transB") else weights.T) * weights.dtype.type(node.attrs.get("alpha", 1))
    product = add_gemm(model, source, matrix, np.zeros(len(matrix), matrix.dtype), name, node_name=name)
    beta = node.attrs.get("beta", 1)
    if addend is not None and beta != 0:
        if beta != 1:
            factor = model.constant(weights.dtype.type(beta), f"{name}_beta")
            addend = model.add("Mul", [addend, factor], f"{name}_scale")
        product = model.add("Add", [product, addend], f"{name}_add")
    model.substitute(result, product)
    return "written with transB=1 and no other attribute"


@for_any_size
def add_missing_bias(model: Model, node: Node) -> str | None:
    if input_at(node, 2) is not None or not (layer := LinearLayer.of(node)):
        return None
    model.rewire(node, [*node.inputs[:2], model.constant(layer.bias, f"{node.name}_bias")])
    return "given a bias of zeros"
