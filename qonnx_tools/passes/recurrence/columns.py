"""Laying the steps of an unrolled cell side by side. A column holds the same value, or node, of each step."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.graph import Model, Node, Value, constant_of, has_shape, present, producer
from qonnx_tools.graph.folding import is_pure
from qonnx_tools.graph.nodes import dependencies, producers

Column = tuple[Value, ...]
Key = tuple[str, ...]
"""The names of a column's values."""

_MOST_NODES = 256
"""No cell is larger. It ends a search that has run into a recurrence in the other direction."""


def key_of(column: Sequence[Value]) -> Key:
    return tuple(value.name for value in column)


def inputs_of(nodes: Sequence[Node]) -> list[Column]:
    return list(zip(*(node.inputs for node in nodes), strict=True))


def outputs_of(nodes: Sequence[Node]) -> list[Column]:
    return list(zip(*(node.outputs for node in nodes), strict=True))


def _is_one_value(column: Column) -> bool:
    return all(_is_same(value, column[0]) for value in column)


def _is_same(value: Value, other: Value) -> bool:
    if value is other or not (value.name or other.name):
        return True
    first = constant_of(value)
    second = constant_of(other)
    return first is not None and second is not None and np.array_equal(first, second)


def alike(nodes: Sequence[Node]) -> bool:
    """Whether the nodes do the same to inputs of the same shapes."""

    if not is_pure(nodes[0]) or any(_form(node) != _form(nodes[0]) for node in nodes):
        return False
    for column in inputs_of(nodes):
        is_constant = all(constant_of(value) is not None for value in column)
        if is_constant and not _is_one_value(column):
            return False
    return True


def _form(node: Node) -> object:
    values = [*node.inputs, *node.outputs]
    shapes = [list(value.shape) if value.shape else value.shape for value in values]
    return node.op, dict(node.attrs), shapes, [value.dtype for value in values]


def _is_made_alike(column: Column) -> bool:
    """Whether each value is the same output of a node of its own, and those nodes are alike."""
    nodes = producers(column)
    if len(set(map(id, nodes))) != len(column) or not alike(nodes):
        return False
    return key_of(column) in map(key_of, outputs_of(nodes))


class State(NamedTuple):
    """A value that each step hands to the next."""

    before: Column
    after: Column


@dataclass
class Steps:
    """What one step consists of."""

    nodes: list[tuple[Node, ...]] = field(default_factory=list)
    """In running order."""
    carried: list[State] = field(default_factory=list)
    scanned: list[Column] = field(default_factory=list)
    """The inputs that differ from step to step, and that no step makes."""

    @classmethod
    def behind(cls, roots: Sequence[Column], order: Mapping[int, int]) -> Self | None:
        """Everything that these values are computed from, as far back as the steps are alike."""
        steps = cls()
        waiting: list[tuple[int, Key, Column]] = []
        seen = set[Key]()
        # The columns that the steps make, by the names of all but their last value: those that a next step may read.
        leading: dict[Key, Column] = {}

        def expect(columns: Sequence[Column]) -> None:
            for column in columns:
                if key_of(column) not in seen and not _is_one_value(column):
                    seen.add(key_of(column))
                    position = order.get(id(producer(column[-1])), -1)
                    heapq.heappush(waiting, (-position, key_of(column), column))

        expect(roots)
        # The latest comes first, so that a state's next value is known by the time that its previous one is met.
        while waiting and len(steps.nodes) <= _MOST_NODES:
            _, key, column = heapq.heappop(waiting)
            if any(not has_shape(value) or list(value.shape) != list(column[0].shape) for value in column):
                return None
            if key[:-1] in leading and key_of(leading[key[:-1]]) == key:
                continue  # Another output of nodes that are already in.
            if key[1:] in leading:
                steps.carried.append(State(before=column, after=leading[key[1:]]))
            elif _is_made_alike(column):
                nodes = producers(column)
                steps.nodes.insert(0, tuple(nodes))
                leading.update((key_of(made)[:-1], made) for made in outputs_of(nodes))
                expect(inputs_of(nodes))
            else:
                steps.scanned.append(column)
        return steps if steps.carried and not waiting else None

    @property
    def recurrent(self) -> list[tuple[Node, ...]]:
        """The nodes that depend on the state."""
        reached = {key_of(state.before) for state in self.carried}
        found = []
        for nodes in self.nodes:
            if reached.intersection(map(key_of, inputs_of(nodes))):
                reached.update(map(key_of, outputs_of(nodes)))
                found.append(nodes)
        return found

    def is_closed(self, model: Model) -> bool:
        """Whether all that the loop would be given is known before it starts."""
        later = {value.name for nodes in self.recurrent for node in nodes for value in present(node.outputs)}
        for node in model.nodes:
            if any(value.name in later for value in dependencies(node)):
                later.update(value.name for value in present(node.outputs))
        given = [state.before[0] for state in self.carried]
        given += [value for column in self.scanned for value in column]
        given += [column[0] for nodes in self.nodes for column in inputs_of(nodes) if _is_one_value(column)]
        return not any(value.name in later for value in given)
