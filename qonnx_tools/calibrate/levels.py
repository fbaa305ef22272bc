"""Whether the samples of an input are bytes, as they are or divided by 255."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.calibrate.extents import Extent
from qonnx_tools.fixedpoint import BYTE_MAX, Array, are_whole

_ROUNDING = 1e-4
"""In steps. float32 holds a byte over 255 to a tenth of this."""


@dataclass(frozen=True)
class Levels:
    """What is true of all the values of an input."""

    low: float
    high: float
    are_whole: bool
    are_255ths: bool

    @classmethod
    def of(cls, values: Array) -> Self:
        low = float(values.min())
        high = float(values.max())
        are_255ths = False
        if low >= 0 and high <= 1:
            steps = values * np.float32(BYTE_MAX)
            are_255ths = bool(np.abs(steps - np.rint(steps)).max() <= _ROUNDING)
        return cls(low, high, are_whole(values), are_255ths)

    @classmethod
    def from_extent(cls, extent: Extent) -> Self:
        """For statistics that were saved with no more than that."""
        return cls(float(extent.low.min()), float(extent.high.max()), extent.is_whole, are_255ths=False)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            min(self.low, other.low),
            max(self.high, other.high),
            self.are_whole and other.are_whole,
            self.are_255ths and other.are_255ths,
        )

    @property
    def byte_step(self) -> float | None:
        """What a byte of 1 stands for, if the values are bytes. An input that never varies shows nothing."""
        if self.are_whole:
            return 1.0 if 0 <= self.low < self.high <= BYTE_MAX else None
        varies = round(self.low * BYTE_MAX) < round(self.high * BYTE_MAX) if self.are_255ths else False
        return float(np.float32(1 / BYTE_MAX)) if varies else None
