"""Tensors that a mask fills with a huge or infinite value, so that some elements lose a maximum or a Softmax.

That value must not set the range. It saturates instead, and the range leaves room for it to lose all the same.
"""

from dataclasses import dataclass, replace

import numpy as np

from qonnx_tools.calibrate.network import Network, only_moves
from qonnx_tools.calibrate.thresholds import unused_markers
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import is_op
from qonnx_tools.graph.runner import Batch
from qonnx_tools.ops import Layer, Role, is_constant, traits
from qonnx_tools.ops.masks import FINITE_MASK, huge_constant, is_filled
from qonnx_tools.ops.non_finite import discarded_tensors, tested_tensors
from qonnx_tools.ops.whole_numbers import holds_whole_numbers

_GAP = 16
"""A fill is one only if it is so many times as large as all other values."""
_ROOM = 1 / 8
"""Beyond the other values, as a share of their peak."""
_ROOM_IN_FUNCTIONS = 16.0
"""The exponential of a score that is this far below the others is less than a step of 16 bits."""


@dataclass(frozen=True)
class Fill:
    level: float
    is_bare: bool
    """Whether the tensor holds nothing but constants, as a mask does that is yet to be added to scores."""
    meets_function: bool = False

    def tamed(self, values: Array) -> Array:
        """The range of a bare mask is limited by what it is added to."""
        if self.is_bare:
            return values.clip(FINITE_MASK, -FINITE_MASK) if np.isinf(self.level) else values
        sign = np.sign(self.level)
        filled = is_filled(values, self.level)
        others = values[~filled]
        peak = np.abs(others).max(initial=0)
        if not peak * _GAP < abs(self.level):
            return values
        beyond = (others * sign).max(initial=0) + _ROOM * peak + _ROOM_IN_FUNCTIONS * self.meets_function
        return np.where(filled, np.float32(sign * beyond), values)


class Fills:
    """Those of a network. The markers of its inputs and the NaNs that it expects must not set a range either."""

    def __init__(self, network: Network) -> None:
        self._fills = _find_fills(network)
        self._markers = unused_markers(network)
        non_finite = tested_tensors(network.all_layers, network.model.inputs) | discarded_tensors(network.all_layers)
        self._non_finite = non_finite.intersection(network.observed)

    def tamed(self, batch: Batch) -> Batch:
        """The values that statistics are taken of. The batch holds at least the observed tensors."""
        batch = batch | {name: fill.tamed(batch[name]) for name, fill in self._fills.items()}
        batch = self.finite(batch)
        for name, marker in self._markers:
            batch[name] = np.where(batch[name] == marker, np.float32(0), batch[name])
        return batch

    def finite(self, batch: Batch) -> Batch:
        """With zero for the NaNs and infinities that are expected, in whichever tensors the batch holds."""
        names = self._non_finite.intersection(batch)
        return batch | {name: np.nan_to_num(batch[name], posinf=0, neginf=0) for name in names}


def _find_fills(network: Network) -> dict[str, Fill]:
    """Of the observed tensors that have one."""
    found: dict[str, Fill] = {}
    for layer in network.all_layers:
        if fill := _fill_of(layer, found):
            found.update((value.name, fill) for value in layer.outputs)
    return {
        name: replace(fill, meets_function=any(map(_is_nonlinear, network.readers[name])))
        for name, fill in found.items()
        if name in network.observed
    }


def _is_nonlinear(reader: Layer) -> bool:
    return reader.role is Role.TABLE or is_op(reader.head, "Softmax", "LogSoftmax")


def _fill_of(layer: Layer, found: dict[str, Fill]) -> Fill | None:
    given = [found[value.name] for value in layer.inputs if value.name in found]
    last = layer.nodes[-1]
    if is_op(last, "Where") and (level := huge_constant(last.inputs[1:])):
        return Fill(level, is_bare=all(map(is_constant, last.inputs[1:])))
    if is_op(last, "Mul") and (level := huge_constant(last.inputs)) and holds_whole_numbers(last.outputs[0]):
        return Fill(level, is_bare=True)  # As in `(1 - mask) * -1e9`.
    if given and (only_moves(layer) or (len(layer.nodes) == 1 and is_op(last, "LogSoftmax"))):
        return given[0]
    if given and len(layer.nodes) == 1 and (traits.signs_of_sum(last) == (1, 1) or layer.copied):
        is_bare = len(given) == len(layer.inputs) and all(fill.is_bare for fill in given)
        return Fill(given[0].level, is_bare)
    return None
