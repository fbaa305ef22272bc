"""The inputs that each output of a linear layer meets (its im2col rows), and their mean and Hessian."""

import math

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import shape_of
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.ops.weights import LinearWeights
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.hessian import Hessian

PATCH_VALUES = 4 << 20
"""Bounds the memory of the rows that a Hessian is estimated from."""
MIN_ROWS = 256
"""That bound always allows this many."""


def mean_patch(layer: LinearWeights, values: Array) -> Array:
    windows = _windows(layer, values.mean(0, keepdims=True))
    return np.asarray(windows.mean(tuple(range(values.ndim - 2)), dtype=np.float64))


def half_hessians(
    layer: LinearWeights, float_inputs: Array, quantized_inputs: Array, weights: Array, input_scale: float
) -> tuple[Hessian, Hessian]:
    """For two halves of the samples, from a bounded number of output positions."""
    groups, _, depth = weights.shape
    windows = _windows(layer, quantized_inputs)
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
    errors = (chosen_rows(_windows(layer, float_inputs)) - inputs) @ weights.mT.astype(np.float32)
    # Only ratios matter. A power of two keeps the squares within float32 and changes no digit.
    unit = np.float32(2.0 ** -round(np.log2(input_scale)))
    inputs *= unit
    errors *= unit
    # Bias correction takes care of the means.
    inputs -= inputs.mean(1, keepdims=True)
    errors -= errors.mean(1, keepdims=True)
    cut = count // 2
    return Hessian.of(inputs[:, :cut], errors[:, :cut]), Hessian.of(inputs[:, cut:], errors[:, cut:])


def _windows(layer: LinearWeights, values: Array) -> Array:
    """What each output meets, as a view of [sample, *position, channel, *tap]. A dense layer has no window."""
    values = values.reshape(-1, *values.shape[2:])
    window = layer.window
    if window is None:
        return values
    strides = window.strides
    if layer.is_transposed:
        values = _spread(window, values)
        strides = [1] * len(strides)
    elif window.pads.any():
        values = np.pad(values, [(0, 0), (0, 0), *window.pads.T])
    axes = tuple(range(2, values.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(values, window.spans, axes)
    tap_steps = [-dilation if layer.is_transposed else dilation for dilation in window.dilations]
    taken = tuple(slice(None, None, step) for step in (1, 1, *strides, *tap_steps))
    return np.moveaxis(windows[taken], 1, len(axes) + 1)


def _spread(window: WindowAttributes, values: Array) -> Array:
    """The inputs with zeros between and round them. A transposed convolution slides its reversed taps over that."""
    results = shape_of(window.node.outputs[0])[2:]
    crops = np.maximum(window.pads[0], 0)
    for axis, (stride, span, crop, result) in enumerate(zip(window.strides, window.spans, crops, results, strict=True)):
        signal = np.moveaxis(values, 2 + axis, 0)
        places = np.arange(len(signal)) * stride + span - 1 - crop
        spread = np.zeros((result + span - 1, *signal.shape[1:]), values.dtype)
        is_met = (places >= 0) & (places < len(spread))
        spread[places[is_met]] = signal[is_met]
        values = np.moveaxis(spread, 0, 2 + axis)
    return values
