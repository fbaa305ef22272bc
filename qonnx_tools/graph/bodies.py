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
        graphs = [body]
        own: list[Value] = []
        read: list[Value] = []
        for inner in nodes:
            graphs += subgraphs(inner)
            own += inner.outputs
            read += present(inner.inputs)
        for graph in graphs:
            own += graph.inputs
            read += graph.outputs
        own_ids = set(map(id, own))
        found |= {id(value): value for value in read if id(value) not in own_ids}
    return list(found.values())


def without_identities(value: Value) -> Value:
    while (source := producer(value)) and source.op == "Identity":
        value = source.inputs[0]
    return value
