"""Gathering statistics, a batch at a time."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from qonnx_tools.calibrate import tuning
from qonnx_tools.calibrate.bins import SIGN_KEY, Bins, edge_of, keys_of
from qonnx_tools.calibrate.fills import Fills
from qonnx_tools.calibrate.gradients import Gradients
from qonnx_tools.calibrate.levels import Levels
from qonnx_tools.calibrate.long_integers import LongIntegers
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Detail, Extremes, Sensitivity, Statistics, TensorStatistics, require_finite
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.runner import Batch, Runner

KEYS_PER_THRESHOLD = 4
"""Clipping is measured at every so many bins: 32 thresholds to each doubling."""
THRESHOLDS = 68
"""A little over two doublings, which reaches down to `tuning.CLIPPING_MEASURED_FROM`."""
MAX_CHANNELS = 2048
"""A tensor with more counts as one channel, which bounds the size of its statistics."""
NO_BINS = Bins(np.zeros(0, np.int64), np.zeros(0))


class Collector:
    def __init__(self, network: Network, detail: Detail, warn: Callable[[str], None]) -> None:
        self._network = network
        self._detail = detail
        self._gradients = Gradients(network) if Detail.SENSITIVITY in detail else None
        needed = self._gradients.needs if self._gradients else []
        self._fills = Fills(network)
        self._long_integers = LongIntegers(network, warn)
        wanted = [*network.observed, *needed, *self._long_integers.names]
        self._runner = Runner(network.parts.proto, wanted, optimize=True)

    def collect(self, batches: Iterable[Batch]) -> Statistics:
        tensors: dict[str, TensorStatistics] = {}
        levels: dict[str, Levels] = {}
        for batch in batches:
            values = self._runner.run(batch)
            self._long_integers.check(values)
            gradients = self._gradients.of(values) if self._gradients else {}
            values = self._fills.tamed(values)
            for name in self._network.observed:
                found = self._observe(name, values[name], gradients.get(name), tensors.get(name))
                tensors[name] = tensors[name] + found if name in tensors else found
            for name, given in batch.items():
                if given.dtype.kind == "f" and given.size:
                    seen = Levels.of(given)
                    levels[name] = levels.get(name, seen) + seen
        return Statistics(self._network.fingerprint, tensors, levels=levels)

    def _observe(
        self, name: str, values: Array, gradient: Array | None, earlier: TensorStatistics | None
    ) -> TensorStatistics:
        if not values.size:
            values = np.zeros((len(values), 1), np.float32)
        channel_count = 1 if gradient is None else _channel_count(values)
        values = values.reshape(len(values), channel_count, -1)
        lows = values.min(2)
        highs = values.max(2)
        require_finite(name, lows, highs)
        extremes = Extremes.of(lows.min(1), highs.max(1))
        histogram = Bins.counting(values) if Detail.HISTOGRAM in self._detail else None
        if not self._gradients:
            return TensorStatistics(extremes, histogram)

        channels = Extremes.of(lows, highs)
        unknown = Sensitivity(
            channels, per_channel=np.zeros(channel_count), nonzero=np.zeros(channel_count), power=0.0, clipping=NO_BINS
        )
        if gradient is None or not gradient.size:
            return TensorStatistics(extremes, histogram, unknown)
        so_far = extremes + earlier.extremes if earlier else extremes
        with np.errstate(over="ignore", invalid="ignore"):
            sensitivity = _sensitivity(values, gradient.reshape(values.shape), channels, so_far)
        # Masks hold the lowest float, and gradients blow up at a pole.
        is_finite = np.isfinite(sensitivity.total + sensitivity.power + sensitivity.clipping.sums.sum())
        return TensorStatistics(extremes, histogram, sensitivity if is_finite else unknown)


def _channel_count(values: Array) -> int:
    """Only [sample, batch of one, channel, ...] is known to have its channels in one place."""
    if values.ndim > 2 and values.shape[1] == 1 and values.shape[2] <= MAX_CHANNELS:
        return int(values.shape[2])
    return 1


def _sensitivity(values: Array, gradient: Array, channels: Extremes, so_far: Extremes) -> Sensitivity:
    """The arrays are [sample, channel, position]."""
    nonzero = (values != 0).astype(np.float32)
    gradient = gradient * nonzero
    flat = values.ravel()
    sensitivity = Sensitivity(
        channels,
        per_channel=np.vecdot(gradient, gradient).sum(0, dtype=np.float64),
        nonzero=np.vecdot(nonzero, nonzero).sum(0, dtype=np.float64),
        power=float(flat @ flat),
        clipping=NO_BINS,
    )
    clipping = NO_BINS
    for extreme in (min(so_far.lows[0], 0), max(so_far.highs[0], 0)):
        cut = tuning.CLIPPING_MEASURED_FROM * extreme
        if not cut:
            continue
        places = np.flatnonzero(flat > cut if cut > 0 else flat < cut)
        if places.size:
            samples, owners = np.divmod(places // values.shape[2], values.shape[1])
            clipping += _clipping_noise(flat[places], gradient.ravel()[places], samples, sensitivity.per_value[owners])
    return replace(sensitivity, clipping=clipping)


def _clipping_noise(values: Array, gradient: Array, samples: Array, usual_sensitivity: Array) -> Bins:
    """For values of one sign. The errors within a sample add up before they are squared, as they share that sign."""
    keys = keys_of(values) // KEYS_PER_THRESHOLD
    last = int(keys.max())
    first_of_sign = last - last % (SIGN_KEY // KEYS_PER_THRESHOLD)
    thresholds = np.arange(max(last - THRESHOLDS, first_of_sign), last + 1)
    edges = edge_of(thresholds * KEYS_PER_THRESHOLD)
    width = len(thresholds)
    places = np.maximum(keys.astype(np.intp) - thresholds[0], 0)
    values = values.astype(np.float64)

    def beyond(cells: Array, weights: Array, rows: int) -> Array:
        """For each row and threshold, the sum of the weights at that threshold or a further one."""
        sums = np.bincount(cells, weights, rows * width).reshape(rows, width)
        return np.cumsum(sums[:, ::-1], axis=1)[:, ::-1]

    # For each sample and edge: sum(gradient * (value - edge)).
    cells = samples * width + places
    sample_count = int(samples[-1]) + 1
    errors = beyond(cells, gradient * values, sample_count) - edges * beyond(cells, gradient, sample_count)
    # For each edge: sum(usual sensitivity * (value - edge)**2).
    count, total, squares = (beyond(places, usual_sensitivity * values**power, 1)[0] for power in range(3))
    by_chance = squares - 2 * edges * total + edges**2 * count
    return Bins(thresholds * KEYS_PER_THRESHOLD, (errors**2).sum(0) + tuning.CHANCE_SHARE * by_chance)
