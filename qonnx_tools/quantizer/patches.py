"""The inputs that each output of a linear layer meets (its im2col rows), and their mean and Hessian."""

import math

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.hessian import Hessian

PATCH_VALUES = 4 << 20
"""Bounds the memory of the rows that a Hessian is estimated from."""
MIN_ROWS = 256
"""That bound always allows this many."""


def mean_patch(window: WindowAttributes | None, values: Array) -> Array:
    windows = _windows(window, values.mean(0, keepdims=True))
    return np.asarray(windows.mean(tuple(range(values.ndim - 2)), dtype=np.float64))


def half_hessians(
    window: WindowAttributes | None, float_inputs: Array, quantized_inputs: Array, weights: Array, input_scale: float
) -> tuple[Hessian, Hessian]:
    """For two halves of the samples, from a bounded number of output positions."""
    groups, _, depth = weights.shape
    windows = _windows(window, quantized_inputs)
    places = windows.shape[: float_inputs.ndim - 2]
    total = math.prod(places)
    wanted = min(max(tuning.MIN_HESSIAN_ROWS, tuning.HESSIAN_ROWS_PER_INPUT * depth), tuning.MAX_HESSIAN_ROWS)
    affordable = max(PATCH_VALUES // (groups * depth), MIN_ROWS)
    count = min(total, wanted, affordable)
    # In order, so that the halves are of different samples.
    chosen = np.unravel_index(np.sort(np.random.default_rng(0).choice(total, count, replace=False)), places)

    def chosen_rows(windows: Array) -> Array:
        return np.asarray(windows[chosen].reshape(count, groups, depth).swapaxes(0, 1))

    inputs = np.ascontiguousarray(chosen_rows(windows))
    del windows  # It may hold a padded copy of all the samples.
    errors = (chosen_rows(_windows(window, float_inputs)) - inputs) @ weights.mT.astype(np.float32)
    # Only ratios matter. A power of two keeps the squares within float32 and changes no digit.
    unit = np.float32(2.0 ** -round(np.log2(input_scale)))
    inputs *= unit
    errors *= unit
    # Bias correction takes care of the means.
    inputs -= inputs.mean(1, keepdims=True)
    errors -= errors.mean(1, keepdims=True)
    cut = count // 2
    return Hessian.of(inputs[:, :cut], errors[:, :cut]), Hessian.of(inputs[:, cut:], errors[:, cut:])


def _windows(window: WindowAttributes | None, values: Array) -> Array:
    """What each output meets, as a view of [sample, *position, channel, *tap]. A dense layer has no window."""
    values = values.reshape(-1, *values.shape[2:])
    if window is None:
        return values
    if window.pads.any():
        values = np.pad(values, [(0, 0), (0, 0), *window.pads.T])
    axes = tuple(range(2, values.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(values, window.spans, axes)
    taken = tuple(slice(None, None, step) for step in (1, 1, *window.strides, *window.dilations))
    return np.moveaxis(windows[taken], 1, len(axes) + 1)
