"""Integers that are ordered as floats are. Neighbouring floats differ by one, and both zeros are 0."""

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.fixedpoint import Array

INFINITY_KEY = 0x7F800000
_SIGN = 1 << 31


def keys_of(floats: ArrayLike) -> Array:
    bits = np.asarray(floats, np.float32).view(np.uint32).astype(np.int64)
    return np.where(bits >= _SIGN, _SIGN - bits, bits)


def floats_of(keys: Array) -> Array:
    return np.where(keys < 0, _SIGN - keys, keys).astype(np.uint32).view(np.float32)
