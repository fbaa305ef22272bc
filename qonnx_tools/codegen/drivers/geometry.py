"""The shape of a windowed op as kernels see it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from qonnx_tools.fixedpoint import divide_up
from qonnx_tools.program import Op, Tensor, Window
from qonnx_tools.program.window import Pair


def alignment_of(tensor: Tensor) -> int:
    """1, 2 or 4: what its address is a multiple of, in every iteration of a loop."""
    return math.gcd(tensor.offset, tensor.step, 4)


class Heights(NamedTuple):
    """All that differs between the row tiles of one layer. Drivers take these as arguments, in this order."""

    top: int
    """The rows of padding above."""
    output: int
    input: int


@dataclass(frozen=True)
class Image:
    window: Window
    source: Pair
    """The rows and the columns of the input."""
    result: Pair
    pixel_bytes: int
    out_bytes: int
    """Of one output pixel."""
    alignment: int
    """Of the input's first byte."""

    @classmethod
    def of(cls, op: Op, window: Window) -> Self:
        """An image of one column is taken as one row, so that runs of pixels are long."""
        x = op.inputs[0]
        y = op.output
        image = cls(
            window=window,
            source=(x.shape[0], x.shape[1]),
            result=(y.shape[0], y.shape[1]),
            pixel_bytes=x.shape[2] * x.dtype.itemsize,
            out_bytes=y.shape[2] * y.dtype.itemsize,
            alignment=alignment_of(x),
        )
        return image.transposed() if image.is_flat(1) else image

    def is_flat(self, axis: int) -> bool:
        """Whether the input, the window and the output are all one pixel along an axis."""
        return self.source[axis] == self.result[axis] == self.window.size[axis] == 1 and not self.window.padding[axis]

    def transposed(self) -> Self:
        """With rows for columns. A flat image is the same in memory either way."""
        window = self.window
        turned = Window(window.size[::-1], window.stride[::-1], window.dilation[::-1], window.padding[::-1])
        return replace(self, window=turned, source=self.source[::-1], result=self.result[::-1])

    @property
    def pixels(self) -> int:
        """Of the output."""
        return math.prod(self.result)

    @property
    def row_bytes(self) -> int:
        return self.source[1] * self.pixel_bytes

    @property
    def out_row_bytes(self) -> int:
        return self.result[1] * self.out_bytes

    @property
    def is_padded(self) -> bool:
        return self.window.is_padded(self.source, self.result)

    @property
    def is_pointwise(self) -> bool:
        """Whether output pixel n reads input pixel n alone."""
        window = self.window
        return window.size == window.stride == (1, 1) and self.source == self.result and not any(window.padding)

    @property
    def heights(self) -> Heights:
        return Heights(self.window.padding[0], self.result[0], self.source[0])

    @property
    def padded_width(self) -> int:
        return self.padded_length(1, self.result[1])

    def padded_length(self, axis: int, outputs: int) -> int:
        """The rows or columns that the windows of so many outputs span, padding included."""
        return (outputs - 1) * self.window.stride[axis] + self.window.span(axis)

    def inner(self, axis: int) -> range:
        """The outputs along an axis whose windows lie inside the image."""
        stride = self.window.stride[axis]
        padding = self.window.padding[axis]
        last = (self.source[axis] + padding - self.window.span(axis)) // stride
        return range(divide_up(padding, stride), min(last + 1, self.result[axis]))
