import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools import convert
from qonnx_tools.firmware.test_data import label_stream
from qonnx_tools.report.record import record_tensors
from tests.programs import WARNINGS, machine_for
from tests.projects import accumulator, classifier, compiled, write_project


def run(folder, program, *arguments):
    found = shutil.which(program) or shutil.which(program, path=folder)
    if not found:
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([found, *arguments], cwd=folder, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m4", "rv32"])
def test_the_cmake_project_passes_its_self_test_under_qemu_and_a_wrong_answer_fails_it(tmp_path, target):
    machine_for(target)
    model, state = accumulator() if target == "rv32" else (classifier(), {})
    folder = convert(write_project(tmp_path / "a b", model, state=state, target=target, firmware="cmake")).folder
    run(folder, "cmake", "-B", "out", "--toolchain", "qemu/toolchain.cmake")
    run(folder, "cmake", "--build", "out")
    run(folder, "ctest", "--test-dir", "out", "--no-tests=error")
    known = folder / "net_self_test.c"
    head, _, rest = known.read_text("ascii").partition("net_known_output_0[")
    known.write_text(f"{head}net_known_output_0[{rest.replace('{', '{ 1 ^', 1)}", "ascii")
    run(folder, "cmake", "--build", "out")
    with pytest.raises(AssertionError, match="1 tests failed"):
        run(folder, "ctest", "--test-dir", "out")


ARDUINO = """
#include <cstdlib>
#include <iostream>
struct {
    void begin(int) {}
    explicit operator bool() { return true; }
    template <class T> void print(T value) { std::cout << value; }
    template <class T> void println(T value) { std::cout << value << std::endl; }
} Serial;
unsigned long micros() { return 0; }
void delay(int) {}
#include "examples/net_example/net_example.ino"
int main() { setup(); loop(); }
"""


def test_the_arduino_sketch_builds_as_cpp_and_passes(tmp_path):
    library = convert(write_project(tmp_path, firmware="arduino")).folder / "arduino/net"
    (library / "sketch.cpp").write_text(ARDUINO, "ascii")
    run(library, "gcc", "-std=c99", "-pedantic", *WARNINGS, "-c", "src/net.c", "src/net_self_test.c")
    run(library, "g++", *WARNINGS, "-Isrc", "sketch.cpp", "net.o", "net_self_test.o", "-o", "sketch")
    assert run(library, "sketch").startswith(b"self-test passed")


SCORING = """
#include <stdio.h>
#include <string.h>
#include "net.h"
#include "net_test_data.h"
static uint8_t arena[NET_ARENA_BYTES] __attribute__((aligned(16)));
int main(void) {
    int right = 0;
    for (int n = 0; n < NET_TEST_SAMPLES; n++) {
        memcpy(net_input_0(arena), net_test_samples[n], NET_TEST_SAMPLE_BYTES);
        net_run(arena);
        int best = 0;
        for (int i = 0; i < NET_OUTPUT_0_ELEMENTS; i++)
            if (net_output_0(arena)[i] > net_output_0(arena)[best]) best = i;
        right += best == net_test_labels[n];
    }
    printf("%d", right);
}
"""


@pytest.mark.parametrize("bits", [8, 16])
def test_the_test_data_gives_the_reported_accuracy_in_c(tmp_path, bits):
    passes = ["calibrate", {"insert_qdq": {"activation_bits": bits}}]
    outcome = convert(write_project(tmp_path, evaluation="test.npz", firmware="test_data", passes=passes))
    (outcome.folder / "main.c").write_text(SCORING, "ascii")
    run(outcome.folder, "gcc", *WARNINGS, "main.c", "net.c", "net_test_data.c", "-o", "scoring")
    assert int(run(outcome.folder, "scoring")) / 40 == outcome.report.evaluation.classes.quantized.top_1
    assert (outcome.folder / "net_test_data.bin").stat().st_size == 128 + 40 * 72 * bits // 8


def test_the_stream_has_a_padded_block_of_labels_before_each_128_samples():
    labels = np.arange(1, 131, dtype=np.uint8)
    stream = label_stream(np.stack([labels, 255 - labels], axis=1), labels)
    assert stream[:132] == bytes([*range(1, 129), 1, 254, 2, 253])
    assert stream[3 * 128 :] == bytes([129, 130, *[0] * 126, 129, 126, 130, 125])


HOOKS = """
#include <stdio.h>
#include "net.h"
static uint8_t arena[NET_ARENA_BYTES] __attribute__((aligned(16)));
void net_before_layer(int32_t layer) { fputs(net_layer_names[layer], stdout); }
void net_after_layer(int32_t layer, const void *output, int32_t bytes) { fwrite(output, 1, bytes, stdout); }
int main(void) {
    fread(net_input_0(arena), 1, NET_INPUT_0_BYTES, fopen("input_0.bin", "rb"));
    net_run(arena);
}
"""


def test_the_hooks_see_the_names_and_the_bytes_of_the_record(tmp_path):
    model = compiled(classifier('a"b\\ é */ ??/\n1'))
    model.save(tmp_path)
    files = record_tensors(model.build.program, model.test_inputs(None, real=1, random=0))
    (tmp_path / "input_0.bin").write_bytes(files["input_0.bin"])
    (tmp_path / "main.c").write_text(HOOKS, "ascii")
    run(tmp_path, "gcc", "-std=c99", "-DNET_HOOKS", "main.c", "net.c", "-o", "hooked")
    layers = enumerate(model.build.program.steps)
    assert run(tmp_path, "hooked") == b"".join(op.name.encode() + files[f"layer_{n:03}.bin"] for n, op in layers)


SHARED = """
#include "one.c"
#include "two.c"
#include "one_self_test.c"
#include "two_self_test.c"
static union {
    uint8_t one[ONE_ARENA_BYTES], two[TWO_ARENA_BYTES];
} arena __attribute__((aligned(16)));
int main(void) { return one_self_test(&arena) || two_self_test(&arena) || one_self_test(&arena); }
"""


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32"])
def test_two_models_share_a_file_and_an_arena_with_their_parts_in_named_sections(tmp_path, target):
    for seed, name in enumerate(["one", "two"]):
        keys = {"name": name, "target": target, "output": "..", "firmware": "self_test"}
        convert(write_project(tmp_path / name, classifier(seed=seed), **keys))
    (tmp_path / "both.c").write_text(SHARED, "ascii")
    (tmp_path / "main.c").write_text("extern int unused;\n", "ascii")
    board = machine_for(target)
    sections = '-DONE_WEIGHTS_SECTION=".rodata.far"', '-DTWO_CODE_SECTION=".text.near"'
    replace(board, flags=(*board.flags, *sections)).execute(tmp_path, "both.c")
    listed = map(str.split, run(tmp_path, board.tool("size"), "-A", "model.o").decode().splitlines())
    sizes = {words[0]: int(words[1]) for words in listed if words and words[0].startswith(".")}
    assert sizes[".rodata.far"] > 8 * 18 + 7 * 32 and sizes[".text.near"] > 100
