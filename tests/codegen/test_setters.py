"""The functions that set inputs store the simulator's codes, for every sample that there is."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen import build, generate
from qonnx_tools.codegen.emit.setters import integer_setters
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.program import Port, Program, Tensor
from qonnx_tools.program.program import IntegerSamples
from qonnx_tools.targets import PORTABLE
from qonnx_tools.verify.compare import write_sources
from tests.programs import WARNINGS, lint

WORDS = 1, 1 << 16
SENSOR = 1, 1 << 16, 3
IMAGE = 2, 3, 16, 16


def port(shape, encoding, samples, raw=(1, 0), own=(1, 0), **fields):
    """`raw` is the gain and the offset of the data, and `own` those of the model."""
    given = samples and IntegerSamples((np.dtype(samples),), *map(np.array, raw))
    gain, offset = (np.asarray(each, np.float32) for each in own)
    return Port("x", Tensor.new("x", shape, Encoding.of(*encoding)), gain=gain, offset=offset, samples=given, **fields)


def colours(*numbers):
    return np.reshape(numbers, (3, 1, 1))


STANDARDIZED = colours(0.0171, 0.0175, 0.0174), colours(-2.118, -2.036, -1.804)
INTERLEAVED = {"interleaved_axis": 1}
FORMS = [
    ("Offset", port(IMAGE, (1, 0, np.uint8), None)),
    ("Offset", port(IMAGE, (1, -128, np.int8), None, is_integer=True)),
    ("Offset", port(WORDS, (2**-15, 0, np.int16), None)),
    ("Offset", port(WORDS, (1, -100, np.int8), np.int16)),
    ("Offset", port(WORDS, (np.float32(1 / 255), -128, np.int8), None, own=(1 / 255, 0))),
    ("Table", port(IMAGE, (np.float32(0.0186), -14, np.int8), np.uint8, STANDARDIZED)),
    ("Table", port((2, 16, 16, 3), (2**-12, 0, np.int16), np.uint8, [x.ravel() for x in STANDARDIZED], **INTERLEAVED)),
    ("Lines", port(WORDS, (2, 3, np.int8), None)),
    ("Lines", port(WORDS, (np.float32(4.1e-5), 0, np.int16), np.int16, (1 / 4000, 0))),
    ("Lines", port(WORDS, (np.float32(1.7), -9000, np.int16), np.uint16)),
    ("Lines", port(SENSOR, (np.float32(2e-4), 0, np.int16), np.int16, own=([0.4, -1.37e-4, 0], [-12000.3, 0.2, 1]))),
]
PORTS = [each for _, each in FORMS]

MAIN = """
#include <stdio.h>
#include "net.h"
static uint8_t arena[NET_ARENA_BYTES] __attribute__((aligned(16)));
static float values[3 << 16];
int main(void) {
% for index, suffix, size in calls
    if (!fread(values, {{size}}, 1, stdin)) return 1;
    net_set_input_{{index}}{{suffix}}(arena, (const void *)values);
    fwrite(net_input_{{index}}(arena), NET_INPUT_{{index}}_BYTES, 1, stdout);
% endfor
    return 0;
}
"""


def write(folder, ports, main="", **values):
    program = Program(tuple(ports), (replace(ports[0], samples=None, interleaved_axis=None),), ())
    write_sources(folder, generate("net", build(program, PORTABLE)), main, **values)


def assert_codes(folder, ports, calls):
    """Each call is the number of an input, the suffix of a function, what that is given, and what the model takes."""
    write(folder, ports, MAIN, calls=[(index, suffix, given.nbytes) for index, suffix, given, _ in calls])
    flags = [*WARNINGS, "-fsanitize=undefined", "-fno-sanitize-recover"]
    subprocess.run(["gcc", *flags, "main.c", "model.c", "-o", "main"], cwd=folder, check=True)
    given = b"".join(each.tobytes() for _, _, each, _ in calls)
    stored = subprocess.run([folder / "main"], input=given, capture_output=True, check=True).stdout
    for index, suffix, _, values in calls:
        wanted = ports[index].encode(values)
        assert stored[: wanted.nbytes] == wanted.tobytes(), (index, suffix)
        stored = stored[wanted.nbytes :]


def test_each_input_gets_the_cheapest_form():
    assert [integer_setters(each)[0].kind for each in PORTS] == [kind for kind, _ in FORMS]
    assert integer_setters(PORTS[-1])[0].codes.form.exceptions


def test_integers_give_the_codes_that_their_floats_give(tmp_path):
    calls = []
    for index, each in enumerate(PORTS):
        for setter in integer_setters(each):
            # An odd step takes every channel through all the samples of the type.
            counted = np.arange(each.tensor.size) * 7
            samples = counted.astype(setter.codes.dtype).reshape(each.tensor.shape)
            values = each.in_onnx_order(samples * setter.codes.samples.gain + setter.codes.samples.offset)
            samples = each.in_onnx_order(samples)
            given = np.moveaxis(samples, 1, -1) if setter.is_interleaved else samples
            calls += [(index, f"_{setter.suffix}", given, values), (index, "", values.astype(np.float32), values)]
    assert sum("interleaved" in suffix for _, suffix, _, _ in calls) == 4
    assert_codes(tmp_path, PORTS, calls)


def test_floats_of_every_size_are_rounded_as_quantize_linear_does(tmp_path):
    ends = [0.49999997, 0.50000006, 8388607.5, 2**31 - 128, 2**31, np.inf, np.nan, 1e-45]
    ties = np.arange(300) + 0.5
    any_bits = np.random.default_rng(0).integers(0, 0x7F800000, 4096, np.uint32).view(np.float32)
    values = np.concatenate([np.float32(ends), np.float32(ties), any_bits])
    values = np.concatenate([values, -values])
    ports = [port(values.shape, (1, zero, dtype), None) for zero, dtype in ((7, np.int8), (0, np.int32))]
    assert_codes(tmp_path, ports, [(index, "", values, values) for index in range(2)])


def test_the_functions_are_clean(tmp_path):
    write(tmp_path, PORTS)
    lint(tmp_path, "model.c")


@pytest.mark.cross
def test_integers_link_no_library_and_only_their_own_tables(tmp_path):
    def linked(*names):
        roots = [f"-Wl,-u,{name}" for name in names]
        flags = ["-nostdlib", "-Wl,--gc-sections,-e,net_run"]
        subprocess.run([*compiler, *flags, *roots, "model.o", "-o", "model.elf"], cwd=tmp_path, check=True)
        return subprocess.check_output(["arm-none-eabi-nm", "model.elf"], cwd=tmp_path, text=True)

    write(tmp_path, PORTS)
    compiler = ["arm-none-eabi-gcc", "-mcpu=cortex-m0plus", "-O2", "-ffunction-sections", "-fdata-sections"]
    subprocess.run([*compiler, "-c", "model.c"], cwd=tmp_path, check=True)
    names = [f"net_set_input_{n}_{setter.suffix}" for n, each in enumerate(PORTS) for setter in integer_setters(each)]
    assert "net_input_5_uint8_codes" in linked(*names)
    assert "input" not in linked()
