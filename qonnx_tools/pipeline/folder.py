"""Writing the output folder so that nothing is lost: all of the files or none, and never over the user's own."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qonnx_tools.errors import QonnxError

MANIFEST = ".qonnx_tools.json"
"""For each model in the folder, the digests of its files. A file that does not match is the user's."""

_Manifest = dict[str, dict[str, str]]
"""The digest of each file, by its owner and its path below the folder."""


class _Rename(NamedTuple):
    source: Path
    destination: Path


def write_folder(folder: Path, owner: str, files: Mapping[str, bytes], inputs: Sequence[Path] = ()) -> list[str]:
    """Puts `files` in the place of those that `owner` wrote before. Returns a warning for each file set aside."""
    try:
        require_free(folder, files, inputs)
        manifest = _read_manifest(folder)
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        no_longer_written = {name: digest for name, digest in manifest.get(owner, {}).items() if name not in files}
        stale = [path for path in _unchanged_files(folder, no_longer_written) if not _is_among(path, inputs)]
        backups = {path: _backup_name(path) for path in _users_files(folder, digests, manifest)}
        new_manifest = json.dumps(manifest | {owner: digests}, indent=1, sort_keys=True).encode()
        _replace(folder, {**files, MANIFEST: new_manifest}, stale, backups)
    except OSError as error:
        raise QonnxError(f"{folder}: cannot write there: {error.strerror}. Its files are as they were.") from error
    return [f"{path} was not as we wrote it, so it is kept as {new.name}." for path, new in backups.items()]


def require_free(folder: Path, names: Iterable[str], inputs: Sequence[Path]) -> None:
    if folder.exists() and not folder.is_dir():
        raise QonnxError(f"{folder}: a file, not a folder. Choose another `output:`.")
    for name in names:
        path = folder / name
        if _is_among(path, inputs):
            raise QonnxError(f"{path}: an input, which this run would overwrite. Choose another `output:` or `name:`.")
        if path.is_dir():
            raise QonnxError(f"{path}: a folder, where a file has to go. Move it, or choose another `output:`.")


def _unchanged_files(folder: Path, digests: Mapping[str, str]) -> list[Path]:
    return [folder / name for name, digest in digests.items() if _digest_of(folder / name) == digest]


def _users_files(folder: Path, new_digests: Mapping[str, str], manifest: _Manifest) -> list[Path]:
    """Those in the way of a new file, whose content is neither the new one nor one that we wrote for any owner."""
    paths = []
    for name, new_digest in new_digests.items():
        path = folder / name
        ours = {new_digest} | {digests[name] for digests in manifest.values() if name in digests}
        if os.path.lexists(path) and _digest_of(path) not in ours:
            paths.append(path)
    return paths


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def _digest_of(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(folder: Path) -> _Manifest:
    """A damaged one counts as empty, which errs towards keeping files. Paths that leave the folder are dropped."""
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())
        manifest = {}
        for owner, digests in listed.items():
            manifest[owner] = {name: str(digest) for name, digest in digests.items() if _stays_inside(folder, name)}
    except (FileNotFoundError, ValueError, AttributeError):
        return {}
    return manifest


def _stays_inside(folder: Path, name: str) -> bool:
    root = folder.resolve()
    return root in (root / name).resolve().parents


def _backup_name(path: Path) -> Path:
    backup = path.with_name(f"{path.name}.orig")
    number = 0
    while os.path.lexists(backup):
        number += 1
        backup = path.with_name(f"{path.name}.orig{number}")
    return backup


def _replace(folder: Path, files: Mapping[str, bytes], stale: Sequence[Path], backups: Mapping[Path, Path]) -> None:
    """Everything is on the disk before the first rename, and any fault or interrupt undoes the renames."""
    parents = {parent for name in files for parent in (folder / name).parents}
    missing = sorted(parent for parent in parents if not parent.exists())
    begun: list[_Rename] = []
    staging = None
    try:
        for parent in missing:
            parent.mkdir(exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".staging", dir=folder))
        planned = [_Rename(path, staging / f"stale{number}") for number, path in enumerate(stale)]
        for number, (name, content) in enumerate(files.items()):
            path = folder / name
            staged = staging / f"new{number}"
            _write(staged, content)
            if os.path.lexists(path):
                planned.append(_Rename(path, backups.get(path, staging / f"old{number}")))
            planned.append(_Rename(staged, path))
        for rename in planned:
            begun.append(rename)  # First, as an interrupt may come just after the rename.
            rename.source.rename(rename.destination)
    except BaseException:
        for rename in reversed(begun):
            if not os.path.lexists(rename.source):
                rename.destination.rename(rename.source)
        _clean_up(staging, missing)
        raise
    stale_folders = [parent for path in stale for parent in path.parents if folder in parent.parents]
    _clean_up(staging, stale_folders)


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # Some file systems report a full disk only here.


def _clean_up(staging: Path | None, folders: Iterable[Path]) -> None:
    """Of `folders`, only the empty ones go."""
    if staging:
        shutil.rmtree(staging, ignore_errors=True)
    for folder in sorted(set(folders), reverse=True):
        with suppress(OSError):
            folder.rmdir()
