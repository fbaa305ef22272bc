"""Judging a choice by the noise that it gives on samples that it has not seen."""

from collections.abc import Mapping

import numpy as np

from qonnx_tools.calibrate.dataset import Dataset
from qonnx_tools.calibrate.network import Network
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.runner import Runner
from qonnx_tools.quality.sqnr import decibels
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.rounding import RoundedWeights
from qonnx_tools.quantizer.writer import quantized_copy


class Trial:
    """Runs quantized forms of a network on the held-out samples, in onnxruntime."""

    def __init__(self, network: Network, dataset: Dataset) -> None:
        self._dataset = dataset
        self._names = [value.name for value in network.scored]
        self._wanted = self._run(Runner(network.parts.proto, self._names, optimize=True))
        self._sizes = list(map(network.size_of, self._names, self._wanted))

    def _run(self, runner: Runner) -> list[Array]:
        batches = [runner.run(batch) for batch in self._dataset.batches("Checking", held_out=True)]
        stacked = (np.concatenate([batch[name] for batch in batches]) for name in self._names)
        return [array.reshape(len(array), -1) for array in stacked]

    def noise(
        self, network: Network, plan: Plan, encodings: Encodings, fitted: Mapping[str, RoundedWeights] | None = None
    ) -> Array:
        """For each sample, the power of the noise over that of the signal, as the mean of the outputs."""
        quantized = quantized_copy(network, plan, encodings, fitted or {})
        got = self._run(Runner(quantized.to_proto(), self._names))
        ratios = [
            np.square(result - wanted, dtype=np.float64).mean(1) / size**2
            for wanted, result, size in zip(self._wanted, got, self._sizes, strict=True)
        ]
        return np.asarray(np.mean(ratios, axis=0)) if ratios else np.zeros(self._dataset.held_out_count)


def shows_loss(before: Array, after: Array, tolerated: float = tuning.TOLERATED_RISE) -> bool:
    """Whether the noise has risen by more than chance and headroom for rare values account for."""
    rise = after - before
    chance = tuning.CHANCE_STANDARD_ERRORS * rise.std() / np.sqrt(len(rise))
    return bool(rise.mean() > np.clip(chance, tolerated * before.mean(), tuning.MAX_CHANCE_RISE * before.mean()))


def comparison(before: Array, after: Array) -> str:
    return f"{decibels(before.mean()):.1f} dB to {decibels(after.mean()):.1f} dB on {len(before)} held-out samples"
