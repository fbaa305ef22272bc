"""Giving a model that was rewritten at a batch of one its dynamic batch back.

Shapes are inferred once more for a larger batch. The axis of a value that grew holds the batch, and each constant that
has the batch as 1 is rewritten on the way. A run on two samples has the last word.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.interface import Interface
from qonnx_tools.graph.nodes import (
    Node,
    RecurrentInput,
    Value,
    constant_of,
    has_shape,
    input_at,
    is_op,
    is_recurrent,
    present,
    readers,
    subgraphs,
    walk,
)
from qonnx_tools.graph.runtime import Session, noise_for
from qonnx_tools.graph.schemas import set_type, type_of
from qonnx_tools.graph.shapes import Inference

MixesAxis = Callable[[Node, int], bool]
"""Whether a node is known to mix the positions along an axis of its first input. Shapes do not always show that."""

_TRIAL_BATCH = 3
"""The batch that shapes are inferred for."""
_FLOAT_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.05
"""Another order of summation may move a quantized value by a step; mixing samples up moves all of them."""


_RECURRENT_BATCH_AXES: dict[int, int] = {
    RecurrentInput.LENGTHS: 0,
    RecurrentInput.INITIAL_HIDDEN: 1,
    RecurrentInput.INITIAL_CELL: 1,
}


class _BatchAxis(NamedTuple):
    """Where a value holds the batch."""

    axis: int
    inner: int
    """The axis may merge the batch with other sizes. This is the product of those that vary faster."""


class _SamplesMixedError(Exception):
    """The graph does not keep samples apart."""


def restore_batch(model: Editor, interface: Interface, mixes_axis: MixesAxis | None) -> bool:
    """Rewrites the model for any batch. If that fails, the result is False and the model must be thrown away."""
    input_names = [value.name for value in model.inputs]
    axes = {name: interface.batch_axes[name] for name in input_names if name in interface.batch_axes}
    values = model.inputs
    for node in walk(model.graph):
        values += _defined_by(node)
    if not axes or not all(map(has_shape, values)):
        return False

    # Two samples, which agree in the inputs that have no batch.
    first = noise_for(model.inputs, seed=0)
    other = noise_for(model.inputs, seed=1)
    second = first | {name: other[name] for name in axes}
    both = first | {name: np.concatenate([first[name], second[name]], axis) for name, axis in axes.items()}

    tracker = _BatchTracker(model, interface, values, axes, mixes_axis)
    try:
        tracker.visit_graph(model.graph)
        tracker.name_batch()
        session = Session(interface.write(model))
        apart = [session.run(first), session.run(second)]
        together = session.run(both)
    except (_SamplesMixedError, QonnxError):
        return False
    for value in model.outputs:
        place = tracker.batch_axes.get(id(value))
        parts = [result[value.name] for result in apart]
        wanted = np.concatenate(parts, place.axis) if place else parts[0]
        if not is_close(together[value.name], wanted, model.is_quantized):
            return False
    return True


def is_close(got: Array, wanted: Array, is_quantized: bool) -> bool:
    if got.shape != wanted.shape or wanted.dtype.hasobject:
        return np.array_equal(got, wanted)
    tolerance = _QUANTIZED_TOLERANCE if is_quantized else _FLOAT_TOLERANCE
    finite = np.nan_to_num(wanted).astype(np.float64).ravel()
    error = np.linalg.norm(np.nan_to_num(got).ravel() - finite)
    return not error > tolerance * np.linalg.norm(finite)


def _defined_by(node: Node) -> list[Value]:
    return [*present(node.outputs), *(value for body in subgraphs(node) for value in body.inputs)]


class _BatchTracker(Inference):
    """Infers shapes for the trial batch, follows the batch from value to value, and adapts each node that it meets."""

    def __init__(
        self,
        model: Editor,
        interface: Interface,
        values: list[Value],
        axes: dict[str, int],
        mixes_axis: MixesAxis | None,
    ) -> None:
        super().__init__()
        self.interface = interface
        self.values = values
        self.mixes_axis = mixes_axis
        self.single_shapes = {id(value): tuple(value.shape) for value in values}
        """Each value's shape at a batch of one."""
        self.batch_axes: dict[int, _BatchAxis] = {}
        self.scopes = {id(node): scope for scope, node in model.walk()}
        batched = [value for value in model.inputs if value.name in axes]
        for value in batched:
            value.shape[axes[value.name]] = _TRIAL_BATCH
            self.batch_axes[id(value)] = _BatchAxis(axes[value.name], 1)
        self.first_input = batched[0]
        axis = axes[self.first_input.name]
        self.batch_size = model.variable("batch", [1], np.dtype(np.int64))
        model.add_node("Shape", [self.first_input], [self.batch_size], "batch", start=axis, end=axis + 1)

    def visit_graph(self, graph: gs.Graph) -> None:
        for value in graph.inputs:
            self._locate(value, None)
        for node in list(graph.nodes):
            if id(node) not in self.scopes:  # One that was added here.
                continue
            batched = [value for value in node.inputs if id(value) in self.batch_axes]
            if not batched and not subgraphs(node):
                continue
            self._adapt(self.scopes[id(node)], node, batched)
            self.visit(node)
            for value in present(node.outputs):
                self._locate(value, batched[0] if batched else None, required=not subgraphs(node))
            if batched and batched[0] is node.inputs[0] and self._mixes_samples(node):
                raise _SamplesMixedError

    def name_batch(self) -> None:
        """Replaces the trial batch in every shape: by the batch's name, or by no size where it is merged with more."""
        axis = self.batch_axes[id(self.first_input)].axis
        declared = self.interface.shape(self.first_input.name)[axis]
        label = declared if isinstance(declared, str) and declared != "?" else "batch"
        for value in self.values:
            if place := self.batch_axes.get(id(value)):
                value.shape[place.axis] = label if self.single_shapes[id(value)][place.axis] == 1 else None

    def _locate(self, value: Value, source: Value | None, required: bool = False) -> None:
        """Records the axis that has grown with the batch. `source` is a batched value that this one is made from."""
        single = self.single_shapes[id(value)]
        if not has_shape(value) or len(value.shape) != len(single):
            raise _SamplesMixedError
        grown = [axis for axis, size in enumerate(single) if size != value.shape[axis]]
        if not grown and not required:
            return
        if len(grown) != 1:
            raise _SamplesMixedError
        (axis,) = grown
        if value.shape[axis] != _TRIAL_BATCH * single[axis]:
            raise _SamplesMixedError
        inner = single[axis]
        if source is not None:
            earlier = self.batch_axes[id(source)]
            if self.single_shapes[id(source)][earlier.axis] == single[axis]:  # It is still merged in the same way.
                inner = earlier.inner
        self.batch_axes.setdefault(id(value), _BatchAxis(axis, inner))

    def _mixes_samples(self, node: Node) -> bool:
        # A Split may undo a Concat along the batch, and the sizes of a Resize are no longer constant.
        if self.mixes_axis is None or is_op(node, "Concat", "Resize"):
            return False
        return self.mixes_axis(node, self.batch_axes[id(node.inputs[0])].axis)

    def _adapt(self, model: Editor, node: Node, batched: list[Value]) -> None:
        """Rewrites the constants in which a node has the batch as 1."""
        place = self.batch_axes.get(id(node.inputs[0])) if node.inputs else None
        if place and self._reshapes_batch(node, place):
            self._reshape(model, node, place)
        elif place and is_op(node, "Slice"):
            self._slice_to_the_end(model, node, place)
        elif place and is_op(node, "Resize"):
            self._resize(model, node, place)
        elif is_op(node, "Concat"):
            axis = self.batch_axes[id(batched[0])].axis
            self._repeat(model, node, dict.fromkeys(range(len(node.inputs)), axis))
        elif is_recurrent(node):
            self._repeat(model, node, _RECURRENT_BATCH_AXES)
        elif is_op(node, "ReverseSequence"):
            self._repeat(model, node, {1: 0})  # The lengths.
        elif is_op(node, "Loop"):
            self._repeat_states(model, node, range(2, len(node.inputs)))
        elif is_op(node, "Scan"):
            self._repeat_states(model, node, range(len(node.inputs) - node.attrs["num_scan_inputs"]))

    def _resize(self, model: Editor, node: Node, place: _BatchAxis) -> None:
        sizes = constant_of(input_at(node, 3))
        if sizes is None:
            return
        axes = [axis % len(node.inputs[0].shape) for axis in node.attrs.get("axes", range(len(sizes)))]
        if place.axis in axes:
            node.inputs[3] = self._sizes(model, sizes.tolist(), axes.index(place.axis))

    def _repeat_states(self, model: Editor, node: Node, states: range) -> None:
        axes = {}
        for index in states:
            state = node.inputs[index]
            is_counter = state.dtype in (np.int32, np.int64, bool)
            if not is_counter and 1 in state.shape:
                axes[index] = list(state.shape).index(1)
        self._repeat(model, node, axes)

    def _reshapes_batch(self, node: Node, place: _BatchAxis) -> bool:
        if is_op(node, "Squeeze"):
            axes = constant_of(input_at(node, 1))
            return axes is None or place.axis in axes % len(node.inputs[0].shape)
        if is_op(node, "Flatten"):
            return bool(place.axis != 0 or node.attrs.get("axis", 1) != 1)
        return is_op(node, "Reshape")

    def _reshape(self, model: Editor, node: Node, place: _BatchAxis) -> None:
        """The batch keeps its stride in memory, which leaves a choice only where it falls between two axes."""
        result = node.outputs[0]
        stride = place.inner * math.prod(self.single_shapes[id(node.inputs[0])][place.axis + 1 :])
        shape = self.single_shapes[id(result)]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

        def can_hold_batch(axis: int) -> bool:
            if strides[axis] == 0 or stride % strides[axis] != 0:
                return False
            inner = stride // strides[axis]
            return bool(shape[axis] % inner == 0)

        options = list(filter(can_hold_batch, range(len(shape))))
        if not options:
            raise _SamplesMixedError
        wanted = self._wanted_axis(result)
        # Failing the wanted axis, one that the batch would have to itself.
        axis = min(options, key=lambda axis: (axis != wanted, shape[axis] != 1))
        self.batch_axes[id(result)] = _BatchAxis(axis, stride // strides[axis])
        open_shape = list(shape)
        open_shape[axis] = -1
        sizes = model.integers(open_shape, f"{node.name}_sizes")
        if node.op != "Reshape" or 0 in shape:
            node.attrs = {}
        node.op = "Reshape"
        node.inputs = [node.inputs[0], sizes]

    def _wanted_axis(self, value: Value) -> int | None:
        """Where the batch most likely belongs in the result of a Reshape."""
        end = value
        found = readers(end)
        while len(found) == 1 and is_op(found[0], "QuantizeLinear", "DequantizeLinear"):
            end = found[0].outputs[0]
            found = readers(end)
        if any(map(is_recurrent, found)):
            return 1
        if any(is_op(reader, "Gemm") for reader in found):
            return 0
        declared = self.interface.shape(end.name)
        if dynamic := [axis for axis, size in enumerate(declared) if not isinstance(size, int)]:
            return dynamic[0]
        source = value.inputs[0]
        sizes = constant_of(source.inputs[-1]) if is_op(source, "Reshape") else None
        if sizes is None:
            return None
        for axis in np.flatnonzero(sizes == -1):
            if self.single_shapes[id(value)][axis] == 1:
                return int(axis)
        return None

    def _slice_to_the_end(self, model: Editor, node: Node, place: _BatchAxis) -> None:
        ends = constant_of(node.inputs[2])
        if ends is None:
            raise _SamplesMixedError
        axes = np.arange(len(ends)) if input_at(node, 3) is None else constant_of(node.inputs[3])
        if axes is None:
            raise _SamplesMixedError
        shape = self.single_shapes[id(node.inputs[0])]
        takes_whole_batch = (axes % len(shape) == place.axis) & (ends >= shape[place.axis])
        if takes_whole_batch.any():
            open_ends = np.where(takes_whole_batch, np.iinfo(ends.dtype).max, ends).astype(ends.dtype)
            node.inputs[2] = model.constant(open_ends, f"{node.name}_ends")

    def _repeat(self, model: Editor, node: Node, axes: dict[int, int]) -> None:
        """Repeats for each sample the inputs that are the same for all, such as an initial state.

        `axes` gives the batch axis of each input that must have one.
        """
        for index, axis in axes.items():
            value = input_at(node, index)
            if value is None or id(value) in self.batch_axes:
                continue
            shape = tuple(value.shape)
            if shape[axis] != 1:
                raise _SamplesMixedError
            repeated = model.variable(f"{value.name}_batch")
            repeats = self._sizes(model, [1] * len(shape), axis)
            model.add_node("Expand", [value, repeats], [repeated], f"{node.name}_batch")
            set_type(repeated, type_of(value))
            repeated.shape[axis] = _TRIAL_BATCH
            self.single_shapes[id(repeated)] = shape
            self.batch_axes[id(repeated)] = _BatchAxis(axis, 1)
            self.values.append(repeated)
            node.inputs[index] = repeated

    def _sizes(self, model: Editor, sizes: list[int], axis: int) -> Value:
        """These sizes with the batch in place of one of them."""
        before = sizes[:axis]
        after = sizes[axis + 1 :]
        parts = [self.batch_size]
        if before:
            parts.insert(0, model.integers(before, "sizes"))
        if after:
            parts.append(model.integers(after, "sizes"))
        joined = model.add("Concat", parts, "batch_sizes", axis=0)
        self.known[id(joined)] = np.array([*before, _TRIAL_BATCH, *after], np.int64)
        return joined
