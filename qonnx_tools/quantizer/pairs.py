"""Weights that cannot saturate onnxruntime's integer kernels.

On x86 without VNNI, the kernels for uint8 activations and int8 weights add two products at a time in 16 bits, and
saturate. Signed activations are made unsigned first. Which two weights of an output channel meet depends on how the
kernel packs them, so the bound is on the two largest. Arrays have a row for each output channel.
"""

import numpy as np

from qonnx_tools.fixedpoint import Array

MAX_PAIR = np.iinfo(np.int16).max // np.iinfo(np.uint8).max
"""Two weights whose magnitudes add up to no more than this are safe with any activations."""


def largest_pairs(rows: Array) -> Array:
    magnitudes = np.abs(rows)
    if rows.shape[1] > 2:
        magnitudes = np.partition(magnitudes, -2, axis=1)[:, -2:]
    return np.asarray(magnitudes.sum(1))


def pair_limits(steps: Array) -> Array:
    """The largest magnitude that each code may get, given the weights divided by their scales.

    The largest weight of a row takes what it needs beyond half of the bound, and all others get what that leaves.
    """
    magnitudes = np.abs(steps)
    largest = np.clip(np.rint(magnitudes.max(1, keepdims=True)), MAX_PAIR // 2, MAX_PAIR - 1)
    is_largest = np.arange(steps.shape[1]) == magnitudes.argmax(1)[:, None]
    return np.asarray(np.where(is_largest, largest, MAX_PAIR - largest))
