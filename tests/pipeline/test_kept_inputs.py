"""The key `keep_inputs`, from `passes.yaml` to firmware."""

import re
import shutil

import pytest

from qonnx_tools.verify.machines import call, host_compiler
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
