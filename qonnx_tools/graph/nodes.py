"""Questions about single nodes and values."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

Node: TypeAlias = gs.Node
Value: TypeAlias = gs.Tensor

ORIGIN_KEY = "qonnx_tools.origin"
"""Metadata of a node that is part of a newer operator or of an exported layer: how messages name that."""


class GraphNode(gs.Node):  # type: ignore[misc]
    """graphsurgeon unlinks nodes by an equality that compares their contents, which is slow and may pick a twin."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


class UnsupportedError(QonnxError):
    """Nodes that cannot be converted, or their names. A run puts the way out for its own model after the cause."""

    def __init__(self, cause: str, nodes: Sequence[Node | str]) -> None:
        super().__init__(f"{cause} Cut that part off with `start:` or `outputs:`, or see docs/extending.md.")
        self.cause = cause
        self.nodes = nodes


class RecurrentInput(IntEnum):
    """The inputs of an RNN, GRU or LSTM. Only an LSTM has the last two."""

    SEQUENCE = 0
    WEIGHTS = 1
    RECURRENT_WEIGHTS = 2
    BIAS = 3
    LENGTHS = 4
    INITIAL_HIDDEN = 5
    INITIAL_CELL = 6
    PEEPHOLES = 7


def constant_of(value: Value | None) -> Array | None:
    """The array behind a constant. It may be shared: never change it in place."""
    return np.asarray(value.values) if isinstance(value, gs.Constant) else None


def input_at(node: Node, index: int) -> Value | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def producer(value: Value) -> Node | None:
    return value.inputs[0] if value.inputs else None


def producers(values: Iterable[Value]) -> list[Node]:
    """The nodes that compute the values, in order. Inputs and constants have none."""
    return [value.inputs[0] for value in values if value.inputs]


def readers(value: Value) -> list[Node]:
    """Each node that reads the value, once. Nodes inside the bodies of loops count."""
    return list({id(node): node for node in value.outputs}.values())


def has_shape(value: Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) and size >= 0 for size in value.shape)


def has_open_sizes(node: Node) -> bool:
    """Whether the shapes of its values are only an example of those that they may have."""
    graph = getattr(node, "owner", None)
    # graphsurgeon logs an error for each attribute that a graph lacks.
    return graph is not None and bool(vars(graph).get("has_open_sizes"))


def shape_of(value: Value) -> tuple[int, ...]:
    if not has_shape(value):
        nodes = _where_shape_is_lost(value)
        place = "".join(f"{describe(node)}: " for node in nodes)
        raise UnsupportedError(f'{place}the shape of "{value.name}" depends on the data.', nodes)
    return tuple(value.shape)


def _where_shape_is_lost(value: Value) -> list[Node]:
    node = producer(value)
    while node:
        earlier = producers(each for each in present(node.inputs) if not has_shape(each))
        lost_before = next((each for each in earlier if not is_op(each, "SequenceEmpty")), None)
        if lost_before is None:
            break
        node = lost_before
    return [node] if node else []


def epsilon_of(node: Node) -> float:
    """What a normalization adds to the variance. All of ONNX's have the same default."""
    return float(node.attrs.get("epsilon", 1e-5))


def describe(node: Node) -> str:
    """How messages name a node."""
    notes = getattr(node, "notes", None)
    origins = [f" in {entry.value}" for entry in notes.metadata_props if entry.key == ORIGIN_KEY] if notes else []
    return f'{node.op} "{node.name}"{"".join(origins)}'


def item_name(sequence: str, index: int) -> str:
    """That of the output which stands for one tensor of a sequence."""
    return f"{sequence}[{index}]"


def subgraphs(node: Node) -> list[gs.Graph]:
    return [attribute for attribute in node.attrs.values() if isinstance(attribute, gs.Graph)]


def walk(graph: gs.Graph) -> Iterator[Node]:
    """Every node, those inside bodies too."""
    for node in graph.nodes:
        yield node
        for body in subgraphs(node):
            yield from walk(body)


def dependencies(node: Node) -> list[Value]:
    """What a node reads: its inputs, and whatever its bodies read or return."""
    found = present(node.inputs)
    for body in subgraphs(node):
        for inner in body.nodes:
            found += dependencies(inner)
        found += body.outputs
    return found


def is_op(node: Node | None, *ops: str) -> bool:
    return node is not None and node.op in ops and not node.domain


def is_recurrent(node: Node | None) -> bool:
    """Whether it is one of ONNX's three recurrent layers, which share their inputs and attributes."""
    return is_op(node, "GRU", "LSTM", "RNN")


def position_of(value: Value, values: Iterable[Value]) -> int:
    """Like `list.index`, by identity."""
    return [other is value for other in values].index(True)


def present(values: Iterable[Value]) -> list[Value]:
    """Without the optional inputs or outputs that are left out."""
    return [value for value in values if not value.is_empty()]
