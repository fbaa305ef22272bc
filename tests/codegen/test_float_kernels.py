"""Float kernels give the simulator's bytes on every core, whatever the compiler would like to fuse or flush."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen import build, generate
from qonnx_tools.errors import QonnxError
from qonnx_tools.program import Port, Program, elementary
from qonnx_tools.program.formula import equal, sqrt, where
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare
from tests.floats import EDGES, every_magnitude, float_conv, float_map, floats, one_of_each
from tests.programs import check_kernels, machine_for

CROSS = [pytest.param(name, marks=pytest.mark.cross) for name in ("cortex-m0plus", "cortex-m4", "cortex-m55", "rv32")]
CONVOLUTIONS = [
    *(float_conv((pixels, 1, depth), channels) for pixels, depth, channels in [(1, 1, 1), (6, 9, 13), (5, 4, 25)]),
    float_conv((5, 4, 3), 5, size=(3, 2), stride=(2, 1), dilation=(1, 2), pad=2, limits=(-0.5, 0.7)),
    float_conv((4, 3, 6), 9, size=(2, 2), groups=3, limits=(0, np.inf)),
    float_conv((4, 3, 2), 4, size=(3, 3), pad=1, groups=2),
    float_conv((2, 1, 1100), 3),
    *(float_conv((4, 5, count), count, size=(3, 2), pad=3, groups=count, limits=(0, 6)) for count in (3, 16, 41)),
    float_conv((7, 6, 9), 9, size=(2, 3), stride=(2, 1), dilation=(3, 2), pad=1, groups=9),
]
FUNCTIONS = [
    *(getattr(elementary, name) for name in ("exp", "log", "tanh", "erf", "sin", "atan", "floor", "softplus")),
    sqrt,
    lambda x: x * x + x,
    lambda x: x + 1e-39,
    lambda x: elementary.power(x, x),
]


@pytest.mark.parametrize("target", ["portable", pytest.param("cortex-m4", marks=pytest.mark.cross)])
def test_convolutions_match_below_at_and_above_their_tiles(target):
    assert len(check_kernels(CONVOLUTIONS, target)) > len(CONVOLUTIONS)


def everything(target):
    """A program with each kernel, and inputs for it. Those of the functions are as awkward as can be."""
    x = floats(400)
    maps = [float_map(lambda x, f=f: where(equal(y := f(x), y), y, np.nan), x) for f in FUNCTIONS]
    others = one_of_each()
    inputs = [x, *(tensor for op in others for tensor in op.inputs)]
    ops = (*maps, *others)
    ports = (tuple(Port(f"p{n}", each) for n, each in enumerate(side)) for side in (inputs, [op.output for op in ops]))
    program = Program(*ports, ops)
    random = np.random.default_rng(0)
    values = [np.concatenate([EDGES, every_magnitude(200), random.normal(0, 5, 187)], dtype="f")[None]]
    values += [(random.normal(size=(1, *each.shape)) * 9).astype(each.dtype) for each in inputs[1:]]
    values[-3] *= np.float32(1e-41)  # Subnormal.
    return program, generate("net", build(program, CORES[target])), values


@pytest.mark.parametrize("target", ["portable", *CROSS])
def test_every_core_gives_the_same_bytes(target):
    program, generated, inputs = everything(target)
    compare(program, generated, machine_for(target, "-O2", "-ffp-contract=fast"), inputs)


@pytest.mark.cross
def test_so_does_clang_which_would_vectorize_for_helium():
    clang = shutil.which("clang") or shutil.which("clang-19") or pytest.skip("clang is not installed")
    program, generated, inputs = everything("cortex-m55")
    compare(program, generated, machine_for("cortex-m55", "-O3", "-ffp-contract=fast", clang=clang), inputs)


@pytest.mark.cross
def test_so_does_firmware_that_leaves_its_fpu_off():
    program, generated, inputs = everything("cortex-m4")
    machine = machine_for("cortex-m4")
    without = replace(machine.toolchain, flags=("-mthumb", "-mcpu=cortex-m4", "-mfloat-abi=soft"))
    compare(program, generated, replace(machine, toolchain=without), inputs)


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_flags_that_change_results_stop_the_build(flag):
    program, generated, inputs = everything("portable")
    with pytest.raises(QonnxError, match="computes in float"):
        compare(program, generated, machine_for("portable", flag), inputs)
