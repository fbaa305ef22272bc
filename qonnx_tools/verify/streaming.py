"""Holding a streamed program against the windowed one that it was made from."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Program, Simulator
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.verify.compare import random_inputs


def compare_streamed(
    windowed: Program, streamed: Program, cadence: Cadence, windows: Iterable[Mapping[str, Array]] = ()
) -> None:
    """Raises unless their bytes agree through a window, real if one is given, and two more periods of noise."""
    feeds = list(islice(cadence.frames(windows), cadence.window))
    noise = random_inputs(streamed, cadence.window + 2 * cadence.period - len(feeds))
    frames = [
        np.stack([*(port.encode(feed[port.name]) for feed in feeds), *codes])
        for port, codes in zip(streamed.inputs, noise, strict=True)
    ]
    starts = np.arange(3) * cadence.period
    whole = [np.stack([np.concatenate(x[at : at + cadence.window], cadence.axis) for at in starts]) for x in frames]
    results = zip(streamed.outputs, Simulator(streamed).run(frames), Simulator(windowed).run(whole), strict=True)
    for port, got, wanted in results:
        newest = wanted[(slice(None), *(slice(-size, None) for size in port.tensor.shape))]
        if not np.array_equal(got[starts + cadence.window - 1], newest):
            raise QonnxError(f'the pass "stream" changed the output "{port.name}". Leave that pass out.')
