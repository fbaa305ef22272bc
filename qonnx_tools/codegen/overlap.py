"""How far the outputs of the usual kinds of kernel may overlap their inputs: see `Kernel.overlap_offset`."""

import numpy as np

from qonnx_tools.program import Op, Window


def may_alias(op: Op, index: int) -> bool:
    """Whether the output and this input may share bytes at all: C assumes that unlike wide types do not."""
    return not 8 < op.inputs[index].encoding.bits != op.output.encoding.bits > 8


def elementwise_overlap_offset(op: Op, index: int) -> int | None:
    """For a kernel that reads each element before it writes the same element of the output, in rising order."""
    x, y = op.inputs[index], op.output
    if x.size != y.size or not may_alias(op, index):
        return None
    return max(y.nbytes - x.nbytes, 0)


def window_overlap_offset(op: Op, window: Window, block: int = 1, whole_blocks: bool = False) -> int | None:
    """For a kernel that finishes blocks of output pixels in row-major order, and reads their windows until it has.

    With `whole_blocks`, it has read all that a block needs before it writes any of that block.
    """
    x, y = op.inputs[0], op.output
    if not may_alias(op, 0):
        return None
    rows, columns = (window.positions(axis, y.shape[axis])[:, 0].clip(0, x.shape[axis]) for axis in (0, 1))
    first = (rows[:, None] * x.shape[1] + columns).ravel() * (x.nbytes // (x.shape[0] * x.shape[1]))
    still_needed = np.minimum.accumulate(first[::-1])[::-1][::block]
    if whole_blocks:
        still_needed = np.append(still_needed[1:], x.nbytes + y.nbytes)
    written = (np.arange(1, len(still_needed) + 1) * block).clip(0, len(first)) * (y.nbytes // len(first))
    return int((written - still_needed).max())
