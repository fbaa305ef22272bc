"""The one op behind every layer with weights."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers, Multipliers, partial_sum_bound, signed_bits, sum_range
from qonnx_tools.program.steps import Op
from qonnx_tools.program.window import Window


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """A convolution of one (rows, columns, channels) image. A dense layer is a 1x1 one over (rows, 1, features)."""

    window: Window
    groups: int
    weights: Integers
    """(output channels, window rows, window columns, input channels of a group)."""
    bias: Integers
    fill: Integers
    """The centred value of the padding, for each input channel. It may lie outside the input's clamp."""
    multipliers: Multipliers
    """One for each output channel, all positive."""

    @property
    def macs(self) -> int:
        return self.output.size * self.weights.size // len(self.weights)

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel reads one input channel: number `channel // (outputs / groups)`."""
        return self.groups > 1 and self.weights.shape[3] == 1

    @property
    def is_padded(self) -> bool:
        return self.window.is_padded(self.inputs[0].shape, self.output.shape)

    @cached_property
    def weight_bits(self) -> int:
        """The width of the narrowest signed integer that holds every weight."""
        return signed_bits(max(int(self.weights.max()), -1 - int(self.weights.min())))

    @cached_property
    def sum_range(self) -> tuple[Integers, Integers]:
        """For each output channel, the least and the greatest sum of products, without the bias."""
        low, high = self.inputs[0].encoding.span
        if self.is_padded:
            low, high = min(low, int(self.fill.min())), max(high, int(self.fill.max()))
        return sum_range(self.weights, low, high)

    @property
    def bound(self) -> int:
        """No accumulator, partial sums included, has a larger magnitude."""
        max_abs = max(self.inputs[0].encoding.reach, int(np.abs(self.fill).max()))
        return int(partial_sum_bound(self.weights, max_abs, self.bias).max())

    def evaluate(self, *inputs: Integers) -> Integers:
        # Sums of integers are exact in floating point while they fit its mantissa, and far faster there.
        x = inputs[0].astype(self._filters.dtype)
        taps = zip(self.window.taps(x, self.output.shape, self.fill), self._filters, strict=True)
        if self.weights.shape[3] == 1:
            sums = reduce(np.add, (seen[..., None] * filters[:, 0] for seen, filters in taps))
        else:
            shape = (-1, self.groups, self.weights.shape[3])
            by_group = reduce(np.add, (seen.reshape(shape).swapaxes(0, 1) @ filters for seen, filters in taps))
            sums = by_group.swapaxes(0, 1)
        return self.multipliers.apply(np.reshape(sums, (len(x), *self.output.shape)).astype(np.int64) + self.bias)

    @cached_property
    def _filters(self) -> Array:
        """(taps, groups, inputs of a group, outputs of a group)."""
        outputs, rows, columns, depth = self.weights.shape
        grouped = self.weights.reshape(self.groups, outputs // self.groups, rows * columns, depth)
        return np.ascontiguousarray(grouped.transpose(2, 0, 3, 1), np.float32 if self.bound < 1 << 24 else np.float64)
