from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen import Options, build, generate
from qonnx_tools.codegen.drivers.packing import result_bounds
from qonnx_tools.codegen.isa.scalar.packing import FoldedPacking
from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.ops.lowering.requantize import multipliers_into
from qonnx_tools.program.ops import MatMul, Resize, Taps
from qonnx_tools.targets import CORES
from qonnx_tools.verify.profile import profile
from tests.codegen.isa.scalar.layers import TARGETS, random_layer
from tests.codegen.ops import after_relu, check
from tests.programs import WARNINGS, machine_for, program_of, random_conv, random_tensor

pytestmark = pytest.mark.cross
each_target = pytest.mark.parametrize("target", TARGETS)
BYTES = np.uint8, np.uint8


@each_target
@pytest.mark.parametrize("is_depthwise", [False, True])
def test_random_layers_match_the_simulator(target, is_depthwise):
    random = np.random.default_rng(0)
    check(target, [random_layer(random, is_depthwise) for _ in range(20)])


@each_target
def test_depthwise_rows_below_at_and_above_each_tile(target):
    random = np.random.default_rng(1)
    options = {"size": (3, 3), "pads": (1, 1, 1, 1), "groups": 2, "dtypes": BYTES, "extreme": True}
    check(target, [random_conv(random, (3, width, 2), 2, **options) for width in (1, 2, 3, 5, 6, 7, 12, 13, 37)])


@each_target
@pytest.mark.parametrize(("taps", "folds"), [(258, True), (259, False)])
def test_three_accumulators_hold_four_channels_only_while_their_sums_fit(target, taps, folds):
    """The largest sums of either sign lie in neighbouring fields, and the outputs do not saturate on them."""
    op = random_conv(np.random.default_rng(2), (3, 1, taps), 16, dtypes=BYTES)
    signs = np.ravel([[1, 1, 1, 1], [-1, 1, 1, -1], [1, -1, -1, 1], [-1, -1, -1, -1]])
    op = replace(
        op,
        inputs=(replace(op.inputs[0], type=Encoding.of(1, 0, np.uint8)),),
        output=replace(op.output, type=Encoding.of(1, 0, np.int16)),
        weights=np.full_like(op.weights, 127) * signs[:, None, None, None],
        bias=signs,
        multipliers=Multipliers(np.full(16, 32771), 24),
    )
    assert result_bounds(op).max() == pytest.approx(FoldedPacking.max_abs, rel=0.01)
    assert {isinstance(kernel.microkernel.weights.swar, FoldedPacking) for kernel in check(target, [op])} == {folds}


@each_target
def test_matmul_of_16_bit_tensors(target):
    random = np.random.default_rng(3)
    ops = []
    for depth, columns in ((1, 1), (4, 2), (37, 5), (300, 3)):
        inputs = [random_tensor(random, (2, count, depth), np.int16) for count in (3, columns)]
        left, right = (replace(x, type=replace(x.encoding, zero_point=0)) for x in inputs)
        y = random_tensor(random, (2, 3, columns), np.int16)
        bound = depth << 30
        ops.append(MatMul("", (left, right), y, multipliers_into(y.encoding, 2 / bound, bound)))
    check(target, ops)


@each_target
def test_resize_with_any_taps_and_channels(target):
    random = np.random.default_rng(4)

    def random_taps(inputs, outputs, count):
        return Taps(random.integers(inputs, size=(outputs, count)), random.integers(-200, 700, (outputs, count)))

    ops = []
    for channels, row_taps, column_taps, dtype in ((1, 1, 1, np.int8), (4, 2, 2, np.uint8), (11, 4, 3, np.int8)):
        x = random_tensor(random, (3, 5, channels), dtype)
        y = random_tensor(random, (4, 7, channels), dtype)
        rows = random_taps(x.shape[0], y.shape[0], row_taps)
        columns = random_taps(x.shape[1], y.shape[1], column_taps)
        gain = rows.gain * columns.gain
        ops.append(Resize("", (x,), y, rows, columns, multipliers_into(y.encoding, 0.02 / gain, 255 * gain)))
    check(target, ops)


@each_target
@pytest.mark.parametrize("skip_zeros", [True, False])
def test_only_kernels_that_say_so_take_longer_without_zeros(target, skip_zeros):
    program = program_of(after_relu(random_conv(np.random.default_rng(5), (6, 1, 64), 32, dtypes=BYTES)))
    built = build(program, CORES[target], Options(skip_zeros=skip_zeros))
    all_zeros, no_zeros = (
        profile(generate("net", built), machine_for(target), [np.full((1, 6, 1, 64), code, np.uint8)]).cycles
        for code in (0, 128)
    )
    assert no_zeros == pytest.approx(built.worst_cycles, rel=0.03)
    if skip_zeros:
        assert all_zeros < no_zeros / 2
    else:
        assert all_zeros == pytest.approx(no_zeros, rel=0.02)


def few_layers():
    random = np.random.default_rng(6)
    return [
        after_relu(random_conv(random, (3, 2, 8), 9, (3, 3), pads=(1, 1, 1, 1), dtypes=BYTES)),
        random_conv(random, (3, 6, 5), 5, (3, 3), pads=(1, 0, 0, 0), groups=5, dtypes=(np.int16, np.int16)),
    ]


@each_target
@pytest.mark.parametrize("clang", [None, "clang-19"])
@pytest.mark.parametrize("flags", [("-O0", "-std=c99", "-pedantic"), ("-Os", "-fno-omit-frame-pointer")])
def test_options_of_either_compiler_change_no_byte(target, clang, flags):
    check(target, few_layers(), machine_for(target, *flags, clang=clang))


@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m3", "cortex-m23"])
def test_other_cores_run_the_code_of_armv6m(target):
    check(target, few_layers())


def test_riscv_needs_no_compressed_instructions():
    machine = machine_for("rv32")
    toolchain = replace(machine.toolchain, flags=("-march=rv32im", "-mabi=ilp32"))
    check("rv32", few_layers(), replace(machine, toolchain=toolchain, flags=WARNINGS))
