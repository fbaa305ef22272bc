"""Resizing by blending, with a table of taps for each axis."""

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Resize


def tap_tables(op: Resize, dtype: type[np.integer]) -> list[Array]:
    """For the rows and for the columns, each tap's offset in bytes and its weight."""
    x = op.inputs[0]
    axes = (op.rows, x.nbytes // x.shape[0]), (op.columns, x.nbytes // (x.shape[0] * x.shape[1]))
    return [np.stack([taps.positions * step, taps.weights], axis=-1).astype(dtype) for taps, step in axes]
