"""The key `keep_inputs`, from `passes.yaml` to firmware."""

import re
import shutil

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.program import Simulator
from qonnx_tools.program.ops import Conv
from qonnx_tools.verify.inputs import as_bytes
from qonnx_tools.verify.machines import call, host_compiler
from tests.builder import Builder
from tests.fenced import run_fenced
from tests.programs import SANITIZERS, WARNINGS, machine_for
from tests.projects import accumulator, answer, command, compiled, write_project
from tests.test_docs import blocks

SELF_TEST = """
#include "net_self_test.h"

static uint8_t arena[NET_RUN_FROM_ARENA_BYTES] __attribute__((aligned(16)));

int main(void) {
    net_state state;
    return net_self_test(arena, &state);
}
"""


def macro(header, name):
    return int(re.findall(rf"#define {name} (\d+)", header)[0])


def test_the_summary_counts_the_smaller_arena_in_which_the_self_test_passes(tmp_path, capsys):
    machine_for("portable")
    model, state = accumulator()
    config = write_project(tmp_path, model, state=state, keep_inputs=True, firmware="self_test")
    status, summary, _ = command(capsys, "run", config)
    folder = tmp_path / "build"
    header = (folder / "net.h").read_text("ascii")
    assert status == 0
    assert f"arena {macro(header, 'NET_RUN_FROM_ARENA_BYTES')}," in summary
    assert f" {macro(header, 'NET_INPUT_0_BYTES')} bytes in your own buffers, not counted in RAM" in summary
    (folder / "main.c").write_text(SELF_TEST, "ascii")
    call([*host_compiler(), *WARNINGS, *SANITIZERS, "main.c", "net.c", "net_self_test.c", "-o", "test.exe"], folder)
    call([folder / "test.exe"], folder)


@pytest.mark.cross
def test_a_profile_counts_the_layers_of_net_run_from(tmp_path, capsys):
    machine_for("cortex-m0plus")
    config = write_project(tmp_path, accumulator()[0], target="cortex-m0plus", keep_inputs=True)
    resources = answer(capsys, "run", config)["resources"]
    counted = answer(capsys, "profile", config)
    assert resources["kept_inputs"] == 8
    assert counted["ram"] == resources["arena"]
    assert all(layer["instructions"] for layer in counted["layers"])


@pytest.mark.cross
def test_a_channels_first_model_reads_a_cameras_frames_as_they_are():
    b = Builder()
    model = b.model(b.Conv(b.input(1, 3, 9, 7, name="x"), b.weights(4, 3, 3, 3), strides=[2, 2], pads=[1] * 4))
    frames = np.random.default_rng(0).integers(0, 256, (5, 9, 7, 3), np.uint8)
    planes = {"x": frames.transpose(0, 3, 1, 2).astype(np.float32)}
    qdq = qonnx_tools.quantize(model, planes, passes="fast")
    plain = qonnx_tools.compile(qdq, self_check=False)
    kept = qonnx_tools.compile(qdq, target="cortex-m0plus", keep_inputs=True, interleaved=True, self_check=False)
    assert isinstance(kept.build.program.steps[0], Conv)
    (wanted,) = Simulator(plain.program).run([frames.transpose(0, 3, 1, 2)])
    got = run_fenced(kept.generated, machine_for("cortex-m0plus"), [frames])
    np.testing.assert_array_equal(got, as_bytes(wanted))


def test_the_key_is_refused_without_c(tmp_path, capsys):
    status, _, error = command(capsys, "run", write_project(tmp_path, target="onnx", keep_inputs=True))
    assert status
    assert '"keep_inputs" is about C' in error


def test_the_example_of_the_manual_compiles(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    compiled(keep_inputs=True).save(tmp_path)
    (example,) = (block for language, block in blocks("buffers") if language == "c")
    (tmp_path / "example.c").write_text(example, "ascii")
    call(["gcc", *WARNINGS, "-fsyntax-only", "example.c"], tmp_path)
