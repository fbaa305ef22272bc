"""Making inputs and outputs of the variables that a TensorFlow function assigns.

tf2onnx would drop the assignments, and keep such variables at the values that they have when it runs.
"""

from typing import Any

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.graph_defs import (
    StoredGraph,
    become,
    constant,
    ends_of,
    in_running_order,
    node_name,
    placeholder,
    pruned,
    rename_functions,
)

_ACCESSES = {
    "ReadVariableOp": "Identity",
    "AssignVariableOp": "Identity",
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
}
"""What each becomes, once its first input is the variable's value and no longer its handle."""
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


def is_write(node: Any) -> bool:
    return bool(node.op.startswith(_WRITES))


def with_explicit_state(function: Any, place: str) -> tuple[Any, dict[str, Array]]:
    """A function that takes the state after its inputs and gives it after its outputs, and the state's start."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import _run_inline_graph_optimization

    inputs, outputs = ends_of(function)
    inlined = _run_inline_graph_optimization(function, lower_control_flow=False, aggressive_inlining=True)
    graph = pruned(inlined, [*inputs, *outputs])
    stored = StoredGraph(graph, {name: name for name in inputs}, dict(enumerate(outputs)))
    by_handle = {id(variable.handle): variable for variable in function.graph.variables}
    captures = {inner.op.name: outer for outer, inner in function.graph.captures}
    variables = {name: by_handle[id(outer)] for name, outer in captures.items() if id(outer) in by_handle}
    latest = _in_single_assignments(graph, outputs, set(variables), place)

    state: dict[str, Array] = {}
    for node in graph.node:
        if node.name in latest:
            values = variables[node.name].numpy()
            placeholder(node, tf.as_dtype(values.dtype).as_datatype_enum, values.shape)
            name = node_name(variables[node.name].name).replace("/", "_")
            while name in state:
                name += "_"
            state[name] = values
            stored.inputs[name] = f"{node.name}:0"
            stored.outputs[name] = f"{latest[node.name]}:0"
        elif node.name in variables:
            stored.variables[node.name] = variables[node.name].numpy()
        elif node.name in captures:
            constant(node, captures[node.name].numpy())
    rename_functions(graph)
    return stored.function(), state


def _in_single_assignments(graph: Any, outputs: list[str], variables: set[str], place: str) -> dict[str, str]:
    """Returns the node that computes the last value of each variable that is assigned.

    Control inputs put the reads and writes of a variable in order.
    """
    nodes = in_running_order(graph, outputs)
    origins = {name: name for name in variables}
    for node in nodes:
        if node.op == "Identity" and node.input[0] in origins:
            origins[node.name] = origins[node.input[0]]
    for node in (*nodes, *(node for body in graph.library.function for node in body.node_def)):
        if is_write(node) and not (
            node.op in _ACCESSES and any(node is outer for outer in nodes) and node.input[0] in origins
        ):
            raise _too_intricate(node, place)
    latest = {origins[node.input[0]]: origins[node.input[0]] for node in nodes if is_write(node)}
    for node in nodes:
        handles = [origins[tensor] for tensor in node.input if origins.get(tensor) in latest]
        if not handles:
            continue
        variable = handles[0]
        if node.op == "Identity":  # It hands the handle on, and may be a control input.
            become(node, "NoOp", [])
            continue
        if node.op not in _ACCESSES:
            raise _too_intricate(node, place)
        inputs = [*node.input[1:]] if node.op == "AssignVariableOp" else [latest[variable], *node.input[1:]]
        if is_write(node):
            latest[variable] = node.name
        become(node, _ACCESSES[node.op], inputs, node.attr["dtype"].type)
    return latest


def _too_intricate(node: Any, place: str) -> QonnxError:
    return QonnxError(
        f'{place}: "{node.name}" works on a part of a variable that holds state, or on one inside a loop or a branch.'
        " Read the variable once, compute its whole next value, and assign that."
    )
