"""Whether the raw values of an input share a range, and giving them one where they do not."""

from dataclasses import dataclass
from itertools import islice
from typing import Self, SupportsFloat

import numpy as np

from qonnx_tools.data import Samples
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Value
from qonnx_tools.passes.rules.affine import Affine
from qonnx_tools.passes.rules.carrying import Carry

_SAMPLES_READ = 256
_ASSUMED_MAX_ABS = 3.0
"""Without data, rescaled values are taken to lie this far from zero, as standardized ones do."""


@dataclass(frozen=True)
class Extent:
    """The least and the greatest value of each element of an input."""

    low: Array
    high: Array
    is_whole: bool = False
    """Whether all values are whole numbers."""

    @classmethod
    def measure(cls, samples: Samples | None) -> dict[str, Self]:
        found: dict[str, Self] = {}
        for feed in islice(samples or (), _SAMPLES_READ):
            for name, given in feed.items():
                array = given.astype(np.float32)
                old = found.get(name) or cls(array, array, True)
                is_whole = old.is_whole and bool((array == np.round(array)).all())
                found[name] = cls(np.minimum(old.low, array), np.maximum(old.high, array), is_whole)
        return found

    @classmethod
    def assume(cls, affine: Affine) -> Self:
        scale = np.where(affine.scale == 0, np.inf, affine.scale)
        return cls((-_ASSUMED_MAX_ABS - affine.shift) / scale, (_ASSUMED_MAX_ABS - affine.shift) / scale)

    def is_lossless(self, fills: list[Array]) -> bool:
        """Whether 8 bits hold every value as it is, with these border values in their range."""
        return self.is_whole and _width([self.low, self.high, *fills]) <= 255

    def loss_if_raw(self, affine: Affine, fills: list[Array]) -> float:
        """How many dB more noise quantizing brings if `affine` is folded. Input and weights count alike."""
        width = _width([self.low, self.high, *fills])
        rescaled = _width([affine.scale * bound + affine.shift for bound in (self.low, self.high)])
        spans = self.high.astype(np.float64) - self.low
        # The largest scale sets the step of the weights, and each channel's spread multiplies their error.
        in_weights = _decibels(np.abs(affine.scale).max() * _rms(spans), _rms(affine.scale * spans))
        in_input = -np.inf if self.is_lossless(fills) else _decibels(width * _rms(affine.scale), rescaled)
        return float(10 * np.log10((10 ** (in_weights / 10) + 10 ** (in_input / 10)) / 2))

    def from_unit_range(self, axis: int) -> Affine:
        """From -1..1 to the range of each channel along an axis. One that never varies takes the widest."""
        others = tuple(other for other in range(self.low.ndim) if other != axis)
        low, high = self.low.min(others, keepdims=True).astype(np.float64), self.high.max(others, keepdims=True)
        half_width = (high - low) / 2
        return Affine.make(np.where(half_width > 0, half_width, half_width.max() or 1), (high + low) / 2, low.ndim)


@dataclass(frozen=True)
class Normalization:
    """A scale and shift that gives an input's channels one range, and the way to undo it in the layers behind."""

    affine: Affine
    carry: Carry
    gain: float
    """How many dB less of the input's quantization noise reaches the outputs of those layers."""

    @classmethod
    def best(cls, model: Model, source: Value, extent: Extent) -> Self | None:
        options = []
        for axis in sorted({1, extent.low.ndim - 1}) if extent.low.ndim > 1 and not extent.is_lossless([]) else []:
            undo = extent.from_unit_range(axis)
            carry = Carry(model)
            carry.follow(source, undo)
            if carry.layers and not carry.stops and not carry.dropped:
                before = np.linalg.norm([np.linalg.norm(layer.node.inputs[1].values) for layer, _ in carry.layers])
                after = np.linalg.norm([np.linalg.norm(layer.weights) for layer, _ in carry.layers])
                gain = _decibels(
                    before * _width([extent.low, extent.high]), after * _width([np.array([-1, 1]), *carry.fills])
                )
                options.append(cls(Affine(1 / undo.scale, -undo.shift / undo.scale), carry, gain))
        return max(options, key=lambda option: option.gain, default=None)


def _width(arrays: list[Array]) -> float:
    """Of the range that a quantizer must cover, which always includes zero."""
    return float(max(0, *(array.max() for array in arrays))) - float(min(0, *(array.min() for array in arrays)))


def _rms(array: Array) -> float:
    return float(np.sqrt(np.mean(array**2)))


def _decibels(size: SupportsFloat, reference: SupportsFloat) -> float:
    return float(20 * np.log10(float(size) / float(reference))) if size and reference else 0.0
