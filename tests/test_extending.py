"""The code of docs/extending.md and docs/cores.md, used as the pages say."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.builder import Builder, random_data
from tests.programs import machine_for

ROOT = Path(__file__).parents[1]


def save_project(folder, model, page, plugin):
    """With the page's Python as a plugin, and its YAML in the config."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    (folder / plugin).write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)))
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    onnx.save(model, folder / "net.onnx")
    np.savez(folder / "data.npz", **random_data(model, 64))
    settings = "model: net.onnx\ncalibration: data.npz\noutput: out\n"
    (folder / "passes.yaml").write_text(settings + re.search(r"```yaml\n(.*?)```", text, re.S)[1])


def follow(folder, command, *settings):
    arguments = [sys.executable, "-m", "qonnx_tools", command, folder / "passes.yaml"]
    arguments += [f"--set={setting}" for setting in settings]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr


def test_operators_from_a_plugin_reach_c_that_passes_the_self_check(tmp_path):
    b = Builder()
    y = b.Tanh(b.Snake(b.Gemm(b.input(1, 6), b.weights(8, 6), transB=1), domain="com.example", frequency=2.0))
    y = b.PeakNormalize(b.CumSum(y, -1), domain="com.example")
    save_project(tmp_path, b.model(y), "extending.md", "my_operators.py")
    follow(tmp_path, "run", "target=cortex-m4")
    source = (tmp_path / "out/net.c").read_text()
    assert "running sum" in source
    assert "table" in source
    assert "peak normalization" in source
    assert json.loads((tmp_path / "out/report.json").read_text("utf-8"))["noise"]["sqnr_db"] > 25


@pytest.mark.cross
@pytest.mark.parametrize(("ours", "theirs"), [("cortex-m4", "my-chip"), ("rv32", "my-riscv")])
def test_a_core_from_a_plugin_has_its_own_estimates_and_verifies(tmp_path, ours, theirs):
    def cycles(target):
        follow(tmp_path, "run", f"target={target}", "self_check=false")
        return json.loads((tmp_path / "out/report.json").read_text("utf-8"))["resources"]["cycles"]

    machine_for(ours)
    b = Builder()
    save_project(tmp_path, b.model(b.Gemm(b.input(1, 64), b.weights(32, 64), transB=1)), "cores.md", "my_cores.py")
    assert cycles(theirs) > 1.15 * cycles(ours)
    follow(tmp_path, "verify", f"target={theirs}")
