"""Replacing functions by their nodes: the model's own, and those that define operators newer than our opset."""

from typing import Any

import onnx
import onnx.inliner

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.calls import specialize_calls
from qonnx_tools.graph.custom import CUSTOM_OPERATORS
from qonnx_tools.graph.limits import MAX_NESTING
from qonnx_tools.graph.nodes import ORIGIN_KEY
from qonnx_tools.graph.opsets import opset_of
from qonnx_tools.graph.reader import all_graphs, names_read, origin_of
from qonnx_tools.graph.writer import OPSET, schema_of


def inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A function that the user has registered as an operator stays one node."""
    try:
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(specialize_calls(proto))
        if opset_of(proto) > OPSET:
            proto = _inline_newer_operators(proto)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise QonnxError(f"the model's functions cannot be expanded: {error}") from error
    return proto


def _inline_newer_operators(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The definition of one may hold others, so this takes several iterations."""
    for _ in range(MAX_NESTING):
        # What a newer operator means may depend on the types and ranks of its inputs.
        proto = onnx.shape_inference.infer_shapes(proto)
        newer = _newer_operators(proto)
        if not newer:
            break
        for graph in all_graphs(proto.graph):
            for tensor in graph.initializer:
                graph.value_info.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        inlined = onnx.inliner.inline_selected_functions(proto, newer, inline_schema_functions=True)
        _note_origins(proto.graph, inlined.graph)
        proto = inlined
    return proto


def _note_origins(before: onnx.GraphProto, after: onnx.GraphProto) -> None:
    """The nodes of a definition have no names that the user knows."""
    old = {name: node for graph in all_graphs(before) for node in graph.node for name in node.output if name}
    new = {name: node for graph in all_graphs(after) for node in graph.node for name in node.output if name}
    for name, original in old.items():
        if name not in new or (new[name].op_type, new[name].name) == (original.op_type, original.name):
            continue
        origin = origin_of(original) or f'{original.op_type} "{original.name or original.op_type}"'
        pending = [new[name]]
        while pending:
            node = pending.pop()
            if not origin_of(node):
                node.metadata_props.add(key=ORIGIN_KEY, value=origin)
                pending += [new[read] for read in names_read([node]) if read in new and read not in old]


def _newer_operators(proto: onnx.ModelProto) -> list[tuple[str, str]]:
    """The domain and name of each operator in the model that our opset lacks and that ONNX defines by a function."""
    opset = opset_of(proto)
    used = {node.op_type for graph in all_graphs(proto.graph) for node in graph.node if not node.domain}
    found = []
    for op in sorted(used):
        if schema_of(op) or ("", op) in CUSTOM_OPERATORS:
            continue
        schema: Any = schema_of(op, opset)
        if schema and (schema.has_function or schema.has_context_dependent_function):
            found.append(("", op))
    return found
