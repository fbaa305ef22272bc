"""One plugin adds a core, a weight format and two ops, and the command line uses them all."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.builder import Builder
from tests.programs import machine_for
from tests.projects import command_in_subprocess, write_project

pytestmark = pytest.mark.cross

FRAMES = 64
CHANNELS = 32


@pytest.fixture
def convert(tmp_path):
    """Converts and verifies a model with both of the plugin's operators and a ternary layer."""
    machine_for("cortex-m4")
    b = Builder()
    x = b.Transpose(b.input(1, FRAMES, 4), perm=[0, 2, 1])
    x = b.Transpose(b.Relu(b.Conv(x, b.weights(CHANNELS, 4, 3))), perm=[0, 2, 1])
    x = b.Cubic(b.Difference(b.Tanh(x), domain="com.example"), domain="com.example")
    ternary = np.random.default_rng(0).integers(-1, 2, (CHANNELS, 200)).astype(np.float32) / 8
    model = b.model(b.MatMul(b.Relu(b.MatMul(x, ternary)), b.weights(200, 2)))
    keys = {
        "plugins": [str(Path(__file__).with_name("plugin.py"))],
        "passes": ["fast"],
        "target": "slow-flash",
        "output": "out",
    }

    def run(**settings):
        config = write_project(tmp_path, model, samples=64, **(keys | settings))
        command_in_subprocess("run", config)
        assert "under QEMU: the simulator's bytes" in command_in_subprocess("verify", config)
        report = json.loads((tmp_path / "out/report.json").read_text("utf-8"))
        assert report["noise"]["sqnr_db"] > 20
        tuned_source, _ = (tmp_path / "out/net.c").read_text("utf-8").split("#else\n\n")
        return report["resources"], tuned_source

    return run


def test_wait_states_are_in_the_estimate(convert):
    slow, _ = convert()
    fast, _ = convert(memory={"wait_states": 0})
    assert slow["cycles"] > 1.05 * fast["cycles"]


def test_the_weight_format_is_chosen_when_flash_is_short(convert):
    resources, source = convert(flash=8000)
    assert "im2col GEMM, 1x1 tile, 2-bit palette" in source
    assert resources["flash"] <= 8000


def test_both_ops_fuse_with_the_layers_round_them(convert):
    resources, source = convert(optimize="ram")
    loop = re.search(r"for \(int32_t iteration.*?\n    }", source, re.S)[0]
    assert "difference, portable C" in loop
    assert "float32; cubic, portable C" in loop
    assert resources["arena"] < FRAMES * CHANNELS  # Less than one whole tensor of codes.


def test_both_ops_stream(convert):
    _, source = convert(passes=["fast", "stream"], self_check=True)
    assert f"1x{CHANNELS} uint8; difference" in source
    assert f"1x1x{CHANNELS} float32; cubic" in source
