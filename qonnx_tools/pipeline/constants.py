"""Fixing inputs of a model to the values that the config gives."""

import math
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from qonnx_tools.data.inputs import Input, declared_inputs, show_shape
from qonnx_tools.data.numpy_files import read_array
from qonnx_tools.data.paths import native_path
from qonnx_tools.data.values import cast
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.limits import MAX_ELEMENTS
from qonnx_tools.pipeline.subject import Shapes


def with_constants(
    proto: onnx.ModelProto, constants: Mapping[str, Any], shapes: Shapes, state: Collection[str], folder: Path
) -> onnx.ModelProto:
    """A copy in which those inputs are initializers. One that has a default in the file gets the new value."""
    if not constants:
        return proto
    inputs = {each.name: each for each in declared_inputs(proto.graph.input, shapes)}
    arrays = {}
    for name, given in constants.items():
        if name not in inputs:
            raise QonnxError(f'constants: the model has no input "{name}". {did_you_mean(name, inputs)}')
        if name in state:
            raise QonnxError(f'constants: "{name}" is state, which changes from call to call. Take it out of one.')
        arrays[name] = _fitted(_read(given, name, folder), inputs[name])
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    graph = result.graph
    for listed in (graph.input, graph.initializer):
        for index in reversed([index for index, each in enumerate(listed) if each.name in arrays]):
            del listed[index]
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return result


def _read(given: Any, name: str, folder: Path) -> Array:
    if isinstance(given, str | PathLike):
        try:
            path = native_path(given) if isinstance(given, str) else Path(given)
        except ValueError as error:
            raise QonnxError(f'constants: "{name}": {error}.') from error
        if path.suffix.lower() not in (".npy", ".npz"):
            raise QonnxError(f'constants: "{name}" is "{given}". Give a number, a list, or a .npy or .npz file.')
        return read_array(folder / path, name)
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise QonnxError(f'constants: "{name}" must be numbers, in lists of equal lengths.')
    return array


def _fitted(array: Array, wanted: Input) -> Array:
    subject = f'constants: "{wanted.name}"'
    if wanted.dtype.kind not in "biuf":
        raise QonnxError(f"{subject} is no tensor of numbers. Export the model with its value built in.")
    values = cast(array, wanted, "constants", way_out="Give the integers that the model takes.")
    is_lost = ~np.isfinite(array) if wanted.dtype.kind != "f" else np.isinf(values) & np.isfinite(array)
    if np.isnan(array).any() or is_lost.any():
        raise QonnxError(f"{subject} holds NaN, or a value that {wanted.declared_dtype} cannot. Give others.")
    return _shaped(values, wanted, subject).astype(wanted.declared_dtype)


def _shaped(array: Array, wanted: Input, subject: str) -> Array:
    """With axes of size 1 added or dropped, or else as numpy broadcasts. The values set any dynamic size."""
    sizes = wanted.sizes
    if sizes is None:
        return array
    if (fitting := wanted.shape_with_unit_axes(array.shape)) is not None:
        return array.reshape(fitting)
    missing = len(sizes) - array.ndim
    misfit = f"{subject} takes {show_shape(sizes)}, but its value has the shape {show_shape(array.shape)}."
    if missing < 0:
        raise QonnxError(misfit)
    if None in sizes[1:missing]:
        raise QonnxError(f"{misfit} State its shape in `inputs:`, or give every value.")
    given = (1,) * missing + array.shape
    shape = [own if size is None else size for own, size in zip(given, sizes, strict=True)]
    if any(own not in (1, size) for own, size in zip(given, shape, strict=True)):
        raise QonnxError(misfit)
    if math.prod(shape) > MAX_ELEMENTS:
        raise QonnxError(f"{subject} has the shape {shape}: a tensor may hold at most {MAX_ELEMENTS:,} elements.")
    return np.broadcast_to(array, shape)
