"""Errors of a model that estimates real values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.data import Samples
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Value, shape_of

MAX_COLUMNS = 16
"""More targets to a sample than this are a signal or an image, whose errors are pooled."""


@dataclass(frozen=True)
class Errors:
    """Against the targets, in their units."""

    rmse: float
    mae: float


@dataclass(frozen=True)
class ColumnScores:
    name: str
    """That of the data's column, or else of the output and the position in it."""
    original: Errors
    quantized: Errors


@dataclass(frozen=True)
class RegressionScores:
    output: str
    columns: list[ColumnScores]


def target_output(outputs: Sequence[Value], samples: Samples) -> Value | None:
    """The only output with as many values as a sample has targets."""
    if samples.targets is None:
        return None
    suitable = [value for value in outputs if math.prod(shape_of(value)) == samples.targets.shape[1]]
    return suitable[0] if len(suitable) == 1 else None


class _ErrorSums:
    """For each column, over the samples whose target is known."""

    def __init__(self, columns: int) -> None:
        self._counts = np.zeros(columns)
        self._absolute = np.zeros(columns)
        self._squared = np.zeros(columns)

    def add(self, estimates: Array, targets: Array) -> None:
        shape = (-1, len(self._counts))
        is_known = np.isfinite(targets).reshape(shape)
        errors = np.where(is_known, (estimates.astype(np.float64) - targets).reshape(shape), 0)
        self._counts += is_known.sum(axis=0)
        self._absolute += np.abs(errors).sum(axis=0)
        self._squared += (errors**2).sum(axis=0)

    def errors(self, column: int) -> Errors | None:
        count = self._counts[column]
        if not count:
            return None
        return Errors(rmse=math.sqrt(self._squared[column] / count), mae=float(self._absolute[column] / count))


class Regressor:
    """Collects the errors of the original and the quantized model, batch by batch."""

    def __init__(self, value: Value, targets: Array, names: Sequence[str]) -> None:
        self.output: str = value.name
        self._targets = targets
        self._added = 0
        width = targets.shape[1]
        if len(names) == width <= MAX_COLUMNS:
            self._names = list(names)
        elif 1 < width <= MAX_COLUMNS:
            self._names = [f"{self.output}[{column}]" for column in range(width)]
        else:
            self._names = [self.output]
        self._original = _ErrorSums(len(self._names))
        self._quantized = _ErrorSums(len(self._names))

    @classmethod
    def of(cls, model: Model, outputs: Sequence[str], samples: Samples) -> Self | None:
        value = target_output([value for value in model.outputs if value.name in outputs], samples)
        if value is None or samples.targets is None:
            return None
        return cls(value, samples.targets, samples.target_names)

    def add(self, original: Array, quantized: Array) -> None:
        """Each has a row of estimates for each sample, in the order of the samples."""
        targets = self._targets[self._added : self._added + len(original)]
        self._added += len(original)
        self._original.add(original, targets)
        self._quantized.add(quantized, targets)

    def scores(self) -> RegressionScores:
        columns = []
        for column, name in enumerate(self._names):
            original = self._original.errors(column)
            quantized = self._quantized.errors(column)
            if original and quantized:
                columns.append(ColumnScores(name, original, quantized))
        return RegressionScores(self.output, columns)
