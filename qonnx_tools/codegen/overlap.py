"""How far the outputs of the usual kinds of kernel may overlap their inputs: see `Kernel.overlap_offset`."""

import numpy as np

from qonnx_tools.fixedpoint import Integers
from qonnx_tools.program import Op, Window


def may_alias(op: Op, index: int) -> bool:
    """Whether the output and this input may share bytes at all: C assumes that unlike wide types do not."""
    x = op.inputs[index]
    y = op.output
    if x.dtype.itemsize == 1 or y.dtype.itemsize == 1:
        return True
    return x.dtype.itemsize == y.dtype.itemsize and x.is_float == y.is_float


def elementwise_overlap_offset(op: Op, index: int) -> int | None:
    """For a kernel that reads each element before it writes the same element of the output, in rising order."""
    x = op.inputs[index]
    y = op.output
    if x.size != y.size or not may_alias(op, index):
        return None
    return max(y.nbytes - x.nbytes, 0)


def window_overlap_offset(op: Op, window: Window, block: int = 1, reads_first: bool = False) -> int | None:
    """Like `blocks_overlap_offset`, for blocks of one size."""
    pixels = op.output.shape[0] * op.output.shape[1]
    return blocks_overlap_offset(op, window, np.arange(0, pixels, block), reads_first)


def blocks_overlap_offset(op: Op, window: Window, starts: Integers, reads_first: bool = False) -> int | None:
    """For a kernel that finishes blocks of output pixels in row-major order, and reads their windows until it has.

    `starts` has the first pixel of each block. With `reads_first`, all that a block needs is read before any of that
    block is written.
    """
    if not may_alias(op, 0):
        return None
    x = op.inputs[0]
    y = op.output
    rows, columns = (window.positions(axis, y.shape[axis])[:, 0].clip(0, x.shape[axis]) for axis in (0, 1))
    first_read = (rows[:, None] * x.shape[1] + columns).ravel() * (x.nbytes // (x.shape[0] * x.shape[1]))
    pixels = len(first_read)
    still_needed = np.minimum.accumulate(first_read[::-1])[::-1][starts]
    if reads_first:
        still_needed = np.append(still_needed[1:], x.nbytes + y.nbytes)
    written = np.append(starts[1:], pixels) * (y.nbytes // pixels)
    return int((written - still_needed).max())
