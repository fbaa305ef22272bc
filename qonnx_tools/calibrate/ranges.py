"""Choosing the range of a tensor, or one range for several, from their statistics."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from qonnx_tools.calibrate import tuning
from qonnx_tools.calibrate.bins import Intervals, edge_of
from qonnx_tools.calibrate.grid import Grid, Range
from qonnx_tools.calibrate.statistics import Detail, TensorStatistics
from qonnx_tools.fixedpoint import Array

Method = Literal["minmax", "percentile", "kld", "mse", "output"]

ClippingNoise = Callable[[Array, int], Array]
"""From the magnitudes at which a range might end, and their sign, to the noise of cutting off what lies beyond."""

_LEAST_PROBABILITY = 1e-12
"""Keeps the divergence finite where a code has only clipped values."""


@dataclass(frozen=True)
class RangeRule:
    method: Method = "minmax"
    percentile: float = 99.99
    headroom: float = tuning.DEFAULT_HEADROOM
    """The largest factor by which the output-aware method may widen what was seen."""

    @property
    def detail(self) -> Detail:
        if self.method == "minmax":
            return Detail.NONE
        return Detail.SENSITIVITY if self.method == "output" else Detail.HISTOGRAM


def observed_range(tensors: Sequence[TensorStatistics]) -> Range:
    return Range(min(0.0, *(tensor.low for tensor in tensors)), max(0.0, *(tensor.high for tensor in tensors)))


def choose_range(tensors: Sequence[TensorStatistics], rule: RangeRule, grid: Grid, limits: Range) -> Range:
    """`limits` are where values cannot go, or no longer matter."""
    seen = observed_range(tensors).within(limits)
    if rule.method == "minmax":
        return seen
    if rule.method == "output":
        return _least_output_noise(tensors, seen, grid, limits, rule.headroom)
    histogram = reduce(operator.add, (tensor.histogram for tensor in tensors if tensor.histogram)).intervals()
    if not len(histogram.sums):
        return seen
    if rule.method == "percentile":
        return _percentiles(histogram, rule.percentile).within(seen).union(Range(0, 0))
    if rule.method == "mse":
        return _least_squared_error(histogram, seen, grid)
    return _least_divergence(histogram, seen, grid)


def _percentiles(histogram: Intervals, percentile: float) -> Range:
    lower, upper, counts = histogram
    clipped = (1 - percentile / 100) * counts.sum()
    first = np.searchsorted(np.cumsum(counts), clipped, "right")
    last = np.searchsorted(np.cumsum(counts[::-1]), clipped, "right")
    return Range(float(lower[first]), float(upper[::-1][last]))


def _cheapest(lows: Array, highs: Array, grid: Grid, sensitivity: float, clipping: ClippingNoise) -> Range:
    """The pair of ends with the least sum of rounding noise and clipping noise."""
    lows, highs = np.meshgrid(np.unique(lows), np.unique(highs))
    scale, below = grid.cover(lows, highs)
    # Values up to half a step beyond the last code are only rounded.
    negative_end = (below + 0.5) * scale
    positive_end = (2**grid.bits - 0.5 - below) * scale
    # An error that is uniform over one step has a variance of step**2 / 12.
    cost = sensitivity * scale**2 / 12 + clipping(negative_end, -1) + clipping(positive_end, 1)
    best = int(np.argmin(cost))
    return Range(float(lows.flat[best]), float(highs.flat[best]))


def _least_squared_error(histogram: Intervals, seen: Range, grid: Grid) -> Range:
    lower, upper, counts = histogram
    centres = np.clip((lower + upper) / 2, *seen)

    def clipping(ends: Array, sign: int) -> Array:
        values = sign * centres[::sign]
        first_clipped = np.searchsorted(values, ends)

        def clipped_sum(power: int) -> Array:
            terms = counts[::sign] * values**power
            suffix_sums = np.append(np.cumsum(terms[::-1])[::-1], 0)
            return np.asarray(suffix_sums[first_clipped])

        return np.asarray(clipped_sum(2) - 2 * ends * clipped_sum(1) + ends**2 * clipped_sum(0))

    cuts = tuning.HISTOGRAM_CUTS
    return _cheapest(seen.low * cuts, seen.high * cuts, grid, counts.sum(), clipping)


def _least_divergence(histogram: Intervals, seen: Range, grid: Grid) -> Range:
    """Scans for the range whose codes keep the distribution best, by Kullback-Leibler divergence."""
    if seen.low == seen.high:
        return seen
    edges = np.linspace(*seen, tuning.KL_BINS + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    shares = _shares_between(edges, histogram)
    smooth = _without_spikes(shares)

    best = seen
    least = np.inf
    for cut in tuning.HISTOGRAM_CUTS[::2] * max(-seen.low, seen.high):
        candidate = seen.within(Range(-cut, cut))
        scale, below = grid.cover(*candidate)
        codes = np.rint(centres / scale) + below
        inside = (codes >= 0) & (codes < 2**grid.bits)
        if shares[~inside].sum() > tuning.KL_MAX_CLIPPED:
            break
        divergence = _divergence(smooth, codes, inside)
        if divergence < least:
            best = candidate
            least = divergence
    return best


def _shares_between(edges: Array, histogram: Intervals) -> Array:
    """The histogram over other bins. The outer two take all that lies beyond them."""
    lower, upper, counts = histogram
    cumulative = np.cumsum(counts)
    knots = np.stack([lower, upper], 1).ravel()
    below_knot = np.stack([cumulative - counts, cumulative], 1).ravel()
    below_edge = np.interp(edges, knots, below_knot)
    below_edge[0] = 0
    below_edge[-1] = cumulative[-1]
    return np.asarray(np.diff(below_edge) / cumulative[-1])


def _without_spikes(shares: Array) -> Array:
    """A value that repeats, such as a plain background, is kept by any range, yet would reward the narrowest."""
    radius = tuning.KL_SPIKE_RADIUS
    around = np.lib.stride_tricks.sliding_window_view(np.pad(shares, radius, "edge"), 2 * radius + 1)
    ceiling = np.maximum(tuning.KL_SPIKE_RATIO * np.median(around, axis=1), tuning.KL_MIN_SPIKE)
    return np.asarray(np.minimum(shares, ceiling))


def _divergence(shares: Array, codes: Array, inside: Array) -> float:
    """Between the clipped distribution, and the one in which each code spreads its share evenly."""
    kept = shares[inside]
    cells = codes[inside].astype(np.int64)
    clipped = kept.copy()
    clipped[0] += shares[~inside & (codes < 0)].sum()
    clipped[-1] += shares[~inside & (codes > 0)].sum()
    used = clipped > 0
    spread = np.bincount(cells, kept)[cells[used]] / np.bincount(cells, used)[cells[used]]
    spread = np.maximum(spread / kept.sum(), _LEAST_PROBABILITY)
    wanted = clipped[used] / clipped.sum()
    return float(wanted @ np.log(wanted / spread))


def _least_output_noise(
    tensors: Sequence[TensorStatistics], seen: Range, grid: Grid, limits: Range, headroom: float
) -> Range:
    sensitivity = sum(tensor.sensitivity.total for tensor in tensors if tensor.sensitivity)
    if not sensitivity:
        return seen

    def clipping(ends: Array, sign: int) -> Array:
        limit = limits.high if sign > 0 else -limits.low
        noise = sum(_expected_clipping(tensor, ends, sign, limit) for tensor in tensors)
        return np.where(ends < tuning.AT_LIMIT * limit, noise, 0)

    factors = tuning.OUTPUT_AWARE_ENDS[max(headroom, 1) >= tuning.OUTPUT_AWARE_ENDS]
    lows = np.clip(seen.low * factors, *limits)
    highs = np.clip(seen.high * factors, *limits)
    return _cheapest(lows, highs, grid, sensitivity, clipping)


def _expected_clipping(tensor: TensorStatistics, ends: Array, sign: int, limit: float) -> Array:
    """The noise seen on the data, plus that of one new record in each channel."""
    sensitivity = tensor.sensitivity
    peak = tensor.high if sign > 0 else -tensor.low
    if sensitivity is None or peak <= 0:
        return np.zeros_like(ends)
    edges = sign * edge_of(sensitivity.clipping.keys)
    known_from = peak * tuning.CLIPPING_KNOWN_FROM
    known = (edges >= known_from) & (edges < peak)
    seen = np.interp(ends, np.append(edges[known], peak), np.append(sensitivity.clipping.sums[known], 0))
    # Further down nothing was measured, so take it that every value is cut.
    seen += np.where(ends < known_from, sensitivity.total * np.maximum(min(peak, limit) - ends, 0) ** 2, 0)

    tails = sensitivity.channels.tail(sign)
    lengths = np.maximum(tails.length, tuning.MIN_TAIL * peak)
    knots = peak * tuning.OUTPUT_AWARE_ENDS
    headroom = (knots[:, None] - tails.peak) / lengths
    # The mean squared excess of an exponential record over an end that lies so many lengths beyond the peak.
    excess = lengths**2 * np.where(headroom > 0, 2 * np.exp(-np.maximum(headroom, 0)), 2 - 2 * headroom + headroom**2)
    return np.asarray(seen + np.interp(ends, knots, (1 + tuning.CHANCE_SHARE) * excess @ sensitivity.per_value))
