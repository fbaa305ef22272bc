"""What calibration learns about each tensor. Statistics of two sets of samples add up to those of both.

An alias is a field's key in saved files.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from qonnx_tools.calibrate import tuning
from qonnx_tools.calibrate.bins import Bins
from qonnx_tools.calibrate.extents import Extent
from qonnx_tools.calibrate.levels import Levels
from qonnx_tools.calibrate.stored import StoredArray
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

TINY = 1e-30
"""Keeps a denominator off zero."""


def require_finite(name: str, *arrays: Array) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise QonnxError(
            f'"{name}" is infinite or NaN on the calibration data, and integers cannot hold that. Check the'
            " model's weights, and that the data is scaled as it was in training. If such values are meant, use"
            " `passes: float`."
        )


class Detail(Flag):
    """What is gathered besides the extremes."""

    NONE = 0
    HISTOGRAM = auto()
    SENSITIVITY = auto()


class Tail(NamedTuple):
    """One side of a distribution, in distances from zero."""

    peak: Array
    """How far values have reached."""
    length: Array
    """How much further the next record is expected to go."""


@dataclass(frozen=True)
class Extremes:
    """The minima of the samples that reach lowest and the maxima of those that reach highest, the extreme first.

    A second axis, if there is one, counts channels.
    """

    samples: int
    lows: StoredArray
    highs: StoredArray

    @classmethod
    def of(cls, lows: Array, highs: Array, samples: int | None = None) -> Self:
        """From a row for each sample."""
        lowest = np.sort(lows, axis=0)[: tuning.KEPT_EXTREMES]
        highest = np.sort(highs, axis=0)[::-1][: tuning.KEPT_EXTREMES]
        # A view would keep the rows of all samples alive.
        return cls(samples or len(lows), lowest.copy(), highest.copy())

    def __add__(self, other: Self) -> Self:
        lows = np.concatenate([self.lows, other.lows])
        highs = np.concatenate([self.highs, other.highs])
        return self.of(lows, highs, self.samples + other.samples)

    def tail(self, sign: int) -> Tail:
        """Takes the tail to be exponential. One channel's is a rough estimate, so it is averaged with the others'."""
        count = max(tuning.MIN_TAIL_SAMPLES, self.samples // tuning.SAMPLES_PER_TAIL_SAMPLE)
        distances = self.highs if sign > 0 else -self.lows
        top = np.maximum(distances, 0)[: count + 1].astype(np.float64)
        peak = top[0]
        # The length of an exponential tail is the mean excess over any threshold.
        own = top[:-1].mean(0) - top[-1] if len(top) > 1 else peak * tuning.SINGLE_SAMPLE_TAIL
        pooled = peak * own.sum() / max(peak.sum(), TINY)
        return Tail(peak, tuning.TAIL_SHRINKAGE * (own + pooled) / 2)

    @property
    def tails(self) -> list[Tail]:
        """The negative one and the positive one."""
        return [self.tail(-1), self.tail(1)]


@dataclass(frozen=True)
class Sensitivity:
    """What errors in a tensor do to the outputs, as noise power summed over the samples."""

    channels: Extremes
    per_channel: Annotated[StoredArray, Field(alias="gains")]
    """The noise from rounding errors of unit variance. Zeros are exact, and do not count."""
    nonzero: Annotated[StoredArray, Field(alias="values")]
    """How many values of each channel are not zero."""
    power: float
    """The sum of the squares of the values."""
    clipping: Bins
    """The noise when the range ends at the edge of each bin, down to `tuning.CLIPPING_KNOWN_FROM` of the extreme."""

    @property
    def total(self) -> float:
        return float(self.per_channel.sum())

    @property
    def per_value(self) -> Array:
        """For one value of each channel. One that is rarely active shows little, so the tensor's mean has a say."""
        own = self.per_channel / np.maximum(self.nonzero, 1)
        mean = self.total / max(self.nonzero.sum(), 1)
        return np.asarray(own + tuning.MEAN_SENSITIVITY_SHARE * (mean - own))

    def __add__(self, other: Self) -> Self:
        return type(self)(
            channels=self.channels + other.channels,
            per_channel=self.per_channel + other.per_channel,
            nonzero=self.nonzero + other.nonzero,
            power=self.power + other.power,
            clipping=self.clipping + other.clipping,
        )


@dataclass(frozen=True)
class TensorStatistics:
    extremes: Extremes
    histogram: Bins | None = None
    sensitivity: Annotated[Sensitivity | None, Field(alias="effect")] = None

    @property
    def low(self) -> float:
        return float(self.extremes.lows[0])

    @property
    def high(self) -> float:
        return float(self.extremes.highs[0])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.extremes + other.extremes,
            self.histogram + other.histogram if self.histogram and other.histogram else None,
            self.sensitivity + other.sensitivity if self.sensitivity and other.sensitivity else None,
        )


@dataclass(frozen=True)
class Statistics:
    model: str
    """The fingerprint of the model that they were gathered on, and hold for."""
    tensors: dict[str, TensorStatistics]
    version: Literal[1] = 1
    revision: int = 1
    """That of the rewrites before they were gathered. Files of the first revision do not name it."""
    inputs: dict[str, Extent] = field(default_factory=dict)
    """In a saved file, all that those rewrites knew of the data. Files of release 0.1.0 have none."""
    open_sizes: bool = False
    """Whether the model kept its dynamic sizes, which leaves another graph than fixing them does."""
    levels: dict[str, Levels] = field(default_factory=dict)
    """For each float input. Earlier files have none."""
    integer_samples: str | None = None
    """In a saved file, what the model's metadata said of the integers that the data was made from."""

    def levels_of(self, name: str) -> Levels | None:
        if name in self.levels:
            return self.levels[name]
        return Levels.from_extent(self.inputs[name]) if name in self.inputs else None

    def of(self, names: Iterable[str]) -> list[TensorStatistics]:
        """Those of the tensors that were observed. One that is only moved was not."""
        return [self.tensors[name] for name in names if name in self.tensors]

    @property
    def samples(self) -> int:
        return max((tensor.extremes.samples for tensor in self.tensors.values()), default=0)

    @property
    def detail(self) -> Detail:
        detail = Detail.NONE
        if all(tensor.histogram for tensor in self.tensors.values()):
            detail |= Detail.HISTOGRAM
        if all(tensor.sensitivity for tensor in self.tensors.values()):
            detail |= Detail.SENSITIVITY
        return detail

    def __add__(self, other: Self) -> Self:
        if other.model != self.model or other.tensors.keys() != self.tensors.keys():
            raise QonnxError("statistics of different models cannot be merged. Gather all of them on one model.")
        merged = {name: tensor + other.tensors[name] for name, tensor in self.tensors.items()}
        # Both led the rewrites to this model, which their union might not.
        inputs = self.inputs or other.inputs
        revision = min(self.revision, other.revision)
        levels = {
            name: own + others
            for name in (*self.levels, *self.inputs)
            if (own := self.levels_of(name)) and (others := other.levels_of(name))
        }
        return replace(self, tensors=merged, revision=revision, inputs=inputs, levels=levels)

    def save(self, path: Path) -> None:
        try:
            path.write_bytes(_adapter().dump_json(self, indent=1, by_alias=True))
        except OSError as error:
            raise QonnxError(f"{path}: {error.strerror}.") from error

    @staticmethod
    def load(path: Path) -> "Statistics":
        try:
            return _adapter().validate_json(path.read_bytes())
        except OSError as error:
            raise QonnxError(f"{path}: {error.strerror}.") from error
        except ValidationError as error:
            raise QonnxError(f"{path}: not a statistics file of version 1. Calibrate again to make one.") from error


@cache
def _adapter() -> TypeAdapter[Statistics]:
    return TypeAdapter(Statistics)
