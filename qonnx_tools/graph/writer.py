"""From the editable graph to protobuf.

graphsurgeon's exporter mishandles 4-bit tensors, writes `alpha=1` as an integer, drops doc strings and repeats a
constant in every body that reads it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper

from qonnx_tools.graph.nodes import Node, Value, present, subgraphs, walk

OPSET = 21
IR_VERSION = 10


@cache
def schema_of(op: str, opset: int = OPSET) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


@cache
def _attribute_types(op: str) -> dict[str, Any]:
    schema: Any = schema_of(op)
    return {name: attribute.type.value for name, attribute in schema.attributes.items()} if schema else {}


def element_type(dtype: Any) -> int:
    return onnx.TensorProto.UNDEFINED if dtype is None else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def write_node(node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=node.op, input=inputs, output=outputs, domain=node.domain or None)
    types = {} if node.domain else _attribute_types(node.op)
    proto.attribute.extend(_write_attribute(key, node.attrs[key], types.get(key)) for key in sorted(node.attrs))
    return proto


def _write_attribute(key: str, value: Any, kind: Any) -> AttributeProto:
    """`kind` is the type that the schema wants, or None where there is no schema."""
    if isinstance(value, gs.Graph):
        body = onnx.GraphProto()
        _write_structure(value, body)
        return helper.make_attribute(key, body)
    if isinstance(value, gs.Constant):
        return helper.make_attribute(key, numpy_helper.from_array(np.asarray(value.values)))
    if kind == AttributeProto.FLOAT:
        value = float(value)
    elif kind == AttributeProto.FLOATS:
        value = [float(item) for item in value]
    elif kind is None and isinstance(value, list) and not value:
        kind = AttributeProto.INTS  # onnx cannot tell the type of an empty list.
    return helper.make_attribute(key, value, attr_type=kind)


def write_graph(graph: gs.Graph, proto: onnx.GraphProto) -> None:
    """Every constant goes into the outermost graph, where all bodies see it."""
    _write_structure(graph, proto)
    read = [value for node in walk(graph) for value in node.inputs]
    read += graph.outputs
    read += [value for node in walk(graph) for body in subgraphs(node) for value in body.outputs]
    constants = {id(value): value for value in read if isinstance(value, gs.Constant)}
    for value in constants.values():
        proto.initializer.append(numpy_helper.from_array(np.asarray(value.values), value.name))
    names = [value.name for value in (*proto.initializer, *proto.input)]
    names += [value.name for node in graph.nodes for value in present(node.outputs)]
    assert len(set(names)) == len(names), "two values share a name: make them with Model.constant or Model.variable"


def _write_structure(graph: gs.Graph, proto: onnx.GraphProto) -> None:
    proto.name = graph.name
    if graph.doc_string:
        proto.doc_string = graph.doc_string
    proto.input.extend(map(_write_value, graph.inputs))
    proto.output.extend(map(_write_value, graph.outputs))
    outputs = {id(value) for value in graph.outputs}
    for node in graph.nodes:
        written = write_node(node, [value.name for value in node.inputs], [value.name for value in node.outputs])
        written.name = node.name
        if notes := getattr(node, "notes", None):
            written.MergeFrom(notes)
        proto.node.append(written)
        inner = [value for value in present(node.outputs) if id(value) not in outputs and value.dtype is not None]
        proto.value_info.extend(map(_write_value, inner))


def _write_value(value: Value) -> onnx.ValueInfoProto:
    if value.dtype is None:
        return onnx.ValueInfoProto(name=value.name)
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), value.shape)
