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
from qonnx_tools.fixedpoint import Array, divide_up
from qonnx_tools.graph import Model
from qonnx_tools.graph.runner import Batch, Runner
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.program import Program, Simulator
from qonnx_tools.progress import with_progress
from qonnx_tools.report.classes import Classifier, ClassScores
from qonnx_tools.report.sqnr import decibels, power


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
class _ErrorSums:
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
        batch_size = Network(self.original).batch_size
        state_outputs = state_pairs(self.original.metadata).values()
        names = [value.name for value in self.original.outputs if value.name not in state_outputs]
        errors = {name: _ErrorSums() for name in names}
        classifier = Classifier.of(self.original, names, samples, top_k)

        originals = _Timed(_in_onnxruntime(self.original, samples, names, batch_size))
        if isinstance(self.result, Program):
            results = _Timed(_simulated(self.result, samples, batch_size))
        else:
            results = _Timed(_in_onnxruntime(self.result, samples, names, batch_size))
        pairs = zip(originals, results, strict=True)
        for original, result in with_progress(pairs, "Evaluating", divide_up(len(samples), batch_size)):
            for name, sums in errors.items():
                wanted = _as_rows(original[name])
                got = _as_rows(result[name])
                sums.add(wanted, got)
                if classifier and classifier.output == name:
                    classifier.add(wanted, got)
        self.timings.original += originals.seconds
        self.timings.quantized += results.seconds

        outputs = [OutputError(name, decibels(sums.signal, sums.noise), sums.largest) for name, sums in errors.items()]
        return Evaluation(len(samples), outputs, classifier.scores() if classifier else None)


@dataclass
class _Timed:
    """Passes batches on, and adds up the time that making them takes."""

    batches: Iterable[Batch]
    seconds: float = 0.0

    def __iter__(self) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch in self.batches:
            self.seconds += time.perf_counter() - started
            yield batch
            started = time.perf_counter()


def _as_rows(values: Array) -> Array:
    """One for each sample."""
    return values.reshape(len(values), -1).astype(np.float64)


def _in_onnxruntime(model: Model, samples: Samples, names: list[str], batch_size: int) -> Iterator[Batch]:
    runner = Runner(model.to_proto(), names, optimize=not model.is_quantized)
    return map(runner.run, in_batches(complete_feeds(model, samples), batch_size))


def _simulated(program: Program, samples: Samples, batch_size: int) -> Iterator[Batch]:
    """State carries on from one sample to the next, and is reset where a recording starts."""
    simulator = Simulator(program)
    recordings = np.zeros(len(samples)) if samples.recordings is None else samples.recordings
    current = None
    for index, batch in enumerate(in_batches(samples, batch_size)):
        recording_of_row = recordings[index * batch_size : (index + 1) * batch_size]
        parts = []
        for recording, group in groupby(range(len(recording_of_row)), key=recording_of_row.item):
            if recording != current:
                simulator.reset()
                current = recording
            rows = list(group)
            parts.append(simulator.predict({name: values[rows] for name, values in batch.items()}))
        yield {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
