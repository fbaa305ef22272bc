"""Running the file for `target: onnx` at other sizes than it was made for, as its users will."""

import numpy as np
import onnx

from qonnx_tools.data import Feed, Samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Session, has_shape, shape_of
from qonnx_tools.graph.open_sizes import OpenModel, Shapes, input_shapes
from qonnx_tools.graph.reader import declared_shape
from qonnx_tools.graph.runtime import noise_for
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.passes.other_sizes import Resized, describe_shapes, fixed_at
from qonnx_tools.quality.sqnr import sqnr_db

OTHER_BATCH = 3

_SAMPLES = 8
_FAIR_DB = 25
_TOLERATED_LOSS_DB = 10
"""So few samples scatter by several dB, and joined ones are not quite what the model was calibrated on."""


def check_dynamic_sizes(reference: Model, result: Model, file: onnx.ModelProto, samples: Samples | None) -> list[str]:
    """Returns warnings, and raises if the file does not take a size that the original takes."""
    if isinstance(reference, OpenModel):
        return _compare(reference, reference.other_shapes, file, samples)
    batch_axes = result.interface.batch_axes
    if lost := _fixed_batches(batch_axes, file):
        return [f'the batch of "{lost[0]}" is fixed at 1 in the ONNX file, as the result holds for no other.']
    if not batch_axes:
        return []
    # Loading has compared this export with the original.
    original = reference.export(mixes_axis)
    if _fixed_batches(batch_axes, original):
        return []
    example = input_shapes(reference)
    larger = {
        name: tuple(OTHER_BATCH if axis == batch_axes.get(name) else size for axis, size in enumerate(shape))
        for name, shape in example.items()
    }
    return _compare(OpenModel.from_proto(original, example), [larger], file, samples)


def _compare(reference: OpenModel, others: list[Shapes], file: onnx.ModelProto, samples: Samples | None) -> list[str]:
    session = Session(file, as_users=True)
    usual = _levels(reference, session, samples)
    for shapes in others:
        try:
            levels = _levels(fixed_at(reference, shapes), session, samples)
        except QonnxError as error:
            raise QonnxError(
                f"the result does not hold for {describe_shapes(shapes)}, as the original does: {error} Fix the sizes"
                " with `inputs:`."
            ) from error
        for name, level in levels.items():
            if samples and name in usual and level < min(_FAIR_DB, usual[name] - _TOLERATED_LOSS_DB):
                return [
                    f'the output "{name}" has {level:.0f} dB for {describe_shapes(shapes)}, against {usual[name]:.0f}'
                    " dB at the calibrated size. Calibrate at the size that matters most, or fix it with `inputs:`."
                ]
    return []


def _fixed_batches(batch_axes: dict[str, int], file: onnx.ModelProto) -> list[str]:
    shapes = {value.name: declared_shape(value) for value in file.graph.input if value.name in batch_axes}
    return [name for name, shape in shapes.items() if shape and isinstance(shape[batch_axes[name]], int)]


def _levels(reference: Model, session: Session, samples: Samples | None) -> dict[str, float]:
    """The SQNR of each output whose shape the data does not decide."""
    feeds = _feeds(reference, samples)
    original = Session(reference.to_proto())
    wanted = [original.run(feed) for feed in feeds]
    got = [session.run(feed) for feed in feeds]
    levels = {}
    for value in filter(has_shape, reference.outputs):
        if value.name not in session.outputs:
            continue
        if (shape := got[0][value.name].shape) != shape_of(value):
            raise QonnxError(f'its output "{value.name}" has the shape {list(shape)}, not {list(shape_of(value))}.')
        if np.dtype(value.dtype).kind == "f":
            levels[value.name] = sqnr_db(_joined(wanted, value.name), _joined(got, value.name))
    return levels


def _feeds(model: Model, samples: Samples | None) -> list[Feed]:
    noise = noise_for(model.inputs, seed=0)
    if samples is None:
        return [noise]
    state = {name: np.zeros_like(array) for name, array in noise.items() if name in state_pairs(model.metadata)}
    return [noise | state | feed for feed in Resized(samples, input_shapes(model), _SAMPLES)]


def _joined(results: list[dict[str, Array]], name: str) -> Array:
    return np.nan_to_num(np.stack([result[name] for result in results]).astype(np.float64), posinf=0, neginf=0)
