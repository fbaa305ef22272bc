"""Loading SavedModels and frozen graphs, without running code from them.

`tf.saved_model.load` would run whatever a file calls its initializers. Here only the nodes that the outputs need are
kept, with those that restore the variables, and they are checked first.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qonnx_tools.errors import QonnxError, some_of
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.frameworks import explained
from qonnx_tools.frontends.graph_defs import (
    StoredGraph,
    become,
    constant,
    in_running_order,
    node_name,
    placeholder,
    pruned,
    rename_functions,
    require_harmless,
)
from qonnx_tools.frontends.usage import Usage

SAVED_MODEL = "saved_model.pb"
_PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")
_VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_SAVE_AGAIN = "Save or copy it again."


def read_saved_model(folder: Path, usage: Usage) -> StoredGraph:
    from tensorflow.core.protobuf import saved_model_pb2

    place = str(folder)
    with explained(place, "not a SavedModel, or a truncated one", _SAVE_AGAIN):
        saved = saved_model_pb2.SavedModel.FromString((folder / SAVED_MODEL).read_bytes())
        if not saved.meta_graphs:
            raise ValueError("it has no graph")
        meta = min(saved.meta_graphs, key=lambda each: list(each.meta_info_def.tags) != ["serve"])
        signature = _signature(meta, place)
        inputs, outputs = (_in_natural_order(each) for each in (signature.inputs, signature.outputs))
        stored = _cut(meta.graph_def, inputs, outputs, usage, place)
    variables = [node for node in stored.graph.node if node.op in _VARIABLES]
    if variables:
        with explained(place, "its variables cannot be read", 'Copy the whole folder, with its subfolder "variables".'):
            values = _restored(meta, variables, folder)
        for node in variables:
            if node.op == "VarHandleOp":
                stored.variables[node.name] = values[node.name]
            else:
                constant(node, values[node.name])
    return stored


def read_frozen_graph(path: Path, usage: Usage) -> StoredGraph:
    import tensorflow as tf

    place = str(path)
    with explained(place, "not a frozen TensorFlow graph, or a truncated one", _SAVE_AGAIN):
        graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
        if not graph.node or not all(node.op for node in graph.node):
            raise ValueError("it has no nodes")
        names = {node.name for node in graph.node}
        ends = usage.outputs if usage.outputs and names.issuperset(usage.outputs) else _final_nodes(graph)
        stored = _cut(graph, {}, {name: f"{name}:0" for name in ends}, usage, place)
    if variables := [node.name for node in stored.graph.node if node.op in _VARIABLES]:
        raise QonnxError(
            f"{place}: is not frozen: it has no values for the variables {some_of(variables)}. Give a SavedModel, or"
            " freeze the graph with tf.compat.v1.graph_util.convert_variables_to_constants()."
        )
    return stored


def _signature(meta: Any, place: str) -> Any:
    names = sorted(name for name in meta.signature_def if not name.startswith("__"))
    if "serving_default" in names or len(names) == 1:
        return meta.signature_def["serving_default" if "serving_default" in names else names[0]]
    if names:
        fault = f'has the signatures {some_of(names)}, and none is "serving_default"'
        function = f'model.signatures["{names[0]}"]'
    else:
        fault = "has no signature"
        function = "model.__call__.get_concrete_function(tf.TensorSpec(shape))"
    raise QonnxError(
        f"{place}: {fault}. If you trust it, get `model` from tf.saved_model.load(), and save it with one:"
        f" tf.saved_model.save(model, folder, signatures={function})."
    )


def _in_natural_order(tensors: Mapping[str, Any]) -> dict[str, str]:
    """A signature has no order of its own. "output_10" comes after "output_9"."""
    names = sorted(tensors, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    return {name: tensors[name].name for name in names}


def _final_nodes(graph: Any) -> list[str]:
    """Those that are computed from an input, and that nothing reads."""
    read = {node_name(tensor) for node in graph.node for tensor in node.input if not tensor.startswith("^")}
    unread = [
        node for node in graph.node if node.name not in read and node.op not in (*_PLACEHOLDERS, "NoOp", "Assert")
    ]
    return [
        node.name for node in unread if any(each.op in _PLACEHOLDERS for each in in_running_order(graph, [node.name]))
    ]


def _cut(whole: Any, inputs: dict[str, str], outputs: dict[str, str], usage: Usage, place: str) -> StoredGraph:
    """From the inputs to the outputs. A placeholder that is not among the inputs joins them, or takes its default."""
    graph = type(whole)()
    graph.CopyFrom(whole)
    names = {node_name(tensor): name for name, tensor in inputs.items()}
    for node in graph.node:
        if node.op == "DecodeWav":  # It gives way to an input, so what reads the file does not count.
            del node.input[:]
        elif node.op == "PlaceholderWithDefault":
            shape = node.attr["shape"].shape
            is_setting = node.name not in names and (shape.unknown_rank or not shape.dim)
            if is_setting:
                become(node, "Identity", list(node.input), node.attr["dtype"].type)
            else:
                node.op = "Placeholder"
                del node.input[:]
    graph = pruned(graph, outputs.values())
    require_harmless(graph, place)
    rename_functions(graph)
    found = {names.get(node.name, node.name): node for node in graph.node if node.op == "Placeholder"}
    for name, node in found.items():
        _require_tensor_input(name, node, usage, place)
    if not found and not any(node.op == "DecodeWav" for node in graph.node):
        raise QonnxError(f"{place}: no output depends on an input. Save the model with a placeholder for its input.")
    for node in graph.node:
        if node.op in ("Assign", "AssignAdd", "AssignSub"):
            raise QonnxError(
                f'{place}: "{node.name}" assigns a variable, as training does. Save the graph that is built for'
                " inference. If the variable is state, make it with use_resource=True."
            )
    order = [*(name for name in inputs if name in found), *found]
    return StoredGraph(graph, {name: f"{found[name].name}:0" for name in order}, outputs)


def _require_tensor_input(name: str, node: Any, usage: Usage, place: str) -> None:
    import tensorflow as tf

    if node.attr["dtype"].type == tf.string.as_datatype_enum:
        raise QonnxError(
            f'{place}: the input "{name}" is a string. Save the model with the numbers in it as its input.'
        )
    if "shape" not in node.attr or node.attr["shape"].shape.unknown_rank:
        if name not in usage.shapes:
            raise QonnxError(
                f'{place}: the input "{name}" has no shape. State it, as in `inputs: {{{name}: [1, 49, 10]}}`.'
            )
        placeholder(node, node.attr["dtype"].type, usage.shapes[name])


def _restored(meta: Any, variables: list[Any], folder: Path) -> dict[str, Array]:
    import tensorflow as tf

    saver = meta.saver_def
    graph = pruned(meta.graph_def, [saver.restore_op_name, *(node.name for node in variables)])
    require_harmless(graph, str(folder), also=["RestoreV2"])
    with tf.Graph().as_default() as imported, tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        session.run(saver.restore_op_name, {saver.filename_tensor_name: str(folder / "variables" / "variables")})
        reads = {node.name: imported.get_tensor_by_name(f"{node.name}:0") for node in variables}
        for node in variables:
            if node.op == "VarHandleOp":
                reads[node.name] = tf.raw_ops.ReadVariableOp(resource=reads[node.name], dtype=node.attr["dtype"].type)
        return dict(session.run(reads))
