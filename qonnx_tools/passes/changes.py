"""Noticing what a pass did to a model, whatever it logged."""

import hashlib

import numpy as np
import onnx_graphsurgeon as gs

from qonnx_tools.graph import Model, Value
from qonnx_tools.graph.nodes import subgraphs, walk


def all_graphs(model: Model) -> list[gs.Graph]:
    """The model's own, and then the bodies of its nodes at any depth."""
    return [model.graph, *(body for node in walk(model.graph) for body in subgraphs(node))]


def all_values(model: Model) -> list[Value]:
    """Each once, starting with the model's inputs and outputs. Tensors in attributes are not values."""
    found: list[Value] = []
    for graph in all_graphs(model):
        found += graph.inputs
        found += graph.outputs
        for node in graph.nodes:
            found += node.inputs
            found += node.outputs
    return list({id(value): value for value in found if value.name}.values())


def unshare_constants(model: Model) -> None:
    """Gives each constant a writable array of its own, so that editing it in place changes no copy of the model."""
    for value in all_values(model):
        if isinstance(value, gs.Constant):
            value.values = np.array(value.values)


def strict_fingerprint(model: Model) -> bytes:
    """A digest that any edit changes. That of saved statistics overlooks whatever exporting the model may change."""
    lines = [_described(value) for value in all_values(model)]
    for graph in all_graphs(model):
        lines.append(f"{_names(graph.inputs)} {_names(graph.outputs)}")
        for node in graph.nodes:
            attributes = {key: _described(item) for key, item in node.attrs.items()}
            lines.append(
                f"{node.name} {node.domain} {node.op} {attributes} {_names(node.inputs)} {_names(node.outputs)}"
            )
    return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).digest()


def _names(values: list[Value]) -> list[str]:
    return [value.name for value in values]


def _described(item: object) -> str:
    if isinstance(item, gs.Constant):
        return f"{item.name} {_described(np.asarray(item.values))}"
    if isinstance(item, gs.Variable):
        # Printing a numpy type takes longer than all the rest.
        return f"{item.name} {hash(item.dtype)} {item.shape}"
    if isinstance(item, np.ndarray):
        return f"{hash(item.dtype)} {item.shape} {hashlib.sha256(item.tobytes()).hexdigest()}"
    if isinstance(item, gs.Graph):
        return "a body"
    return repr(item)
