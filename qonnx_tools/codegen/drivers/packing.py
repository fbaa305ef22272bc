"""A layer's constants as kernels store them. Kernels multiply codes, so the input's zero point joins the bias."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qonnx_tools.fixedpoint import Array, Integers, sum_range
from qonnx_tools.program.ops import Conv

Words = NDArray[np.uint32]


def filters(op: Conv, order: ArrayLike | None = None) -> Integers:
    """(output channels, taps). `order` picks from each flat filter; where it is negative, the weight is zero."""
    flat = op.weights.reshape(len(op.weights), -1)
    return flat if order is None else np.where(np.asarray(order) < 0, 0, flat[:, np.asarray(order)])


def folded_bias(op: Conv, origin: ArrayLike = 0) -> Integers:
    """The bias for a kernel that multiplies `code - origin`, padding included. Sums may wrap on the way."""
    moved = np.asarray(origin) - op.inputs[0].encoding.zero_point
    return np.asarray(op.bias + op.weights.sum((1, 2, 3)) * moved)


def result_bounds(op: Conv) -> Integers:
    """For each output channel, the largest magnitude of the finished accumulator, whatever the padding of this op."""
    low, high = op.inputs[0].encoding.span
    low, high = min(low, int(op.fill.min())), max(high, int(op.fill.max()))
    least, greatest = sum_range(op.weights, low, high)
    return np.asarray(np.maximum(np.abs(least + op.bias), np.abs(greatest + op.bias)))


def fill_codes(op: Conv) -> Array | None:
    """The code of the padding for each input channel, or None if the input's type cannot hold one."""
    encoding = op.inputs[0].encoding
    wanted = op.fill + encoding.zero_point
    codes = wanted.astype(encoding.dtype)
    return codes if (codes == wanted).all() else None


def packed(fields: Integers, bits: int) -> Integers:
    """Joins the last axis into one number, the first field lowest. Each keeps its low `bits` bits."""
    return np.asarray(((fields & ((1 << bits) - 1)) << (bits * np.arange(fields.shape[-1]))).sum(axis=-1))


def words(parts: Iterable[ArrayLike]) -> Words:
    """The low 32 bits of every number, end to end."""
    return np.concatenate([np.asarray(part, np.int64).ravel() for part in parts]).astype(np.uint32)
