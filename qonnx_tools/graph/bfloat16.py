"""onnxruntime's Python interface neither takes nor gives arrays of bfloat16."""

import onnx
from onnx import TensorProto, helper

from qonnx_tools.graph.reader import all_graphs


def with_float32_for_bfloat16(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The same function, with a Cast at each input and output of that type. The given model is left as it is."""
    if not any(map(_is_bfloat16, (*proto.graph.input, *proto.graph.output))):
        return proto
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    graph = result.graph
    inputs = {value.name for value in graph.input}
    edges = [value for value in (*graph.input, *graph.output) if _is_bfloat16(value)]
    inner = {value.name: f"{value.name} as bfloat16" for value in edges}
    for node in (node for each in all_graphs(graph) for node in each.node):
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for value in edges:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    for name, renamed in inner.items():
        if name in inputs:
            graph.node.insert(0, helper.make_node("Cast", [name], [renamed], to=TensorProto.BFLOAT16))
        else:
            graph.node.append(helper.make_node("Cast", [renamed], [name], to=TensorProto.FLOAT))
    return result


def _is_bfloat16(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == TensorProto.BFLOAT16
