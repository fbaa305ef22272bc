"""Replacing several files as one: all of them or none, and never some of each run."""

import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from qonnx_tools.pipeline.manifest import MANIFEST

_ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM")]


class _Rename(NamedTuple):
    source: Path
    destination: Path


def replace_files(
    staging: Path, files: Mapping[str, bytes], manifest: bytes, *, stale: Sequence[Path], moved: Mapping[Path, Path]
) -> None:
    """Writes `files` to the folder that holds `staging`, removes the `stale` ones, and renames the `moved` ones.

    Everything is on the disk before the first rename, and any fault or interrupt undoes the renames. A process that is
    killed cannot undo them, so all old files go before the manifest changes, and the new ones come after it. Files may
    then be missing, but those in the folder are of one run, and are the ones that the manifest describes.
    """
    folder = staging.parent
    parents = {parent for name in files for parent in (folder / name).parents}
    missing = sorted(parent for parent in parents if not parent.exists())
    in_the_way = [folder / name for name in files if os.path.lexists(folder / name) and folder / name not in moved]
    leaving = [_Rename(path, staging / f"old{number}") for number, path in enumerate([*stale, *in_the_way])]
    leaving += [_Rename(path, new_path) for path, new_path in moved.items()]
    arriving = [_Rename(staging / f"new{number}", folder / name) for number, name in enumerate(files)]
    new_manifest = _Rename(staging / "new manifest", folder / MANIFEST)
    old_manifest = staging / "old manifest"
    begun: list[_Rename] = []
    with _fatal_signals_held():
        try:
            for parent in missing:
                parent.mkdir(exist_ok=True)
            shutil.rmtree(staging, ignore_errors=True)  # That of a run that was killed.
            staging.mkdir()
            for rename, content in zip([new_manifest, *arriving], [manifest, *files.values()], strict=True):
                _write(rename.source, content)
            if new_manifest.destination.exists():
                # A copy, since the folder must never be without the manifest: it also lists other models' files.
                _write(old_manifest, new_manifest.destination.read_bytes())
            for rename in (*leaving, new_manifest, *arriving):
                begun.append(rename)  # First, as an interrupt may come just after the rename.
                rename.source.replace(rename.destination)
        except BaseException:
            for rename in reversed(begun):
                if rename is new_manifest and old_manifest.exists():
                    old_manifest.replace(rename.destination)
                elif not os.path.lexists(rename.source):
                    rename.destination.replace(rename.source)
            _clean_up(staging, missing)
            raise
        _clean_up(staging, [parent for path in stale for parent in path.parents if folder in parent.parents])


@contextmanager
def _fatal_signals_held() -> Iterator[None]:
    """A signal that would end the process without an exception, such as a hang-up, takes effect only afterwards.

    A signal mask would not do: it holds for one thread, and onnxruntime has others.
    """
    may_handle = threading.current_thread() is threading.main_thread()
    held = [each for each in _ENDING_SIGNALS if may_handle and signal.getsignal(each) is signal.SIG_DFL]
    received: list[int] = []
    try:
        for each in held:
            signal.signal(each, lambda number, _: received.append(number))
        yield
    finally:
        for each in held:
            signal.signal(each, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # Some file systems report a full disk only here.


def _clean_up(staging: Path, folders: Iterable[Path]) -> None:
    """Of `folders`, only the empty ones go."""
    shutil.rmtree(staging, ignore_errors=True)
    for folder in sorted(set(folders), reverse=True):
        with suppress(OSError):
            folder.rmdir()
