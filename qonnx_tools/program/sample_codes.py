"""From integer samples to an input's codes, with no floating point.

Each form is checked on every sample of its type against `Port.encode`, which is what the float function computes.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import BYTE_MAX, Array, Encoding, Integers
from qonnx_tools.program.program import IMAGE_RANK, MOST_COLOURS, PCM_FULL_SCALE, IntegerSamples, Port

FRACTION_BITS = 16
_ONE = 1 << FRACTION_BITS
_WORD = 1 << 32
_MOST_CHANNELS = 1024
_MOST_EXCEPTIONS = 8192
"""Beyond these, the tables would rival a model's weights."""
_FEWEST_WHOLE_NUMBERS = 128
"""In the range of an input that is taken to be fed whole numbers, where no data says so."""
_COARSE_STEP = 256
"""Between the samples at which the search for where codes saturate starts."""


class Offset(NamedTuple):
    """The code is the sample, clamped to `first` and `last`, plus `addend`."""

    first: int
    last: int
    addend: int


class Table(NamedTuple):
    codes: Array
    """For each channel, and in it for each byte."""


class Line(NamedTuple):
    """For a sample that is `n` above `first`, the code is `start + n * slope + (n * fine_slope >> 16)`.

    That is in unsigned 16.16 fixed point, which wraps round, and it counts from the lowest code.
    """

    first: int
    last: int
    below: int
    above: int
    """These two are the codes of the samples beyond `first` and `last`."""
    start: int
    slope: int
    fine_slope: int

    def places(self) -> Integers:
        steps = np.arange(self.last + 1 - self.first, dtype=np.int64)
        return (self.start + steps * self.slope + (steps * self.fine_slope >> FRACTION_BITS)) % _WORD


class Lines(NamedTuple):
    """A line for each channel, and the few samples that float32 rounds to another code than the line does."""

    lines: list[Line]
    exceptions: dict[int, int]
    """Their codes, by `channel << 16 | n`, in that order."""
    margin: int
    """The fraction of each of them is less than this from a whole number."""


@dataclass(frozen=True, eq=False)
class SampleCodes:
    samples: IntegerSamples
    dtype: np.dtype[Any]
    channels: tuple[int, ...]
    """The shape of what has a conversion of its own. It broadcasts to the port's tensor."""
    form: Offset | Table | Lines


def sample_codes(port: Port) -> list[SampleCodes]:
    """One for each type in which firmware may have an input's samples."""
    if port.tensor.is_float or port.tensor.encoding.bits > 16:
        return []
    samples = port.samples or _evident_samples(port)
    if samples is None:
        return []
    factors = np.broadcast_arrays(samples.gain, samples.offset, port.gain, port.offset)
    if factors[0].size > _MOST_CHANNELS:
        return []
    channels = [_Channel(port, *each) for each in zip(*(array.ravel() for array in factors), strict=True)]
    forms = {dtype: _form(channels, dtype) for dtype in samples.types}
    return [SampleCodes(samples, dtype, factors[0].shape, form) for dtype, form in forms.items() if form]


def _evident_samples(port: Port) -> IntegerSamples | None:
    """What the encoding alone suggests: pixels, sound, or a range so wide that whole numbers are fine enough."""
    encoding = port.tensor.encoding
    is_image = len(port.shape) == IMAGE_RANK
    is_plain = not (port.is_scaled or port.has_several_scales)
    is_255th = math.isclose(encoding.scale * BYTE_MAX, 1, rel_tol=1e-6)
    holds_pixels = is_plain and encoding.span == (0, BYTE_MAX) and (encoding.scale == 1 or (is_255th and is_image))
    if port.is_integer:
        return _samples([np.uint8], offset=encoding.low) if holds_pixels and (is_image or encoding.low) else None
    if holds_pixels:
        return _samples([np.uint8], gain=1 / BYTE_MAX if is_255th else 1)
    if is_plain and encoding == Encoding.of(1 / PCM_FULL_SCALE, 0, np.int16):
        return _samples([np.int16], gain=1 / PCM_FULL_SCALE)
    if (encoding.high - encoding.low) * encoding.scale >= _FEWEST_WHOLE_NUMBERS * np.abs(port.gain).max():
        return _samples([np.uint8, np.int16] if is_image else [np.int16])
    return None


def _samples(types: list[type], gain: float = 1, offset: float = 0) -> IntegerSamples:
    return IntegerSamples(tuple(map(np.dtype, types)), np.array(gain), np.array(offset))


class _Channel:
    def __init__(self, port: Port, gain: float, offset: float, own_gain: Array, own_offset: Array) -> None:
        self._port = replace(port, gain=own_gain, offset=own_offset, interleaved_axis=None)
        self._gain = gain
        self._offset = offset
        encoding = port.conversion
        self.low = encoding.low
        self._slope = gain * float(own_gain) / encoding.scale
        self._at_zero = (offset * float(own_gain) + float(own_offset)) / encoding.scale + encoding.zero_point

    def codes(self, samples: Array) -> Integers:
        return self._port.encode(samples * self._gain + self._offset).astype(np.int64)

    def line(self, dtype: np.dtype[Any]) -> tuple[Line, Integers]:
        """With the right codes from its first sample to its last."""
        limits = np.iinfo(dtype)
        samples = np.append(np.arange(limits.min, limits.max, _COARSE_STEP), limits.max)
        below, above = self.codes(samples[[0, -1]]).tolist()
        if below == above:
            return Line(limits.min, limits.min - 1, below, above, 0, 0, 0), np.zeros(0, np.int64)
        # Rounding keeps the order of values, so each end has one run of equal codes.
        codes = self.codes(samples)
        samples = np.arange(samples[codes == below][-1], samples[codes == above][0] + 1)
        codes = self.codes(samples)
        first = int(samples[codes == below][-1]) + 1
        last = int(samples[codes == above][0]) - 1
        start = round((first * self._slope + self._at_zero - self.low + 0.5) * _ONE)
        slope, fine_slope = divmod(round(self._slope * _WORD), _ONE)
        line = Line(first, last, below, above, start % _WORD, slope % _WORD, fine_slope)
        return line, codes[(first <= samples) & (samples <= last)]


def _form(channels: list[_Channel], dtype: np.dtype[Any]) -> Offset | Table | Lines | None:
    fitted = [channel.line(dtype) for channel in channels]
    if len(fitted) == 1 and (offset := _as_offset(*fitted[0])):
        return offset
    if dtype == np.uint8 and len(channels) <= MOST_COLOURS:
        return Table(np.concatenate([channel.codes(np.arange(BYTE_MAX + 1)) for channel in channels]))
    exceptions = {}
    margin = 0
    for number, (line, codes) in enumerate(fitted):
        whole, fractions = np.divmod(line.places(), _ONE)
        for step in np.flatnonzero(whole + channels[number].low != codes).tolist():
            exceptions[number << FRACTION_BITS | step] = int(codes[step])
            margin = max(margin, int(min(fractions[step] + 1, _ONE - fractions[step])))
        if len(exceptions) > _MOST_EXCEPTIONS:
            return None
    return Lines([line for line, _ in fitted], exceptions, margin)


def _as_offset(line: Line, codes: Integers) -> Offset | None:
    if np.array_equal([line.below, *codes, line.above], np.arange(line.below, line.above + 1)):
        return Offset(line.first - 1, line.last + 1, addend=line.below - (line.first - 1))
    return None
