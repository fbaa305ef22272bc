"""A run checks the C that ships, and says which C it checked."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from qonnx_tools import QonnxError, compile, convert, quantize
from qonnx_tools.pipeline import compiled, self_check
from qonnx_tools.targets import CORES
from qonnx_tools.verify import machines
from tests.builder import Builder, random_data
from tests.programs import machine_for
from tests.projects import accumulator, command, contents, write_project

pytestmark = [pytest.mark.cross, pytest.mark.skipif(sys.platform == "win32", reason="stand-ins are shell scripts")]


def dense():
    b = Builder()
    return b.model(b.Gemm(b.input(1, 64, name="x"), b.weights(64, 32)))


@pytest.fixture(scope="module")
def qdq():
    machine_for("cortex-m4")
    return quantize(dense(), random_data(dense()), passes="fast")


@pytest.fixture
def config(tmp_path):
    machine_for("cortex-m4")
    return write_project(tmp_path / "project", dense(), target="cortex-m4", self_check=True)


@pytest.fixture
def damage(monkeypatch):
    """Puts a statement before the first layer of the tuned C alone."""

    def insert(statement):
        generate = compiled.generate

        def damaged(*arguments, **keywords):
            generated = generate(*arguments, **keywords)
            return replace(generated, source=generated.source.replace("NET_BEGIN(0);", statement, 1))

        monkeypatch.setattr(compiled, "generate", damaged)

    return insert


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Writes a tool that comes first on the path. `$real` is the one that it hides."""

    def write(name, body):
        path = tmp_path / "tools" / name
        path.parent.mkdir()
        path.write_text(f"#!/bin/sh\nreal='{shutil.which(name)}'\n{body}\n", "utf-8")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(path.parent), prepend=":")

    return write


def why_not_checked(qdq):
    with pytest.warns(UserWarning, match="^the tuned C was not checked") as caught:
        assert compile(qdq, target="cortex-m4").source
    (warning,) = caught
    return str(warning.message)


def test_the_summary_and_both_reports_say_that_both_builds_passed(capsys, config):
    status, out, _ = command(capsys, "run", config)
    said = "passed: the tuned C under QEMU and the portable C on this machine give the simulator"
    assert status == 0 and said in out and "not checked" not in out
    assert said in (config.parent / "build/report.html").read_text("utf-8")
    report = json.loads((config.parent / "build/report.json").read_text("utf-8"))
    assert report["checks"] == [{"code": code, "passed": True, "why_skipped": None} for code in ("tuned", "portable")]


def test_wrong_tuned_c_stops_the_run_and_leaves_the_earlier_files(config, damage):
    assert convert(config, self_check=False).report.self_check == "turned off"
    before = contents(config.parent)
    damage("if (0)")
    with pytest.raises(QonnxError, match=r"self-check of the tuned C failed: .* differs from the simulator"):
        convert(config)
    assert contents(config.parent) == before


def test_tuned_c_that_crashes_makes_compile_raise(qdq, damage):
    damage("__builtin_trap();")
    with pytest.raises(QonnxError, match=r"(?s)tuned C failed.*crashed.*self_check: false"):
        compile(qdq, target="cortex-m4")
    assert compile(qdq, target="cortex-m4", self_check=False).source


def test_state_is_carried_under_qemu(tmp_path):
    machine_for("rv32")
    model, state = accumulator()
    report = convert(write_project(tmp_path, model, state=state, target="rv32", self_check=True)).report
    assert [(check.code, check.passed) for check in report.checks] == [("tuned", True), ("portable", True)]


def test_without_qemu_the_summary_says_what_to_install(capsys, config, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(machines.shutil, "which", lambda tool: None if "qemu" in tool else which(tool))
    status, out, err = command(capsys, "run", config)
    assert status == 0 and "not checked" not in err
    assert "passed in part: the portable C on this machine gives" in out
    assert "not checked the tuned C: qemu-system-arm is not installed. On Debian or Ubuntu: `apt install" in out


def test_the_tuned_c_is_checked_without_a_compiler_for_this_machine(config, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    said = convert(config).report.self_check
    assert said.startswith("passed in part: the tuned C under QEMU gives") and "portable C was not checked: CC=" in said


@pytest.mark.parametrize(
    ("tool", "body", "reason"),
    [
        pytest.param("arm-none-eabi-gcc", 'exec $real "$@" -mcpu=cortex-m999', "cortex-m999.*knows the core", id="old"),
        pytest.param("arm-none-eabi-gcc", 'exec $real "$@" -nostdinc', "stdint.h.*libnewlib", id="no headers"),
        pytest.param("arm-none-eabi-gcc", 'exec $real "$@" -labsent', "says: cannot find -labsent", id="no library"),
        pytest.param("qemu-system-arm", 'shift 2; exec $real -M absent "$@"', "machine type.*QEMU 7", id="no board"),
        pytest.param("qemu-system-arm", "exit 0", "nothing came back", id="no semihosting"),
        pytest.param("qemu-system-arm", "exec sleep 100", "did not finish in 1 seconds", id="hangs"),
    ],
)
def test_an_unfit_tool_is_named_and_stops_nothing(qdq, stand_in, monkeypatch, tool, body, reason):
    if "sleep" in body:
        monkeypatch.setattr(machines, "_PROBE_SECONDS", 1)
    stand_in(tool, body)
    with pytest.warns(UserWarning, match=f"^the tuned C was not checked: .*{reason}") as caught:
        assert compile(qdq, target="cortex-m4").source
    assert "/" not in str(caught[0].message)


def test_a_qemu_without_the_cores_instructions_is_not_taken_for_wrong_c():
    emulator = machine_for("cortex-m55")
    with pytest.raises(machines.MissingToolError, match=r"runs no program.*crashed"):
        replace(emulator, board=CORES["cortex-m7"].board).check_tools()


def test_tuned_c_that_a_fit_compiler_refuses_is_written_with_a_warning(config, damage):
    damage('__asm__("no_such_instruction");')
    with pytest.warns(UserWarning, match="tuned C was not checked: arm-none-eabi-gcc says: bad instruction"):
        outcome = convert(config)
    assert "net.c" in outcome.files and outcome.report.self_check.startswith("passed in part")


def test_tuned_c_that_never_ends_is_stopped(qdq, damage, monkeypatch):
    monkeypatch.setattr(self_check, "_LEAST_SECONDS", 1)
    damage("for (;;) {}")
    assert "did not finish" in why_not_checked(qdq)


@pytest.mark.parametrize("memory", [{"code_bytes": 2048}, {"data_bytes": 0x11000 + 128}])
def test_a_model_that_is_larger_than_the_board_is_still_converted(qdq, monkeypatch, memory):
    core = CORES["cortex-m4"]
    monkeypatch.setitem(CORES, core.name, replace(core, board=replace(core.board, **memory)))
    reason = why_not_checked(qdq)
    assert "larger than the memory of the emulated board" in reason and "apt install" not in reason


def test_a_core_without_a_board_says_so(qdq, monkeypatch):
    monkeypatch.setitem(CORES, "cortex-m4", replace(CORES["cortex-m4"], board=None))
    assert "cortex-m4 has no emulator" in why_not_checked(qdq)


def test_a_target_of_portable_c_needs_no_emulator(config):
    said = convert(config, target="esp32s3").report.self_check
    assert said == "passed: the portable C on this machine gives the simulator's bytes"
