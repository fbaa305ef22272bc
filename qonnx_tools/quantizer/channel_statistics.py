"""Statistics for each channel of each tensor."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from qonnx_tools.calibrate.batches import sample_count
from qonnx_tools.calibrate.fills import Fills
from qonnx_tools.calibrate.gradients import Gradients
from qonnx_tools.calibrate.statistics import Extremes, TensorStatistics, require_finite
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Value
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.channels import Channels, Rescaling
from qonnx_tools.quantizer.plan import Headroom


class Layout:
    """Where the values of each label lie in a tensor."""

    def __init__(self, labels: Array) -> None:
        self._shape = labels.shape
        self._order = np.argsort(labels.ravel(), kind="stable")
        self.labels, self._starts = np.unique(labels.ravel()[self._order], return_index=True)

    def reduce(self, values: Array, how: np.ufunc) -> Array:
        """From a batch to [sample, label]."""
        if len(self.labels) == 1:
            return np.asarray(how.reduce(values.reshape(len(values), -1), axis=1))[:, None]
        axes = tuple(axis + 1 for axis, size in enumerate(self._shape) if size == 1)
        partly = how.reduce(values, axis=axes).reshape(len(values), -1)
        return np.asarray(how.reduceat(partly[:, self._order], self._starts, axis=1))

    def pick(self, figures: Array) -> Array:
        """From figures that broadcast against the labels, to one for each label."""
        return np.broadcast_to(figures, self._shape).ravel()[self._order[self._starts]]


def channel_extremes(
    runner: Runner,
    layouts: Mapping[str, Layout],
    batches: Iterable[Batch],
    tamed: Callable[[Batch], Batch] = lambda batch: batch,
) -> dict[str, Extremes]:
    found: dict[str, Extremes] = {}
    for batch in batches:
        for name, values in tamed(runner.run(batch)).items():
            layout = layouts[name]
            new = Extremes.of(layout.reduce(values, np.minimum), layout.reduce(values, np.maximum))
            require_finite(name, new.lows, new.highs)
            found[name] = found[name] + new if name in found else new
    return found


@dataclass(frozen=True)
class ChannelSensitivity:
    """For each label, as the mean of the samples."""

    actual: Array
    """The output noise that rounding errors of unit variance cause. Zeros are exact, and do not count."""
    nonzero: Array
    """How many of its values are not zero."""
    potential: Array
    """The noise if none were zero."""


class Profiler:
    """For the observed tensors and any `others`."""

    def __init__(self, channels: Channels, others: Iterable[Value] = ()) -> None:
        self.network = channels.network
        values = [*(self.network.tensors[name] for name in self.network.observed), *others]
        self.layouts = {value.name: Layout(channels.of(value)) for value in values}
        self.sensitivities: dict[str, ChannelSensitivity] = {}
        """Empty until they are measured."""
        self._runner = Runner(self.network.parts.proto, self.layouts, optimize=True)

    def ranges(self, batches: Iterable[Batch]) -> dict[str, Extremes]:
        return channel_extremes(self._runner, self.layouts, batches, Fills(self.network).tamed)

    def measure_sensitivities(self, batches: Iterable[Batch]) -> None:
        gradients = Gradients(self.network)
        runner = Runner(self.network.parts.proto, gradients.needs, optimize=True)
        # A row for each field of a ChannelSensitivity.
        sums = {name: np.zeros((3, len(layout.labels))) for name, layout in self.layouts.items()}
        samples = 0
        for batch in batches:
            values = runner.run(batch)
            samples += sample_count(batch)
            for name, gradient in gradients.of(values).items():
                if layout := self.layouts.get(name):
                    nonzero = (values[name] != 0).astype(np.float32)
                    squares = np.square(gradient)
                    sums[name] += [layout.reduce(each, np.add).sum(0) for each in (squares * nonzero, nonzero, squares)]
        self.sensitivities = {
            name: ChannelSensitivity(*np.nan_to_num(total / samples, posinf=0)) for name, total in sums.items()
        }

    def statistics(
        self, ranges: Mapping[str, Extremes], rescalings: Mapping[str, Rescaling]
    ) -> dict[str, TensorStatistics]:
        """The extremes that whole tensors would have after some are rescaled."""
        found = {}
        for name in self.network.observed:
            channels = _rescaled(ranges[name], self._by_label(name, rescalings))
            found[name] = TensorStatistics(Extremes.of(channels.lows.min(1), channels.highs.max(1)))
        return found

    def headroom(self, name: str, seen: Extremes, rescalings: Mapping[str, Rescaling], earlier: Headroom) -> Headroom:
        """That of a tensor after it is rescaled, given what earlier passes have left it."""
        change = self._by_label(name, rescalings)
        rescaled = _rescaled(seen, change)
        width = _width(rescaled)
        if not width:
            return earlier
        sensitivity = np.ones(len(change.scale))
        if self.sensitivities and self.sensitivities[name].actual.any():
            sensitivity = self.sensitivities[name].actual
        gained = earlier.gained * _width(seen) / width * np.sqrt(sensitivity.sum() / (sensitivity @ change.scale**2))
        advised = np.clip(_width(rescaled, tuning.HEADROOM_TAILS) / width, 1, max(gained, 1))
        return Headroom(float(gained), float(advised))

    def _by_label(self, name: str, rescalings: Mapping[str, Rescaling]) -> Rescaling:
        change = rescalings.get(name, Rescaling(np.ones(()), np.zeros(())))
        return Rescaling(self.layouts[name].pick(change.scale), self.layouts[name].pick(change.offset))


def _rescaled(seen: Extremes, change: Rescaling) -> Extremes:
    lows = (seen.lows - change.offset) / change.scale
    highs = (seen.highs - change.offset) / change.scale
    return Extremes(seen.samples, lows, highs)


def _width(channels: Extremes, tail_lengths: float = 0) -> float:
    """Of the range that holds every channel, and so many tail lengths beyond its peaks."""
    return sum(float((tail.peak + tail_lengths * tail.length).max()) for tail in channels.tails)
