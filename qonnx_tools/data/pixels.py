"""Pixels and sound files say nothing of the scale that a model was trained on, so the config or the model must."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from qonnx_tools.data.samples import Feed, Samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Session, Value, constant_of, input_at, is_op
from qonnx_tools.graph.nodes import epsilon_of
from qonnx_tools.graph.runtime import noise_for
from qonnx_tools.ops import traits
from qonnx_tools.ops.affine import affine_input

_SAMPLES_READ = 32
_RESAMPLING = ("AveragePool", "Cast", "MaxPool", "Pad", "Resize")
_HOMOGENEOUS = ("Conv", "Gemm", "LeakyRelu", "MatMul", "Relu")
"""Their results grow with their inputs, so a batch normalization behind them still shows the scale of the pixels."""

# The usual scales of pixels differ by a factor of 128 or more, so none of these bounds is delicate.
_RESCALED_PEAKS = (0.25, 8)
"""Rescaled pixels peak at 1, and standardized ones at about 3."""
_CENTRED_SHARE = 0.25
"""Of their peak, centred pixels reach at least this far to either side of zero."""
_STANDARDIZED_RMS = (0.5, 1.5)
"""It is 1 on the training data, and about 2 for bytes that training had centred."""
_QUANTIZED_PEAKS = (0.25, 1.25)
"""As shares of the top of a quantizer's range."""
_GAIN_FOR_CODES = 1e-3
"""No model that takes sound from -1 to 1 starts by making it this much quieter."""


def require_known_scales(model: Model, samples: Samples) -> None:
    _require_pixel_scale(model, samples)
    _require_sound_scale(model, samples)


def _require_sound_scale(model: Model, samples: Samples) -> None:
    """Sound goes from -1 to 1, as in nearly all training. A model that first divides by 32768 shows that it differs."""
    for value in model.inputs:
        if value.name == samples.unscaled_sound and (rescaled := _rescaled(list(_first_nodes(model, value)))):
            feeds = list(islice(samples, _SAMPLES_READ))
            raw, result = (np.ptp(_values_of(each, model, feeds)) for each in (value, rescaled))
            if result < _GAIN_FOR_CODES * raw:
                raise QonnxError(
                    f'{samples.source}: sound from -1 to 1 feeds the input "{value.name}", but the model starts by'
                    " scaling it down as if it were 16-bit codes. Set `scale: 32768` for those, or else `scale: 1`."
                )


def _require_pixel_scale(model: Model, samples: Samples) -> None:
    for value in model.inputs:
        remedy = samples.unscaled_pixels.get(value.name)
        if remedy is None:
            continue
        # Values of 0 to 1 are a mask, or are scaled already.
        feeds = list(islice((feed for feed in samples if feed[value.name].max() > 1), _SAMPLES_READ))
        if feeds and not _takes_as_they_are(model, value, feeds):
            raise QonnxError(
                f'{samples.source}: pixels feed the float input "{value.name}", but the model does not show that it'
                f" takes them at their own scale. {remedy}"
            )


def _takes_as_they_are(model: Model, source: Value, feeds: list[Feed]) -> bool:
    """Whether the model's own rescaling, first batch normalization or first quantizer was made for these values."""
    chain = list(_first_nodes(model, source))
    rescaled = _rescaled(chain)
    if rescaled and _is_rescaled(_values_of(source, model, feeds), _values_of(rescaled, model, feeds)):
        return True
    if chain and is_op(chain[-1], "BatchNormalization"):
        return _is_standardized(chain[-1], _values_of(chain[-1].inputs[0], model, feeds))
    if chain and is_op(chain[-1], "QuantizeLinear"):
        return _fills_range(chain[-1], _values_of(chain[-1].inputs[0], model, feeds))
    return False


def _rescaled(chain: list[Node]) -> Value | None:
    """The result of the scaling by constants that comes before any layer."""
    rescaled = None
    for node in chain:
        if is_op(node, *_HOMOGENEOUS, "BatchNormalization"):
            break
        if affine_input(node):
            rescaled = node.outputs[0]
    return rescaled


def _first_nodes(model: Model, value: Value) -> Iterator[Node]:
    """Those that keep the scale of an input visible, up to one that was fitted to the training data."""
    while node := model.only_reader(value):
        is_fitted = is_op(node, "BatchNormalization", "QuantizeLinear")
        if not (is_fitted or traits.motion(node) or affine_input(node) or is_op(node, *_RESAMPLING, *_HOMOGENEOUS)):
            return
        yield node
        if is_fitted:
            return
        value = node.outputs[0]


def _values_of(value: Value, model: Model, feeds: list[Feed]) -> Array:
    """For all the feeds, joined along the batch axis."""
    if value.name in feeds[0]:
        return np.concatenate([feed[value.name] for feed in feeds]).astype(np.float64)
    session = Session(model.to_proto(), [value.name])
    state = noise_for(model.inputs, 0)
    return np.concatenate([session.run(state | feed)[value.name] for feed in feeds]).astype(np.float64)


def _is_rescaled(raw: Array, rescaled: Array) -> bool:
    """Whether it brings the pixels down to about 1, or centres them."""
    peak = np.abs(rescaled).max()
    is_centred = min(-rescaled.min(), rescaled.max()) >= _CENTRED_SHARE * peak
    return bool(is_centred or (_is_within(peak, _RESCALED_PEAKS) and peak < raw.max()))


def _is_standardized(normalization: Node, values: Array) -> bool:
    mean, variance = map(constant_of, normalization.inputs[3:])
    if mean is None or variance is None:
        return False
    standardized = (np.moveaxis(values, 1, -1) - mean) / np.sqrt(variance + epsilon_of(normalization))
    return _is_within(np.sqrt(np.mean(standardized**2)), _STANDARDIZED_RMS)


def _fills_range(quantizer: Node, values: Array) -> bool:
    scale = constant_of(quantizer.inputs[1])
    zero_point = constant_of(input_at(quantizer, 2))
    if scale is None or zero_point is None or zero_point.dtype.kind not in "iu":
        return False
    if zero_point.dtype == np.uint8 and (scale == 1).all() and not zero_point.any():  # It is for bytes, however dark.
        return True
    top = np.max((np.iinfo(zero_point.dtype).max - zero_point.astype(np.float64)) * scale)
    return bool(top > 0) and _is_within(values.max() / top, _QUANTIZED_PEAKS)


def _is_within(value: float, bounds: tuple[float, float]) -> bool:
    return bool(bounds[0] <= value <= bounds[1])
