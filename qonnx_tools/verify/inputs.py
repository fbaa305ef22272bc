"""Input codes to test with: an array for each input of a program, whose axis 0 counts calls."""

from collections.abc import Mapping, Sequence

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Program

_SHIFTS = (0, 8, 16, 20, 24, 26, 28, 29, 30, 31)
"""They give integers of 32 bits every magnitude, and mostly small ones."""


def random_inputs(program: Program, count: int) -> list[Array]:
    """Seeded codes from the whole range of each input, or floats of unit variance."""
    random = np.random.default_rng(0)
    inputs = []
    for port in program.inputs:
        tensor = port.tensor
        shape = (count, *tensor.shape)
        if tensor.is_float:
            inputs.append(random.normal(size=shape).astype(tensor.dtype))
        else:
            codes = random.integers(tensor.encoding.low, tensor.encoding.high, shape, endpoint=True)
            if port.is_integer and tensor.encoding.reach > 1 << 16:  # Or no index would ever be within its table.
                codes >>= random.choice(_SHIFTS, shape)
            inputs.append(codes.astype(tensor.dtype))
    return inputs


def padded_with_noise(program: Program, feeds: Sequence[Mapping[str, Array]], count: int) -> list[Array]:
    """The codes of the feeds, and then random ones, for `count` calls in all."""
    inputs = []
    for port, noise in zip(program.inputs, random_inputs(program, count - len(feeds)), strict=True):
        real = [port.encode(feed[port.name].reshape(port.shape)) for feed in feeds]
        inputs.append(np.stack([*real, *noise]))
    return inputs


def as_bytes(codes: Array) -> Array:
    """A row for each call."""
    return np.ascontiguousarray(codes).reshape(len(codes), -1).view(np.uint8)
