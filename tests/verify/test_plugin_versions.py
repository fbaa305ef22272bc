"""The versions of QEMU's plugin interface that the installed QEMU cannot show."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from qonnx_tools.targets import CORES
from qonnx_tools.verify import MissingToolError, emulator_for
from qonnx_tools.verify.block_counts import count_blocks
from qonnx_tools.verify.machines import call, host_compiler
from tests.programs import machine_for

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="counting needs Linux or macOS")


def counted(folder, oldest, newest):
    machine_for("portable")
    source = Path(__file__).with_name("plugin_loader.c")
    versions = f"-DOLDEST={oldest}", f"-DNEWEST={newest}"
    call([*host_compiler(), *versions, "-rdynamic", source, "-ldl", "-o", "qemu"], folder)
    core = CORES["cortex-m0plus"]
    emulator = replace(emulator_for(core), board=replace(core.board, emulator=(str(folder / "qemu"),)))
    blocks = count_blocks(emulator, folder, core, run=range(0x100, 0x104), harness=range(0x100), flash=range(0))
    return [(block.first, block.last, block.runs) for block in blocks]


@pytest.mark.parametrize(
    "versions", [pytest.param((2, 6), id="11.0"), pytest.param((7, 7), id="11.1"), pytest.param((7, 9), id="later")]
)
def test_the_plugin_takes_the_form_that_qemu_loads(tmp_path, versions):
    assert counted(tmp_path, *versions) == [(0x100, 0x102, 3)]


def test_a_qemu_that_loads_no_known_version_gives_one_error(tmp_path):
    with pytest.raises(MissingToolError, match=r"needs a QEMU from 7 to 11.*API version 7.*`analyze`"):
        counted(tmp_path, 8, 8)
