"""From protobuf to the editable graph.

graphsurgeon's importer merges values of one name in different bodies, invents values that nothing computes, and drops
doc strings.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.limits import MAX_ELEMENTS
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.nodes import ORIGIN_KEY, GraphNode, Node, Value, describe

Scope = ChainMap[str, Value]
"""Values by their names in the file: first those of the graph being read, then those of each graph round it."""

ONNX_DOMAINS = ("", "ai.onnx")
NODE_OPSET_KEY = "qonnx_tools.opset"
"""Metadata of a node that inlining has put into a model of another opset: its own."""

_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in bodies_of(node):
            yield from all_graphs(body)


def names_read(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The names that the nodes and their bodies read."""
    found = set[str]()
    for node in nodes:
        found.update(node.input)
        for body in bodies_of(node):
            found |= names_read(body.node)
    return found - {""}


def origin_of(node: onnx.NodeProto) -> str | None:
    """The user's node whose definition this one is part of."""
    return next((entry.value for entry in node.metadata_props if entry.key == ORIGIN_KEY), None)


def metadata_of(proto: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def read_graph(proto: onnx.GraphProto) -> tuple[gs.Graph, Names]:
    """The graph and the names in it. The outermost graph's values keep theirs; all others do unless they clash."""
    reader = _Reader()
    return reader.graph(proto, ChainMap(), is_body=False), reader.names


def read_attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return value.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [item.decode(errors="replace") for item in value]
        case AttributeProto.TENSOR:
            return gs.Constant("", _read_tensor(value))
        case AttributeProto.SPARSE_TENSOR:
            return gs.Constant("", _read_sparse(value))
    return value


def constants_in(graph: onnx.GraphProto, names: Collection[str]) -> dict[str, Array]:
    """The values of those of the names that are initializers, or the results of Constant nodes."""
    found = {tensor.name: _read_tensor(tensor) for tensor in graph.initializer if tensor.name in names}
    nodes = [node for node in graph.node if _is_constant_node(node) and node.output[0] in names]
    return found | {node.output[0]: _read_constant(node) for node in nodes}


def _read_constant(node: onnx.NodeProto) -> Array:
    (attribute,) = node.attribute
    content = read_attribute(attribute)
    if isinstance(content, gs.Constant):
        return np.asarray(content.values)
    return np.array(content, _CONSTANT_TYPES.get(attribute.name, object))


def _read_tensor(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise QonnxError(f'the data of "{tensor.name}" is in a file that was not loaded. Give the model by its path.')
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise QonnxError(
            f'the data of "{tensor.name}" does not fit its shape and type. Export the model again.'
        ) from error


def _read_sparse(tensor: onnx.SparseTensorProto) -> Array:
    values = _read_tensor(tensor.values)
    indices = _read_tensor(tensor.indices)
    shape = tuple(tensor.dims)
    if not 0 <= math.prod(shape) <= MAX_ELEMENTS:
        raise QonnxError(f'"{tensor.values.name}" has the shape {list(shape)}, above {MAX_ELEMENTS:,} elements.')
    try:
        dense = np.zeros(shape, values.dtype)
        # ONNX allows flat positions, or a row of coordinates for each value.
        coordinates = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
        dense[coordinates] = values
    except (ValueError, IndexError) as error:
        raise QonnxError(
            f'the indices of "{tensor.values.name}" do not fit its shape. Export the model again.'
        ) from error
    return dense


def declared_shape(proto: onnx.ValueInfoProto) -> list[int | str | None] | None:
    """A dynamic size is its name or None. Some exporters write -1 or 0 for one."""
    if not proto.type.tensor_type.HasField("shape"):
        return None
    sizes = proto.type.tensor_type.shape.dim
    return [size.dim_value if size.dim_value > 0 else (size.dim_param or None) for size in sizes]


def declared_dtype(proto: onnx.ValueInfoProto) -> Any:
    kind = proto.type.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(kind) if kind in helper.get_all_tensor_dtypes() else None


class _Reader:
    def __init__(self) -> None:
        self.names = Names()

    def graph(self, proto: onnx.GraphProto, outer: Scope, *, is_body: bool) -> gs.Graph:
        scope = outer.new_child()
        for tensor in proto.initializer:
            scope[tensor.name] = gs.Constant(self.names.fresh(tensor.name), _read_tensor(tensor))
        for sparse in proto.sparse_initializer:
            scope[sparse.values.name] = gs.Constant(self.names.fresh(sparse.values.name), _read_sparse(sparse))
        declared = {value.name: value for value in (*proto.value_info, *proto.output, *proto.input)}
        # Old exporters list the weights among the inputs.
        fed = [value.name for value in proto.input if value.name not in scope.maps[0]]
        inputs = [self._define(name, scope, declared) for name in fed]

        computing = []
        for node in proto.node:
            if _is_constant_node(node):
                self._define_constant(node, scope)
            else:
                computing.append(node)
        # Every result is defined before any node is read, since the file need not list nodes in running order.
        results = [[self._define(name, scope, declared) for name in node.output] for node in computing]

        graph = gs.Graph(inputs=inputs, name=proto.name or "graph", doc_string=proto.doc_string)
        graph.nodes = [self._node(node, outputs, scope) for node, outputs in zip(computing, results, strict=True)]
        for value in proto.output:
            graph.outputs.append(self._output(value.name, graph, scope, is_body))
        return graph

    def _define(self, name: str, scope: Scope, declared: dict[str, onnx.ValueInfoProto]) -> Value:
        if not name:
            return gs.Variable.empty()
        if name in scope.maps[0]:
            raise QonnxError(f'the model defines "{name}" twice. Export it again.')
        value = gs.Variable(self.names.fresh(name))
        scope[name] = value
        if name in declared:
            value.dtype = declared_dtype(declared[name])
            value.shape = declared_shape(declared[name])
        return value

    def _define_constant(self, node: onnx.NodeProto, scope: Scope) -> None:
        self._define(node.output[0], scope, declared={}).to_constant(_read_constant(node))

    def _node(self, proto: onnx.NodeProto, outputs: list[Value], scope: Scope) -> Node:
        domain = None if proto.domain in ONNX_DOMAINS else proto.domain
        node_name = self.names.fresh_node(proto.name or proto.op_type)
        node = GraphNode(proto.op_type, node_name, attrs={}, outputs=outputs, domain=domain)
        for name in proto.input:
            if name and name not in scope:
                raise QonnxError(f'{describe(node)} reads "{name}", which nothing computes. Export the model again.')
            node.inputs.append(scope[name] if name else gs.Variable.empty())
        for attribute in proto.attribute:
            if attribute.type == AttributeProto.GRAPH:
                node.attrs[attribute.name] = self.graph(attribute.g, scope, is_body=True)
            else:
                node.attrs[attribute.name] = read_attribute(attribute)
        notes = []
        for entry in proto.metadata_props:
            if entry.key == NODE_OPSET_KEY and entry.value.isdecimal():
                node.opset = int(entry.value)
            else:
                notes.append(entry)
        if proto.doc_string or notes:
            node.notes = onnx.NodeProto(doc_string=proto.doc_string or None, metadata_props=notes)
        return node

    def _output(self, name: str, graph: gs.Graph, scope: Scope, is_body: bool) -> Value:
        """An Identity stands in where needed, so that each output of a body is computed by a node of that body."""
        if name not in scope:
            raise QonnxError(f'nothing in the model computes the output "{name}". Export it again.')
        value = scope[name]
        is_computed_here = name in scope.maps[0] and bool(value.inputs)
        is_repeated = any(value is output for output in graph.outputs)
        if is_computed_here and not is_repeated:
            return value
        if not is_body and not isinstance(value, gs.Constant):
            return value
        output = gs.Variable(self.names.fresh(name), value.dtype)
        if not is_body:  # Users know the model's outputs by name.
            output.name, value.name = value.name, output.name
        identity = GraphNode("Identity", self.names.fresh_node("Identity"), attrs={}, inputs=[value], outputs=[output])
        graph.nodes.append(identity)
        return output


def _is_constant_node(node: onnx.NodeProto) -> bool:
    is_well_formed = len(node.attribute) == 1 and len(node.output) == 1
    return node.op_type == "Constant" and node.domain in ONNX_DOMAINS and is_well_formed
