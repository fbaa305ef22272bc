"""Lending a model's graph to a user's pass, which may edit it with all of GraphSurgeon's API.

That API keeps none of what a `Model` promises: unique names, one producer for each value, readers that are all in the
graph, and nodes that compare by identity. So those are restored when the graph comes back.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, Node, Value, describe, present
from qonnx_tools.graph.copying import copy_graph
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.nodes import walk
from qonnx_tools.graph.writer import IR_VERSION, OPSET, element_type
from qonnx_tools.passes.changes import all_graphs, all_values


class Surgery:
    """Make one before the pass, and call `finish` after it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._old_values = all_values(model)
        self._old_nodes = list(walk(model.graph))
        # `Graph.register`, `fold_constants` and `export_onnx` go by these.
        for graph in all_graphs(model):
            graph.opset = OPSET
            graph.ir_version = IR_VERSION

    def finish(self) -> None:
        """Raises for a graph that is wired wrongly. Shapes are left for `refresh`."""
        model = self._model
        for value in all_values(model):
            if isinstance(value, gs.Constant):
                value.values = np.asarray(value.values)
        for node in walk(model.graph):
            node.attrs = {key: _plain_attribute(item) for key, item in node.attrs.items()}
            for index, value in enumerate(node.outputs):
                if isinstance(value, gs.Constant):  # As `to_constant` leaves it.
                    node.outputs[index] = gs.Variable(value.name)

        # A copy has our own kind of node, and no link to any node that the pass left outside the graph.
        twins: dict[int, Value] = {}
        edited_nodes = list(walk(model.graph))
        model.graph = copy_graph(model.graph, twins)
        node_twins = dict(zip(map(id, edited_nodes), walk(model.graph), strict=True))
        _require_one_producer(model)
        model.tidy()
        _require_computed(model)

        # In a clash, the name stays with what users and the plan already know by it.
        old_values = [twins.get(id(value)) for value in self._old_values]
        old_nodes = [node_twins.get(id(node)) for node in self._old_nodes]
        nodes = list(walk(model.graph))
        for node in nodes:
            node.name = node.name or node.op
        model.names = Names()
        _name_apart(all_values(model), [*model.inputs, *model.outputs, *old_values], model.names.fresh)
        _name_apart(nodes, old_nodes, model.names.fresh_node)


def _plain_attribute(item: Any) -> Any:
    """GraphSurgeon's exporter also takes numpy's arrays, numbers and types, and tuples."""
    if isinstance(item, np.ndarray | np.generic):
        return item.tolist()
    if isinstance(item, tuple | list):
        return [_plain_attribute(each) for each in item]
    if isinstance(item, type | np.dtype):
        return element_type(item)
    if isinstance(item, bool):
        return int(item)
    return item


def _require_one_producer(model: Model) -> None:
    for value in all_values(model):
        if len(value.inputs) > 1:
            first, second = map(describe, value.inputs[:2])
            raise QonnxError(f'both {first} and {second} compute "{value.name}". Clear the outputs of the old node.')


def _require_computed(model: Model) -> None:
    graphs = all_graphs(model)
    inputs = {id(value) for graph in graphs for value in graph.inputs}

    def is_missing(value: Value) -> bool:
        return not (value.inputs or isinstance(value, gs.Constant) or id(value) in inputs)

    remedy = "Append each new node to `graph.nodes`, and give new values names of their own before `cleanup`."
    for graph in graphs:
        for node in graph.nodes:
            for value in filter(is_missing, present(node.inputs)):
                raise QonnxError(
                    f'{describe(node)} reads "{value.name}", which no node of the graph computes. {remedy}'
                )
        for value in filter(is_missing, graph.outputs):
            raise QonnxError(f'no node of the graph computes the output "{value.name}". {remedy}')


def _name_apart(
    items: list[Node | Value], preferred: Iterable[Node | Value | None], fresh: Callable[[str], str]
) -> None:
    """Gives all but one holder of each name another. That one is the first of `preferred`, if any is."""
    remaining = {id(item): item for item in items}
    ordered = [remaining.pop(id(item)) for item in preferred if id(item) in remaining]
    ordered += remaining.values()
    holders: dict[str, Node | Value] = {}
    for item in ordered:
        holders.setdefault(item.name, item)
    # Every name that stays is taken before any new one is made.
    for name in holders:
        fresh(name)
    for item in ordered:
        if holders[item.name] is not item:
            item.name = fresh(item.name)
