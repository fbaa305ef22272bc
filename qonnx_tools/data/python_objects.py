"""Samples from Python: arrays, generators and onnxruntime's calibration data readers."""

import importlib
import math
import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qonnx_tools.data.inputs import Input, column_inputs, show_shape
from qonnx_tools.data.keys import answer_key, input_keys
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import LABELS, RECORDINGS, InMemory, Scratch, Spool, Stored, Table
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.precision import working_dtype


def import_generator(reference: str) -> Any:
    module, _, name = reference.rpartition(":")
    try:
        members = _run_file(Path(module)) if module.endswith(".py") else vars(importlib.import_module(module))
    except Exception as error:  # It is the user's code, which may raise anything.
        raise QonnxError(f"{module}: cannot be imported: {type(error).__name__}: {error}") from error
    if name not in members:
        raise QonnxError(f'{module}: has no function "{name}".')
    return members[name]


def _run_file(path: Path) -> dict[str, Any]:
    """As when it is run as a script, it can import the modules beside it."""
    folder = str(path.parent.resolve())
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path))
    finally:
        sys.path.remove(folder)


def read_object(data: Any, inputs: Sequence[Input], source: DataSource, place: str) -> Table:
    if isinstance(data, Mapping) or hasattr(data, "__array__") or _tuple_keys(data, inputs):
        return Table(place, {key: InMemory(array) for key, array in _named(data, inputs, place).items()})
    stream = _Stream(inputs, source)
    for index, item in enumerate(items_of(data, place)):
        here = f"{place}, item {index}"
        stream.add(_named(item, inputs, here), here)
        if stream.count >= (source.limit or math.inf):
            break
    if not stream.count:
        raise QonnxError(f"{place}: yields no samples. A generator or reader that was used before is spent.")
    return Table(place, stream.arrays(), byte_keys=frozenset(stream.byte_keys))


def read_recordings(data: Any, inputs: Sequence[Input], place: str) -> Iterator[Table]:
    """Each item is a recording of any length."""
    scratch = Scratch()
    for index, item in enumerate(items_of(data, place)):
        here = f"{place}, item {index}"
        arrays: dict[str, Stored] = {}
        for key, array in _named(item, inputs, here).items():
            arrays[key] = InMemory(array)
            if array.ndim and array.dtype.kind in "biuf":
                arrays[key] = spool = Spool(array.shape[1:], array.dtype, scratch)
                spool.extend(array)
        yield Table(here, arrays)


def _tuple_keys(data: Any, inputs: Sequence[Input]) -> list[str]:
    """For a tuple such as `(x, y)`, with an array for each input and perhaps labels, the key of each. Else none.

    Unused inputs have their places in a tuple that is long enough for that.
    """
    every = [wanted.name for wanted in inputs if not wanted.is_state]
    needed = [wanted.name for wanted in inputs if wanted.needs_data]
    for names in (every, needed):
        if isinstance(data, tuple) and len(data) - len(names) in (0, 1):
            return [*names, LABELS][: len(data)]
    return []


def items_of(data: Any, place: str) -> Iterator[Any]:
    try:
        made = data() if callable(data) and not isinstance(data, Iterable) else data
        if hasattr(made, "get_next"):
            made = iter(made.get_next, None)
        if isinstance(made, Mapping):
            yield made
        else:
            for item in made:  # `yield from` would close the user's generator with this one.  # noqa: UP028
                yield item
    except Exception as error:  # It is the user's code, which may raise anything.
        raise QonnxError(f"{place}: cannot be read: {type(error).__name__}: {error}") from error


def _named(item: Any, inputs: Sequence[Input], place: str) -> dict[str, Array]:
    names = [wanted.name for wanted in inputs if wanted.needs_data]
    if hasattr(item, "columns") and column_inputs(inputs):  # A DataFrame.
        item = {name: item[name].tolist() for name in item.columns}
    if isinstance(item, list) and item and hasattr(item[0], "shape") and np.ndim(item[0]):
        item = tuple(item)  # As TFLite's representative datasets and PyTorch's loaders yield.
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], Mapping):
        item = {**item[0], LABELS: item[1]}
    elif keys := _tuple_keys(item, inputs):
        item = dict(zip(keys, item, strict=True))
    elif not isinstance(item, Mapping):
        item = {names[0]: item}
    try:
        return {str(key): _as_array(value) for key, value in item.items()}
    except (ValueError, TypeError, RuntimeError) as error:
        raise QonnxError(f"{place}: cannot be made into arrays: {error}") from error


def _as_array(value: Any) -> Array:
    array = np.asarray(value)
    # numpy does not count bfloat16 among its numbers.
    return array.astype(working_dtype(array.dtype)) if array.dtype.kind == "V" else array


class _Stream:
    """Collects items, each of which is a sample or a batch of them."""

    def __init__(self, inputs: Sequence[Input], source: DataSource) -> None:
        self._inputs = inputs
        self._source = source
        self._spools: dict[str, Spool] = {}
        self._empty: dict[str, Stored] = {}
        self._notes: dict[str, list[Array]] = {}
        """The labels or targets, and the recordings, of each item."""
        self.byte_keys: set[str] = set()
        self.count = 0

    def add(self, item: Mapping[str, Array], place: str) -> None:
        answers = answer_key(item, self._inputs, self._source, place)
        keys = input_keys(item, self._inputs, self._source, answers, place)
        if any(item[key].size for key in keys.values()):
            self._empty |= {key: InMemory(item[key]) for key in keys.values() if not item[key].size}
            keys = {name: key for name, key in keys.items() if item[key].size}
        if both := self._empty.keys() & {*keys.values(), *self._spools}:
            raise QonnxError(f'{place}: "{min(both)}" is empty in only some samples. All samples need one shape.')
        counts = {self._spool(keys[each.name], item, each, place) for each in self._inputs if each.name in keys}
        if len(counts) > 1:
            raise QonnxError(f"{place}: every input needs the same number of samples.")
        count = counts.pop()
        self.count += count
        for key in (answers, RECORDINGS):
            if key is not None and key in item and count:
                note = np.repeat(item[key], count) if item[key].size == 1 else item[key]
                # A size that does not fit is reported when the labels are read.
                rows = count if note.size % count == 0 else 1
                self._notes.setdefault(key, []).append(note.reshape(rows, -1))

    def _spool(self, key: str, item: Mapping[str, Array], wanted: Input, place: str) -> int:
        array = item[key]
        if array.dtype.kind not in "biuf" or not array.size:
            raise QonnxError(f'{place}: input "{wanted.name}" needs an array of real numbers.')
        shape = wanted.sample_shape(array.shape, place)
        if array.dtype == np.uint8:
            self.byte_keys.add(key)
        if key not in self._spools:
            # Not the first item's type, which may be too narrow for later ones.
            self._spools[key] = Spool(shape, np.float32 if wanted.dtype == np.float32 else np.float64)
        spool = self._spools[key]
        if shape != spool.shape[1:]:
            raise QonnxError(
                f'{place}: input "{wanted.name}" has the shape {show_shape(shape)}, but earlier samples have '
                f"{show_shape(spool.shape[1:])}. All samples need one shape."
            )
        feeds = array.reshape(-1, *shape)
        spool.extend(feeds)
        return len(feeds)

    def arrays(self) -> dict[str, Stored]:
        notes: dict[str, Stored] = {}
        for key, rows in self._notes.items():
            if len({row.shape[1] for row in rows}) > 1:
                raise QonnxError(f'"{key}" changes its shape from item to item. Give one for each sample.')
            notes[key] = InMemory(np.concatenate(rows))
        return {**self._empty, **self._spools, **notes}
