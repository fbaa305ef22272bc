"""Firmware that reads codes gets the model's values from what the header gives it, or does not compile."""

import re
import subprocess

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.program import Simulator
from tests.builder import Builder, random_data, run_onnx
from tests.firmware.test_package import ARDUINO, run
from tests.programs import WARNINGS
from tests.projects import answer, command, write_project

SHAPE = 1, 3, 2, 4
GAINS = np.float32([0.013, 7.7, 130.1])
OFFSETS = np.float32([1013.3, -0.7, 20.9])
SCALINGS = {
    "channels first": (GAINS.reshape(3, 1, 1), OFFSETS.reshape(3, 1, 1), "tables"),
    "channels last": (np.float32([1, -2.2, 3.3, 40.4]), np.float32(0), "tables"),
    "two axes": (GAINS.reshape(3, 1, 1), np.float32([1, 2, 3, 4]), "tables"),
    "between steps": (np.float32(3), np.float32(100 + 3 / 2048), "tables"),
    "negative": (np.float32(-3), np.float32(0), "tables"),
    "one gain": (np.float32(3.3), np.float32(0), "macros"),
    "whole steps": (np.float32(2), np.float32(100), "macros"),
}

READER = """
#include <stdio.h>
#include "net.h"
static uint8_t arena[NET_ARENA_BYTES] __attribute__((aligned(16)));
int main(void) {
    float values[2][NET_OUTPUT_0_ELEMENTS];
    if (!fread(net_input_0(arena), sizeof(net_input_0_t), NET_INPUT_0_ELEMENTS, fopen("input.bin", "rb"))) return 1;
    net_run(arena);
    net_get_output_0(arena, values[0]);
    for (int32_t i = 0; i < NET_OUTPUT_0_ELEMENTS; i++) {
        const net_output_0_t code = net_output_0(arena)[i];
#ifdef tables
        const int32_t c = i / NET_OUTPUT_0_CHANNEL_STRIDE % NET_OUTPUT_0_CHANNELS;
        values[1][i] = net_output_0_scales[c] * code + net_output_0_offsets[c];
#else
        values[1][i] = NET_OUTPUT_0_SCALE * (code - NET_OUTPUT_0_ZERO_POINT);
#endif
    }
    fwrite(values, sizeof values, 1, stdout);
}
"""


def scaled_model(gain, offset):
    """Has 16-bit ports. For an input of zeros, its last channel has the largest codes."""
    b = Builder()
    x = b.qdq(b.input(*SHAPE, name="x"), 2.0**-12, 0, np.int16)
    y = b.qdq(b.Conv(x, b.weights(3, 3, 1, 1), np.float32([-1, 0, 1])), 2.0**-10, 77, np.int16)
    return b.model(b.Add(b.Mul(y, gain), offset))


@pytest.mark.parametrize("name", SCALINGS)
def test_a_scaled_output_reads_the_same_from_its_codes_and_has_no_untrue_macro(tmp_path, name):
    gain, offset, form = SCALINGS[name]
    model = scaled_model(gain, offset)
    compiled = qonnx_tools.compile(model, self_check=False)
    compiled.save(tmp_path)
    program = compiled.build.program
    data = random_data(model, 1)
    program.inputs[0].encode(data["x"]).tofile(tmp_path / "input.bin")
    (tmp_path / "main.c").write_text(READER, "ascii")
    run(tmp_path, "gcc", *WARNINGS, f"-D{form}", "main.c", "net.c", "-o", "reader")
    floats, from_codes = np.frombuffer(run(tmp_path, "reader"), np.float32).reshape(2, *SHAPE)

    (simulated,) = Simulator(program).predict(data).values()
    np.testing.assert_array_equal(floats.ravel(), simulated.ravel())
    step = np.abs(gain) * 2.0**-10
    assert (np.abs(floats - run_onnx(model, data)[0][0]) <= 1.1 * step + 1e-6 * np.abs(floats)).all()
    assert (np.abs(floats - from_codes) <= 0.02 * step + 1e-6 * np.abs(floats)).all()
    header = (tmp_path / "net.h").read_text("ascii")
    assert len(re.findall(r"#define NET_OUTPUT_0_(SCALE|ZERO_POINT) ", header)) == (2 if form == "macros" else 0)


@pytest.mark.cross
def test_a_compiler_that_fuses_multiplications_and_additions_finds_none_in_the_float_functions(tmp_path):
    qonnx_tools.compile(scaled_model(*SCALINGS["channels first"][:2]), self_check=False).save(tmp_path)
    flags = "-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard", "-O2", "-ffp-contract=fast", "-ffreestanding"
    assembly = run(tmp_path, "arm-none-eabi-gcc", *flags, "-S", "net.c", "-o", "-")
    assert b"vmul.f32" in assembly and b"vfma" not in assembly


WATCHER = """
#define main example
#include "example/main.c"
#undef main
int main(void) { return example() ? 100 : largest_output; }
"""


def test_the_examples_pass_with_16_bit_ports_and_find_the_largest_value_not_the_largest_code(tmp_path):
    model = scaled_model(GAINS.reshape(3, 1, 1), np.float32([0, 500, 0]).reshape(3, 1, 1))
    folder = qonnx_tools.convert(write_project(tmp_path, model, firmware=["example", "arduino"])).folder
    (folder / "watcher.c").write_text(WATCHER, "ascii")
    run(folder, "gcc", "-std=c99", "-pedantic", *WARNINGS, "-I.", "-c", "watcher.c", "net.c", "net_self_test.c")
    run(folder, "gcc", "watcher.o", "net.o", "net_self_test.o", "-o", "watcher")
    assert subprocess.run([folder / "watcher"]).returncode == 8  # The first element of the second channel.
    (folder / "sketch.cpp").write_text(ARDUINO, "ascii")
    run(folder, "g++", *WARNINGS, "-I.", "-Iarduino/net", "sketch.cpp", "net.o", "net_self_test.o", "-o", "sketch")
    printed = run(folder, "sketch")
    assert printed.startswith(b"self-test passed") and printed.split()[-1] == b"%d" % (77 - 1024)


def test_the_example_builds_for_ports_of_unlike_parts(tmp_path):
    b = Builder()
    grids = [(np.float32(0.25), np.int8(12)), (np.float32(0.5), np.int8(-3))]
    parts = zip(b.Split(b.input(1, 4, dtype=np.int8), axis=1, num_outputs=2, outputs=2), grids, strict=True)
    results = [b.QuantizeLinear(b.Tanh(b.DequantizeLinear(part, *grid)), *grid) for part, grid in parts]
    folder = qonnx_tools.convert(
        write_project(tmp_path, b.model(b.Concat(*results, axis=1)), firmware="example")
    ).folder
    assert not re.search(r"#define \w+_(SCALE|ZERO_POINT) ", (folder / "net.h").read_text("ascii"))
    run(folder, "gcc", *WARNINGS, "-I.", "example/main.c", "net.c", "net_self_test.c", "-o", "first")
    run(folder, "first")


def test_the_record_gives_the_real_scales_of_an_output(tmp_path, capsys):
    config = write_project(tmp_path, scaled_model(*SCALINGS["channels first"][:2]))
    (output,) = answer(capsys, "record", config)["scaled_outputs"]
    np.testing.assert_allclose(output["scales"], GAINS / 1024, rtol=1e-6)
    np.testing.assert_allclose(output["offsets"], OFFSETS - 77 * GAINS / 1024, rtol=1e-6)
    assert output["channel_stride"] == 8
    assert "is scaled again" in command(capsys, "record", config)[1]


CONVERTER = """
#include <stdio.h>
#include "net.h"
static uint8_t arena[NET_ARENA_BYTES] __attribute__((aligned(16)));
int main(void) {
    float values[NET_INPUT_0_ELEMENTS];
    if (!fread(values, sizeof values, 1, fopen("input.bin", "rb"))) return 1;
    net_set_input_0(arena, values);
    net_run(arena);
    net_get_output_0(arena, values);
    fwrite(values, sizeof values, 1, stdout);
}
"""


@pytest.mark.parametrize("is_input", [True, False])
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_large_tables_at_a_port_are_held_as_codes(tmp_path, dtype, is_input):
    b = Builder()
    gains, offsets = np.random.default_rng(0).uniform(0.8, 1.2, (2, 1, 300)).astype(np.float32)

    def scaled(x):
        return b.Add(b.Mul(x, gains), b.qdq(offsets, 0.011))

    x = b.input(1, 300, name="x")
    step = 4 / np.iinfo(dtype).max
    model = b.model(b.qdq(scaled(x), step, 0, dtype) if is_input else scaled(b.qdq(x, step, 0, dtype)))
    compiled = qonnx_tools.compile(model, self_check=False)
    compiled.save(tmp_path)
    tables = re.findall(r"static const (\w+) net_(gain|offset)_\w+\[300\]", (tmp_path / "net.c").read_text())
    assert tables == [("int16_t", "gain"), ("int8_t", "offset")]

    data = random_data(model, 1)
    data["x"].tofile(tmp_path / "input.bin")
    (tmp_path / "main.c").write_text(CONVERTER, "ascii")
    run(tmp_path, "gcc", *WARNINGS, "main.c", "net.c", "-o", "converter")
    floats = np.frombuffer(run(tmp_path, "converter"), np.float32)
    (simulated,) = Simulator(compiled.build.program).predict(data).values()
    np.testing.assert_array_equal(floats, simulated.ravel())
    np.testing.assert_allclose(floats, run_onnx(model, data)[0].ravel(), rtol=0, atol=1.01 * step)
