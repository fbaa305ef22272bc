"""The signal-to-quantization-noise ratio."""

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.fixedpoint import Array

MAX_DECIBELS = 200.0
"""Stands for no error at all, as JSON has no infinity."""
_MAX_RATIO = 10 ** (MAX_DECIBELS / 10)


def noise_ratio(signal: ArrayLike, noise: ArrayLike) -> Array:
    """Of two powers. It is finite, and 0 where there is no noise."""
    with np.errstate(all="ignore"):
        return np.asarray(np.minimum(np.nan_to_num(np.divide(noise, signal)), _MAX_RATIO))


def decibels(ratio: float) -> float:
    """The SQNR for a ratio of noise to signal."""
    return round(float(-10 * np.log10(max(ratio, 1 / _MAX_RATIO))), 2) + 0.0  # The sum is never -0.


def power(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def sqnr_db(wanted: Array, got: Array) -> float:
    return decibels(float(noise_ratio(power(wanted), power(got - wanted))))
