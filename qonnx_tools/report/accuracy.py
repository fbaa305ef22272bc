"""Comparing a quantized model with its original on the user's data."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from qonnx_tools.calibrate.batches import in_batches
from qonnx_tools.calibrate.dataset import complete_feeds
from qonnx_tools.calibrate.network import Network
from qonnx_tools.data import Samples
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.program import Program, Simulator
from qonnx_tools.progress import with_progress
from qonnx_tools.report.classes import Classifier, ClassScores

MOST_DECIBELS = 200.0
"""Stands for no error at all, as JSON has no infinity."""


def decibels(signal: float, noise: float) -> float:
    if not (signal and noise):
        return -MOST_DECIBELS if noise else MOST_DECIBELS
    return round(float(np.clip(np.nan_to_num(10 * np.log10(signal / noise)), -MOST_DECIBELS, MOST_DECIBELS)), 2)


def power(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())


@dataclass(frozen=True)
class OutputError:
    name: str
    sqnr_db: float
    largest_error: float


@dataclass(frozen=True)
class Evaluation:
    samples: int
    outputs: list[OutputError]
    classes: ClassScores | None


@dataclass
class Timings:
    """Seconds on this machine. They stay out of the report, so that it is the same on every run."""

    original: float = 0.0
    quantized: float = 0.0


@dataclass
class _Errors:
    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0

    def add(self, wanted: Array, got: Array) -> None:
        error = np.nan_to_num(got - wanted)
        self.signal += power(np.nan_to_num(wanted, posinf=0, neginf=0))
        self.noise += power(error)
        self.largest = max(self.largest, float(np.abs(error).max()))


@dataclass
class Evaluator:
    """`result` is the integer program, which gives the bytes of the C, or else a model for onnxruntime."""

    original: Model
    result: Model | Program
    timings: Timings = field(default_factory=Timings)

    def evaluate(self, samples: Samples, top_k: int = 5) -> Evaluation:
        size, held = Network(self.original).batch_size, state_pairs(self.original.metadata).values()
        errors = {value.name: _Errors() for value in self.original.outputs if value.name not in held}
        classifier = Classifier.of(self.original, list(errors), samples, top_k)
        originals = self._timed("original", _in_onnxruntime(self.original, samples, list(errors), size))
        if isinstance(self.result, Program):
            results = _simulated(self.result, samples, size)
        else:
            results = _in_onnxruntime(self.result, samples, list(errors), size)
        pairs = zip(originals, self._timed("quantized", results), strict=True)
        for wanted, got in with_progress(pairs, "Evaluating", -(-len(samples) // size)):
            for name, sums in errors.items():
                flat = [batch[name].reshape(len(batch[name]), -1).astype(np.float64) for batch in (wanted, got)]
                sums.add(*flat)
                if classifier and classifier.output == name:
                    classifier.add(*flat)
        outputs = [OutputError(name, decibels(sums.signal, sums.noise), sums.largest) for name, sums in errors.items()]
        return Evaluation(len(samples), outputs, classifier.scores() if classifier else None)

    def _timed(self, side: str, batches: Iterable[Batch]) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch in batches:
            setattr(self.timings, side, getattr(self.timings, side) + time.perf_counter() - started)
            yield batch
            started = time.perf_counter()


def _in_onnxruntime(model: Model, samples: Samples, names: list[str], size: int) -> Iterator[Batch]:
    runner = Runner(model.to_proto(), names, optimize=not model.is_quantized)
    return map(runner.run, in_batches(complete_feeds(model, samples), size))


def _simulated(program: Program, samples: Samples, size: int) -> Iterator[Batch]:
    simulator, previous = Simulator(program), None
    recordings = np.zeros(len(samples)) if samples.recordings is None else samples.recordings
    for start, batch in zip(range(0, len(samples), size), in_batches(samples, size), strict=True):
        parts = []
        for recording, run in groupby(enumerate(recordings[start : start + size]), lambda pair: pair[1]):
            if recording != previous:
                simulator.reset()
            previous, rows = recording, [row for row, _ in run]
            parts.append(simulator.predict({name: values[rows] for name, values in batch.items()}))
        yield {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
