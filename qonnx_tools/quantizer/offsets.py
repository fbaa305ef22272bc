"""Subtracting offsets from tensors whose readers can add them back for free."""

from collections.abc import Callable, Mapping

import numpy as np

from qonnx_tools.calibrate.network import is_activation
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Value, shape_of
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.ops.description import Motion
from qonnx_tools.quantizer.channels import Channels, Rescaling, carried, is_adjustable, is_fixed_movement, moved


class Offsets:
    """`through_padding` accepts that a padded reader then pads with the offset instead of with zero."""

    def __init__(self, channels: Channels, through_padding: bool = False) -> None:
        self._channels = channels
        self._network = channels.network
        self._through_padding = through_padding
        self._bound = {value.name for value in channels.fixed_outputs}
        """Tensors that must keep their values."""
        for layer in reversed(self._network.layers):
            if layer.role is not Role.PRELUDE and not self._absorbs(layer) and not self._passes(layer):
                self._bound.update(value.name for value in layer.inputs)

    def is_free(self, value: Value) -> bool:
        return value.name not in self._bound

    def sources(self) -> list[Value]:
        """The outputs of linear layers that may have any offset in each channel."""
        return [layer.outputs[0] for layer in self._network.layers if self._is_source(layer, self.is_free)]

    def opposed(self) -> list[list[Value]]:
        """The pairs of such outputs that only an Add reads. Their offsets may cancel, whatever follows it."""
        found = []
        for layer in self._network.layers:
            is_sum = traits.signs_of_sum(layer.head) == (1, 1)
            if not is_sum or len({value.name for value in layer.inputs}) != 2 or self._passes(layer):
                continue
            makers = [self._network.makers.get(value.name) for value in layer.inputs]
            same_shape = shape_of(layer.inputs[0]) == shape_of(layer.inputs[1])
            if same_shape and all(maker and self._is_source(maker, self._is_read_once) for maker in makers):
                found.append(layer.inputs)
        return found

    def spread(self, chosen: Mapping[str, Array]) -> dict[str, Rescaling]:
        """Adds the offsets that follow in the tensors between the sources and the layers that absorb them."""
        offsets = dict(chosen)
        for layer in self._network.layers:
            if not any(value.name in offsets for value in layer.inputs) or not self._passes(layer):
                continue
            given = [offsets.get(value.name, np.zeros([1] * len(shape_of(value)))) for value in layer.inputs]
            if signs := traits.signs_of_sum(layer.head):
                made = [signs[0] * given[0] + signs[1] * given[1]]
            elif is_fixed_movement(layer):
                made = moved(layer, given, 0)
            else:
                made = [carried(layer.head, 0, given[0])]
            offsets.update((value.name, offset) for value, offset in zip(layer.outputs, made, strict=True))
        return {name: Rescaling(np.ones(()), offset) for name, offset in offsets.items()}

    def _is_source(self, layer: Layer, suits: Callable[[Value], bool]) -> bool:
        return is_adjustable(layer) and len(layer.nodes) == 1 and suits(layer.outputs[0])

    def _is_read_once(self, value: Value) -> bool:
        return len(self._network.readers[value.name]) == 1 and not self._network.is_output(value.name)

    def _passes(self, layer: Layer) -> bool:
        """Whether offsets in the inputs come out as offsets, which the readers of the outputs can take."""
        node = layer.head
        values = (*layer.inputs, *layer.outputs)
        if len(layer.nodes) > 1 or not all(map(is_activation, values)) or not all(map(self.is_free, layer.outputs)):
            return False
        if is_fixed_movement(layer):
            return self._movement_passes(layer)
        if layer.role not in (Role.MOVE, Role.COMPUTE):
            return False
        if traits.signs_of_sum(node):
            return len(layer.inputs) == 2 and len({shape_of(value) for value in values}) == 1
        # An offset differs from channel to channel just as a factor does, so it needs the labels to pass too.
        if not traits.commutes_with_scale(node, {0}, positive=True) or len(layer.inputs) > 1:
            return False
        return traits.commutes_with_shift(node) and not node.attrs.get("count_include_pad")

    def _movement_passes(self, layer: Layer) -> bool:
        if traits.moves(layer.head, Motion.JOIN):
            labels = np.concatenate([np.unique(self._channels.of(value)) for value in layer.inputs])
            return len(layer.inputs) == len(layer.head.inputs) and len(np.unique(labels)) == len(labels)
        return len(layer.inputs) == 1 and not traits.moves(layer.head, Motion.FILL)

    def _absorbs(self, layer: Layer) -> bool:
        if not is_adjustable(layer) or layer.weights.is_transposed:
            return False
        window = layer.weights.window
        return self._through_padding or window is None or not window.pads.any()
