"""Streaming .npy and .npz files. `np.load` would hold a whole array of an archive in memory."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from qonnx_tools.data.keys import find_name
from qonnx_tools.data.tables import PIECE_VALUES, InMemory, Stored, Table
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array

_DAMAGE = (ValueError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_npy(path: Path) -> Table:
    return Table(str(path), {path.stem: _NpyArray(path, None)})


def read_npz(path: Path) -> Table:
    with _named_faults(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    if not members:
        raise QonnxError(f"{path}: holds no arrays. Write it with np.savez(path, input_name=samples).")
    return Table(str(path), {name.removesuffix(".npy"): _NpyArray(path, name) for name in members})


@contextmanager
def _named_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QonnxError(f"{path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise QonnxError(f"{path}: not a NumPy {path.suffix} file, or a truncated one. Save it again.") from error


class _NpyArray(Stored):
    def __init__(self, path: Path, member: str | None) -> None:
        self._path = path
        self._member = member
        with self._open() as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._column_major, self.dtype = read_header(file)
            self._start = file.tell()

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with _named_faults(self._path):
            if self._member is None:
                with self._path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as member:
                    yield member

    def pieces(self, size: int) -> Iterator[Array]:
        with self._open() as file:
            if self._column_major:
                # Each sample is spread over the whole file, so there is nothing to stream.
                yield from InMemory(npy.read_array(file, allow_pickle=False)).pieces(size)
                return
            file.read(self._start)
            for start in range(0, self.size, size):
                count = min(size, self.size - start)
                yield np.frombuffer(file.read(count * self.dtype.itemsize), self.dtype, count)


def read_array(path: Path, name: str) -> Array:
    """A whole array of numbers: the only one in the file, or else the one of that name."""
    arrays = (read_npz if path.suffix.lower() == ".npz" else read_npy)(path).arrays
    key = next(iter(arrays)) if len(arrays) == 1 else find_name(name, arrays)
    if key is None:
        raise QonnxError(f'{path}: has no array "{name}". {did_you_mean(name, arrays)}')
    stored = arrays[key]
    if stored.dtype.kind not in "biuf":
        raise QonnxError(f'{path}: "{key}" holds {stored.dtype.name}, not real numbers. Convert it.')
    pieces = [np.zeros(0, stored.dtype), *stored.pieces(PIECE_VALUES)]
    return np.concatenate(pieces).reshape(stored.shape)
