"""The shape of a windowed op as kernels see it."""

import math
from dataclasses import dataclass
from typing import Self

from qonnx_tools.program import Op, Tensor, Window
from qonnx_tools.program.window import Pair


def alignment_of(tensor: Tensor) -> int:
    """1, 2 or 4: what its address is a multiple of, in every turn of a loop."""
    return math.gcd(tensor.offset, tensor.step, 4)


@dataclass(frozen=True)
class Image:
    """An image of one column is taken as one row, which is the same in memory, so that runs of pixels are long."""

    window: Window
    source: Pair
    result: Pair
    pixel_bytes: int
    out_bytes: int
    """Of one output pixel."""
    alignment: int
    """Of the input's first byte."""

    @classmethod
    def of(cls, op: Op, window: Window) -> Self:
        x, y = op.inputs[0], op.output
        source, result = (x.shape[0], x.shape[1]), (y.shape[0], y.shape[1])
        if source[1] == result[1] == window.size[1] == 1 and not window.padding[1]:
            fields = window.size, window.stride, window.dilation, window.padding
            window, source, result = Window(*(pair[::-1] for pair in fields)), source[::-1], result[::-1]
        sizes = (tensor.shape[2] * tensor.dtype.itemsize for tensor in (x, y))
        return cls(window, source, result, next(sizes), next(sizes), alignment_of(x))

    @property
    def pixels(self) -> int:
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
    def heights(self) -> tuple[int, int, int]:
        """All that differs between bands of one layer: the rows of top padding, of the output and of the input."""
        return self.window.padding[0], self.result[0], self.source[0]

    @property
    def band_arguments(self) -> dict[str, int]:
        """Those of the heights that a driver needs, by name."""
        return dict(zip(("top", "rows", "height"), self.heights[: 2 + self.is_padded], strict=False))

    def inner(self, axis: int) -> range:
        """The outputs along an axis whose windows lie inside the image."""
        stride, padding = self.window.stride[axis], self.window.padding[axis]
        last = (self.source[axis] + padding - self.window.span(axis)) // stride
        return range(-(-padding // stride), min(last + 1, self.result[axis]))
