"""Building the bodies of loops and branches."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx_graphsurgeon as gs

from qonnx_tools.graph.model import Model
from qonnx_tools.graph.nodes import Node, Value, present, producer, subgraphs, walk
from qonnx_tools.graph.shapes import Inference


def new_body(model: Model, name: str) -> Model:
    """An empty graph that shares the model's names, and may read its values."""
    body = copy.copy(model)
    body.graph = gs.Graph(name=name)
    return body


def end_body(body: Model, results: Sequence[Value]) -> gs.Graph:
    """Each output gets a node of its own, as runtimes refuse outer values and repeated ones."""
    body.graph.outputs = [body.add("Identity", [value], f"{body.graph.name}_result") for value in results]
    return body.graph


def copy_node(scope: Model, node: Node, inputs: Sequence[Value], **changes: Any) -> list[Value]:
    """Appends a node of the same name and kind with other inputs, and returns its outputs. The old node must go."""
    given = [value if value.name else None for value in inputs]
    attributes = {**node.attrs, **changes}
    outputs = [scope.variable(value.name) if value.name else gs.Variable.empty() for value in node.outputs]
    twin = scope.add_node(node.op, given, outputs, node.name, **attributes)
    twin.name = node.name
    twin.domain = node.domain
    Inference().visit(twin)
    return outputs


def captured(node: Node) -> list[Value]:
    """What the bodies of a node read from the graph round it."""
    found: dict[int, Value] = {}
    for body in subgraphs(node):
        nodes = list(walk(body))
        graphs = [body, *(inner for each in nodes for inner in subgraphs(each))]
        own = {id(x) for graph in graphs for x in graph.inputs} | {id(x) for each in nodes for x in each.outputs}
        read = [*(x for each in nodes for x in present(each.inputs)), *(x for graph in graphs for x in graph.outputs)]
        found |= {id(value): value for value in read if id(value) not in own}
    return list(found.values())


def without_identities(value: Value) -> Value:
    while (source := producer(value)) and source.op == "Identity":
        value = source.inputs[0]
    return value
