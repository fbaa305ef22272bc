"""Arrays that are read piece by piece, wherever they are kept. Every kind of data becomes tables of these."""

import math
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qonnx_tools.data.samples import Columns, Shape
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

PIECE_VALUES = 1 << 18
"""Values read at a time: enough to hide the cost of a call, and little memory."""

LABELS = "labels"
RECORDINGS = "recordings"


class Stored(ABC):
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def pieces(self, size: int) -> Iterator[Array]:
        """The values in row-major order, flat, `size` at a time. The last piece may be shorter."""


@dataclass(frozen=True)
class Table:
    """The arrays of one file, or of one stream of samples."""

    place: str
    arrays: dict[str, Stored]
    flat_rows: bool = False
    """Whether a row may hold a whole sample in row-major order, as in a CSV file."""
    is_image: bool = False
    sample_rate: int | None = None
    """In Hz, if it is sound."""
    are_windows: bool = False
    overlap: int = 0
    """If its samples are windows, how many later ones each shares rows with."""
    byte_keys: frozenset[str] = frozenset()
    """The arrays that came as uint8, and are stored in a wider type."""
    answer_key: str | None = None
    """That of the labels or targets, where the reader has chosen them."""
    answer_names: tuple[str, ...] = ()
    """The names of their columns."""
    columns: Columns | None = None
    unread_columns: tuple[str, ...] = ()
    """Those that are empty, or whose names the data before lacks."""
    folder_class: str | None = None
    """The name of the class folder that the file is in."""
    known_classes: tuple[str, ...] = ()
    """The names of all class folders, or of the classes of all rows, including those that no sample has."""


def in_pieces(arrays: Iterable[Array], size: int) -> Iterator[Array]:
    """The values of the arrays, as `Stored.pieces` gives them."""
    held: list[Array] = []
    count = 0
    for array in arrays:
        held.append(array.ravel())
        count += array.size
        if count >= size:
            values = np.concatenate(held)
            count %= size
            end = len(values) - count
            yield from (values[start : start + size] for start in range(0, end, size))
            held = [values[end:]]
    if count:
        yield np.concatenate(held)


class InMemory(Stored):
    def __init__(self, array: Array) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype

    def pieces(self, size: int) -> Iterator[Array]:
        flat = self._array.reshape(-1) if self._array.flags.c_contiguous else self._array.flat
        for start in range(0, self.size, size):
            yield flat[start : start + size]


class OneColumn(Stored):
    def __init__(self, matrix: Stored, index: int) -> None:
        self._matrix = matrix
        self._index = index
        self.shape = (matrix.shape[0], 1)
        self.dtype = matrix.dtype

    def pieces(self, size: int) -> Iterator[Array]:
        width = self._matrix.shape[1]
        return (rows[self._index :: width] for rows in self._matrix.pieces(size * width))


class Scratch:
    """A temporary file, which stays in memory while it is small and goes when nothing refers to it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, data: bytes) -> None:
        try:
            self._file.seek(self.size)
            self.size += self._file.write(data)
        except OSError as error:
            raise QonnxError(
                f'{tempfile.gettempdir()}: cannot hold the samples: {error.strerror}. Make room, or set "limit".'
            ) from error

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


class Spool(Stored):
    """Rows that are costly or impossible to make twice. Spools that are filled one after another can share a file."""

    def __init__(self, row: Shape, dtype: np.typing.DTypeLike, scratch: Scratch | None = None) -> None:
        self.shape = (0, *row)
        self.dtype = np.dtype(dtype)
        self._scratch = scratch or Scratch()
        self._start = self._scratch.size

    def extend(self, rows: Array) -> None:
        self._scratch.append(rows.astype(self.dtype, copy=False).tobytes())
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def pieces(self, size: int) -> Iterator[Array]:
        width = self.dtype.itemsize
        for start in range(0, self.size, size):
            data = self._scratch.read(self._start + start * width, min(size, self.size - start) * width)
            yield np.frombuffer(data, self.dtype)
