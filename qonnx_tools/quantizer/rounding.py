"""Turning the weights of one layer into integers that its accumulator and multipliers can hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qonnx_tools.calibrate.grid import SMALLEST_SCALE
from qonnx_tools.calibrate.stored import StoredArray
from qonnx_tools.fixedpoint import COARSE_MULTIPLIER_BITS, SHORT_SHIFT, Array, Encoding, Multipliers, partial_sum_bound
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.formats import Format
from qonnx_tools.quantizer.pairs import MAX_PAIR, largest_pairs, pair_limits

SMALLEST_SHORT_MULTIPLIER = 16 * 2.0**-SHORT_SHIFT
"""Keeps five significant bits in a multiplier over the short shift."""
ACCUMULATOR_MARGIN = 2**-16
"""The share of the accumulator that is kept free for rounding the scales and the bias to float32."""
FLOAT32_SLACK = 1e-6
"""Keeps a scale that is exact but for float32 rounding from being raised by a whole step."""


class Codes(NamedTuple):
    weights: Array
    bias: Array
    """The one that goes with these codes, in real units."""


Round = Callable[[Array, Array], Codes]
"""Given weights and a scale for each row of them, makes the codes."""
Loss = Callable[[Array, Array], Array]
"""Given the same, says what rounding costs each row."""


@dataclass(frozen=True)
class RoundedWeights:
    codes: StoredArray
    """A row for each output channel."""
    scales: StoredArray
    bias: StoredArray
    """In real units."""

    @property
    def rows(self) -> Array:
        return np.asarray(self.codes * self.scales[:, None], np.float32)


@dataclass(frozen=True)
class Rounder:
    format: Format
    source: Encoding
    target: Encoding | None
    """None where the layer gives floats."""
    bounds_pairs: bool = False
    """Whether the weights are for a kernel that adds pairs of products in 16 bits."""
    channel_bits: tuple[int, ...] = ()
    """The width of each row, if some are narrower than the format."""

    @property
    def bits(self) -> Array:
        """For all rows, or for each."""
        return np.array(self.channel_bits or [self.format.weight_bits])

    @property
    def limits(self) -> tuple[Array, Array]:
        """Likewise. Kernels may negate a weight, so the lowest value of its type is not used."""
        half = 2 ** (self.bits - 1)
        return np.maximum(-half, -np.iinfo(self.dtype).max).astype(np.float32), (half - 1).astype(np.float32)

    @property
    def dtype(self) -> type[np.signedinteger]:
        return np.int8 if self.format.weight_bits <= 8 else np.int16

    def limits_of(self, steps: Array) -> tuple[Array, Array]:
        """The lowest and the highest code for each weight, given the weights divided by their scales."""
        low, high = (each[:, None] for each in self.limits)
        if not self.bounds_pairs:
            return np.broadcast_to(low, steps.shape), np.broadcast_to(high, steps.shape)
        magnitudes = pair_limits(steps)
        return np.maximum(-magnitudes, low), np.minimum(magnitudes, high)

    def nearest(self, rows: Array, scales: Array) -> Array:
        steps = rows / scales[:, None]
        return np.asarray(np.clip(np.rint(steps), *self.limits_of(steps)))

    def round(self, rows: Array, bias: Array, how: Round | None = None, loss: Loss | None = None) -> RoundedWeights:
        """By default weights go to the nearest code, and their squared errors are the loss."""
        step = self.source.scale
        swings = partial_sum_bound(rows, self.source.reach * step)
        output_step = self.target.scale if self.target else _float_steps(swings, bias)
        silent = swings < tuning.SILENT_SWING * output_step
        rows = np.where(silent[:, None], 0, rows)
        scales = self._best_scales(rows, loss or self._squared_errors)
        silent_scale = tuning.SILENT_MULTIPLIER * output_step / step
        if not silent.all():
            silent_scale = np.minimum(silent_scale, scales.max())
        scales = np.where(silent, silent_scale, scales)

        limit = (2 ** (self.format.buffer_bitwidth - 1) - 1) * (1 - ACCUMULATOR_MARGIN)
        scales = np.maximum(scales, partial_sum_bound(rows, self.source.reach, bias / step) / limit)
        # Rounding and bias correction can take a sum past the limit again.
        while True:
            scales = self._allowed(scales)
            codes, corrected = how(rows, scales) if how else Codes(self.nearest(rows, scales), bias)
            needed = partial_sum_bound(codes, self.source.reach, np.rint(corrected / (scales * step)))
            overflows = needed > limit
            if not overflows.any():
                return RoundedWeights(codes.astype(self.dtype), scales.astype(np.float32), corrected.astype(np.float32))
            scales = np.where(overflows, scales * np.maximum(needed / limit, tuning.MIN_SCALE_GROWTH), scales)

    def errors(self, rows: Array) -> Array:
        """The squared error of each row, if it is rounded to nearest."""
        return self._squared_errors(rows, self._best_scales(rows, self._squared_errors))

    def _squared_errors(self, rows: Array, scales: Array) -> Array:
        return np.asarray(np.square(self.nearest(rows, scales) * scales[:, None] - rows).sum(1))

    def _best_scales(self, rows: Array, loss: Loss) -> Array:
        """Scales that hold the largest weight, or finer ones where narrow weights gain more than clipping costs."""
        low, high = self.limits
        full = np.maximum(rows.max(1) / high, rows.min(1) / low).astype(np.float64)
        if self.bounds_pairs:
            full = np.maximum(full, largest_pairs(rows) / MAX_PAIR)
        full = np.maximum(self._shared(full, np.max), SMALLEST_SCALE)
        if self.format.power_of_two:
            choices = np.exp2(np.ceil(np.log2(full)) - np.arange(tuning.SEARCHED_POWERS_OF_TWO)[:, None])
        elif self.bits.min() <= tuning.MAX_SEARCHED_BITS:
            finest = tuning.FINEST_SEARCHED_SCALE_PER_BIT * self.bits
            choices = full * np.linspace(tuning.COARSEST_SEARCHED_SCALE, finest, tuning.SEARCHED_SCALES)
        else:
            return np.asarray(full)
        errors = [self._shared(loss(rows, scales), np.sum) for scales in choices]
        return np.asarray(choices[np.argmin(errors, axis=0), np.arange(len(rows))])

    def _shared(self, values: Array, combine: Callable[..., Array]) -> Array:
        """One figure for all the channels, if they share a scale."""
        return values if self.format.per_channel else np.full_like(values, combine(values))

    def _allowed(self, scales: Array) -> Array:
        """Raises each scale until its multiplier is exact, so that the back end has nothing left to round."""
        to_multiplier = self.source.scale / (self.target.scale if self.target else 1)
        wanted = self._shared(np.maximum(scales, SMALLEST_SCALE), np.max) * to_multiplier
        byte_wide = self.target is not None and self.source.bits == self.target.bits == 8
        if byte_wide:
            wanted = np.maximum(wanted, SMALLEST_SHORT_MULTIPLIER)
        if self.format.power_of_two:
            return np.asarray(np.exp2(np.ceil(np.log2(wanted / to_multiplier) - FLOAT32_SLACK)))
        scale_bits = self.format.scale_bits or self._coarse_bits(wanted)
        if scale_bits or byte_wide:
            shift = Multipliers.fitting(wanted * (1 - FLOAT32_SLACK), scale_bits or 31).shift
            if byte_wide:
                shift = min(shift, SHORT_SHIFT)
            wanted = np.ldexp(np.ceil(np.ldexp(wanted, shift) * (1 - FLOAT32_SLACK)), -shift)
        return np.asarray((wanted / to_multiplier).astype(np.float32), np.float64)

    def _coarse_bits(self, multipliers: Array) -> int | None:
        """Weights are narrow to save flash. Their multipliers then get no more bits than nearly all of them need."""
        if self.bits.min() >= 8 or self.bounds_pairs or self.target is None:
            return None
        spread = multipliers.max() / np.quantile(multipliers, tuning.SMALL_MULTIPLIER_QUANTILE)
        bits = math.ceil(math.log2(spread)) + tuning.SMALL_MULTIPLIER_BITS
        return bits if bits < COARSE_MULTIPLIER_BITS else None


def _float_steps(swings: Array, bias: Array) -> Array:
    """What float32 resolves of each channel's largest result."""
    return np.asarray((swings + np.abs(bias)) * np.finfo(np.float32).eps)
