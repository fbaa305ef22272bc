"""Sums over bins of floats. A bin is the top bits of a float32, so no range need be known and any two sets merge."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.calibrate.stored import StoredArray
from qonnx_tools.fixedpoint import Array

DROPPED_BITS = 16
"""Leaves the sign, the exponent and seven bits of fraction: 128 bins to each doubling."""
SIGN_KEY = 1 << (31 - DROPPED_BITS)


def keys_of(values: Array) -> Array:
    return np.ascontiguousarray(values, np.float32).view(np.uint32) >> DROPPED_BITS


def edge_of(keys: Array) -> Array:
    """The value in each bin that is nearest to zero."""
    return (keys.astype(np.uint32) << DROPPED_BITS).view(np.float32).astype(np.float64)


class Intervals(NamedTuple):
    """Bins by ascending value."""

    lower: Array
    upper: Array
    sums: Array


@dataclass(frozen=True)
class Bins:
    """Only the bins that hold something, by ascending key."""

    keys: StoredArray
    sums: StoredArray

    @classmethod
    def counting(cls, values: Array) -> Self:
        """A histogram."""
        counts = np.bincount(keys_of(values).ravel())
        keys = np.flatnonzero(counts)
        return cls(keys, counts[keys].astype(np.float64))

    def __add__(self, other: Self) -> Self:
        keys, places = np.unique(np.concatenate([self.keys, other.keys]), return_inverse=True)
        return type(self)(keys, np.bincount(places, np.concatenate([self.sums, other.sums]), len(keys)))

    def intervals(self) -> Intervals:
        """Without the two bins at zero, whose values every range holds exactly."""
        kept = self.keys % SIGN_KEY != 0
        inner = edge_of(self.keys[kept])
        outer = edge_of(self.keys[kept] + 1)
        order = np.argsort(inner)
        return Intervals(np.minimum(inner, outer)[order], np.maximum(inner, outer)[order], self.sums[kept][order])
