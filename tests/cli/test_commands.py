import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from qonnx_tools.cli.arguments import COMMANDS
from qonnx_tools.cli.console import execute
from qonnx_tools.config import load_job
from qonnx_tools.data.paths import native_path
from qonnx_tools.verify import machines
from tests.builder import Builder
from tests.programs import machine_for
from tests.projects import answer, classifier, command, labelled_data, write_project

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_project(tmp_path, evaluation="test.npz")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(capsys, name):
    with pytest.raises(SystemExit) as stop:
        execute([name, "--help"])
    assert stop.value.code == 0
    assert "--json" in capsys.readouterr().out


def test_help_loads_no_library():
    started = [sys.executable, "-X", "importtime", "-m", "qonnx_tools.run", "--help"]
    imports = subprocess.run(started, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert not {"numpy", "onnx", "pydantic", "rich"} & set(imports.split())


def test_what_init_writes_runs_from_another_folder_and_is_not_overwritten(capsys, project):
    model = Path("net.onnx").rename(native_path("réseau #1.onnx"))
    init = ["init", model, "--to", "sub/passes.yaml", "--calibration", "calibration.npz", "-t", "RV32"]
    assert command(capsys, *init)[0] == 0
    assert load_job(Path("sub/passes.yaml")).config.target == "rv32"
    assert "reseau_1.c" in answer(capsys, "run", "sub/passes.yaml", "-s", "self_check=false", "-o", "out")["files"]
    assert Path("out/reseau_1.c").exists()
    assert command(capsys, *init)[0] == 1


def test_a_run_in_a_pipe_prints_its_summary_and_nothing_else(capsys, project):
    status, out, err = command(capsys, "run")
    assert (status, err) == (0, "")
    assert {"accuracy", "flash", "RAM", "cycles", "findings", "wrote"} <= {line.split()[0] for line in out.splitlines()}


def test_analyze_needs_no_data_and_predicts_the_run(capsys, project):
    predicted = answer(capsys, "analyze", "net.onnx", "--target", "cortex-m4")
    assert not Path("build").exists()
    macs = {layer["name"]: layer["macs"] for layer in predicted["layers"]}
    assert (macs["conv"], macs["dense"]) == (4 * 4 * 8 * 18, 7 * 32)
    used = answer(capsys, "run", "-t", "cortex-m4")["resources"]
    # Other scales may tip the choice between two kernels for a tiny layer.
    assert predicted["resources"].pop("flash") == pytest.approx(used.pop("flash"), abs=1024)
    assert predicted["resources"].pop("basis") == used.pop("basis") == "estimate"
    del predicted["resources"]["cycles_from_integers"], used["cycles_from_integers"]  # Only data shows integers.
    assert predicted["resources"] == {key: figure and pytest.approx(figure, rel=0.2) for key, figure in used.items()}


def test_analyze_makes_up_data_that_suits_a_logarithm(capsys, project):
    b = Builder()
    onnx.save(b.model(b.Gemm(b.Log(b.input(1, 4)), b.weights(4, 3))), "log.onnx")
    assert answer(capsys, "analyze", "log.onnx")["resources"]["macs"] == 12


def test_evaluate_takes_a_config_or_two_models(capsys, project):
    whole = answer(capsys, "evaluate", "--top", 2)
    assert (whole["classes"]["original"]["top_1"], whole["classes"]["k"]) == (0.75, 2)
    assert min(whole["seconds"].values()) > 0
    answer(capsys, "run")
    apart = answer(capsys, "evaluate", "net.onnx", "--quantized", "build/net.qdq.onnx", "--data", "test.npz")
    assert apart["outputs"][0]["sqnr_db"] == pytest.approx(whole["outputs"][0]["sqnr_db"], abs=1)


def test_check_ends_with_a_status_of_its_own_if_it_finds_something(capsys, project):
    answer(capsys, "run")
    assert answer(capsys, "check", "build/net.qdq.onnx") == {"findings": []}
    np.savez("loud.npz", x=10 * labelled_data(classifier())["x"])
    status, out, _ = command(capsys, "check", "build/net.qdq.onnx", "--data", "loud.npz", "--json")
    assert status == 3
    assert "clipping" in {finding["kind"] for finding in json.loads(out)["findings"]}


def test_record_gives_the_multipliers_that_the_scales_imply(capsys, project):
    layers = answer(capsys, "record", "--passes", "pow2", "--tensors", "tensors", "--sample", 2)["layers"]
    first, *_ = [layer for layer in layers if layer["op"] == "Conv"]
    assert first["output"]["scale"] == 2.0 ** -first["output"]["fractional_bits"]
    assert all(value.bit_count() == 1 for value in first["multipliers"])
    assert 8 < first["accumulator_bits"] <= 32
    assert len(list(Path("tensors").glob("layer_*.bin"))) == len(layers)
    entry = first["inputs"][0]
    wanted = np.sort(np.rint(np.load("test.npz")["x"][2].ravel() / entry["scale"]))
    np.testing.assert_array_equal(np.sort(np.fromfile("tensors/input_0.bin", np.int8)), wanted)


@pytest.mark.cross
def test_verify_and_profile_use_the_emulator(capsys, project):
    machine_for("cortex-m4")
    assert answer(capsys, "verify", "-t", "cortex-m4")["verified"][-1] == "cortex-m4 under QEMU"
    status, out, _ = command(capsys, "profile", "-t", "cortex-m4", "--cflags=-Os")
    assert status == 0 and "dense" in out and "modelled" in out


def test_a_missing_tool_is_named_with_its_install_command(capsys, project, monkeypatch):
    monkeypatch.setattr(machines.shutil, "which", lambda tool: None if "qemu" in tool else tool)
    status, _, err = command(capsys, "verify", "-t", "rv32")
    assert status == 4 and "qemu-system-riscv32 is not installed" in err and "apt install" in err


def test_passes_lists_options_and_recipes(capsys):
    listed = answer(capsys, "passes")
    assert "int8" in {recipe["name"] for recipe in listed["recipes"]}
    assert all(each["description"] for each in listed["passes"])
    assert "kld" in command(capsys, "passes", "calibrate")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "absent.yaml"], "absent.yaml: No such file"),
        (["run", "calibration.npz"], "not an ONNX model"),
        (["run", "net.onnx"], "needs calibration data"),
        (["run", "-o", "net.onnx"], "a file, not a folder"),
        (["run", "-s", "ram=[1"], "--set ram"),
        (["run", "-s", "inputs={y: [1, 2]}"], 'no input "y"'),
        (["run", "-s", "firmware=test_data", "-s", "evaluation="], "needs labelled samples"),
        (["run", "--data", "wrong.npz"], "the labels reach 106"),
        (["run", "--passes", "optimize", "-s", "firmware=cmake"], "no pass quantizes"),
        (["run", "--name", "\x1b[2J"], "\\x1b[2J"),
        (["analyze", "-t", "onnx"], "Choose a processor"),
        (["evaluate", "net.onnx"], "nothing to evaluate on"),
        (["check", "--passes", "optimize"], "only rewrite the model"),
        (["profile"], "Choose a processor"),
        (["record", "--tensors", "out", "--sample", "40"], "the last is number 39"),
        (["passes", "simplfy"], 'Did you mean "simplify"'),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(capsys, project, arguments, cause):
    data = labelled_data(classifier(), 4)
    np.savez("wrong.npz", x=data["x"], labels=[0, 1, 2, 106])
    before = set(Path().rglob("*"))
    status, out, err = command(capsys, *arguments, "--json")
    assert status == 1 and err.startswith("error: ") and err.count("\n") == 1
    assert cause in err and "error" in json.loads(out)
    assert set(Path().rglob("*")) == before
