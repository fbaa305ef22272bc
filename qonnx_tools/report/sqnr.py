"""The signal-to-quantization-noise ratio."""

import numpy as np

from qonnx_tools.fixedpoint import Array

MAX_DECIBELS = 200.0
"""Stands for no error at all, as JSON has no infinity."""


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers."""
    if noise == 0:
        return MAX_DECIBELS
    if signal == 0:
        return -MAX_DECIBELS
    ratio = np.nan_to_num(10 * np.log10(signal / noise))
    return round(float(np.clip(ratio, -MAX_DECIBELS, MAX_DECIBELS)), 2)


def power(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def sqnr_db(wanted: Array, got: Array) -> float:
    return decibels(power(wanted), power(got - wanted))
