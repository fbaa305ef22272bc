"""Comparing a result with its original on the user's data."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from qonnx_tools.calibrate.network import Network
from qonnx_tools.data import Samples
from qonnx_tools.data.samples import ArraySamples
from qonnx_tools.fixedpoint import divide_up
from qonnx_tools.graph import Model
from qonnx_tools.progress import with_progress
from qonnx_tools.quality.decisions import Decisions, LostChoices
from qonnx_tools.quality.detections import Detections, DetectionTally, Overflow
from qonnx_tools.quality.engines import Engine, OnnxEngine, Rows, rare, scored
from qonnx_tools.quality.meaning import Choice, Meaning
from qonnx_tools.quality.probe import Call, Probe
from qonnx_tools.quality.tally import OutputError, Tally
from qonnx_tools.report.classes import Classifier, ClassScores
from qonnx_tools.report.regression import RegressionScores, Regressor


@dataclass(frozen=True)
class Evaluation:
    samples: int
    kind: str
    """Of the samples: "samples" of the evaluation data, "held-out samples" or "calibration samples"."""
    outputs: list[OutputError]
    """Without those of an ArgMax, which have no noise to speak of."""
    indices: dict[str, float]
    """For each of those, the share of its values that are the original's."""
    classes: ClassScores | None
    regression: RegressionScores | None
    lost_choices: list[LostChoices]
    detections: list[Detections] = field(default_factory=list)
    """For a model with post-processing. The other figures are then those of the tensors that it reads."""
    overflows: list[Overflow] = field(default_factory=list)

    @property
    def worst(self) -> OutputError | None:
        return min(self.outputs, key=lambda output: output.sqnr_db, default=None)


@dataclass
class Timings:
    """Seconds on this machine. They stay out of the report, so that it is the same on every run."""

    original: float = 0.0
    quantized: float = 0.0


@dataclass
class Evaluator:
    original: Model
    result: Engine
    meanings: Sequence[Meaning]
    """Those of the original's outputs that are compared."""
    timings: Timings = field(default_factory=Timings)

    def evaluate(self, probe: Probe, top_k: int = 5) -> Evaluation:
        comparison = _Comparison(self.original, self.meanings, probe, top_k)
        names = [name for meaning in comparison.meanings for name in (meaning.output, meaning.scores)]
        original = OnnxEngine(self.original, names)
        size = Network(self.original).batch_size
        calls = iter(probe)
        for _ in with_progress(range(divide_up(len(probe), size)), "Evaluating", divide_up(len(probe), size)):
            batch = list(islice(calls, size))
            started = time.perf_counter()
            wanted = original(batch)
            between = time.perf_counter()
            got = self.result(batch)
            self.timings.original += between - started
            self.timings.quantized += time.perf_counter() - between
            if scored(batch).any():
                comparison.add(batch, wanted, got)
        return comparison.evaluation()


class _Comparison:
    def __init__(self, original: Model, meanings: Sequence[Meaning], probe: Probe, top_k: int) -> None:
        self._probe = probe
        # Labels and targets are of use only where every sample is scored, in order.
        labelled: Samples = probe.samples if probe.is_evaluation else ArraySamples({}, probe.samples.source)
        outputs = [meaning.output for meaning in meanings]
        self._classifier = Classifier.of(original, outputs, labelled, top_k)
        self._regressor = Regressor.of(original, outputs, labelled)
        self.meanings = [self._in_view_of_labels(meaning) for meaning in meanings]
        self._tallies = [Tally(meaning) for meaning in self.meanings if meaning.choice is not Choice.INDEX]
        self._decisions = [Decisions(meaning) for meaning in self.meanings if meaning.choice is not Choice.NONE]
        postprocessing = original.postprocessing_alone()
        self._detections = DetectionTally(postprocessing) if postprocessing else None
        self._equal_indices = {meaning.output: 0.0 for meaning in self.meanings if meaning.choice is Choice.INDEX}

    def _in_view_of_labels(self, meaning: Meaning) -> Meaning:
        return meaning.as_classifier() if self._classifier and self._classifier.output == meaning.output else meaning

    def add(self, calls: Sequence[Call], wanted: Rows, got: Rows) -> None:
        is_rare = rare(calls)
        wanted = self._with_positions(wanted)
        got = self._with_positions(got)
        for tally in self._tallies:
            tally.add(wanted[tally.meaning.output], got[tally.meaning.output], is_rare)
        for decisions in self._decisions:
            decisions.add(wanted[decisions.meaning.scores], got[decisions.meaning.output])
        if self._detections:
            self._detections.add(calls, wanted, got)
        for name in self._equal_indices:
            self._equal_indices[name] += float((wanted[name] == got[name])[~is_rare].mean(1).sum())
        for scorer in (self._classifier, self._regressor):
            if scorer:
                name = scorer.output
                scorer.add(wanted[name][~is_rare].astype(float), got[name][~is_rare].astype(float))

    def _with_positions(self, rows: Rows) -> Rows:
        """In the place of labels, which the data has as positions too."""
        return {**rows, **{meaning.output: meaning.positions(rows[meaning.output]) for meaning in self.meanings}}

    def evaluation(self) -> Evaluation:
        count = len(self._probe.usual)
        lost = (decisions.lost() for decisions in self._decisions)
        return Evaluation(
            samples=count,
            kind=self._probe.kind,
            outputs=[tally.error() for tally in self._tallies],
            indices={name: equal / count for name, equal in self._equal_indices.items()},
            classes=self._classifier.scores() if self._classifier else None,
            regression=self._regressor.scores() if self._regressor else None,
            lost_choices=[each for each in lost if each],
            detections=self._detections.detections() if self._detections else [],
            overflows=self._detections.overflows() if self._detections else [],
        )
