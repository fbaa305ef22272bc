"""The constants that quantized tensors are compared with. The range must reach them, and some need a code of their own.

A marker is a value that an input is tested for being equal to, such as the -999 of a missing reading or of padding.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qonnx_tools.calibrate.grid import Grid, Range
from qonnx_tools.calibrate.network import Network, only_moves
from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.graph import Model, Node, constant_of, is_op
from qonnx_tools.ops import Layer, Role, operator_for
from qonnx_tools.ops.elementwise import evaluate_elementwise
from qonnx_tools.ops.logic import Comparison

_MARGIN = 1 / 64
"""The share of a range that lies beyond a threshold, so that values can pass it."""
_NARROW_REACH = 2
_WIDE_REACH = 8
"""How many times its peak a range may become for the sake of a threshold, with up to 8 bits and with more."""
_ROUNDING = 0.01
"""In steps. A constant that is this near to a code was meant to be that code."""


@dataclass(frozen=True, eq=False)
class Threshold:
    layer: Layer
    node: Node
    side: int
    """The input of the node that is the constant."""
    is_of_input: bool
    """Whether the tensor is an input of the model, whose values may be just the constant."""

    @property
    def values(self) -> Array:
        return np.asarray(constant_of(self.node.inputs[self.side]))

    @property
    def is_marker(self) -> bool:
        return self.is_of_input and is_op(self.node, "Equal")

    def snap(self, scope: Model, encoding: Encoding, is_lossless: bool) -> None:
        """Makes the constant what the quantizer makes of it, so that a value which was equal to it still is.

        A marker beyond the range becomes the code at its end. Behind a lossless quantizer, one between codes stays.
        """
        snapped = encoding.dequantize(encoding.quantize(self.values))
        tolerance = np.inf if self.is_marker else 0.5 if self.is_of_input else _ROUNDING
        if is_lossless:
            tolerance = _ROUNDING
        values = np.where(np.abs(snapped - self.values) <= tolerance * encoding.scale, snapped, self.values)
        if not np.array_equal(values, self.values):
            self.node.inputs[self.side] = scope.constant(values, f"{self.node.name}_threshold")


def find_thresholds(network: Network) -> defaultdict[str, list[Threshold]]:
    """By tensor. Within a table only markers count: the rest are kinks or jumps of a function like any other."""
    found = defaultdict(list)
    for layer in (layer for layer in network.all_layers if layer.role in (Role.INDEX, Role.TABLE)):
        tensor = layer.inputs[0]
        for node in (node for node in layer.nodes if isinstance(operator_for(node), Comparison)):
            side = int(node.inputs[0] is tensor)
            if tensor.name in network.tensors and node.inputs[1 - side] is tensor:
                threshold = Threshold(layer, node, side, is_of_input=_is_input(network, tensor.name))
                if constant_of(node.inputs[side]) is not None and (layer.role is Role.INDEX or threshold.is_marker):
                    found[tensor.name].append(threshold)
    return found


def inputs_cut_to_integers(network: Network) -> set[str]:
    """The quantized tensors that hold an input's values, some of which a Cast makes indices of.

    Every whole number is a threshold of these: rounded a little down, it would be cut to the one below.
    """
    return {
        layer.inputs[0].name
        for layer in network.layers
        if layer.role is Role.INDEX and is_op(layer.head, "Cast", "Ceil", "Floor")
        if layer.inputs[0].name in network.tensors and _is_input(network, layer.inputs[0].name)
    }


def _is_input(network: Network, name: str) -> bool:
    while (maker := network.makers.get(name)) and only_moves(maker):
        name = maker.inputs[0].name
    return network.is_entry(name)


def reaching(thresholds: Sequence[Threshold], chosen: Range, seen: Range, grid: Grid) -> Range:
    """The chosen range, and a little more than each threshold that is not too far from what was seen."""
    farthest = max(-seen.low, seen.high) * (_NARROW_REACH if grid.bits <= 8 else _WIDE_REACH)
    for threshold in thresholds:
        values = threshold.values
        near = values.clip(-farthest, farthest) if threshold.is_marker else values[np.abs(values) <= farthest]
        low, high = float(near.min(initial=0)), float(near.max(initial=0))
        margin = _MARGIN * chosen.width
        chosen = chosen.union(Range(low - margin * (low < 0), high + margin * (high > 0)))
    return chosen


def unused_markers(network: Network) -> list[tuple[str, float]]:
    """Each tensor with a marker whose size matters to no reader, and that marker. It is left out of the statistics."""
    found = []
    for name, thresholds in find_thresholds(network).items():
        for threshold in (each for each in thresholds if each.is_marker and each.values.size == 1):
            if name in network.observed and all(_ignores_size(layer, threshold) for layer in network.readers[name]):
                found.append((name, threshold.values.item()))
    return found


def _ignores_size(reader: Layer, marker: Threshold) -> bool:
    """What a movement or a choice lets through is observed again in its result."""
    if only_moves(reader) or reader.copied:
        return True
    if not any(node is marker.node for node in reader.nodes):
        return False
    if len(reader.nodes) == 1:
        return True
    # In a chain, the marker and half of it must give the same, if the test holds for both.
    known = {id(reader.inputs[0]): marker.values.ravel() * np.array([1, 0.5], np.float32)}
    for node in reader.nodes:
        result = evaluate_elementwise(node, [known.get(id(value)) for value in node.inputs])
        known[id(node.outputs[0])] = np.ones_like(result) if node is marker.node else result
    first, second = known[id(reader.outputs[0])]
    return bool(first == second)
