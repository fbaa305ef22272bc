"""The weights of a linear layer as a matrix, whatever the operator."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, constant_of, input_at, shape_of
from qonnx_tools.ops import Layer, weights_of
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.overrides import weight_format
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.rounding import RoundedWeights, Rounder


@dataclass(frozen=True)
class Weights:
    node: Node
    index: int
    axis: int
    """That of the output channels."""
    bias_index: int | None

    @classmethod
    def of(cls, layer: Layer) -> "Weights":
        found = weights_of(layer.head)
        assert found is not None
        return cls(
            layer.head, found.index, found.axis % len(shape_of(layer.head.inputs[found.index])), found.bias_index
        )

    @property
    def repeats(self) -> int:
        """How many output channels stand behind each position on the axis."""
        return int(self.node.attrs.get("group", 1)) if self.node.op == "ConvTranspose" else 1

    @property
    def rows(self) -> Array:
        """A row for each output channel."""
        return self.as_rows(np.asarray(self.node.inputs[self.index].values))

    def as_rows(self, array: Array) -> Array:
        split = np.moveaxis(array.reshape(self.repeats, -1, *array.shape[1:]), self.axis + 1, 1)
        return split.reshape(self.repeats * array.shape[self.axis], -1)

    def from_rows(self, rows: Array) -> Array:
        shape = shape_of(self.node.inputs[self.index])
        sizes = [shape[0] // self.repeats, *shape[1:]]
        split = rows.reshape(self.repeats, sizes.pop(self.axis), *sizes)
        return np.moveaxis(split, 1, self.axis + 1).reshape(shape)

    @property
    def _addend(self) -> Array | None:
        return None if self.bias_index is None else constant_of(input_at(self.node, self.bias_index))

    @property
    def has_plain_bias(self) -> bool:
        """Whether there is one value for each output channel, added as it is. Any other addend stays a float."""
        scaled = any(self.node.attrs.get(key, 1) != 1 for key in ("alpha", "beta"))
        channels = self.repeats * shape_of(self.node.inputs[self.index])[self.axis]
        return self._addend is not None and self._addend.shape == (channels,) and not scaled

    @property
    def is_plain(self) -> bool:
        """Whether the layer is in the form that `simplify` gives: channels on axis 1, a bias, and explicit pads."""
        attributes = self.node.attrs
        if self.node.op == "Gemm":
            return self.has_plain_bias and self.index == 1 and self.axis == 0 and not attributes.get("transA")
        return self.has_plain_bias and attributes.get("auto_pad", "NOTSET") == "NOTSET"

    @property
    def bias(self) -> Array:
        """The bias, or else a bound on what the accumulator starts from."""
        if self._addend is not None and self.has_plain_bias:
            return self._addend.astype(np.float64)
        largest = 0.0 if self._addend is None else float(np.abs(self._addend).max())
        ratio = abs(self.node.attrs.get("beta", 1) / (self.node.attrs.get("alpha", 1) or 1))
        return np.full(len(self.rows), largest * ratio)


def rounder_of(layer: Layer, plan: Plan, encodings: Encodings) -> Rounder:
    target = encodings.tensors[layer.outputs[0].name]
    return Rounder(weight_format(layer, plan), encodings.read_by(layer), target, Weights.of(layer).repeats)


def round_to_nearest(layer: Layer, plan: Plan, encodings: Encodings) -> RoundedWeights:
    weights = Weights.of(layer)
    return rounder_of(layer, plan, encodings).round(weights.rows, weights.bias)
