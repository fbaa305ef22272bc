"""Whether the raw values of an input share a range, and giving them one where they do not."""

from dataclasses import dataclass
from typing import Self, SupportsFloat

import numpy as np

from qonnx_tools.calibrate.extents import Extent
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Value
from qonnx_tools.passes.rules.affine import Affine
from qonnx_tools.passes.rules.carrying import Carry

_STEPS_IN_A_BYTE = 255
_ASSUMED_MAX_ABS = 3.0
"""Without data, rescaled values are taken to lie this far from zero, as standardized ones do."""


def assumed_extent(affine: Affine) -> Extent:
    """The raw values that `affine` would standardize."""
    scale = np.where(affine.scale == 0, np.inf, affine.scale)
    return Extent((-_ASSUMED_MAX_ABS - affine.shift) / scale, (_ASSUMED_MAX_ABS - affine.shift) / scale)


def loss_if_raw(extent: Extent, affine: Affine, fills: list[Array]) -> float:
    """How many dB more noise quantizing brings if `affine` is folded. Input and weights count alike."""
    width = _width([extent.low, extent.high, *fills])
    rescaled = _width([affine.scale * bound + affine.shift for bound in (extent.low, extent.high)])
    spans = extent.high.astype(np.float64) - extent.low
    # The largest scale sets the step of the weights, and each channel's spread multiplies their error.
    in_weights = _decibels(np.abs(affine.scale).max() * _rms(spans), _rms(affine.scale * spans))
    in_input = -np.inf if _is_lossless(extent, fills) else _decibels(width * _rms(affine.scale), rescaled)
    mean_power = (10 ** (in_weights / 10) + 10 ** (in_input / 10)) / 2
    return float(10 * np.log10(mean_power))


def _is_lossless(extent: Extent, fills: list[Array]) -> bool:
    """Whether 8 bits hold every value as it is, with these border values in their range."""
    return extent.is_whole and _width([extent.low, extent.high, *fills]) <= _STEPS_IN_A_BYTE


def _from_unit_range(extent: Extent, axis: int) -> Affine:
    """From -1..1 to the range of each channel along an axis. One that never varies takes the widest."""
    others = tuple(other for other in range(extent.low.ndim) if other != axis)
    low = extent.low.min(others, keepdims=True).astype(np.float64)
    high = extent.high.max(others, keepdims=True)
    half_width = (high - low) / 2
    scale = np.where(half_width > 0, half_width, half_width.max() or 1)
    return Affine.make(scale, shift=(high + low) / 2, rank=low.ndim)


@dataclass(frozen=True)
class Normalization:
    """A scale and shift that gives an input's channels one range, and the way to undo it in the layers behind."""

    affine: Affine
    carry: Carry
    gain: float
    """How many dB less of the input's quantization noise reaches the outputs of those layers."""

    @classmethod
    def best(cls, model: Model, source: Value, extent: Extent) -> Self | None:
        """Tries the channels on axis 1 and on the last axis."""
        rank = extent.low.ndim
        if rank < 2 or _is_lossless(extent, fills=[]):
            return None
        options = [cls._along(model, source, extent, axis) for axis in sorted({1, rank - 1})]
        return max(filter(None, options), key=lambda option: option.gain, default=None)

    @classmethod
    def _along(cls, model: Model, source: Value, extent: Extent, axis: int) -> Self | None:
        undo = _from_unit_range(extent, axis)
        carry = Carry(model)
        carry.follow(source, undo)
        if not carry.layers or carry.stops or carry.dropped:
            return None
        # The noise that reaches the outputs grows with the input's range and with the size of the weights.
        old_weights = _norm([layer.node.inputs[1].values for layer, _ in carry.layers])
        new_weights = _norm([layer.weights for layer, _ in carry.layers])
        old_noise = old_weights * _width([extent.low, extent.high])
        new_noise = new_weights * _width([np.array([-1, 1]), *carry.fills])
        normalize = Affine(scale=1 / undo.scale, shift=-undo.shift / undo.scale)
        return cls(normalize, carry, gain=_decibels(old_noise, new_noise))


def _norm(arrays: list[Array]) -> np.floating:
    return np.linalg.norm([np.linalg.norm(array) for array in arrays])


def _width(arrays: list[Array]) -> float:
    """Of the range that a quantizer must cover, which always includes zero."""
    high = max(0, *(array.max() for array in arrays))
    low = min(0, *(array.min() for array in arrays))
    return float(high) - float(low)


def _rms(array: Array) -> float:
    return float(np.sqrt(np.mean(array**2)))


def _decibels(size: SupportsFloat, reference: SupportsFloat) -> float:
    return float(20 * np.log10(float(size) / float(reference))) if size and reference else 0.0
