"""Keeping onnxruntime's integer kernels exact on every processor.

On x86 without VNNI, its product of uint8 activations and int8 weights adds pairs in 16 bits, which saturate. Its
product of two uint8 operands is exact everywhere. `session.x64quantprecision` makes that change too, but only in a
session whose other optimizations are on.
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qonnx_tools.graph.reader import all_graphs


class _Operands(NamedTuple):
    """The numbers of a node's inputs."""

    activations: int | None
    """The activations or their zero point, whichever is surer to have a known type. None if they are always uint8."""
    weights: int
    weight_zero_point: int


_INTEGER_PRODUCTS = {
    "ConvInteger": _Operands(0, 1, 3),
    "DynamicQuantizeMatMul": _Operands(None, 1, 3),
    "MatMulInteger": _Operands(0, 1, 3),
    "MatMulIntegerToFloat": _Operands(0, 1, 5),
    "QGemm": _Operands(2, 3, 5),
    "QLinearConv": _Operands(2, 3, 5),
    "QLinearMatMul": _Operands(2, 3, 5),
}


def with_unsigned_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The same function, in which no integer kernel multiplies uint8 by int8. The given model is left as it is."""
    if not any(node.op_type in _INTEGER_PRODUCTS for graph in all_graphs(proto.graph) for node in graph.node):
        return proto
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    types = _element_types(onnx.shape_inference.infer_shapes(proto))
    for graph in reversed(list(all_graphs(result.graph))):  # Bodies first, since their nodes are copied.
        nodes = []
        for node in graph.node:
            if _mixes_signs(node, types):
                nodes += _make_weights_unsigned(node)
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)
    return result


def _element_types(proto: onnx.ModelProto) -> dict[str, int]:
    types: dict[str, int] = {}
    for graph in all_graphs(proto.graph):
        types |= {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return types


def _mixes_signs(node: onnx.NodeProto, types: dict[str, int]) -> bool:
    operands = _INTEGER_PRODUCTS.get(node.op_type)
    if operands is None or types.get(node.input[operands.weights]) != TensorProto.INT8:
        return False
    return operands.activations is None or types.get(node.input[operands.activations]) == TensorProto.UINT8


def _make_weights_unsigned(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Adds 128 to the weights and to their zero point. Returns the nodes that do so."""
    operands = _INTEGER_PRODUCTS[node.op_type]
    prefix = f"{node.output[0]}/unsigned"
    added = [helper.make_node("Constant", [], [prefix], value=numpy_helper.from_array(np.array(128, np.int32)))]
    while len(node.input) <= operands.weight_zero_point:
        node.input.append("")
    for index in (operands.weights, operands.weight_zero_point):
        wide = f"{prefix}/{index}/wide"
        moved = f"{prefix}/{index}/moved"
        if node.input[index]:
            added.append(helper.make_node("Cast", [node.input[index]], [wide], to=TensorProto.INT32))
            added.append(helper.make_node("Add", [wide, prefix], [moved]))
        else:
            moved = prefix
        node.input[index] = f"{prefix}/{index}"
        added.append(helper.make_node("Cast", [moved], [node.input[index]], to=TensorProto.UINT8))
    return added
