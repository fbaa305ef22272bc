from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.ops.lowering.requantize import affine_op, multipliers_into
from qonnx_tools.ops.lowering.tables import table_op
from qonnx_tools.program import Tensor, Window
from qonnx_tools.program.ops import Add, MaxPool, Multiply, Rearrange, SumPool
from tests.codegen.ops import I8, I16, U8, U16, check
from tests.programs import random_encoding, random_tensor

pytestmark = [pytest.mark.cross, pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0plus", "rv32"])]
TYPES = [(U8, U8, U8), (I8, U8, I8), (U8, I8, I16), (I16, I16, I16), (I16, U8, U8), (U16, I16, U16), (I8, I8, U8)]
SHAPES = [
    ((1,), (1,)),
    ((7,), (7,)),
    ((131,), (131,)),
    ((9, 70), (1, 70)),
    ((5, 6), (5, 1)),
    ((2, 1, 3, 5), (2, 4, 1, 5)),
]


def operands(random):
    for number, shapes in enumerate(SHAPES * 4):
        dtypes = TYPES[number % len(TYPES)]
        inputs = tuple(random_tensor(random, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=False))
        yield inputs, random_tensor(random, np.broadcast_shapes(*shapes), dtypes[2])


def test_sums_and_differences_broadcast(target):
    ops = []
    for number, (inputs, y) in enumerate(operands(np.random.default_rng(0))):
        factors = [
            x.encoding.scale / y.encoding.scale * gain for x, gain in zip(inputs, (0.7, 0.5 - number % 2), strict=True)
        ]
        is_narrow = max(x.encoding.bits for x in inputs) == 8
        ops.append(Add("", inputs, y, Multipliers.fitting(factors, 15 if is_narrow else 31)))
    check(target, ops)


def test_products_broadcast(target):
    ops = []
    for inputs, y in operands(np.random.default_rng(1)):
        first, second = (x.encoding for x in inputs)
        factor = multipliers_into(y.encoding, first.scale * second.scale / 4, first.reach * second.reach)
        ops.append(Multiply("", inputs, y, factor))
    check(target, [op for op in ops if op.bound < 1 << 31 or target == "cortex-m4"])


def test_scaling_with_and_without_a_bend(target):
    random, ops = np.random.default_rng(2), []
    for number, ((_, other), y) in enumerate(operands(random)):
        x = Tensor.new("x", y.shape, other.encoding)
        gain, offset = (
            random.normal(size=other.shape if number % 3 else ()),
            random.normal(size=other.shape if number % 4 else ()),
        )
        ops.append(affine_op("", x, y, gain, offset, slope=0.2 if number % 5 < 2 else 1))
    check(target, ops)


def test_tables_of_8_and_16_bit_values(target):
    random, ops = np.random.default_rng(3), []
    for number, (source, _, result) in enumerate(TYPES * 2):
        x, y = (random_tensor(random, (1 + 11 * number,), dtype) for dtype in (source, result))
        x = replace(x, type=replace(x.encoding, low=x.encoding.low + 3 * (number % 2)))
        ops.append(table_op("", x, y, np.tanh(x.encoding.dequantize(np.arange(x.encoding.low, x.encoding.high + 1)))))
    check(target, ops)


def test_pools_with_borders_odd_channels_and_long_windows(target):
    random, ops = np.random.default_rng(4), []
    layers = [
        ((4, 6, 8), (2, 3), Window((2, 2), (2, 2))),
        ((5, 5, 7), (3, 3), Window((3, 3), (2, 2), padding=(1, 1))),
        ((25, 5, 4), (1, 1), Window((25, 5))),
        ((1, 300, 5), (1, 1), Window((1, 300))),
        ((7, 9, 6), (2, 1), Window((5, 5), dilation=(1, 2))),
        ((9, 1, 4), (4, 1), Window((3, 1), (2, 1))),
    ]
    for number, (shape, result, window) in enumerate(layers * 3):
        x = random_tensor(random, shape, (U8, I8, I16, U8, U16)[number % 5])
        y = Tensor.new("y", (*result, shape[2]), x.encoding)
        ops.append(MaxPool("", (x,), y, window, least=number % 4 == 3))
        inside = (((at := window.positions(axis, result[axis])) >= 0) & (at < shape[axis]) for axis in (0, 1))
        counts = np.outer(*(each.sum(axis=1) for each in inside))[..., None]
        y, bound = (
            Tensor.new("y", y.shape, random_encoding(random, x.encoding.dtype)),
            int(counts.max()) * x.encoding.reach,
        )
        ops.append(SumPool("", (x,), y, window, multipliers_into(y.encoding, x.encoding.scale / counts / 2, bound)))
    exact = Tensor.new("y", y.shape, Encoding(1, 0, np.dtype(np.int32), -bound, bound))
    check(target, [*ops, SumPool("", (x,), exact, window, Multipliers(np.ones((1, 1, 1), np.int64), 0))])


def test_copies_of_every_length_and_alignment(target):
    random, ops = np.random.default_rng(5), []
    for number, channels in enumerate((1, 3, 4, 22, 131, 200)):
        x = random_tensor(random, (3, 4, channels), (U8, I16)[number % 2])
        index = np.arange(x.size).reshape(x.shape)
        moves = index, index.repeat(2, 0).repeat(2, 1), index[[2, 0, 1], :, channels // 3 :], index.swapaxes(0, 2)
        ops += [Rearrange("", (x,), Tensor.new("y", moved.shape, x.encoding), moved) for moved in moves]
        joined = np.concatenate([index, index + x.size], axis=2)
        ops.append(
            Rearrange("", (x, Tensor.new("x", x.shape, x.encoding)), Tensor.new("y", joined.shape, x.encoding), joined)
        )
    check(target, ops)
