"""Guessing from an encoding how many of a layer's inputs are zero, since a QDQ model records no statistics."""

import numpy as np

from qonnx_tools.program.ops import Conv

_AFTER_RELU = 0.55
_SIGNAL = 0.9
_PICTURE_CHANNELS = 4
"""An input with no more is taken for a picture, in which zeros are rare."""


def expected_density(op: Conv) -> float | None:
    """The share of the input that estimates take not to be zero. None where skipping zeros is not worth offering.

    Cores that skip zeros keep their own 8-bit tensors unsigned, so a signed one is an input of the model.
    """
    x = op.inputs[0]
    if x.encoding.zero_point != x.encoding.low or x.shape[2] <= _PICTURE_CHANNELS:
        return None
    return _SIGNAL if x.dtype == np.int8 else _AFTER_RELU
