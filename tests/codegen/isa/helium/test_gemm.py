from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from qonnx_tools.fixedpoint import Multipliers, round_up
from qonnx_tools.ops.lowering.requantize import multipliers_into
from qonnx_tools.program.ops import MatMul
from tests.codegen.isa.helium.layers import TARGET, check, cycled, variants
from tests.codegen.ops import I8, I16, SAME, U8, U16, unaligned
from tests.programs import machine_for, own_kernels, random_conv, random_tensor

pytestmark = pytest.mark.cross
TYPES = [(I8, I8), (U8, I8), (I8, U8), (I16, I16), (I8, I8), (U16, I8), (I8, U16)]


def test_depths_and_channels_below_at_and_above_each_vector_and_chunk():
    random = np.random.default_rng(0)
    ops = []
    for number, (depth, channels) in enumerate(product((1, 7, 8, 9, 15, 16, 17, 32, 33, 97), (1, 7, 8, 9, 32, 33, 65))):
        pixels = 1 + number % 8
        op = random_conv(
            random, (pixels, 1, depth), channels, dtypes=cycled(TYPES, number // 3), extreme=number % 5 == 0
        )
        ops.append(unaligned(op) if number % 4 == 0 else op)
    assert "pointwise GEMM" in {method.algorithm for method in check(ops)}


def test_unrolled_tiles_with_every_remainder_of_channels():
    random = np.random.default_rng(8)
    ops = []
    for number, channels in enumerate((*range(1, 17), 26, 28)):
        dtypes = cycled(TYPES, channels)
        gain = cycled((1, 1, 200), number)
        ops.append(random_conv(random, (3, 1, 10), channels, dtypes=dtypes, clamp=channels % 3 == 0, gain=gain))
    check(ops)


def test_patches_longer_than_a_loop_body_and_than_the_largest_offset():
    random = np.random.default_rng(1)
    sizes = [(1, 288, 5), (5, 289, 3), (4, 304, 4), (3, 1030, 9), (1, 2001, 70), (2, 150, 600)]
    ops = [
        random_conv(random, (pixels, 1, depth), channels, dtypes=dtypes, extreme=True)
        for (pixels, depth, channels), dtypes in product(sizes, TYPES[:2])
    ]
    check(ops)


def test_rows_of_small_pixels_and_dense_layers_take_unsigned_bytes():
    random = np.random.default_rng(9)
    shapes = [(3, 16, 1), (3, 35, 1), (4, 17, 2), (3, 5, 3), (3, 14, 3)]
    ops = [
        random_conv(random, shape, 4, dtypes=cycled(TYPES[:2], n), fill=True, **SAME) for n, shape in enumerate(shapes)
    ]
    ops += [random_conv(random, (1, 1, depth), 5, dtypes=(U8, I8), extreme=True) for depth in (11, 150)]
    check([*ops, unaligned(ops[3])])


def test_windows_with_padding_strides_dilation_and_groups():
    random = np.random.default_rng(2)
    layers = [
        ((7, 53, 3), 8, {"size": (3, 3), "stride": (2, 2), "pads": (0, 0, 1, 1)}),
        ((12, 6, 1), 6, {"size": (10, 4), "stride": (2, 2), "pads": (4, 1, 5, 1)}),
        ((4, 7, 16), 12, SAME),
        ((3, 4, 70), 5, {**SAME, "stride": (1, 2)}),
        ((6, 7, 5), 3, {"size": (2, 3), "dilation": (2, 2), "pads": (1, 2, 0, 3)}),
        ((5, 4, 6), 9, {"size": (3, 2), "groups": 3, "pads": (1, 0, 1, 1)}),
        ((19, 1, 7), 5, {"size": (5, 1), "pads": (2, 0, 2, 0)}),
        ((19, 1, 12), 9, {"size": (3, 1), "stride": (2, 1)}),
        ((5, 5, 20), 8, {"stride": (2, 2)}),
        ((2, 2, 2), 4, {"size": (5, 5), "pads": (6, 2, 2, 5)}),
    ]
    ops = [
        random_conv(random, shape, channels, dtypes=cycled(TYPES, number), fill=True, **options)
        for number, (shape, channels, options) in enumerate(layers * 2)
    ]
    methods = check([*ops, *map(unaligned, ops[:3])])
    assert {"strip GEMM", "strip im2col GEMM"} <= {method.algorithm for method in methods}


def test_weights_of_4_and_16_bits():
    random = np.random.default_rng(3)
    layers = product(((1, 50, 13), (3, 19, 7), (5, 8, 16), (4, 330, 35)), ((I8, 4), (I16, 4), (U8, 12)))
    methods = check(
        [
            random_conv(random, (pixels, 1, depth), channels, dtypes=(dtype, I8), weight_bits=bits, extreme=True)
            for (pixels, depth, channels), (dtype, bits) in layers
        ]
    )
    assert {"4-bit weights", "16-bit weights"} <= {method.weights for method in methods}


def test_sums_beyond_32_bits():
    random = np.random.default_rng(9)
    layers = [
        ((1, 1, 1200), 9, {"dtypes": (I16, I16)}),
        ((3, 1, 1101), 3, {"dtypes": (U16, I8)}),
        ((2, 1, 1025), 4, {"dtypes": (I16, U8), "clamp": True}),
        ((3, 3, 130), 5, {"dtypes": (I16, I16), **SAME, "fill": True}),
        ((3, 4, 260), 6, {"dtypes": (I16, U16), **SAME, "groups": 2, "stride": (1, 2)}),
        ((7, 1, 300), 2, {"dtypes": (I16, I8), "size": (3, 1), "stride": (2, 1)}),
        ((5, 1, 7), 3, {"dtypes": (I16, I16), "weight_bits": 16}),
        ((1, 1, 32), 6, {"dtypes": (I16, I16), "weight_bits": 16}),
        ((2, 1, 9), 2100, {"dtypes": (I16, I16), "weight_bits": 16}),
        ((4, 1, 700), 1, {"dtypes": (U8, I8), "weight_bits": 16}),
    ]
    ops = [random_conv(random, shape, channels, extreme=True, **options) for shape, channels, options in layers]
    assert variants(check([*ops, unaligned(ops[2])])) == {"64-bit accumulators"}


def test_clamps_shared_multipliers_and_every_size_of_multiplier():
    random = np.random.default_rng(4)
    layers = product(TYPES, (0.1, 1, 300))
    ops = [random_conv(random, (4, 1, 40), 11, dtypes=types, gain=gain, clamp=gain == 1) for types, gain in layers]
    shared = [replace(op, multipliers=op.multipliers[np.zeros(11, int)]) for op in ops[:6]]
    check(ops + shared)


def test_odd_channel_counts_cost_no_more_than_the_next_multiple_of_eight():
    random = np.random.default_rng(5)

    def cycles(depth, channels, options):
        op = random_conv(random, (6, 6, depth), channels, **options)
        return min(kernel.cost.cycles for kernel in own_kernels(op, TARGET))

    for (depth, channels), options in product(((9, 9), (17, 11), (37, 45)), ({}, SAME)):
        odd = cycles(depth, channels, options)
        rounded = cycles(round_up(depth, 8), round_up(channels, 8), options)
        assert odd < 1.15 * rounded


def test_matmul_of_two_tensors():
    random = np.random.default_rng(6)
    sizes = [(1, 1, 1, 1, 1), (2, 2, 4, 7, 3), (3, 1, 5, 8, 8), (1, 2, 30, 17, 35), (1, 1, 2, 170, 9)]
    ops = []
    for number, (lefts, rights, rows, depth, columns) in enumerate(sizes * 2):
        left = random_tensor(random, (lefts, rows, depth), cycled((I8, U8), number))
        right = random_tensor(random, (rights, columns, depth), cycled((I8, I8, U8), number))
        y = random_tensor(random, (max(lefts, rights), rows, columns), cycled((I8, U8, I16), number))
        unit = left.encoding.scale * right.encoding.scale / depth / 4
        bound = depth * 255 * 255
        ops.append(MatMul("matmul", (left, right), y, multipliers_into(y.encoding, unit, bound)))
    check(ops)


def test_a_shared_multiplier_may_be_zero():
    random = np.random.default_rng(0)
    left, right, y = (random_tensor(random, (1, 12, 12)) for _ in range(3))
    conv = random_conv(random, (3, 3, 64), 40)
    matmul = MatMul("matmul", (left, right), y, Multipliers.at_shift(0, 30))
    check([matmul, replace(conv, multipliers=Multipliers.at_shift(np.zeros(40), 30))])


@pytest.mark.parametrize(
    ("clang", "flags"),
    [
        (None, ("-O0", "-fno-omit-frame-pointer", "-std=c99", "-pedantic")),
        (None, ("-Os", "-mcpu=cortex-m55+nofp")),
        ("clang-19", ("-O0", "-std=c99", "-pedantic")),
        ("clang-19", ("-Os", "-fno-omit-frame-pointer")),
    ],
)
def test_options_of_either_compiler_change_no_byte(clang, flags):
    random = np.random.default_rng(7)
    ops = [
        random_conv(random, (3, 4, 9), 11, **SAME, clamp=True),
        random_conv(random, (3, 6, 9), 18, **SAME, groups=9),
        random_conv(random, (3, 1, 6), 3, dtypes=(I16, I16), weight_bits=4),
    ]
    check(ops, machine_for(TARGET, *flags, clang=clang))
