"""One table, matched to the inputs of a model."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from qonnx_tools.data.answers import Answers, folder_answers, read_answers
from qonnx_tools.data.images import is_picture
from qonnx_tools.data.inputs import Input, show_shape
from qonnx_tools.data.keys import answer_key, input_keys
from qonnx_tools.data.samples import Feed, Shape
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import PIECE_VALUES, RECORDINGS, Stored, Table
from qonnx_tools.data.values import cast, rescale
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

LARGEST = 1e15
"""Sums of squares of larger values overflow float32. Such a value is a mark for missing data, or damage."""


class Part:
    """Making one reads its data through once, so that every fault shows before any work is done on it."""

    def __init__(self, table: Table, inputs: Sequence[Input], source: DataSource, role: str, limit: int | None) -> None:
        self.place = table.place
        self.table = table
        self._source = source
        self._role = role
        answers = table.answer_key or answer_key(table.arrays, inputs, source, self.place)
        keys = input_keys(table.arrays, inputs, source, answers, self.place)
        given = [wanted for wanted in inputs if wanted.name in keys]
        self.empty_shapes = self._empty_shapes({wanted: table.arrays[keys[wanted.name]] for wanted in given})
        """Those of the inputs that get no elements, and so are in no feed."""
        self._arrays = {each: self._stored(keys[each.name]) for each in given if each.name not in self.empty_shapes}
        self.shapes = {
            wanted.name: wanted.sample_shape(stored.shape, self.place, table.flat_rows)
            for wanted, stored in self._arrays.items()
        }
        self._count = self._count_samples()
        self.kept, self.skipped = self._scan(limit or self._count)
        self.answers = None if source.labels is False else self._answers(answers)
        """Those of all samples, kept or not."""
        self.pixels = [wanted for wanted in self._arrays if self._holds_pixels(keys[wanted.name], wanted)]
        self.recordings = self._recordings()

    def __iter__(self) -> Iterator[Feed]:
        for start, raw in self._blocks():
            block = {wanted.name: cast(feeds, wanted, self.place) for wanted, feeds in raw.items()}
            end = start + max(map(len, raw.values()))
            first, last = np.searchsorted(self.kept, [start, end])
            for index in (self.kept[first:last] - start).tolist():
                # Copies, because a view that is kept would hold its whole block in memory.
                yield {name: feeds[index, ...].copy() for name, feeds in block.items()}
            if last == len(self.kept):
                return

    def _empty_shapes(self, arrays: Mapping[Input, Stored]) -> dict[str, Shape]:
        shapes = {
            wanted.name: wanted.empty_shape or wanted.sample_shape(stored.shape, self.place)
            for wanted, stored in arrays.items()
            if not stored.size and (wanted.empty_shape or stored.shape[0])
        }
        return shapes if len(shapes) < len(arrays) else {}

    def _stored(self, key: str, kinds: str = "biuf") -> Stored:
        stored = self.table.arrays[key]
        if stored.dtype.hasobject:
            raise QonnxError(
                f'{self.place}: "{key}" holds Python objects, which are never loaded, as unpickling can run code. '
                "Save one array of numbers, with all samples of the same shape."
            )
        if stored.dtype.kind not in kinds:
            raise QonnxError(f'{self.place}: "{key}" holds {stored.dtype.name}, not real numbers. Convert it.')
        if not stored.size:
            raise QonnxError(f'{self.place}: "{key}" has the shape {show_shape(stored.shape)}, so no samples.')
        return stored

    def _count_samples(self) -> int:
        counts = {each.name: stored.size // math.prod(self.shapes[each.name]) for each, stored in self._arrays.items()}
        if len(set(counts.values())) != 1:
            listed = ", ".join(f'{count} of "{name}"' for name, count in counts.items())
            raise QonnxError(f"{self.place}: every input needs the same number of samples, but there are {listed}.")
        return max(counts.values())

    def _blocks(self) -> Iterator[tuple[int, dict[Input, Array]]]:
        """The index of a block's first sample, and a stack of rescaled feeds for each input."""
        step = max(1, PIECE_VALUES // sum(map(math.prod, self.shapes.values())))
        readers = {each: data.pieces(step * math.prod(self.shapes[each.name])) for each, data in self._arrays.items()}
        for start in range(0, self._count, step):
            block = {}
            for wanted, reader in readers.items():
                feeds = next(reader).reshape(-1, *self.shapes[wanted.name])
                block[wanted] = rescale(feeds, self._source.preprocessing(wanted), self.place)
            yield start, block

    def _scan(self, limit: int) -> tuple[Array, list[int]]:
        """The indices of the samples to use, and of those left out."""
        kept: list[Array] = []
        skipped: list[int] = []
        for start, block in self._blocks():
            if not self._source.skip_non_finite:
                block = {wanted: wanted.without_missing(feeds) for wanted, feeds in block.items()}
            finite = {wanted: self._finite(feeds, wanted) for wanted, feeds in block.items()}
            usable = np.logical_and.reduce(list(finite.values()))
            usable_before = np.cumsum(usable) - usable
            needed = usable_before < limit
            for index in np.flatnonzero(needed & ~usable).tolist():
                if not self._source.skip_non_finite:
                    faulty = [wanted for wanted, flags in finite.items() if not flags[index]]
                    raise self._non_finite(faulty[0], start + index, block[faulty[0]][index])
                skipped.append(start + index)
            kept.append(start + np.flatnonzero(needed & usable))
            limit -= len(kept[-1])
            if not limit:
                break
        return np.concatenate(kept), skipped

    def _finite(self, feeds: Array, wanted: Input) -> Array:
        converted = cast(feeds, wanted, self.place)
        finite = np.abs(converted) <= np.float32(LARGEST) if wanted.dtype.kind == "f" else np.isfinite(feeds)
        return np.asarray(finite.reshape(len(feeds), -1).all(axis=1))

    def _non_finite(self, wanted: Input, index: int, feed: Array) -> QonnxError:
        largest = np.abs(feed).max()
        if np.isnan(feed).any():
            fault = "NaN"
        elif np.isinf(largest):
            fault = "infinity"
        else:
            fault = f"a value too large to compute with ({largest:.3g})"
        return QonnxError(
            f'{self.place}: input "{wanted.name}", sample {index} contains {fault}. '
            f"Remove it, or set {self._role}.skip_non_finite."
        )

    def _answers(self, key: str | None) -> Answers | None:
        if key is None:
            return folder_answers(self.table, self._count)
        return read_answers(self._stored(key, "biufSU"), key, self._count, self.table, self._source)

    def _holds_pixels(self, key: str, wanted: Input) -> bool:
        is_bytes = self.table.arrays[key].dtype == np.uint8 or key in self.table.byte_keys
        return self.table.is_image or (is_bytes and is_picture(self.shapes[wanted.name]))

    def _recordings(self) -> Array | None:
        """The recording of each sample, counted from 0."""
        if RECORDINGS not in self.table.arrays:
            return None
        stored = self._stored(RECORDINGS, "biufSU")
        if stored.size != self._count:
            raise QonnxError(f'{self.place}: "{RECORDINGS}" has {stored.size} values for {self._count} samples.')
        names = np.concatenate(list(stored.pieces(PIECE_VALUES)))[self.kept]
        is_new = np.zeros(len(names), bool)
        is_new[1:] = names[1:] != names[:-1]
        return np.cumsum(is_new)
