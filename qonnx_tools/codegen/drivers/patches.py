"""Where the patches of a convolution lie. A patch is all that one output pixel reads: a row of the im2col matrix."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.program.ops import Conv


@dataclass(frozen=True, kw_only=True)
class PatchSource:
    """A window is `rows` x `columns` pieces of `length` adjacent elements, in the order of the weights.

    Steps are in bytes.
    """

    dtype: np.dtype[Any]
    length: int
    pixel_step: int
    """From one output pixel's window to the next."""
    alignment: int
    """Every piece starts on a multiple of this, which is 1, 2 or 4."""
    rows: int = 1
    columns: int = 1
    row_step: int = 0
    column_step: int = 0

    @classmethod
    def of(cls, op: Conv) -> Self:
        """The windows in the op's own input."""
        image = Image.of(op, op.window)
        window = image.window
        dtype = op.inputs[0].dtype
        rows, columns = window.size
        length = op.weights.shape[3]
        group_bytes = length * dtype.itemsize
        column_step = window.dilation[1] * image.pixel_bytes
        pixel_step = window.stride[1] * image.pixel_bytes
        if column_step == group_bytes:  # The taps of a row are adjacent, and so one piece.
            length *= columns
            columns = 1

        distances = [image.alignment]
        if op.groups > 1:
            distances.append(group_bytes)
        if columns > 1:
            distances.append(column_step)
        if image.pixels > 1 or rows > 1:
            distances += [pixel_step, window.padding[1] * image.pixel_bytes]
            if image.source[0] > 1 and not image.is_pointwise:
                distances.append(image.row_bytes)
        return cls(
            dtype=dtype,
            length=length,
            pixel_step=pixel_step,
            alignment=math.gcd(*distances),
            rows=rows,
            columns=columns,
            row_step=window.dilation[0] * image.row_bytes,
            column_step=column_step,
        )

    @property
    def size(self) -> int:
        """The elements of a patch."""
        return self.rows * self.columns * self.length
