"""The geometry that convolutions and pools share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.fixedpoint import Array, Integers

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each field is (rows, columns). The padding below and to the right follows from the size of the output."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair = (0, 0)
    """Above, and to the left."""

    def span(self, axis: int) -> int:
        """The distance from the first tap to just past the last."""
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def positions(self, axis: int, outputs: int) -> Integers:
        """The input coordinate of each output's taps, shaped (outputs, taps). Padding lies outside the input."""
        starts = np.arange(outputs) * self.stride[axis] - self.padding[axis]
        return starts[:, None] + np.arange(self.size[axis]) * self.dilation[axis]

    def inside(self, axis: int, inputs: int, outputs: int) -> Array:
        """Whether each of the `positions` lies in the input, and not in the padding."""
        positions = self.positions(axis, outputs)
        return (positions >= 0) & (positions < inputs)

    def overhang(self, axis: int, inputs: int, outputs: int) -> Pair:
        """How far taps reach before and after the input."""
        end = (outputs - 1) * self.stride[axis] - self.padding[axis] + self.span(axis)
        return self.padding[axis], max(end - inputs, 0)

    def cropped(self, axis: int, start: int, stop: int, inputs: int) -> tuple[range, Self]:
        """For the outputs from `start` to `stop` along an axis: the inputs under them, and the window over those."""
        first = start * self.stride[axis] - self.padding[axis]
        end = first + (stop - start - 1) * self.stride[axis] + self.span(axis)
        before = max(-first, 0)
        padding = (self.padding[0], before) if axis else (before, self.padding[1])
        return range(max(first, 0), min(end, inputs)), replace(self, padding=padding)

    def is_padded(self, source: tuple[int, ...], result: tuple[int, ...]) -> bool:
        """Whether any tap falls outside an image of shape `source` that gives one of shape `result`."""
        return any(any(self.overhang(axis, source[axis], result[axis])) for axis in (0, 1))

    def padded_taps(self, source: tuple[int, ...], result: tuple[int, ...]) -> Array:
        """For each (row, column) of the window, whether it ever falls outside the image."""
        outside = []
        for axis in (0, 1):
            positions = self.positions(axis, result[axis])
            outside.append(np.asarray((positions.min(axis=0) < 0) | (positions.max(axis=0) >= source[axis])))
        return np.asarray(outside[0][:, None] | outside[1])

    def taps(self, images: Array, result: tuple[int, ...], fill: ArrayLike) -> Iterator[Array]:
        """For each tap in row-major order, what it sees at every output. Images are (samples, rows, columns, C)."""
        samples, height, width, channels = images.shape
        top, bottom = self.overhang(0, height, result[0])
        left, right = self.overhang(1, width, result[1])
        if top or bottom or left or right:
            padded = np.full((samples, top + height + bottom, left + width + right, channels), fill, images.dtype)
            padded[:, top : top + height, left : left + width] = images
            images = padded
        for row, column in np.ndindex(self.size):
            moved = images[:, row * self.dilation[0] :: self.stride[0], column * self.dilation[1] :: self.stride[1]]
            yield moved[:, : result[0], : result[1]]
