import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.ops.lowering.requantize import multipliers_into
from qonnx_tools.program import Tensor, Window
from qonnx_tools.program.ops import MaxPool, SumPool
from tests.codegen.isa.helium.layers import check, cycled, variants
from tests.codegen.ops import I8, I16, SAME, U8, U16, unaligned
from tests.programs import random_conv, random_tensor

pytestmark = pytest.mark.cross
TYPES = [(I8, I8), (U8, I8), (I8, U8), (I16, I16), (I8, I16)]
WINDOWS = [
    ((4, 5), SAME),
    ((1, 2), SAME),
    ((6, 12), {"size": (3, 3), "stride": (2, 2), "pads": (0, 0, 1, 1)}),
    ((2, 7), {"size": (5, 5), "pads": (2, 2, 2, 2)}),
    ((5, 8), {"size": (5, 5), "pads": (2, 2, 2, 2)}),
    ((7, 7), {"size": (7, 4), "stride": (3, 1), "pads": (8, 0, 1, 0)}),
    ((4, 9), {"size": (2, 3), "dilation": (2, 2), "pads": (1, 2, 1, 2)}),
    ((24, 1), {"size": (10, 1)}),
    ((40, 1), {"size": (37, 1), "pads": (18, 0, 18, 0)}),
    ((2, 3), {}),
]


def depthwise(random, shape, multiplier=1, **options):
    return random_conv(random, shape, shape[2] * multiplier, groups=shape[2], **options)


def test_depthwise_windows_of_every_kind():
    random = np.random.default_rng(0)
    ops = [
        depthwise(random, (*size, cycled((8, 3, 19, 16), number)), dtypes=cycled(TYPES, number), **options)
        for number, (size, options) in enumerate([*WINDOWS, *WINDOWS[1:]])
    ]
    assert "32-bit products, without padding rows" in variants(check([*ops, *map(unaligned, ops[:4])]))


def test_depthwise_channels_below_at_and_above_a_vector_with_multipliers():
    random = np.random.default_rng(1)
    ops = [
        depthwise(random, (2, 5, channels), multiplier, dtypes=cycled(TYPES, number), **SAME)
        for number, (channels, multiplier) in enumerate(product((2, 7, 8, 9, 16, 131), (1, 2, 3)))
    ]
    check(ops)


@pytest.mark.parametrize(
    ("weights", "bits"), [((127, -127), 16), ((-128, 127), 16), ((-128, -128), 32), ((-300, 9), 32)]
)
def test_pairs_of_products_are_kept_in_16_bits_only_where_they_fit(weights, bits):
    random = np.random.default_rng(2)
    op = depthwise(random, (3, 6, 8), **SAME, extreme=True, gain=0.2, clamp=weights[0] > 0)
    patterns = np.array([np.resize(np.roll(weights, channel // 2), 9) for channel in range(8)])
    patterns[[3, 4]] = [[127], [-127]]
    op = replace(op, weights=patterns.reshape(op.weights.shape), bias=np.zeros_like(op.bias))
    assert f"{bits}-bit products" in variants(check([op]))


def pools(random, x, window, result):
    shape = (*result, x.shape[2])
    taps = math.prod(window.size)
    y = random_tensor(random, shape, random.choice([I8, U8, I16]))
    factors = np.full((1, 1, 1), x.encoding.scale / taps / 2)
    yield MaxPool("max", (x,), Tensor.new("y", shape, x.encoding), window, least=random.random() < 0.3)
    yield SumPool("mean", (x,), y, window, multipliers_into(y.encoding, factors, taps * x.encoding.reach))


def test_pools_on_every_kind_of_window():
    random = np.random.default_rng(3)
    ops = []
    for number, (size, options) in enumerate(WINDOWS * 2):
        layer = depthwise(random, (*size, cycled((16, 5, 8, 35, 17), number)), **options)
        x = random_tensor(random, layer.inputs[0].shape, cycled((I8, U8, I16, U16), number))
        ops += pools(random, x, layer.window, layer.output.shape[:2])
    of_bytes = [op for op in ops if isinstance(op, MaxPool) and op.output.encoding.bits == 8]
    for op in of_bytes[:4]:
        other_sign = op.output.encoding.with_sign(not op.output.encoding.signed)
        ops.append(replace(op, output=Tensor.new("y", op.output.shape, other_sign)))
    check(ops)


def test_global_pools_and_exact_sums():
    random = np.random.default_rng(4)
    ops = []
    for number, shape in enumerate([(25, 5, 8), (1, 301, 9), (13, 1, 24), (14, 14, 12)]):
        x = random_tensor(random, shape, cycled((I8, U8, I16), number))
        window = Window(shape[:2])
        bound = math.prod(window.size) * x.encoding.reach
        exact = Tensor.new("y", (1, 1, shape[2]), Encoding(1, 0, np.dtype(np.int32), -bound, bound))
        ops += pools(random, x, window, (1, 1))
        ops.append(SumPool("sum", (x,), exact, window, Multipliers(np.ones((1, 1, 1), np.int64), 0)))
    check(ops)
