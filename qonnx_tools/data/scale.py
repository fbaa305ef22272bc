"""Noticing that two sets of samples were not prepared alike."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from qonnx_tools.data.samples import Samples

_SAMPLES_SEEN = 2000
_CLEAR_RATIO = 4
"""A typical sample must peak this many times higher than any of the other set."""
_CLEARLY_NEGATIVE = 0.4
"""As a share of the span of a set without negative values. Centring that set would take it to a half."""


@dataclass(frozen=True)
class _Extent:
    low: float
    high: float
    typical_peak: float
    """The median of the samples' largest magnitudes, which one outlier does not move."""


def scale_mismatches(calibration: Samples, evaluation: Samples) -> list[str]:
    """A message for each input whose evaluation data is on a clearly different scale from its calibration data."""
    expected = _extents(calibration)
    found = _extents(evaluation)
    messages = []
    for name, wanted in expected.items():
        got = found.get(name)
        if got and (_is_beyond(got, wanted) or _is_beyond(wanted, got)):
            messages.append(
                f'{evaluation.source}: input "{name}" spans {got.low:.4g} to {got.high:.4g}, but {wanted.low:.4g} to '
                f"{wanted.high:.4g} in {calibration.source}. Prepare both sets as the training data was prepared."
            )
    return messages


def _is_beyond(one: _Extent, other: _Extent) -> bool:
    """Whether `one` is several times as large as `other` ever gets, or is shifted well outside it."""
    max_abs = max(-other.low, other.high)
    span = other.high - other.low
    if one.typical_peak > _CLEAR_RATIO * max_abs:
        return True
    centred_against_positive = other.low >= 0 and one.low < -_CLEARLY_NEGATIVE * span and one.high > 0
    return centred_against_positive or one.low > other.high + span


def _extents(samples: Samples) -> dict[str, _Extent]:
    ends: dict[str, list[tuple[float, float]]] = {}
    for feed in islice(samples, _SAMPLES_SEEN):
        for name, array in feed.items():
            ends.setdefault(name, []).append((float(array.min()), float(array.max())))
    return {
        name: _Extent(np.min(pairs), np.max(pairs), float(np.median(np.abs(pairs).max(axis=1))))
        for name, pairs in ends.items()
    }
