"""Finding how firmware has the inputs, from the config and the data, for the QDQ file to say."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.data import Samples
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import BYTE_MAX, Array
from qonnx_tools.graph import Model, Value, has_shape, readers, shape_of
from qonnx_tools.graph.input_ports import SAMPLES_KEY
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.lower.input_forms import record_interleaved, record_samples
from qonnx_tools.ops import traits
from qonnx_tools.ops.operator import is_float
from qonnx_tools.program.program import IMAGE_RANK, MOST_COLOURS, PCM_FULL_SCALE, IntegerSamples

_SAMPLES_READ = 64
_ROUNDING = 0.01
"""In steps. float32 holds any 16-bit sample to a fifth of this."""
_SAMPLE_TYPES: tuple[np.dtype[Any], ...] = np.dtype(np.uint8), np.dtype(np.int16), np.dtype(np.uint16)
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


def record_input_forms(
    model: Model, interleaved: bool | Sequence[str] | None, samples: Samples | None, saved: Sequence[Statistics]
) -> None:
    """What neither the config, nor statistics, nor the data speak of stays as the model's file has it."""
    state = state_pairs(model.metadata)
    inputs = {value.name: value for value in model.inputs if value.name not in state}
    if interleaved is not None:
        record_interleaved(model.metadata, _interleaved_axes(inputs, interleaved))
    if remembered := next((each.integer_samples for each in saved if each.integer_samples), None):
        model.metadata[SAMPLES_KEY] = remembered
    elif samples is not None:
        record_samples(model.metadata, _integer_inputs(inputs, samples))


def _integer_inputs(inputs: dict[str, Value], samples: Samples) -> dict[str, IntegerSamples]:
    feeds = list(islice(samples, _SAMPLES_READ))
    found = {}
    for name, value in inputs.items():
        # An input of integers is written as it is, unless the data had to be converted for it.
        is_converted = is_float(value) or name in samples.scalings
        if is_converted and name in feeds[0] and feeds[0][name].size:
            values = np.stack([feed[name] for feed in feeds]).astype(np.float64)
            if integers := _integer_samples(values, samples.scalings.get(name)):
                found[name] = integers
    return found


def _interleaved_axes(inputs: dict[str, Value], interleaved: bool | Sequence[str]) -> dict[str, int]:
    axes = {name: _channel_axis(value) for name, value in inputs.items()}
    names = [] if isinstance(interleaved, bool) else list(interleaved)
    if interleaved is True:
        names = [name for name, axis in axes.items() if axis is not None] or list(axes)
    chosen = {}
    for name in names:
        if name not in inputs:
            raise QonnxError(f'interleaved: the model has no input "{name}". {did_you_mean(name, inputs)}')
        axis = axes[name]
        shape = shape_of(inputs[name])
        if axis is None:
            raise QonnxError(
                f'interleaved: the input "{name}" has the shape {list(shape)}, and no convolution or pool shows which'
                " axis has its channels. Leave it out, and write the input in the order of that shape."
            )
        if axis != len(shape) - 1:
            chosen[name] = axis
    return chosen


def _channel_axis(value: Value) -> int | None:
    """The one that a convolution or a pool reads as channels or else, in an image, the one as short as colours are."""
    shape = shape_of(value)
    axes = [axis for axis, size in enumerate(shape) if size > 1 and _is_read_as_channels(value, axis)]
    if not axes and len(shape) == IMAGE_RANK:
        axes = [min((IMAGE_RANK - 1, 1), key=lambda axis: shape[axis])]
        return axes[0] if shape[axes[0]] <= MOST_COLOURS else None
    if not axes and len(shape) > 2 and sum(size > 1 for size in shape) == 1:  # It is the same in any order.
        return len(shape) - 1
    return axes[0] if len(axes) == 1 else None


def _is_read_as_channels(start: Value, start_axis: int) -> bool:
    waiting = [(start, start_axis)]
    seen = set()
    while waiting:
        value, axis = waiting.pop()
        for node in readers(value):
            index = next((index for index, each in enumerate(node.inputs) if each is value), None)
            if index is None or not has_shape(node.outputs[0]) or (id(node), axis) in seen:
                continue
            seen.add((id(node), axis))
            if traits.is_spatial(node):
                if index == 0 and axis == 1:
                    return True
            elif (following := traits.map_axis(node, index, axis)) is not None:
                waiting.append((node.outputs[0], following))
    return False


def _integer_samples(values: Array, stated: tuple[Array, Array] | None) -> IntegerSamples | None:
    """`values` are what the model takes, with an axis of samples in front. `stated` is how the data was scaled."""
    for gain, offset in _scalings(values.shape[1:], stated):
        with np.errstate(all="ignore"):
            steps = (values - offset) / gain
            whole = np.rint(steps)
            is_whole = (np.abs(steps - whole) <= _ROUNDING).all()
        low, high = whole.min(), whole.max()
        types = tuple(each for each in _SAMPLE_TYPES if np.iinfo(each).min <= low and high <= np.iinfo(each).max)
        if is_whole and low < high and types:
            is_image = types[0] == np.uint8 and values.ndim > IMAGE_RANK
            return IntegerSamples(types[:1] if is_image else types, gain, offset)
    return None


def _scalings(shape: tuple[int, ...], stated: tuple[Array, Array] | None) -> Iterator[tuple[Array, Array]]:
    """The gains and offsets by which the data may have come from integers: as stated, or else as is the custom."""
    ones = np.ones([1] * len(shape))
    gain, offset = stated or (ones, 0 * ones)
    for unit in (1, 1 / BYTE_MAX, 1 / PCM_FULL_SCALE):
        yield ones * gain * unit, ones * offset
    if stated or len(shape) != IMAGE_RANK:
        return
    yield ones * 2 / BYTE_MAX, -ones
    for axis in (axis for axis in (1, IMAGE_RANK - 1) if shape[axis] == len(_IMAGENET_MEAN)):
        along = [-1 if each == axis else 1 for each in range(IMAGE_RANK)]
        yield (1 / BYTE_MAX / _IMAGENET_STD).reshape(along), (-_IMAGENET_MEAN / _IMAGENET_STD).reshape(along)
