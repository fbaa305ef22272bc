"""The weights of a linear layer as a matrix, whatever the operator."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, Value, constant_of, input_at, shape_of
from qonnx_tools.graph.windows import WindowAttributes


@dataclass(frozen=True)
class LinearWeights:
    """Where a node keeps its weights and its bias."""

    node: Node
    axis: int
    """The weights' axis of output channels."""
    index: int = 1
    """The input that holds the weights."""
    bias_index: int | None = 2
    is_transposed: bool = False
    """Whether it is a transposed convolution, whose outputs each meet other taps."""
    has_canonical_axes: bool = True
    """Whether its input and its output have their channels on axis 1, and its weights lie as `simplify` lays them."""

    @property
    def value(self) -> Value:
        return self.node.inputs[self.index]

    @property
    def bias_value(self) -> Value | None:
        return None if self.bias_index is None else input_at(self.node, self.bias_index)

    @property
    def window(self) -> WindowAttributes | None:
        """That of a convolution."""
        return WindowAttributes(self.node) if len(shape_of(self.value)) > 2 else None

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def repeats(self) -> int:
        """How many output channels stand behind each position on the axis."""
        return self.groups if self.is_transposed else 1

    @property
    def channels(self) -> int:
        """Of the output."""
        return self.repeats * shape_of(self.value)[self.axis]

    @property
    def rows(self) -> Array:
        """A row for each output channel."""
        return self.as_rows(np.asarray(self.value.values))

    def as_rows(self, array: Array) -> Array:
        """For an array in the shape of the weights."""
        split = np.moveaxis(array.reshape(self.repeats, -1, *array.shape[1:]), self.axis + 1, 1)
        return split.reshape(self.channels, -1)

    def from_rows(self, rows: Array) -> Array:
        """Undoes `as_rows`."""
        shape = shape_of(self.value)
        sizes = [shape[0] // self.repeats, *shape[1:]]
        channels_a_group = sizes.pop(self.axis)
        split = rows.reshape(self.repeats, channels_a_group, *sizes)
        return np.moveaxis(split, 1, self.axis + 1).reshape(shape)

    @property
    def is_scaled(self) -> bool:
        """Whether attributes multiply the product or the bias."""
        return any(self.node.attrs.get(key, 1) != 1 for key in ("alpha", "beta"))

    @property
    def has_plain_bias(self) -> bool:
        """Whether there is one value for each output channel, added as it is. Any other addend stays a float."""
        addend = constant_of(self.bias_value)
        return addend is not None and addend.shape == (self.channels,) and not self.is_scaled

    @property
    def is_canonical(self) -> bool:
        """Whether the layer is in the form that `simplify` gives: channels on axis 1, a bias, and explicit pads."""
        return self.has_canonical_axes and self.has_plain_bias and not (self.window and self.window.has_auto_pad)

    @property
    def bias(self) -> Array:
        """The bias, or else a bound on what the accumulator starts from."""
        addend = constant_of(self.bias_value)
        if addend is None:
            return np.zeros(self.channels)
        if self.has_plain_bias:
            return addend.astype(np.float64)
        ratio = abs(self.node.attrs.get("beta", 1) / (self.node.attrs.get("alpha", 1) or 1))
        return np.full(self.channels, float(np.abs(addend).max()) * ratio)
