import errno
import itertools
import json
import os
from pathlib import Path

import pytest

from qonnx_tools import QonnxError
from qonnx_tools.pipeline.folder import MANIFEST, write_folder
from tests.projects import contents

OLD = {"net.c": b"old", "net.h": b"old", "gone/stale.txt": b"old"}
NEW = {"net.c": b"new", "net.h": b"new", "more/fresh.txt": b"new"}


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path, "net", OLD)
    (tmp_path / "notes.txt").write_bytes(b"mine")
    return tmp_path


def test_a_second_run_removes_only_what_the_first_wrote_for_that_model(folder):
    write_folder(folder, "other", {"other.c": b"other"})
    assert write_folder(folder, "net", NEW) == []
    found = contents(folder)
    del found[MANIFEST]
    assert found == NEW | {"more": False, "notes.txt": b"mine", "other.c": b"other"}


def test_a_file_that_the_user_changed_or_made_is_kept(folder):
    (folder / "gone/stale.txt").write_bytes(b"edited")
    for number, backup in enumerate(["net.c.orig", "net.c.orig1"]):
        (folder / "net.c").write_bytes(b"edit %d" % number)
        (warning,) = write_folder(folder, "net", NEW)
        assert backup in warning
    kept = {"net.c.orig": b"edit 0", "net.c.orig1": b"edit 1", "gone/stale.txt": b"edited"}
    assert contents(folder).items() >= (NEW | kept).items()


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("step", range(8))
def test_an_interrupt_at_any_rename_leaves_the_folder_as_it_was(folder, monkeypatch, step, is_done):
    (folder / "net.h").write_bytes(b"edited")
    before = contents(folder)
    rename = Path.rename
    calls = itertools.count()

    def interrupted(source, destination):
        stops = next(calls) == step
        if is_done or not stops:
            rename(source, destination)
        if stops:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(folder, "net", NEW)
    assert contents(folder) == before


@pytest.mark.parametrize("below", ["", "new/deeper"])
def test_a_full_disk_leaves_everything_as_it_was(folder, monkeypatch, below):
    before = contents(folder)
    room = iter([True, True, False])

    def fsync(_):
        if not next(room):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(QonnxError, match="No space left"):
        write_folder(folder / below, "net", NEW)
    assert contents(folder) == before


def test_an_input_is_neither_overwritten_nor_cleared_away(folder):
    with pytest.raises(QonnxError, match="would overwrite"):
        write_folder(folder, "net", NEW, [folder / "gone/../net.c"])
    write_folder(folder, "net", NEW, [folder / "gone/stale.txt"])
    assert (folder / "gone/stale.txt").read_bytes() == b"old"


def test_a_damaged_manifest_deletes_nothing(tmp_path):
    write_folder(tmp_path, "outer", {"precious": b"old"})
    inner = tmp_path / "inner"
    write_folder(inner, "net", OLD)
    digest = json.loads((tmp_path / MANIFEST).read_bytes())["outer"]["precious"]
    for text in (json.dumps({"net": {"../precious": digest}}), "[1]", "<<<<<<< HEAD"):
        (inner / MANIFEST).write_text(text, "utf-8")
        write_folder(inner, "net", NEW)
        assert (tmp_path / "precious").exists() and (inner / "gone/stale.txt").exists()
