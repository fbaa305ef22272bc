"""How a range of real values is laid over integer codes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.calibrate import tuning
from qonnx_tools.fixedpoint import Array, Encoding

SMALLEST_SCALE = 2.0**-60
"""The product of two scales stays a normal float32."""


class Range(NamedTuple):
    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low

    def within(self, limits: "Range") -> "Range":
        return Range(*np.clip([self.low, self.high], *limits).tolist())

    def union(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))


UNLIMITED = Range(-np.inf, np.inf)


class Cover(NamedTuple):
    """For each of some ranges."""

    scale: Array
    codes_below_zero: Array


@dataclass(frozen=True)
class Grid:
    bits: int = 8
    signed: bool = True
    symmetric: bool = False
    """Whether the zero point is 0. Negative values then need a signed type, whatever `signed` says."""
    power_of_two: bool = False

    def cover(self, low: ArrayLike, high: ArrayLike) -> Cover:
        """For each range, the finest scale that holds it and zero."""
        low, high = np.broadcast_arrays(np.minimum(low, 0.0), np.maximum(high, 0.0))
        steps = 2**self.bits - 1
        if not self.symmetric:
            scale = np.maximum((high - low) / steps, SMALLEST_SCALE)
            return Cover(scale, np.rint(-low / scale))
        half = 2 ** (self.bits - 1)
        below = np.where(self.signed | (low < 0), half, 0)
        scale = np.maximum(np.maximum(high / (steps - below), -low / half), SMALLEST_SCALE)
        if self.power_of_two:
            scale = np.exp2(np.ceil(np.log2(tuning.POWER_OF_TWO_SLACK * scale)))
        return Cover(scale, below)

    def encoding(self, covered: Range) -> Encoding:
        cover = self.cover(*covered)
        signed = self.signed or (self.symmetric and covered.low < 0)
        low = -(2 ** (self.bits - 1)) if signed else 0
        high = low + 2**self.bits - 1
        kind = "int" if signed else "uint"
        storage_bits = 8 if self.bits <= 8 else 16
        zero_point = low + int(cover.codes_below_zero)
        return Encoding(float(np.float32(cover.scale)), zero_point, np.dtype(f"{kind}{storage_bits}"), low, high)
