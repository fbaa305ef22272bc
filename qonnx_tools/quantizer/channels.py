"""Following the output channels of linear layers through the graph, to the linear layers that read them.

Each value of each tensor gets a label. Multiplying all values of one label by a positive factor changes nothing but
those values, once the layers that make and read them are adjusted. Label 0 marks the values that must stay as they are.
Arrays of labels have size 1 along each axis on which they do not vary.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from qonnx_tools.calibrate.network import Network, is_activation, only_clamps
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, Value, shape_of
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.ops.gradients import trace_movement
from qonnx_tools.ops.lowering import compress
from qonnx_tools.ops.operator import activations
from qonnx_tools.partition import connected_components


@dataclass(frozen=True)
class Rescaling:
    """`old = scale * new + offset`, in arrays that broadcast against the tensor."""

    scale: Array
    offset: Array


def moved(layer: Layer, given: list[Array], fill: float) -> list[Array]:
    """Where a movement takes figures that belong to the values of its inputs. Constants get `fill`."""
    spread = [np.broadcast_to(array, shape_of(value)).ravel() for array, value in zip(given, layer.inputs, strict=True)]
    flat = np.concatenate([*spread, np.array([fill], given[0].dtype)])
    return [compress(flat[trace]) for trace in trace_movement(layer.head)]


def is_adjustable(layer: Layer) -> bool:
    return layer.role is Role.LINEAR and layer.weights.is_canonical


def is_fixed_movement(layer: Layer) -> bool:
    """Whether it moves values, and is no pool or reduction, which picks them by their size."""
    return layer.role is Role.MOVE and not traits.reduces(layer.head) and traits.sliding_window(layer.head) is None


class Channels:
    """`entries` are the inputs that may be rescaled too, in float before the first quantizer.

    `free_outputs` are the outputs that may, in float after the last.
    """

    def __init__(self, network: Network, entries: Iterable[Value] = (), free_outputs: Collection[str] = ()) -> None:
        self.network = network
        outputs = zip(network.model.outputs, network.outputs, strict=True)
        self.fixed_outputs = [quantized for output, quantized in outputs if output.name not in free_outputs]
        self.labels: dict[str, Array] = {}
        self.count = 1
        self._joined: list[Array] = []
        self.labels.update((value.name, self._fresh(shape_of(value))) for value in entries)
        for layer in network.layers:
            if layer.role is not Role.PRELUDE:
                self._follow(layer)
        for value in self.fixed_outputs:
            self._pin(value)
        pairs = np.concatenate([np.zeros((2, 0), int), *self._joined], axis=1)
        roots = connected_components(self.count, pairs)
        kept, numbers = np.unique(roots, return_inverse=True)
        self.count = len(kept)
        self.labels = {name: compress(numbers[labels]) for name, labels in self.labels.items()}

    def of(self, value: Value) -> Array:
        return self.labels.get(value.name, np.zeros([1] * len(shape_of(value)), int))

    def _fresh(self, shape: tuple[int, ...]) -> Array:
        labels = np.arange(self.count, self.count + np.prod(shape, dtype=int)).reshape(shape)
        self.count += labels.size
        return labels

    def _join(self, first: Array, second: Array) -> Array:
        pair = np.stack(np.broadcast_arrays(first, second))
        self._joined.append(pair.reshape(2, -1))
        return compress(pair[0])

    def _pin(self, value: Value) -> None:
        """Gives all its values label 0."""
        if value.name in self.labels:
            self._join(self.labels[value.name], np.zeros(1, int))

    def _follow(self, layer: Layer) -> None:
        made: list[Array] | None
        if is_adjustable(layer):
            read = self.of(layer.inputs[0])
            # Weights can undo one factor for each input channel, and none for each position.
            self._join(read, _first_along(read, set(range(read.ndim)) - {1}))
            made = [self._fresh((1, shape_of(layer.outputs[0])[1], *[1] * (read.ndim - 2)))]
        elif not any(value.name in self.labels for value in layer.inputs):
            return
        else:
            made = self._passed_on(layer)
        if made is None:
            for value in layer.inputs:
                self._pin(value)
            return
        self.labels.update((value.name, labels) for value, labels in zip(layer.outputs, made, strict=True))
        if layer.role is not Role.TABLE and not _ends_homogeneous(layer):
            self._pin(layer.outputs[0])

    def _passed_on(self, layer: Layer) -> list[Array] | None:
        """The labels of the outputs, if scaling the inputs scales them alike."""
        node = layer.head
        given = [self.of(value) for value in layer.inputs]
        if not all(map(is_activation, (*layer.inputs, *layer.outputs))):
            return None
        if layer.role is Role.TABLE:
            same_shape = shape_of(layer.inputs[0]) == shape_of(layer.outputs[0])
            return given if same_shape and _is_homogeneous(layer) else None
        if is_fixed_movement(layer):
            return given if _keeps_labels(node, given[0]) else moved(layer, given, 0)
        if layer.role not in (Role.MOVE, Role.COMPUTE) or len(layer.outputs) > 1:
            return None
        if traits.broadcast_inputs(node) and any(array.ndim != len(shape_of(layer.outputs[0])) for array in given):
            return None
        carriers = self._carriers(node)
        if not carriers:
            return None
        made = []
        for index, value in enumerate(node.inputs):
            if index not in carriers:
                self._pin(value)
                continue
            labels = self.of(value)
            self._join(labels, _first_along(labels, _mixed_axes(node, index)))
            made.append(carried(node, index, labels))
        return [reduce(self._join, made)]

    def _carriers(self, node: Node) -> set[int]:
        """The inputs that take a factor through to the result: all tensors together, or else one of them."""
        tensors = activations(node)
        # Of a product, either factor may carry the labels. A gate has none, or is the smaller.
        by_promise = sorted(tensors, key=lambda value: (value.name not in self.labels, -math.prod(shape_of(value))))
        for choice in (tensors, *([value] for value in by_promise)):
            names = {value.name for value in choice}
            inputs = {index for index, value in enumerate(node.inputs) if value.name in names}
            if traits.commutes_with_scale(node, inputs, positive=True):
                return inputs
        return set()


def carried(node: Node, index: int, figures: Array) -> Array:
    """The figures of a node's result, from those of an input that do not vary along the axes which it mixes."""
    targets = [traits.map_axis(node, index, axis) for axis in range(figures.ndim)]
    kept = [target for target in targets if target is not None]
    first = np.asarray(figures[tuple(0 if target is None else slice(None) for target in targets)])
    others = [axis for axis in range(len(shape_of(node.outputs[0]))) if axis not in kept]
    return np.expand_dims(first.transpose(np.argsort(kept).tolist()), others)


def _mixed_axes(node: Node, index: int) -> set[int]:
    return {axis for axis in range(len(shape_of(node.inputs[index]))) if traits.map_axis(node, index, axis) is None}


def _keeps_labels(node: Node, labels: Array) -> bool:
    """Whether a movement changes only axes along which the labels do not vary. The zeros of a Pad fit any label."""
    if len(activations(node)) > 1 or not traits.commutes_with_scale(node, {0}, positive=True):
        return False
    if len(node.outputs) > 1 or labels.ndim != len(shape_of(node.outputs[0])):
        return False
    return all(size == 1 or traits.map_axis(node, 0, axis) == axis for axis, size in enumerate(labels.shape))


def _first_along(array: Array, axes: set[int]) -> Array:
    return array[tuple(slice(1 if axis in axes else None) for axis in range(array.ndim))]


def _ends_homogeneous(layer: Layer) -> bool:
    """Whether what follows the layer's operator commutes with scaling. A Relu does, and a Relu6 does not."""
    return only_clamps(layer) and all(limit == 0 or np.isinf(limit) for limit in layer.clamp)


def _is_homogeneous(table: Layer) -> bool:
    sizes = np.exp2(np.arange(-20, 21, dtype=np.float32))
    points = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        slopes = (np.asarray(table.function(points)) / points).reshape(2, -1)
        fill = np.asarray(table.function(np.full(1, np.nan, np.float32)))
    if table.is_float_only and np.nan_to_num(fill).any():  # What stands in for a NaN would not be scaled.
        return False
    return bool(np.allclose(slopes, slopes[:, :1], rtol=1e-5, atol=0))
