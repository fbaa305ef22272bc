"""What the header states, and what a reviewer finds in the C file."""

import ctypes
import hashlib
import re

import numpy as np
import pytest
from PIL import Image

from qonnx_tools import QonnxError, convert
from qonnx_tools.verify.machines import call, host_compiler
from qonnx_tools.version import VERSION
from tests.builder import Builder
from tests.programs import WARNINGS
from tests.projects import accumulator, classifier, compiled, write_project


def macro(header, name):
    return re.search(rf"^#define {name} (\S+)", header, re.MULTILINE)[1]


def test_the_header_names_the_tool_the_target_and_the_file_that_it_came_from(tmp_path):
    folder = convert(write_project(tmp_path, target="rp2040")).folder
    header = (folder / "net.h").read_text("ascii")
    assert macro(header, "NET_MODEL_HASH") == f'"{hashlib.sha256((folder / "net.qdq.onnx").read_bytes()).hexdigest()}"'
    assert macro(header, "NET_TOOL_VERSION") == f'"{VERSION}"'
    assert macro(header, "NET_TARGET") == '"rp2040"'
    assert "NET_CLASS_NAMES" not in header


PRINT_NAMES = """
#include <stdio.h>
#include "net.h"
int main(void) {
    const char *const names[NET_CLASSES] = NET_CLASS_NAMES;
    for (int i = 0; i < NET_CLASSES; i++) puts(names[i]);
}
"""


def pictures(folder, names):
    random = np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(6):
            Image.fromarray(random.integers(0, 256, (4, 4), np.uint8)).save(folder / name / f"{number}.png")
    return {"path": folder.name, "scale": 0.01, "layout": "channels_first"}


def picture_model():
    b = Builder()
    return b.model(b.Gemm(b.Flatten(b.input(1, 1, 4, 4, name="x")), b.weights(3, 16), transB=1))


def test_the_names_of_the_datas_classes_reach_c_as_they_are_and_stay_with_the_onnx_file(tmp_path):
    names = ['a "cat" ??', "b\\dog", "chèvre"]
    first = convert(write_project(tmp_path, picture_model(), calibration=pictures(tmp_path / "photos", names))).folder
    # Data that only numbers the classes still suits the quantized file.
    np.savez(tmp_path / "numbered.npz", x=np.ones((3, 1, 4, 4), "f"), labels=np.arange(3))
    keys = {"calibration": None, "evaluation": "numbered.npz", "passes": "auto", "output": "again"}
    config = write_project(tmp_path, picture_model(), **keys)
    (tmp_path / "net.onnx").write_bytes((first / "net.qdq.onnx").read_bytes())
    for folder in (first, convert(config).folder):
        (folder / "names.c").write_text(PRINT_NAMES, "ascii")
        call([*host_compiler(), "-std=c99", *WARNINGS, "names.c", "-o", "names"], folder)
        assert call([folder / "names"], folder).splitlines() == names


def test_folders_that_are_not_the_models_classes_name_none(tmp_path):
    config = write_project(tmp_path, picture_model(), calibration=pictures(tmp_path / "photos", ["day", "night"]))
    assert "NET_CLASS_NAMES" not in (convert(config).folder / "net.h").read_text("ascii")


DAMAGE = """
#include "net_self_test.h"
extern uint8_t __start_weights[], __stop_weights[];
static uint8_t arena[NET_ARENA_BYTES] __attribute__((aligned(NET_ARENA_ALIGNMENT)));
uint8_t *first(void) { return __start_weights; }
long size(void) { return __stop_weights - __start_weights; }
#ifdef STATE
static net_state state;
int32_t test(void) { return net_self_test(arena, &state); }
#else
int32_t test(void) { return net_self_test(arena); }
#endif
"""


@pytest.mark.parametrize(("has_state", "passes"), [(False, "auto"), (True, "fast"), (False, "float")])
def test_the_self_test_finds_a_flipped_bit_in_any_byte_of_any_table(tmp_path, has_state, passes):
    model, state = accumulator() if has_state else (classifier(), {})
    folder = convert(write_project(tmp_path, model, state=state, passes=passes, firmware="self_test")).folder
    (folder / "damage.c").write_text(DAMAGE, "ascii")
    (folder / "writable.ld").write_text("SECTIONS { weights : { *(weights) BYTE(0) } } INSERT AFTER .data", "ascii")
    flags = ["-O2", "-shared", "-fPIC", '-DNET_WEIGHTS_SECTION="weights"', *(["-DSTATE"] if has_state else [])]
    call([*host_compiler(), *flags, "-Twritable.ld", "damage.c", "net.c", "net_self_test.c", "-o", "net.so"], folder)
    library = ctypes.CDLL(str(folder / "net.so"))
    library.first.restype = ctypes.POINTER(ctypes.c_uint8)
    image = library.first()
    assert library.test() == 0
    found = 0
    for place in range(library.size()):
        image[place] ^= 1 << place % 8
        found += library.test() == 0x7FFFFFFF
        image[place] ^= 1 << place % 8
    tables = re.findall(r"const u?(?:int(\d+)_t|float) \w+\[(\d+)\] NET_TABLE", (folder / "net.c").read_text("ascii"))
    assert found == sum(int(bits or 32) // 8 * int(count) for bits, count in tables) > 0


def test_without_the_portable_twin_the_weights_are_there_once_and_a_pc_is_told_why(tmp_path):
    both = compiled(target="cortex-m4")
    outcome = convert(write_project(tmp_path, target="cortex-m4", portable_twin=False, self_check=True))
    source = (outcome.folder / "net.c").read_text("ascii")
    assert source.count("void net_run(") == 1 < both.source.count("void net_run(")
    assert source.count("NET_TABLE = {") < both.source.count("NET_TABLE = {")
    assert "define NET_PORTABLE" not in source
    assert [check.passed for check in outcome.report.checks if check.code == "portable"] == [True]
    with pytest.raises(QonnxError, match="portable_twin: false"):
        call([*host_compiler(), "-DNET_PORTABLE", "-c", "net.c"], outcome.folder)


def test_a_routine_says_what_it_does_and_lists_every_layer_that_uses_it():
    b = Builder()
    x = b.input(1, 8, 4, 4, name="x")
    for name in ("first", "one */", "two", "last"):
        x = b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, name=name)
    source = compiled(b.model(x), target="cortex-m4", portable_twin=False).source
    comments = re.findall(r"/\* ([^*]+), for:((?:\n \*     .+)+) \*/\n(?:extern|NET_KERNEL) ", source)
    assert len(comments) == len(re.findall(r"^(?:extern|NET_KERNEL) ", source, re.MULTILINE))
    pools = [re.findall(r"\*     (.+?): ", layers) for purpose, layers in comments if purpose.startswith("Reduces")]
    assert any({"one <2A>/", "two"} <= set(layers) for layers in pools)
