"""Lowering a layer with weights: its integer weights, its bias and its multipliers."""

from dataclasses import dataclass, replace

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers, Multipliers
from qonnx_tools.ops.lowering import Computed, Lowering, RefusalError, View, choose_multipliers
from qonnx_tools.ops.lowering.floats import float_step
from qonnx_tools.program import Float, Tensor, Window
from qonnx_tools.program.ops import Conv, FloatConv

_CONSTANT_FACTOR = 2.0**-8  # Any factor serves a constant channel; this one keeps its bias small and exact.
_UNSEEN_SWING = 1 / 16  # Output steps. A channel that moves by less than this is constant.
_BIAS_TOLERANCE = 1 / 32  # Units of the sum. A bias this near to a whole number of them is an integer one.
_GRID_TOLERANCE = 1e-3  # Steps. Float weights this near to whole codes were quantized before.


@dataclass(frozen=True, eq=False)
class PendingConv:
    """A convolution whose output has no encoding yet."""

    name: str
    x: Tensor
    shape: tuple[int, int, int]
    window: Window
    groups: int
    weights: Integers
    steps: Array
    """The real value of one unit of each output channel's weights."""
    bias: Array
    """Real values."""
    fill: Integers

    def result(self) -> Computed:
        unit = self._op(Tensor.new(self.name, self.shape, self.x.encoding))
        low, high = (sums * self.steps * self.x.encoding.scale + self.bias for sums in unit.sum_range)
        bounds = float(low.min()), float(high.max())
        return Computed(self.shape, bounds, self._refined()._build, fold=self._fold, is_loose=True)

    def _refined(self) -> "PendingConv":
        """With narrow weights spread over 8 bits. The bias is rounded to a unit of the sum, which they make coarse."""
        units = self.bias / np.maximum(self.steps * self.x.encoding.scale, np.finfo(np.float64).tiny)
        is_between = (np.abs(units - np.rint(units)) > _BIAS_TOLERANCE) & (self.x.dtype.itemsize == 1)
        gains = np.where(is_between, max(np.iinfo(np.int8).max // np.abs(self.weights).max(initial=1), 1), 1)
        return replace(self, weights=self.weights * gains[:, None, None, None], steps=self.steps / gains)

    def _fold(self, gain: Array, offset: Array) -> Computed | None:
        if gain.shape[:2] != (1, 1) or offset.shape[:2] != (1, 1):
            return None
        gain = gain.ravel()
        offset = offset.ravel()
        weights = self.weights * np.sign(gain).astype(np.int64)[:, None, None, None]
        return replace(self, weights=weights, steps=self.steps * np.abs(gain), bias=self.bias * gain + offset).result()

    def _op(self, output: Tensor) -> Conv:
        zeros = np.zeros(len(self.weights), np.int64)
        return Conv(
            self.name,
            (self.x,),
            output,
            window=self.window,
            groups=self.groups,
            weights=self.weights,
            bias=zeros,
            fill=self.fill,
            multipliers=Multipliers(zeros, 0),
        )

    def _build(self, output: Tensor) -> Conv:
        op = self._op(output)
        span = output.encoding.span
        factors = self.steps * self.x.encoding.scale / output.encoding.scale
        offsets = self.bias / output.encoding.scale
        # Once one unit of the sum saturates the output, a larger factor only costs other channels their precision.
        excess = np.maximum(factors / (2 * output.encoding.reach + 2), 1)
        factors = factors / excess
        offsets = offsets / excess
        low, high = (np.clip(sums * factors + offsets, *span) for sums in op.sum_range)
        # Channels that training killed have tiny weights and biases near 2**30, which would spoil the multipliers.
        constant = (np.floor(low + 0.5) == np.floor(high + 0.5)) | (high - low < _UNSEEN_SWING)
        factors = np.where(constant, _CONSTANT_FACTOR, factors)
        offsets = np.where(constant, np.floor((low + high) / 2 + 0.5), offsets)
        op = replace(op, weights=np.where(constant[:, None, None, None], 0, op.weights))
        max_abs = np.abs(op.sum_range).max(axis=0)
        unsaturated = np.minimum(max_abs, (np.abs(offsets) + output.encoding.reach) / factors)
        multipliers = choose_multipliers(factors, op.bound + int(np.abs(offsets / factors).max()), unsaturated)
        if not multipliers.values.all():
            raise RefusalError("its channels' weight scales are more than 2^31 apart. Quantize it again")
        # The bias follows the rounded multiplier, so that only the sum of products sees that rounding.
        return replace(op, bias=np.rint(offsets / multipliers.factors).astype(np.int64), multipliers=multipliers)


def float_conv(
    image: View, shape: tuple[int, int, int], window: Window, weights: Array, bias: Array, lowering: Lowering
) -> View:
    """As a float step. The weights are laid out as those of `Conv`."""
    weights, bias = (Float().quantize(array) for array in (weights, bias))
    if not np.isfinite(weights).all():
        raise RefusalError("some of its weights are not finite. Train or export the model again")
    groups = image.shape[2] // weights.shape[3]
    return float_step(lowering, FloatConv, [image], shape, window, groups, weights, bias + np.float32(0))


def _grid_of(rows: Array) -> Array:
    """Scales for weights that the model holds as floats: the 8-bit grid that they lie on, or else a 16-bit one."""
    per_channel = np.abs(rows).max(axis=1, keepdims=True)
    per_tensor = np.full((len(rows), 1), per_channel.max())
    for peaks in (per_channel, per_tensor):
        for steps in (peaks / 127, peaks / 128):
            codes = rows / np.where(steps > 0, steps, 1)
            if np.abs(codes - np.rint(codes)).max() < _GRID_TOLERANCE:
                return np.asarray(steps)
    return np.asarray(per_channel / np.iinfo(np.int16).max)


def integer_weights(view: View) -> tuple[Integers, Array]:
    """Weights whose axis 0 counts output channels: their centred codes, and each channel's scale."""
    values = view.constants()
    steps = view.constant_steps().reshape(view.shape[0], -1)
    if np.isnan(steps).all():
        steps = _grid_of(values.reshape(steps.shape))
    scale = np.nanmax(steps, axis=1, initial=0)
    if (steps < scale[:, None]).any():
        raise RefusalError("its weights have several scales in one output channel. Use one per channel or tensor")
    scale = np.where(scale > 0, scale, 1)
    return np.rint(values / scale.reshape(-1, *(1,) * (values.ndim - 1))).astype(np.int64), scale
