"""From whatever the user has to samples that fit a model."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import onnx

from qonnx_tools.data.files import read_path
from qonnx_tools.data.inputs import model_inputs, output_sizes
from qonnx_tools.data.python_objects import import_generator, read_object, read_recordings
from qonnx_tools.data.samples import SampleRate, Samples
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.table_samples import TableSamples
from qonnx_tools.data.tables import Table
from qonnx_tools.data.windows import in_windows
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.classes import recorded_classes
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.graph.sample_rate import recorded_sample_rate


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
    state_outputs: Collection[str] = (),
    unused: Collection[str] | None = None,
    role: str = "calibration",
    like: Samples | None = None,
    options: Mapping[str, object] | None = None,
) -> Samples:
    """Check the data against the model's inputs, and give it in their shapes and types.

    Relative paths start at `base`. `inputs` overrides the shapes that the model declares. The inputs named in `state`
    may be absent from the data, and then from the feeds. The `unused` ones, by default those that no output
    depends on, are never in the feeds. `role` is the config key that messages refer to.
    Columns and classes are matched by name to those of the samples `like`. `options` override the source's own.
    """
    if isinstance(data, Samples):
        return data
    wanted = model_inputs(proto, inputs or {}, set(state), unused)
    if all(each.is_state or each.is_unused for each in wanted):
        raise QonnxError(f"the model has no input that the {role} data could feed.")
    if isinstance(data, str | PathLike):
        data = DataSource(path=Path(data))
    source = data.resolved(base) if isinstance(data, DataSource) else DataSource.model_construct()
    source = source.model_copy(update=options)
    classes = recorded_classes(metadata_of(proto))
    are_indices = classes == tuple(map(str, range(len(classes))))  # The data may then have names for them.
    if not (are_indices or source.classes or source.targets or source.labels is False):
        source = source.model_copy(update={"classes": classes})
    source.require_known_inputs(wanted, role)
    place = str(source.path or source.generator or f"the {role} data")
    tables: Iterable[Table]
    if source.path is not None:
        tables = read_path(source.path, wanted, source, like.columns if like else None, _rate(source, proto, like))
    else:
        source.require_options_for("Python", place)
        given = import_generator(place) if source.generator else data
        tables = read_recordings(given, wanted, place) if source.hop else [read_object(given, wanted, source, place)]
    tables = (in_windows(table, wanted, source) if source.hop or table.sample_rate else table for table in tables)
    return TableSamples(place, tables, wanted, source, role, output_sizes(proto, state_outputs), like)


def _rate(source: DataSource, proto: onnx.ModelProto, like: Samples | None) -> SampleRate | None:
    """The one that sound files must have."""
    if source.sample_rate:
        return SampleRate(source.sample_rate, '"sample_rate" is')
    if like and like.sample_rate:
        return SampleRate(like.sample_rate, f"{like.source} is at")
    if hertz := recorded_sample_rate(proto):
        return SampleRate(hertz, "the model is made for")
    return None
