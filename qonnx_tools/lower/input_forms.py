"""How firmware has the inputs: in which order, and as which integers. A model's metadata says both."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Value, shape_of
from qonnx_tools.graph.input_ports import INTERLEAVED_KEY, SAMPLES_KEY
from qonnx_tools.program import Port
from qonnx_tools.program.program import IntegerSamples

Entry = TypeVar("Entry")
_Numbers = Annotated[list[FiniteFloat], Field(min_length=1)]


class _StoredSamples(BaseModel):
    """The model takes `sample * gain + offset`. Both have one number, or one for each position along `axis`."""

    model_config = ConfigDict(defer_build=True)

    types: list[Literal["uint8", "int16", "uint16"]]
    gain: _Numbers
    offset: _Numbers
    axis: NonNegativeInt


def record_interleaved(metadata: dict[str, str], axes: Mapping[str, int]) -> None:
    _record(metadata, INTERLEAVED_KEY, axes)


def record_samples(metadata: dict[str, str], inputs: Mapping[str, IntegerSamples]) -> None:
    stored = {}
    for name, samples in inputs.items():
        gain, offset = np.broadcast_arrays(samples.gain, samples.offset)
        stored[name] = {
            "types": [dtype.name for dtype in samples.types],
            "gain": gain.ravel().tolist(),
            "offset": offset.ravel().tolist(),
            "axis": int(np.argmax(gain.shape or (1,))),
        }
    _record(metadata, SAMPLES_KEY, stored)


def interleaved_axis(metadata: Mapping[str, str], value: Value) -> int | None:
    axis = _recorded(metadata, INTERLEAVED_KEY, dict[str, int]).get(value.name)
    if axis is not None and not 0 <= axis < len(shape_of(value)):
        raise QonnxError(f'the metadata "{INTERLEAVED_KEY}" names an axis that "{value.name}" lacks. Remove it.')
    return axis


def with_samples(port: Port, metadata: Mapping[str, str]) -> Port:
    """What was recorded for another shape is left out."""
    stored = _recorded(metadata, SAMPLES_KEY, dict[str, _StoredSamples]).get(port.name)
    if stored is None or len(stored.gain) != len(stored.offset):
        return port
    if len(stored.gain) > 1 and port.shape[stored.axis : stored.axis + 1] != (len(stored.gain),):
        return port
    shape = [len(stored.gain) if axis == stored.axis else 1 for axis in range(len(port.shape))]
    gain, offset = (port.in_stored_order(np.reshape(numbers, shape)) for numbers in (stored.gain, stored.offset))
    return replace(port, samples=IntegerSamples(tuple(map(np.dtype, stored.types)), gain, offset))


def _record(metadata: dict[str, str], key: str, entries: Mapping[str, Any]) -> None:
    metadata.pop(key, None)
    if entries:
        metadata[key] = json.dumps(entries)


def _recorded(metadata: Mapping[str, str], key: str, kind: type[dict[str, Entry]]) -> dict[str, Entry]:
    if key not in metadata:
        return {}
    try:
        return TypeAdapter(kind).validate_json(metadata[key])
    except ValidationError as error:
        raise QonnxError(f'the metadata "{key}" is damaged. Remove it.') from error
