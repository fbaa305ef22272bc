"""Comparing a streamed program with the windowed one that it was made from."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Port, Program, Simulator, all_ops
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.program.fast_forward import FastForward
from qonnx_tools.verify.inputs import padded_with_noise

_NOISE_PERIODS = 2
_FLOAT_TOLERANCE = 1e-4
"""Of an output's peak."""


def compare_streamed(
    windowed: Program, streamed: Program, cadence: Cadence, windows: Iterable[Mapping[str, Array]] = ()
) -> None:
    """Raises unless their bytes agree through a window, real if one is given, and two more periods of noise."""
    feeds = list(islice(cadence.frames(windows), cadence.window))
    frames = padded_with_noise(streamed, feeds, cadence.window + _NOISE_PERIODS * cadence.period)
    first_frames = np.arange(_NOISE_PERIODS + 1) * cadence.period
    filled = FastForward(streamed, cadence.period).after([codes[: cadence.window - 1] for codes in frames])
    streamed_outputs = filled.run([codes[cadence.window - 1 :] for codes in frames])
    inputs = [
        whole.in_stored_order(_windows(frame.in_onnx_order(codes), first_frames, cadence))
        for whole, frame, codes in zip(windowed.inputs, streamed.inputs, frames, strict=True)
    ]
    windowed_outputs = Simulator(windowed).run(inputs)
    has_floats = any(op.has_floats for op, _ in all_ops(streamed.steps))
    for port, got, wanted in zip(streamed.outputs, streamed_outputs, windowed_outputs, strict=True):
        # Of an output with a time axis, the streamed program gives only the newest part.
        newest = [slice(-size, None) for size in port.tensor.shape]
        if not _agree(port, got[first_frames], wanted[:, *newest], has_floats):
            raise QonnxError(f'the pass "stream" changed the output "{port.name}". Leave that pass out.')


def _agree(port: Port, got: Array, wanted: Array, has_floats: bool) -> bool:
    """Float steps sum in the order in which values lie, which a history may change. A code may then round otherwise."""
    if not has_floats:
        return np.array_equal(got, wanted)
    peak = float(np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0))
    allowed = _FLOAT_TOLERANCE * peak + (0 if port.tensor.is_float or port.is_integer else 1)
    return np.allclose(got.astype(np.float64), wanted, rtol=0, atol=allowed, equal_nan=True)


def _windows(frames: Array, first_frames: Array, cadence: Cadence) -> Array:
    """The input of the windowed program that starts at each of those frames."""
    return np.stack([cadence.joined(frames[first : first + cadence.window]) for first in first_frames])
