import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from qonnx_tools import QonnxError, convert
from qonnx_tools.cli.starter import write_starter
from qonnx_tools.data.paths import native_path
from qonnx_tools.pipeline.folder import write_folder
from qonnx_tools.pipeline.manifest import MANIFEST
from tests.projects import classifier, contents, write_project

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


def test_a_file_that_two_models_wrote_alike_stays_while_one_needs_it(folder):
    write_folder(folder, "other", {"gone/stale.txt": b"old"})
    write_folder(folder, "net", NEW)
    assert (folder / "gone/stale.txt").exists()
    write_folder(folder, "other", {"other.c": b"other"})
    assert not (folder / "gone").exists()


def test_a_file_that_the_user_changed_or_made_is_kept(folder):
    (folder / "gone/stale.txt").write_bytes(b"edited")
    for number, backup in enumerate(["net.c.orig", "net.c.orig1"]):
        (folder / "net.c").write_bytes(b"edit %d" % number)
        (warning,) = write_folder(folder, "net", NEW)
        assert backup in warning
    kept = {"net.c.orig": b"edit 0", "net.c.orig1": b"edit 1", "gone/stale.txt": b"edited"}
    assert contents(folder).items() >= (NEW | kept).items()


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("step", range(7))
def test_an_interrupt_at_any_rename_leaves_the_folder_as_it_was(folder, monkeypatch, step, is_done):
    (folder / "net.h").write_bytes(b"edited")
    before = contents(folder)
    rename = Path.replace
    calls = itertools.count()

    def interrupted(source, destination):
        stops = next(calls) == step
        if is_done or not stops:
            rename(source, destination)
        if stops:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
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


def test_a_kill_at_any_rename_leaves_files_of_one_run_and_the_next_run_tidies_up(tmp_path, monkeypatch):
    folder = tmp_path / "build"
    write_folder(folder, "net", OLD)
    write_folder(folder, "other", {"other.c": b"other"})
    rename = Path.replace
    snapshots = []

    def photographed(source, destination):
        snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))
        rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", photographed)
        write_folder(folder, "net", NEW)
    assert len(snapshots) == 7
    for left in snapshots:
        assert len({path.read_bytes() for path in left.glob("net.*")}) <= 1
        assert write_folder(left, "net", {"net.c": b"next", "net.h": b"next"}) == []
        assert write_folder(left, "other", {"other.c": b"next"}) == []
        assert {name for name, content in contents(left).items() if content} == {MANIFEST, "net.c", "net.h", "other.c"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_that_ends_the_process_waits_for_the_last_rename(folder, name):
    script = f"""
import os, signal, sys
from pathlib import Path
from qonnx_tools.pipeline.folder import write_folder

signal.signal(signal.{name}, signal.SIG_DFL)
sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), signal.{name}))
write_folder(Path(sys.argv[1]), "net", {NEW})
"""
    done = subprocess.run([sys.executable, "-c", script, folder], cwd=Path(__file__).parents[2])
    assert done.returncode == -signal.Signals[name]
    found = contents(folder)
    del found[MANIFEST]
    assert found == NEW | {"more": False, "notes.txt": b"mine"}


def test_the_report_of_another_model_is_kept_until_that_model_is_converted_again(tmp_path):
    def reports():
        return {path.name: path.read_bytes() for path in tmp_path.glob("*.html")}

    write_folder(tmp_path, "wake", {"wake.c": b"", "report.html": b"wake"})
    (warning,) = write_folder(tmp_path, "gesture", {"gesture.c": b"", "report.html": b"gesture"})
    assert "wake.report.html" in warning
    assert reports() == {"report.html": b"gesture", "wake.report.html": b"wake"}
    write_folder(tmp_path, "wake", {"wake.c": b"", "report.html": b"wake again"})
    assert reports() == {"report.html": b"wake again", "gesture.report.html": b"gesture"}
    assert write_folder(tmp_path, "wake in C", {"wake.c": b"saved from Python"}) == []


@pytest.mark.parametrize(("first", "second", "name"), [("唤醒", "手势", "net"), ("kws-v1.0", "kws_v1_0", "kws_v1_0")])
def test_two_models_whose_names_reduce_to_one_do_not_overwrite_each_other(tmp_path, first, second, name):
    write_project(tmp_path)
    for seed, stem in enumerate((first, second)):
        model = tmp_path / native_path(f"{stem}.onnx")
        onnx.save(classifier(seed=seed), model)
        write_starter(tmp_path / f"{seed}.yaml", model, target=None, calibration=None, evaluation=None)
    quick = {"passes": "fast", "self_check": False}
    for _ in range(2):
        convert(tmp_path / "0.yaml", **quick)
    before = contents(tmp_path)
    with pytest.raises(QonnxError, match=f'holds another model under the name "{name}"'):
        convert(tmp_path / "1.yaml", **quick)
    assert contents(tmp_path) == before
    convert(tmp_path / "1.yaml", name=name, **quick)
    assert contents(tmp_path)[f"build/{name}.c"] != before[f"build/{name}.c"]


def test_a_common_file_is_renewed_for_all_models_and_stays_until_none_wants_it(tmp_path):
    common = ["CMakeLists.txt"]
    for owner, content in (("wake", b"old"), ("net", b"old"), ("net", b"new")):
        assert write_folder(tmp_path, owner, {"CMakeLists.txt": content}, common=common) == []
    write_folder(tmp_path, "net", {})
    assert (tmp_path / "CMakeLists.txt").read_bytes() == b"new"
    write_folder(tmp_path, "wake", {})
    assert list(tmp_path.glob("*CMake*")) == []


def test_the_users_own_file_is_kept_from_a_common_one(tmp_path):
    (tmp_path / "CMakeLists.txt").write_bytes(b"mine")
    (warning,) = write_folder(tmp_path, "net", {"CMakeLists.txt": b"ours"}, common=["CMakeLists.txt"])
    assert "kept as CMakeLists.txt.orig" in warning
    assert (tmp_path / "CMakeLists.txt.orig").read_bytes() == b"mine"
