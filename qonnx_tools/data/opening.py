"""From whatever the user has to samples that fit a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import onnx

from qonnx_tools.data.files import read_path
from qonnx_tools.data.inputs import model_inputs
from qonnx_tools.data.python_objects import import_generator, read_object
from qonnx_tools.data.samples import Samples
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.table_samples import TableSamples
from qonnx_tools.errors import QonnxError, did_you_mean


class DataReader(Protocol):
    """onnxruntime's `CalibrationDataReader`."""

    def get_next(self) -> Any: ...


Data = Samples | DataSource | str | PathLike[str] | Mapping[str, Any] | Iterable[Any] | Callable[[], Any] | DataReader
"""Everything that can be opened as samples. An array is an iterable."""


def open_samples(
    data: Data,
    proto: onnx.ModelProto,
    *,
    base: Path = Path(),
    inputs: Mapping[str, Sequence[int]] | None = None,
    state: Iterable[str] = (),
    role: str = "calibration",
) -> Samples:
    """Check the data against the model's inputs, and give it in their shapes and types.

    Relative paths start at `base`. `inputs` overrides the shapes that the model declares. The inputs named in `state`
    may be absent from the data, and then from the feeds. `role` is the config key that messages refer to.
    """
    if isinstance(data, Samples):
        return data
    wanted = model_inputs(proto, inputs or {}, set(state))
    if all(each.is_state for each in wanted):
        raise QonnxError(f"the model has no input that the {role} data could feed.")
    if isinstance(data, str | PathLike):
        data = DataSource(path=Path(data))
    if not isinstance(data, DataSource):
        defaults = DataSource.model_construct()
        place = f"the {role} data"
        table = read_object(data, wanted, defaults, place)
        return TableSamples(place, [table], wanted, defaults, role)
    source = data.resolved(base)
    names = [each.name for each in wanted]
    if unknown := source.keys.keys() - names:
        name = min(unknown)
        raise QonnxError(f'{role}.keys: the model has no input "{name}". {did_you_mean(name, names)}')
    if source.path is not None:
        tables = read_path(source.path, wanted, source)
        return TableSamples(str(source.path), tables, wanted, source, role)
    place = str(source.generator)
    table = read_object(import_generator(place), wanted, source, place)
    return TableSamples(place, [table], wanted, source, role)
