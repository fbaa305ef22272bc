"""The values that each channel of a tensor can take."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.fixedpoint import Integers


class Interval(NamedTuple):
    """The least and the greatest value at each position along a tensor's last axis."""

    low: Integers
    high: Integers

    @classmethod
    def spanning(cls, values: Integers) -> Self:
        """The narrowest that holds the values, whose last axis counts channels."""
        flat = values.reshape(-1, values.shape[-1])
        return cls(flat.min(axis=0), flat.max(axis=0))

    @property
    def ends(self) -> Integers:
        """Shaped (2, channels)."""
        return np.stack(self)

    def including(self, values: ArrayLike) -> "Interval":
        return Interval(np.minimum(self.low, values), np.maximum(self.high, values))

    def clipped(self, low: int, high: int) -> "Interval":
        return Interval(self.low.clip(low, high), self.high.clip(low, high))

    def shifted(self, amount: Integers | int) -> "Interval":
        return Interval(self.low + amount, self.high + amount)

    def tiled(self, count: int) -> "Interval":
        """For a last axis that holds all the channels `count` times over."""
        return Interval(np.tile(self.low, count), np.tile(self.high, count))
