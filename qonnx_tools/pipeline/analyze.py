"""What a model would take, found without data."""

from collections.abc import Iterator, Sequence

import numpy as np

from qonnx_tools.data import Feed, Samples
from qonnx_tools.graph import Model, Session
from qonnx_tools.graph.runtime import noise_for
from qonnx_tools.lower import lower
from qonnx_tools.passes.base import Pass
from qonnx_tools.passes.keep_float import keeps_float
from qonnx_tools.pipeline.convert import Conversion
from qonnx_tools.pipeline.fitting import Fitted, fit

_SAMPLES = 4
_SCALE_STEP = 4
"""Each made-up sample is so many times as large as the one before."""


def estimate(conversion: Conversion, passes: Sequence[Pass]) -> Fitted:
    """A float model without calibration data is calibrated on noise. Its costs depend little on the ranges."""
    conversion.settings.require_c()
    context = conversion.context
    with conversion.advisor.advising():
        if context.samples is None and not conversion.model.is_quantized and not keeps_float(passes):
            context.samples = _Noise(conversion.model)
            context.compare_rewrites = False
        conversion.run(passes)
        conversion.require_for_c()
        return fit(lower(conversion.model.whole().to_proto()), conversion.settings, conversion.model.metadata)


class _Noise(Samples):
    """As wide as raw pixels, since too narrow a range would make channels look dead, and so free."""

    source = "made-up data"

    def __init__(self, model: Model) -> None:
        feeds = [noise_for(model.inputs, seed) for seed in range(_SAMPLES)]
        self._feeds = [_scaled(feed, _SCALE_STEP**index) for index, feed in enumerate(feeds)]
        if _leaves_domain(model, self._feeds):
            self._feeds = [{name: np.abs(values) for name, values in feed.items()} for feed in feeds]

    def __len__(self) -> int:
        return _SAMPLES

    def __iter__(self) -> Iterator[Feed]:
        return iter(self._feeds)


def _leaves_domain(model: Model, feeds: Sequence[Feed]) -> bool:
    """A logarithm, root or exponential may allow only small positive inputs."""
    if not any(node.op in ("Exp", "Log", "Pow", "Sqrt") for _, node in model.walk()):
        return False
    session = Session(model.to_proto())
    outputs = (output for feed in feeds for output in session.run(feed).values())
    return not all(np.isfinite(output).all() for output in outputs)


def _scaled(feed: Feed, factor: int) -> Feed:
    return {name: x * factor if x.dtype.kind == "f" else x for name, x in feed.items()}
