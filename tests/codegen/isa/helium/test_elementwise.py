from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.ops.lowering.requantize import affine_op, multipliers_into
from qonnx_tools.ops.lowering.tables import table_op
from qonnx_tools.ops.softmax import _softmax
from qonnx_tools.program import Tensor
from qonnx_tools.program.ops import Add, Maximum, Multiply, Rearrange
from tests.codegen.isa.helium.layers import TARGET, check, cycled, variants
from tests.codegen.ops import I8, I16, U8, U16, unaligned
from tests.programs import machine_for, own_kernels, random_tensor

pytestmark = pytest.mark.cross
BYTES = [(I8, I8, I8), (U8, I8, U8), (I8, U8, I8)]
MIXED = [(I16, U8, I16), (I8, I8, U16), (U8, U16, I8), (I8, I16, I16)]
SHAPES = [((size,), (size,)) for size in (1, 3, 4, 15, 16, 17, 131)]
SHAPES += [((9, 38), (1, 38)), ((5, 1), (5, 6)), ((2, 1, 3, 21), (2, 4, 1, 21))]


def operands(seed, types):
    """Every third output has a clamp of its own."""
    random = np.random.default_rng(seed)
    for number, shapes in enumerate(SHAPES * 2):
        *given, wanted = cycled(types, number)
        y = random_tensor(random, np.broadcast_shapes(*shapes), wanted)
        if number % 3 == 2:
            y = replace(y, type=replace(y.encoding, low=y.encoding.low + 20, high=y.encoding.high - 30))
        yield tuple(random_tensor(random, *pair) for pair in zip(shapes, given, strict=True)), y


def weighted(kind, seed, types, bits):
    """With multipliers of so many bits."""
    most_shift = 22 if bits == 15 else 48
    for number, (inputs, y) in enumerate(operands(seed, types)):
        gains = np.array([0.6, cycled((0.4, -0.7), number)]) * cycled((1, 1, 0.01), number // 2)
        factors = gains * [x.encoding.scale / y.encoding.scale for x in inputs]
        shift = min(Multipliers.fitting(factors, bits).shift, most_shift)
        yield kind("op", inputs, y, Multipliers.at_shift(factors, shift))


@pytest.mark.parametrize("clang", [None, "clang-19"])
def test_add_min_and_max_in_32_and_64_bits(clang):
    adds = [*weighted(Add, 0, BYTES, 15), *weighted(Add, 1, [*MIXED, (I16, I16, I16)], 31)]
    maxima = [*weighted(Maximum, 2, BYTES, 15), *weighted(Maximum, 3, [*MIXED, (I16, I16, I16)], 31)]
    min_max = [replace(op, least=number % 2 == 0) for number, op in enumerate(maxima)]
    ops = [*adds, *min_max, *map(unaligned, adds[5:8])]
    assert "64-bit products" in variants(check(ops, machine_for(TARGET, clang=clang)))


def test_multiply():
    ops = []
    for (first, second), y in operands(3, BYTES + MIXED):
        unit = first.encoding.scale * second.encoding.scale / 4
        bound = first.encoding.reach * second.encoding.reach
        ops.append(Multiply("multiply", (first, second), y, multipliers_into(y.encoding, unit, bound)))
    assert "8 lanes" in variants(check(ops))


@pytest.mark.parametrize("types", [BYTES, [(I8, I16, I16), (I8, U16, I16), (I8, I16, U16), *MIXED]])
def test_scale_and_shift_with_and_without_prelu(types):
    random = np.random.default_rng(4)
    ops = []
    for number, ((_, other), y) in enumerate(operands(4, types)):
        constants_shape = () if number % 4 == 0 else other.shape
        gain, offset = random.normal(size=(2, *constants_shape)) / 2
        x = Tensor.new("x", y.shape, other.encoding)
        slope = cycled((1, 0.2), number)
        ops.append(affine_op("scale", x, y, gain, offset, slope))
    assert ("64-bit products" in variants(check(ops))) == (types != BYTES)


def test_tables_softmax_and_copies_under_clang():
    random = np.random.default_rng(5)
    ops = [*tables(random)[:4], *softmaxes(random)[:2], *copies(random)[:8]]
    check(ops, machine_for(TARGET, clang="clang-19"))


def tables(random):
    ops = []
    for number, (source, _, result) in enumerate([(I16, I8, I16), (U16, I8, I8), *MIXED, *BYTES] * 2):
        shape = (1 + 9 * number,)
        x = random_tensor(random, shape, source)
        y = random_tensor(random, shape, result)
        if number % 2:
            x = replace(x, type=replace(x.encoding, low=x.encoding.low + 5))
        reals = x.encoding.dequantize(np.arange(x.encoding.low, x.encoding.high + 1))
        ops.append(table_op("table", x, y, np.sin(reals)))
    return ops


def softmaxes(random):
    ops = []
    for number, length in enumerate((1, 3, 4, 9, 16, 17, 256)):
        x = random_tensor(random, (1 + number % 3, length), cycled((I8, U8), number))
        encoding = Encoding.of(1 / 256, -128, I8).with_sign(number % 3 > 0)
        ops.append(_softmax("softmax", x, Tensor.new("y", x.shape, encoding)))
    return ops


def copies(random):
    shapes = [(5, 7, 1), (3, 11, 2), (2, 3, 3), (9, 2, 4), (2, 2, 17), (2, 3, 260), (3, 1, 9000)]
    ops = []
    for number, shape in enumerate(shapes):
        x = random_tensor(random, shape, cycled((I8, I16, U8), number))
        places = np.arange(x.size).reshape(shape)
        for index in (places, places.transpose(2, 0, 1), places[::-1, ::-1], places.repeat(2, axis=1)):
            ops.append(Rearrange("copy", (x,), Tensor.new("y", index.shape, x.encoding), index))
    return [*ops, *map(unaligned, ops[:12])]


def test_lanes_beyond_the_end_look_nothing_up():
    """Their zeros lie below this input's codes. A wild read need not fault, so the text is checked too."""
    x = Tensor.new("x", (3,), Encoding(1e-3, 0, np.dtype(I16), 20000, 32767))
    y = Tensor.new("y", (3,), Encoding.of(1e-4, 0, I16))
    op = table_op("table", x, y, np.sin(np.arange(12768) * 1e-3))
    (kernel,) = own_kernels(op, TARGET)
    (routine,) = kernel.routines
    assert "vldrh.u32" not in routine.text
    check([op])


@pytest.mark.parametrize("kind", [tables, softmaxes, copies])
def test_lengths_below_at_and_above_a_vector(kind):
    check(kind(np.random.default_rng(6)))


@pytest.mark.parametrize("clang", [None, "clang-19"])
def test_softmax_of_wide_codes_long_rows_and_fine_steps(clang):
    random = np.random.default_rng(7)
    types = [(I16, I16), (I8, I16), (U16, I8), (U8, U16), (I16, U8)]
    ops = [_softmax("long", random_tensor(random, (2, 1000)), Tensor.new("y", (2, 1000), Encoding.of(1e-4, -128, I8)))]
    for number, length in enumerate((1, 2, 3, 4, 5, 7, 8, 10, 17, 33, 300, 1001)):
        given, wanted = cycled(types, number)
        limits = np.iinfo(wanted)
        highest = cycled((1, 1, 0.05), number)
        y = Tensor.new("y", (3, length), Encoding.of(highest / 2**limits.bits, limits.min * (number % 2), wanted))
        ops.append(_softmax("softmax", random_tensor(random, y.shape, given), y))
    assert variants(check([*ops, unaligned(ops[5])], machine_for(TARGET, clang=clang))) == {"64-bit reciprocal"}
