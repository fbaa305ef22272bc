"""Finding the data files at a path, and the reader for them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice, zip_longest
from pathlib import Path

from qonnx_tools.data.csv_files import read_csv
from qonnx_tools.data.images import read_images
from qonnx_tools.data.inputs import Input
from qonnx_tools.data.numpy_files import read_npy, read_npz
from qonnx_tools.data.paths import name_text
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import Scratch, Table
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.readable import check_readable

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_KINDS = {".npz": "NumPy", ".npy": "NumPy", ".csv": "CSV", ".tsv": "CSV"} | dict.fromkeys(_IMAGE_SUFFIXES, "image")
_READABLE = ".npz, .npy, .csv or image"


def read_path(path: Path, inputs: Sequence[Input], source: DataSource) -> Iterator[Table]:
    files: dict[Path, str | None] = _list_folder(path, source) if path.is_dir() else {path: None}
    classes = tuple(_subfolders(path)) if None not in files.values() else ()
    return (replace(table, known_classes=classes) for table in _read_files(files, inputs, source, str(path)))


def _read_files(
    files: dict[Path, str | None], inputs: Sequence[Input], source: DataSource, place: str
) -> Iterator[Table]:
    if all(_kind(file) == "image" for file in files):
        yield read_images(dict(islice(files.items(), source.limit)), inputs, source, place)
        return
    first = None
    scratch = Scratch()
    for file, folder_class in files.items():
        table = _read_file(file, inputs, source, scratch)
        first = first or table
        if table.columns != first.columns and sorted(table.columns) == sorted(first.columns):
            raise QonnxError(f'{file}: its columns are not in the order of {first.place}. List them in "columns".')
        yield replace(table, folder_class=folder_class)


def _read_file(path: Path, inputs: Sequence[Input], source: DataSource, scratch: Scratch) -> Table:
    check_readable(path)
    suffix = path.suffix.lower()
    if _kind(path) == "NumPy":
        return read_npy(path) if suffix == ".npy" else read_npz(path)
    if _kind(path) == "CSV" or suffix == ".txt":
        return read_csv(path, inputs, source, scratch)
    raise QonnxError(f'{path}: not a {_READABLE} file. Convert it to one, or read it in a "generator".')


def _kind(path: Path) -> str | None:
    return _KINDS.get(path.suffix.lower())


def _list_folder(folder: Path, source: DataSource) -> dict[Path, str | None]:
    """The data files, each with its class if all are in class folders. Other files are strays."""
    found = sorted((file for file in _walk(folder) if _kind(file)), key=lambda file: _natural(file.relative_to(folder)))
    kinds = [_kind(file) for file in found]
    if not found:
        raise QonnxError(f"{folder}: holds no {_READABLE} files.")
    usual = max(dict.fromkeys(kinds), key=kinds.count)
    if 2 * kinds.count(usual) <= len(kinds):
        others = [file for file in found if _kind(file) != usual]
        raise QonnxError(f"{folder}: mixes {usual} files with others, such as {others[0].name}. Keep one kind in it.")
    files = [file for file in found if _kind(file) == usual]
    classes = {file: name_text(file.relative_to(folder).parts[0]) for file in files if file.parent != folder}
    if not classes or (len(set(classes.values())) == 1 and not source.classes):
        return dict.fromkeys(files)
    # Beside class folders, a loose file is a stray. The classes alternate, so that any first few are a fair sample.
    members = [list(group) for _, group in groupby(classes, classes.get)]
    return {file: classes[file] for one_of_each in zip_longest(*members) for file in one_of_each if file is not None}


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [name for name in folders if _is_visible(name) and Path(parent, name).resolve() not in seen]
        yield from (Path(parent, name) for name in files if _is_visible(name))


def _subfolders(folder: Path) -> list[str]:
    """Empty ones too, as they still take up an index in the frameworks' loaders."""
    return [name_text(child.name) for child in folder.iterdir() if child.is_dir() and _is_visible(child.name)]


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "__pycache__"))


def _natural(path: Path) -> list[tuple[list[str | int], str]]:
    """Sorts frame_2 before frame_10, which matters to a model with state."""
    key = []
    for part in path.parts:
        runs = re.split(r"(\d+)", part)  # Text and digits alternate, so like is compared with like.
        key.append(([int(run) if index % 2 else run for index, run in enumerate(runs)], part))
    return key
