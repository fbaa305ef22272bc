"""The calls on which a result is compared with its original."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from qonnx_tools.calibrate.dataset import Dataset
from qonnx_tools.calibrate.network import Network
from qonnx_tools.data import Feed, Samples
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.runner import Runner
from qonnx_tools.graph.state import starts_recording, state_pairs
from qonnx_tools.quality import tuning
from qonnx_tools.quality.decisions import class_scores
from qonnx_tools.quality.meaning import Choice, Meaning

_EVALUATION = "samples"


class Use(Enum):
    USUAL = auto()
    RARE = auto()
    """An outlier, or a sample of a scarce class. Its choice counts, but it stays out of the figures."""
    UNSCORED = auto()
    """A frame that only carries the state on."""


class Call(NamedTuple):
    feed: Feed
    """Without state, unless the call is to start from that: each model runs on its own."""
    resets: bool
    """Whether a recording starts here."""
    use: Use


@dataclass(frozen=True)
class Probe:
    samples: Samples
    kind: str
    """What the usual samples are, for the summary."""
    state: Collection[str]
    """The inputs that are state."""
    usual: Collection[int]
    rare: Collection[int] = ()

    @classmethod
    def of_all(cls, samples: Samples, state: Collection[str], kind: str = _EVALUATION) -> "Probe":
        return cls(samples, kind, state, usual=range(len(samples)))

    @property
    def is_evaluation(self) -> bool:
        return self.kind == _EVALUATION

    def __len__(self) -> int:
        return self._end if self.state else len(self.usual) + len(self.rare)

    @cached_property
    def _end(self) -> int:
        return max(max(self.usual), max(self.rare, default=0)) + 1

    def __iter__(self) -> Iterator[Call]:
        """With state, whole recordings."""
        recordings = self.samples.recordings
        for index, feed in enumerate(islice(self.samples, self._end)):
            use = self._use(index)
            if self.state or use is not Use.UNSCORED:
                inputs = {name: array for name, array in feed.items() if name not in self.state}
                yield Call(inputs, starts_recording(recordings, index), use)

    def _use(self, index: int) -> Use:
        if index in self.usual:
            return Use.USUAL
        return Use.RARE if index in self.rare else Use.UNSCORED


def calibration_probe(network: Network, dataset: Dataset, meanings: Sequence[Meaning]) -> Probe:
    """The held-out samples, and the rare ones that they lack. All samples, if too few are held out to say much."""
    state = state_pairs(network.model.metadata)
    if len(dataset.unfitted_indices) < tuning.MIN_SAMPLES_FOR_MEAN:
        return Probe.of_all(dataset.samples, state, "calibration samples")
    rare = [*sorted(dataset.outliers), *_of_scarce_classes(network, dataset, meanings)]
    rare = list(dict.fromkeys(rare))[: tuning.MAX_RARE_SAMPLES]
    return Probe(dataset.samples, "held-out samples", state, dataset.unfitted_indices, set(rare))


def _of_scarce_classes(network: Network, dataset: Dataset, meanings: Sequence[Meaning]) -> list[int]:
    """Samples that the float model gives a class of which the held-out samples have few."""
    known = {*network.tensors, *(value.name for value in network.model.outputs)}
    choosing = [each for each in meanings if each.choice is not Choice.NONE and each.scores in known]
    if not choosing:
        return []
    runner = Runner(network.parts.proto, [each.scores for each in choosing], optimize=True)
    classes: list[set[tuple[str, int]]] = []
    for batch in dataset.every_batch():
        scores = runner.run(batch)
        winners = {each.output: _winners(each, scores[each.scores]) for each in choosing}
        for row in zip(*winners.values(), strict=True):
            classes.append({(name, number) for name, found in zip(winners, row, strict=True) for number in found})
    examples = Counter(found for index in dataset.unfitted_indices for found in classes[index])
    frequencies = Counter(found for each in classes for found in each)
    others = [index for index in range(len(classes)) if index not in dataset.unfitted_indices]
    chosen = []
    for index in sorted(others, key=lambda index: min(frequencies[found] for found in classes[index])):
        if any(examples[found] < tuning.EXAMPLES_OF_A_CLASS for found in classes[index]):
            examples.update(classes[index])
            chosen.append(index)
    return chosen


def _winners(meaning: Meaning, scores: Array) -> list[list[int]]:
    """For each sample, the classes that it is given anywhere."""
    chosen = class_scores(meaning, scores.reshape(len(scores), -1)).argmax(2)
    return [np.unique(row).tolist() for row in chosen]
