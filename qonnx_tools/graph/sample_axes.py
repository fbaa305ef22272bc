"""Following the samples of a fixed batch through a model, to prove that they never meet."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.nodes import (
    Node,
    RecurrentInput,
    Value,
    constant_of,
    describe,
    has_shape,
    input_at,
    is_op,
    is_recurrent,
    present,
    shape_of,
    subgraphs,
)

MapAxis = Callable[[Node, int, int], int | None]
"""`qonnx_tools.ops.traits.map_axis`."""

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_WITHIN_FIRST_AXIS = ("DepthToSpace", "GlobalLpPool", "SpaceToDepth", "STFT")
_COMPOSED_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
_RECURRENT_AXES: dict[int, int] = {
    RecurrentInput.SEQUENCE: 1,
    RecurrentInput.LENGTHS: 0,
    RecurrentInput.INITIAL_HIDDEN: 1,
    RecurrentInput.INITIAL_CELL: 1,
}


class SampleAxis(NamedTuple):
    """Where a value holds its samples."""

    axis: int
    inner: int = 1
    """The axis may merge them with other sizes, as with the heads of attention. This many elements vary faster."""

    def take(self, array: Array, batch: int, sample: int) -> Array:
        """What the array is for that sample alone."""
        before = array.shape[: self.axis]
        after = array.shape[self.axis + 1 :]
        apart = array.reshape(*before, -1, batch, self.inner, *after)
        return np.asarray(apart.take(sample, self.axis + 1)).reshape(*before, -1, *after)


class MixedSamplesError(Exception):
    def __init__(self, node: Node) -> None:
        super().__init__(f"{describe(node)} may mix its samples, or treat them differently")


class SampleAxes:
    """Raises MixedSamplesError unless each node treats the samples alike, and each on its own."""

    def __init__(self, graph: gs.Graph, batch: int, input_axes: Mapping[str, int], map_axis: MapAxis) -> None:
        self.batch = batch
        self._map_axis = map_axis
        self._places = {id(x): SampleAxis(input_axes[x.name]) for x in graph.inputs if x.name in input_axes}
        self.repeated: list[tuple[Node, int, Array]] = []
        """The constant inputs that hold the same for each sample, such as an initial state, and what that is."""
        self._visit(graph)

    def of(self, value: Value) -> SampleAxis | None:
        return self._places.get(id(value))

    def _visit(self, graph: gs.Graph) -> None:
        for node in graph.nodes:
            if not subgraphs(node) and not any(map(self.of, node.inputs)):
                continue
            if not all(map(has_shape, present([*node.inputs, *node.outputs]))):
                raise MixedSamplesError(node)
            for value, place in zip(node.outputs, self._results(node), strict=False):
                self._record(value, place)

    def _record(self, value: Value, place: SampleAxis | None) -> None:
        if place and value.name:
            self._places[id(value)] = place

    def _results(self, node: Node) -> Sequence[SampleAxis | None]:
        if is_op(node, "Loop", "Scan"):
            return self._loop(node)
        if is_op(node, "If"):
            return self._branches(node)
        if is_op(node, *RESHAPES):
            return [self._reshaped(node)]
        given = [(index, place) for index, value in enumerate(node.inputs) if (place := self.of(value))]
        found = {(self._mapped(node, index, place.axis), place.inner) for index, place in given}
        axis, inner = found.pop() if len(found) == 1 else (None, 1)
        if axis is None or subgraphs(node):
            raise MixedSamplesError(node)
        for index, value in enumerate(node.inputs):
            if value.name and not self.of(value):
                self._match(node, index, SampleAxis(axis, inner))
        if is_recurrent(node):  # Its first result has an axis for the steps, which the final states lack.
            return [SampleAxis(2, inner), SampleAxis(1, inner), SampleAxis(1, inner)]
        return [SampleAxis(axis, inner)] * len(node.outputs)

    def _match(self, node: Node, index: int, result: SampleAxis) -> None:
        """An input without samples must be broadcast over them, or be the same for each."""
        for axis, size in enumerate(node.inputs[index].shape):
            if size > 1 and self._mapped(node, index, axis) == result.axis:
                self._require_repeated(node, index, SampleAxis(axis, result.inner))

    def _require_repeated(self, node: Node, index: int, place: SampleAxis) -> None:
        array = constant_of(node.inputs[index])
        if array is None or array.shape[place.axis] % (self.batch * place.inner):
            raise MixedSamplesError(node)
        first = place.take(array, self.batch, 0)
        if not all(np.array_equal(first, place.take(array, self.batch, other)) for other in range(1, self.batch)):
            raise MixedSamplesError(node)
        self.repeated.append((node, index, first))

    def _reshaped(self, node: Node) -> SampleAxis:
        """The samples keep their stride in memory, and must all lie within one axis."""
        if place := self.of(node.inputs[0]):
            stride = place.inner * math.prod(node.inputs[0].shape[place.axis + 1 :])
            shape = shape_of(node.outputs[0])
            for axis, size in enumerate(shape):
                inner, rest = divmod(stride, math.prod(shape[axis + 1 :]))
                if not rest and size % (inner * self.batch) == 0:
                    return SampleAxis(axis, inner)
        raise MixedSamplesError(node)

    def _mapped(self, node: Node, index: int, axis: int) -> int | None:
        if is_recurrent(node):
            return 2 if _RECURRENT_AXES.get(index) == axis else None
        if is_op(node, "Einsum"):
            return _einsum_axis(node, index, axis)
        declared = self._map_axis(node, index, axis)
        if declared is not None or index or node.domain:
            return declared
        return _undeclared_axis(node, axis)

    def _branches(self, node: Node) -> list[SampleAxis | None]:
        for body in subgraphs(node):
            self._visit(body)
        first, second = ([self.of(value) for value in body.outputs] for body in subgraphs(node))
        if first != second:
            raise MixedSamplesError(node)
        return first

    def _loop(self, node: Node) -> list[SampleAxis | None]:
        body = node.attrs["body"]
        is_scan = node.op == "Scan"
        states = range(len(node.inputs) - node.attrs["num_scan_inputs"]) if is_scan else range(2, len(node.inputs))
        carried = [self._initial(node, index) for index in states]
        for index, place in zip(states, carried, strict=True):
            self._record(body.inputs[index], place)
        for index in range(states.stop, len(node.inputs)):
            self._record(body.inputs[index], self._scanned(node, index, index - states.stop))
        self._visit(body)

        results = [self.of(value) for value in body.outputs]
        if not is_scan and results.pop(0):  # The samples would decide together when to stop.
            raise MixedSamplesError(node)
        if results[: len(carried)] != carried:
            raise MixedSamplesError(node)
        for number, place in enumerate(results[len(carried) :]):
            steps = _scan_axis(node, "scan_output_axes", number, node.outputs[len(carried) + number])
            carried.append(place and place._replace(axis=place.axis + (steps <= place.axis)))
        return carried

    def _initial(self, node: Node, index: int) -> SampleAxis | None:
        """A constant state is taken to hold the samples if it has their size. The loop's results must bear that out."""
        state = node.inputs[index]
        if constant_of(state) is None or self.batch not in state.shape:
            return self.of(state)
        place = SampleAxis(list(state.shape).index(self.batch))
        self._require_repeated(node, index, place)
        return place

    def _scanned(self, node: Node, index: int, number: int) -> SampleAxis | None:
        place = self.of(node.inputs[index])
        steps = _scan_axis(node, "scan_input_axes", number, node.inputs[index])
        if place and place.axis == steps:
            raise MixedSamplesError(node)
        return place and place._replace(axis=place.axis - (steps < place.axis))


def _scan_axis(node: Node, key: str, number: int, sequence: Value) -> int:
    axes = node.attrs.get(key)
    return int(axes[number]) % len(sequence.shape) if axes and sequence.name else 0


def _undeclared_axis(node: Node, axis: int) -> int | None:
    """For the first input of the standard operators that have no `map_axis`, as passes ask for their motion instead."""
    rank = len(node.inputs[0].shape)
    added = len(node.outputs[0].shape) - rank
    along = node.attrs.get("axis", 0) % max(rank, 1)
    if node.op == "Transpose":
        return list(node.attrs.get("perm", range(rank)[::-1])).index(axis)
    if node.op == "Gather":
        return None if axis == along else axis + added * (axis > along)
    if node.op in _COMPOSED_REDUCTIONS:
        reduced = _listed_axes(node, 1, rank)
        if reduced is None or axis in reduced:
            return None
        return axis - sum(other < axis for other in reduced) if added else axis
    if node.op == "Expand":
        return axis + added
    match node.op:
        case "Split" | "GatherElements":
            keeps = axis != along
        case "Slice":
            keeps = _slices_nothing_off(node, axis)
        case "Resize":
            keeps = node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize" and axis == 0
        case "Tile":
            keeps = True
        case "Trilu":
            keeps = axis < rank - 2
        case "DFT":
            transformed = [rank - 2] if input_at(node, 2) is None else _listed_axes(node, 2, rank)
            keeps = transformed is not None and axis not in (*transformed, rank - 1)
        case _:
            keeps = node.op in _WITHIN_FIRST_AXIS and axis == 0
    return axis if keeps and node.inputs[0].shape[axis] == node.outputs[0].shape[axis] else None


def _listed_axes(node: Node, index: int, rank: int) -> list[int] | None:
    axes = constant_of(input_at(node, index))
    return None if axes is None or not axes.size else list(axes.ravel() % rank)


def _slices_nothing_off(node: Node, axis: int) -> bool:
    """Given that the axis keeps its size: whether it also keeps its order."""
    if any(constant_of(value) is None for value in present(node.inputs[1:])):
        return False
    steps = constant_of(input_at(node, 4))
    if steps is None:
        return True
    axes = _listed_axes(node, 3, len(node.inputs[0].shape)) or range(len(steps))
    return all(step == 1 for listed, step in zip(axes, steps, strict=True) if listed == axis)


def _einsum_axis(node: Node, index: int, axis: int) -> int | None:
    given, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    labels = _labels(given.split(",")[index], node.inputs[index])
    kept = _labels(result, node.outputs[0]) if arrow else []
    return kept.index(labels[axis]) if labels.count(labels[axis]) == 1 and labels[axis] in kept else None


def _labels(term: str, value: Value) -> list[str]:
    """One for each axis. Those under an ellipsis are numbered from its end, as they broadcast."""
    before, _, after = term.partition("...")
    hidden = len(value.shape) - len(before) - len(after)
    return [*before, *map(str, range(hidden, 0, -1)), *after]
