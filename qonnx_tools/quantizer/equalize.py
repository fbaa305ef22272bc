"""Cross-layer equalization: a factor for each channel, so that all channels of a tensor use its one scale well."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qonnx_tools.calibrate.statistics import TINY, Extremes
from qonnx_tools.fixedpoint import Array
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.channel_statistics import ChannelSensitivity, Layout
from qonnx_tools.quantizer.channels import Channels, Rescaling

_ROUNDING_SNR = 12 * 255**2
"""The square of an 8-bit range over the variance of its rounding errors."""


@dataclass(frozen=True)
class _Term:
    """One tensor's part in the noise, with an entry for each of its channels."""

    labels: Array
    extents: Array
    sensitivity: Array


def equalizing_factors(
    count: int,
    layouts: Mapping[str, Layout],
    ranges: Mapping[str, Extremes],
    sensitivities: Mapping[str, ChannelSensitivity],
) -> Array:
    """What to divide each label by, to minimise the sum over tensors of `range**2 * sum(sensitivity * factor**2)`.

    A range is taken as a norm of its channels' extents. That is smooth, so a fixed-point iteration finds the minimum.
    """
    found = (_term(layout.labels, ranges[name], sensitivities[name]) for name, layout in layouts.items())
    terms = [term for term in found if term]
    norm = tuning.EQUALIZATION_NORM
    factors = np.ones(count)
    for _ in range(tuning.EQUALIZATION_ITERATIONS):
        # A larger factor narrows the ranges that a label crowds, and raises its own noise. At the minimum they balance.
        crowding = np.zeros(count)
        noise = np.zeros(count)
        for term in terms:
            extents = term.extents / factors[term.labels]
            sensitivity = term.sensitivity * factors[term.labels] ** 2
            shares = (extents / extents.max()) ** norm
            squared_range = extents.max() ** 2 * shares.sum() ** (2 / norm)
            crowding[term.labels] += squared_range * sensitivity.sum() * shares / shares.sum()
            noise[term.labels] += squared_range * sensitivity
        adjustable = noise > 0
        adjustable[0] = False  # Label 0 marks the values that must stay as they are.
        factors[adjustable] *= (crowding[adjustable] / noise[adjustable]) ** (1 / (norm + 2))
        factors = np.clip(factors, 1 / tuning.MAX_EQUALIZATION_FACTOR, tuning.MAX_EQUALIZATION_FACTOR)
    return factors


def _term(labels: Array, ranges: Extremes, measured: ChannelSensitivity) -> _Term | None:
    """None for a tensor that has no free channel, or that causes no noise."""
    extents = _extents(ranges, measured)
    sensitivity = measured.actual + tuning.POTENTIAL_SHARE * measured.potential
    mean_noise = float(np.mean(sensitivity * extents**2))
    if not (labels.any() and mean_noise > 0):
        return None
    negligible = tuning.NEGLIGIBLE_NOISE * mean_noise
    sensitivity = np.maximum(sensitivity, negligible / extents.max() ** 2)
    cautious = _doubt(ranges, measured) * np.sqrt(extents**2 + negligible / sensitivity)
    return _Term(labels, np.minimum(cautious, extents.max()), sensitivity)


def _doubt(ranges: Extremes, measured: ChannelSensitivity) -> float:
    """With little data, a channel may only seem small. Those within this factor of the largest count as large."""
    evidence = ranges.samples * max(float(measured.nonzero.max()), 1) ** tuning.POSITION_EXPONENT
    return float(max(tuning.ENOUGH_SAMPLES / evidence, 1) ** 2)


def _extents(ranges: Extremes, measured: ChannelSensitivity) -> Array:
    """How far each channel's range should go: to where more headroom saves as much noise as it costs."""
    rounded_values = np.maximum(measured.nonzero * ranges.samples, 1)
    extents = []
    for tail in ranges.tails:
        odds = _ROUNDING_SNR * tail.length / np.maximum(tail.peak + tail.length, TINY) / rounded_values
        extents.append(tail.peak + tail.length * np.log(np.maximum(odds, 1)))
    return np.asarray(np.maximum(*extents))


def scalings(channels: Channels, factors: Array) -> dict[str, Rescaling]:
    found = {name: factors[labels] for name, labels in channels.labels.items()}
    return {name: Rescaling(scale, np.zeros(())) for name, scale in found.items() if (scale != 1).any()}
