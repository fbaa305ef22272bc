"""Operators that only rearrange axes, in one form that can be composed and inverted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, has_shape, input_at, present, producer, shape_of
from qonnx_tools.graph.nodes import has_open_sizes
from qonnx_tools.ops import traits
from qonnx_tools.ops.description import Motion

MAX_DISTANCE = 16
"""How many nodes a rule looks back or ahead. It keeps each sweep linear in the size of the graph."""


@dataclass(frozen=True)
class AxisMap:
    """For each axis of the result, the source's axis that it is, or None for a new one of size 1.

    Axes of the source that do not appear have size 1.
    """

    sources: tuple[int | None, ...]
    source_rank: int

    @classmethod
    def of(cls, node: Node | None) -> Self | None:
        if node is None or not traits.moves(node, Motion.TRANSPOSE, Motion.RESHAPE):
            return None
        if not (has_shape(node.inputs[0]) and has_shape(node.outputs[0])):
            return None
        before = shape_of(node.inputs[0])
        after = shape_of(node.outputs[0])
        if node.op == "Transpose":
            return cls(tuple(node.attrs.get("perm", reversed(range(len(before))))), len(before))
        axes = constant_of(input_at(node, 1))
        if node.op == "Squeeze" and axes is not None and axes.size:
            return cls(tuple(axis for axis in range(len(before)) if axis not in axes % len(before)), len(before))
        if node.op == "Unsqueeze" and axes is not None:
            kept: list[int | None] = list(range(len(before)))
            for axis in sorted(axes % len(after)):
                kept.insert(axis, None)
            return cls(tuple(kept), len(before))
        sources = None if has_open_sizes(node) else _match_sizes(before, after)
        return None if sources is None else cls(sources, len(before))

    def then(self, other: Self) -> Self:
        return type(self)(
            tuple(None if axis is None else self.sources[axis] for axis in other.sources), self.source_rank
        )

    def inverse(self) -> Self:
        places = {source: axis for axis, source in enumerate(self.sources)}
        return type(self)(tuple(places.get(axis) for axis in range(self.source_rank)), len(self.sources))

    @property
    def kept(self) -> list[int]:
        return [axis for axis in self.sources if axis is not None]

    @property
    def reorders(self) -> bool:
        return self.kept != sorted(self.kept)

    @property
    def node_count(self) -> int:
        """How many nodes `build` needs at most."""
        reshapes = len(self.sources) != self.source_rank or None in self.sources
        return int(self.reorders) + int(reshapes)

    def shape(self, source: Sequence[int]) -> tuple[int, ...]:
        return tuple(1 if axis is None else source[axis] for axis in self.sources)

    def apply(self, array: Array) -> Array:
        """For an array that broadcasts against the source."""
        array = array.reshape((1,) * (self.source_rank - array.ndim) + array.shape)
        return array.transpose(self._permutation()).reshape(self.shape(array.shape))

    def move_widths(self, widths: Array) -> Array:
        """From padding of the source's axes to that of the result's."""
        return np.stack([np.zeros(2, np.int64) if axis is None else widths[:, axis] for axis in self.sources], axis=1)

    def build(self, model: Model, value: Value, hint: str) -> Value:
        if model.has_open_sizes:
            for op, axes in self._steps():
                if op == "Transpose":
                    value = model.add(op, [value], hint, perm=axes)
                else:
                    value = model.add(op, [value, model.integers(axes, f"{hint}_axes")], hint)
            return value
        shape = self.shape(shape_of(value))
        if self.reorders:
            value = model.add("Transpose", [value], hint, perm=self._permutation())
        return model.reshape(value, shape, hint)

    def cost(self, model: Model) -> int:
        """How many nodes `build` needs at most in this model."""
        return len(self._steps()) if model.has_open_sizes else self.node_count

    def _steps(self) -> list[tuple[str, list[int]]]:
        """The map in operators that name no size, each with its axes."""
        dropped = [axis for axis in range(self.source_rank) if axis not in self.sources]
        new = [axis for axis, source in enumerate(self.sources) if source is None]
        steps = []
        if self.reorders or (dropped and new):
            order = self._permutation()
            if order != sorted(order):
                steps.append(("Transpose", order))
            new = new[len(dropped) :]
            dropped = list(range(len(self.sources), self.source_rank))
        return steps + [(op, axes) for op, axes in (("Squeeze", dropped), ("Unsqueeze", new)) if axes]

    def _permutation(self) -> list[int]:
        """Axes that go take the places of new ones where there are any, which often saves the Reshape."""
        dropped = [axis for axis in range(self.source_rank) if axis not in self.sources]
        order = [dropped.pop(0) if axis is None and dropped else axis for axis in self.sources]
        return [axis for axis in order if axis is not None] + dropped


def _match_sizes(before: Sequence[int], after: Sequence[int]) -> tuple[int | None, ...] | None:
    """The axes of a Reshape that only adds and drops axes of size 1.

    The first axis must stay: `[T, C]` to `[1, T, C]` splits a batch off rather than adding an axis.
    """
    if not before or not after or before[0] != after[0]:
        return None
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    sources: list[int | None] = []
    axis = 0
    for size in after:
        while size != 1 and before[axis] == 1:
            axis += 1
        if axis < len(before) and before[axis] == size:
            sources.append(axis)
            axis += 1
        else:
            sources.append(None)
    return tuple(sources)


class Trace(NamedTuple):
    source: Value
    axes: AxisMap
    node_count: int


def trace(value: Value) -> Trace:
    """The value that this one only rearranges, how, and in how many nodes."""
    rank = len(shape_of(value))
    found = Trace(value, AxisMap(tuple(range(rank)), rank), 0)
    while found.node_count < MAX_DISTANCE:
        node = producer(found.source)
        step = AxisMap.of(node)
        if node is None or step is None:
            break
        found = Trace(node.inputs[0], step.then(found.axes), found.node_count + 1)
    return found


def has_constant_settings(node: Node) -> bool:
    """Whether every input but the first is a constant, or is left out."""
    return all(constant_of(value) is not None for value in present(node.inputs[1:]))


def is_rearrangement(node: Node | None) -> bool:
    """Whether the node's results hold elements of its first input and nothing else."""
    return traits.moves(node, Motion.COPY, Motion.RESHAPE, Motion.TRANSPOSE, Motion.CUT)
