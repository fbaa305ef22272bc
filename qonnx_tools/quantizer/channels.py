"""Following the output channels of linear layers through the graph, to the linear layers that read them.

Each value of each tensor gets a label. Multiplying all values of one label by a positive factor changes nothing but
those values, once the layers that make and read them are adjusted. Label 0 marks the values that must stay as they are.
Arrays of labels have size 1 along each axis on which they do not vary.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qonnx_tools.calibrate.gradients import REDUCTIONS, trace_movement
from qonnx_tools.calibrate.network import Network, is_activation, only_clamps
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Value, constant_of, input_at, shape_of
from qonnx_tools.ops import Layer, Role
from qonnx_tools.ops.lowering import compress
from qonnx_tools.ops.pool import reduced_axes
from qonnx_tools.partition import connected_components
from qonnx_tools.quantizer.weights import Weights

POOLS = ("MaxPool", "AveragePool")


@dataclass(frozen=True)
class Rescaling:
    """`old = scale * new + offset`, in arrays that broadcast against the tensor."""

    scale: Array
    offset: Array


def moved(network: Network, layer: Layer, given: list[Array], fill: float) -> list[Array]:
    """Where a movement takes figures that belong to the values of its inputs. Constants get `fill`."""
    spread = [np.broadcast_to(array, shape_of(value)).ravel() for array, value in zip(given, layer.inputs, strict=True)]
    flat = np.concatenate([*spread, np.array([fill], given[0].dtype)])
    return [compress(flat[trace]) for trace in trace_movement(network, layer)]


def is_adjustable(layer: Layer) -> bool:
    return layer.role is Role.LINEAR and Weights.of(layer).is_plain


def is_pool(layer: Layer) -> bool:
    return layer.head.op in (*POOLS, *REDUCTIONS) and layer.role in (Role.MOVE, Role.COMPUTE)


class Channels:
    """`entries` are the inputs that may be rescaled too, in float before the first quantizer."""

    def __init__(self, network: Network, entries: Iterable[Value] = ()) -> None:
        self.network = network
        self.labels: dict[str, Array] = {}
        self.count = 1
        self._joined: list[Array] = []
        self.labels.update((value.name, self._fresh(shape_of(value))) for value in entries)
        for layer in network.layers:
            if layer.role is not Role.PRELUDE:
                self._follow(layer)
        for value in network.model.outputs:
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
        if is_pool(layer) or (node.op == "Resize" and layer.role is Role.COMPUTE):
            self._join(given[0], _first_along(given[0], _pooled_axes(layer)))
            return [pooled(layer, given[0])]
        if layer.role is Role.MOVE:
            return given if _pads_with_zeros(layer, given[0]) else moved(self.network, layer, given, 0)
        if layer.role is not Role.COMPUTE or any(array.ndim != len(shape_of(layer.outputs[0])) for array in given):
            return None
        operands = list(node.inputs)
        if node.op in ("Add", "Sub", "Max", "Min") and len(operands) == 2 and all(map(is_activation, operands)):
            return [self._join(*map(self.of, operands))]
        if node.op in ("Mul", "Div", "PRelu") and operands[0] is not operands[1]:
            # Of a product, either factor may carry the labels. A gate has none, or is the smaller.
            if node.op == "Mul":
                operands.sort(key=lambda value: (value.name not in self.labels, -np.prod(shape_of(value))))
            self._pin(operands[1])
            return [self.of(operands[0])] if is_activation(operands[0]) else None
        return None


def pooled(layer: Layer, figures: Array) -> Array:
    """The figures of a pool's output, given that those of its input do not vary along the pooled axes."""
    axes = _pooled_axes(layer)
    first = _first_along(figures, axes)
    return first if len(shape_of(layer.outputs[0])) == figures.ndim else first.squeeze(tuple(axes))


def _pooled_axes(layer: Layer) -> set[int]:
    if layer.head.op in REDUCTIONS:
        return set(reduced_axes(layer.head))
    before, after = shape_of(layer.inputs[0]), shape_of(layer.outputs[0])
    return {axis for axis in range(len(before)) if before[axis] != after[axis] or (axis > 1 and layer.head.op in POOLS)}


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
    return bool(np.allclose(slopes, slopes[:, :1], rtol=1e-5, atol=0))


def _pads_with_zeros(layer: Layer, labels: Array) -> bool:
    """Whether it is a Pad that adds zeros, which fit any label, and only on axes along which labels do not vary."""
    node = layer.head
    if node.op != "Pad" or len(layer.nodes) > 1 or input_at(node, 3) is not None:
        return False
    widths, fill = constant_of(node.inputs[1]), constant_of(input_at(node, 2))
    varying = np.array(labels.shape) > 1
    return widths is not None and not widths.reshape(2, -1)[:, varying].any() and (fill is None or not fill.any())
