"""Rounding, multipliers and integer ranges, defined once for the quantizer, the simulator and the kernels."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]
Integers = NDArray[np.int64]

BYTE_MAX = 255
COARSE_MULTIPLIER_BITS = 16
"""The most that the multipliers of a layer with narrow weights have."""
SHORT_SHIFT = 24
"""With this shift and 23-bit multipliers, every core requantizes with one 32-bit multiplication."""

_SHORT_MULTIPLIER_BITS = 23
_MAX_SHIFT = 62  # The half that rounding adds must leave room in an int64.


@dataclass(frozen=True)
class Encoding:
    """How integer codes stand for real values: `real = scale * (code - zero_point)`, with `low <= code <= high`."""

    scale: float
    zero_point: int
    dtype: np.dtype[Any]
    low: int
    high: int

    @classmethod
    def of(cls, scale: float, zero_point: int, dtype: DTypeLike) -> Self:
        """An encoding that uses every code of its type."""
        kind: np.dtype[Any] = np.dtype(dtype)
        limits = np.iinfo(kind)
        return cls(float(scale), int(zero_point), kind, low=int(limits.min), high=int(limits.max))

    @property
    def bits(self) -> int:
        """The width in memory."""
        return 8 * self.dtype.itemsize

    @property
    def signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def span(self) -> tuple[int, int]:
        """The lowest and highest centred value, which is a code less the zero point."""
        return self.low - self.zero_point, self.high - self.zero_point

    @property
    def reach(self) -> int:
        """The largest magnitude of a centred value."""
        return max(map(abs, self.span))

    def shares_codes(self, other: Self) -> bool:
        """Whether a centred value has the same bytes in both, so that moving it converts nothing."""
        return self.dtype == other.dtype and self.zero_point == other.zero_point

    def holds_codes_of(self, other: Self) -> bool:
        """Whether it shares the other's codes and has all of them, so that moving a value clamps nothing either."""
        return self.shares_codes(other) and self.low <= other.low and other.high <= self.high

    def quantize(self, values: ArrayLike) -> Array:
        """QuantizeLinear: divide in float32, round half to even, saturate. NaN becomes the zero point."""
        holds_integers = self.scale == 1 and self.bits == 32  # They may have more bits than a float32.
        with np.errstate(over="ignore", invalid="ignore"):
            reals: Array = np.asarray(values, np.float64 if holds_integers else np.float32)
            steps = np.rint(reals / np.float32(self.scale))
        return self.saturate(np.nan_to_num(steps.astype(np.float64)))

    def dequantize(self, codes: ArrayLike) -> NDArray[np.float32]:
        return self.centre(codes).astype(np.float32) * np.float32(self.scale)

    def centre(self, codes: ArrayLike) -> Integers:
        return np.asarray(codes).astype(np.int64) - self.zero_point

    def saturate(self, centred: ArrayLike) -> Array:
        """The codes nearest to centred values."""
        return np.asarray(np.clip(centred, *self.span) + self.zero_point).astype(self.dtype)

    def clamped(self, low: float, high: float) -> Self:
        """The same grid, cut to the codes that real values in [low, high] reach."""
        first, last = self.quantize([low, high])
        return replace(self, low=int(first), high=int(last))

    def with_sign(self, signed: bool) -> Self:
        """The same real values, stored in the signed or the unsigned type of this width."""
        kind = "i" if signed else "u"
        dtype = np.dtype(f"{kind}{self.dtype.itemsize}")
        offset = int(np.iinfo(dtype).min) - int(np.iinfo(self.dtype).min)
        return replace(
            self, zero_point=self.zero_point + offset, dtype=dtype, low=self.low + offset, high=self.high + offset
        )


SIGNED_BYTES = Encoding.of(1.0, -128, np.int8)
"""How most quantizers store the numbers from 0 to 255."""


def rounding_term(shift: int) -> int:
    """What to add before a shift to the right, so that it rounds to nearest."""
    return (1 << shift) >> 1


def round_shift(values: Integers, shift: int) -> Integers:
    """Divide by 2**shift, rounding halves up: the one rounding of all integer arithmetic."""
    return (values + rounding_term(shift)) >> shift


@dataclass(frozen=True, eq=False)
class Multipliers:
    """Real factors in fixed point: `values / 2**shift`. Each value fits an int32."""

    values: Integers
    shift: int

    @classmethod
    def at_shift(cls, factors: ArrayLike, shift: int) -> Self:
        scaled = np.ldexp(np.asarray(factors, np.float64), shift)
        return cls(np.rint(scaled).astype(np.int64), shift)

    @classmethod
    def fitting(cls, factors: ArrayLike, bits: int = 31) -> Self:
        """The most precise form whose magnitudes are below 2**bits. Larger factors than that are capped."""
        limit = 2.0**bits - 1
        capped = np.clip(np.asarray(factors, np.float64), -limit, limit)
        largest = float(np.abs(capped).max())
        if largest == 0:
            return cls.at_shift(capped, SHORT_SHIFT)
        shift = math.floor(math.log2(limit / largest))
        return cls.at_shift(capped, min(shift, _MAX_SHIFT))

    @property
    def factors(self) -> NDArray[np.float64]:
        return np.ldexp(self.values.astype(np.float64), -self.shift)

    @property
    def is_short(self) -> bool:
        """Whether `values << 8` fits an int32, so that requantizing is a rounded high-word multiplication."""
        if self.shift != SHORT_SHIFT:
            return False
        fits = (self.values > 0) & (self.values < 2**_SHORT_MULTIPLIER_BITS)
        return bool(fits.all())

    def apply(self, accumulators: Integers) -> Integers:
        return round_shift(accumulators * self.values, self.shift)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, values=self.values[index])


def sum_range(weights: Array, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
    """For each output channel, the least and the greatest final sum of products, without a bias.

    Axis 0 of `weights` counts output channels. `low` and `high` bound the inputs, and broadcast to the weights.
    """
    axes = tuple(range(1, weights.ndim))
    is_positive = weights > 0
    least = (weights * np.where(is_positive, low, high)).sum(axes)
    greatest = (weights * np.where(is_positive, high, low)).sum(axes)
    return least, greatest


def partial_sum_bound(weights: Array, max_abs: float, bias: ArrayLike = 0) -> Array:
    """For each output channel, a magnitude that the accumulator never exceeds, in whatever order it is summed.

    Axis 0 of `weights` counts output channels. No input has a larger magnitude than `max_abs`.
    """
    axes = tuple(range(1, weights.ndim))
    return np.asarray(np.abs(weights).sum(axes) * max_abs + np.abs(bias))


def are_whole(values: Array) -> bool:
    return bool((np.isfinite(values) & (values == np.rint(values))).all())


def signed_bits(magnitude: int) -> int:
    """The width of the narrowest signed integer that holds ±magnitude."""
    return int(magnitude).bit_length() + 1


def divide_up(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple
