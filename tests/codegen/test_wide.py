"""Layers with 16-bit weights, or with tensors of both widths, are right on every core and not many times slower."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

import qonnx_tools
from benchmarks.layers import WITH_WEIGHTS, Size
from benchmarks.operators import lowered
from qonnx_tools.codegen.kernel import kernels_for
from qonnx_tools.lower import lower
from qonnx_tools.ops.lowering.requantize import multipliers_into
from qonnx_tools.program import all_ops
from qonnx_tools.program.ops import Conv, MatMul
from qonnx_tools.program.ops.matmul import product_bound
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare, random_inputs
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.codegen.ops import I8, I16, U8, U16, check, unaligned
from tests.programs import check_kernels, machine_for, random_conv, random_tensor
from tests.quantized import quantized, simulated, steps_from_onnxruntime

TUNED = ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32"]
MOST_SLOWDOWN = 2.5
"""In modelled cycles, beside the same layer in 8 bits."""
SIZE = Size(rows=5, columns=6, channels=24, outputs=10)


def fastest(op, target):
    return min(kernel.cost.cycles for kernel in kernels_for(op, CORES[target]))


def centred(x):
    """With its zero point in the middle of its codes."""
    return replace(x, type=replace(x.encoding, zero_point=(x.encoding.low + x.encoding.high + 1) // 2))


def ops_of(program):
    return [op for op, _ in all_ops(program.steps)]


@cache
def convolutions(**formats):
    programs = (lowered(layer, SIZE, **formats) for layer in WITH_WEIGHTS.values())
    return [op for program in programs for op in ops_of(program) if isinstance(op, Conv)]


@pytest.mark.cross
@pytest.mark.parametrize("target", TUNED)
@pytest.mark.parametrize("activation_bits", [8, 16])
def test_every_kind_of_layer_has_right_and_fast_kernels_for_16_bit_weights(target, activation_bits):
    wide = convolutions(weight_bits=16, activation_bits=activation_bits)
    assert min(op.weight_bits for op in wide) > 10
    check(target, wide)
    for op, narrow in zip(wide, convolutions(), strict=True):
        assert fastest(op, target) < MOST_SLOWDOWN * fastest(narrow, target)


@pytest.mark.parametrize("target", ["portable", *(pytest.param(name, marks=pytest.mark.cross) for name in TUNED)])
def test_the_largest_weights_are_right_between_any_widths_also_where_their_sums_pass_32_bits(target):
    random = np.random.default_rng(0)
    layers = [
        ((3, 1, 2), 5, {}),
        ((1, 1, 600), 3, {}),
        ((4, 5, 8), 8, {"size": (3, 3), "pads": (1, 1, 1, 1)}),
        ((4, 5, 6), 6, {"size": (3, 3), "pads": (1, 1, 1, 1), "groups": 6}),
    ]
    ops = [
        random_conv(random, shape, channels, dtypes=dtypes, weight_bits=bits, extreme=True, **options)
        for (shape, channels, options), dtypes, bits in product(layers, product((U8, I16), (I8, I16)), (9, 16, 17))
    ]
    computed = max(kernel.op.bound for kernel in check_kernels(ops, target))
    assert (computed >= 1 << 32) == (target in ("portable", "cortex-m55"))  # The others leave such sums to portable C.


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int16, 0), (np.int16, -9000), (np.uint16, 0)])
def test_foreign_16_bit_weights_may_overflow_32_bits_or_a_halfword(dtype, zero_point):
    b = Builder()
    limits = np.iinfo(dtype)
    codes = b.random.integers(limits.min, limits.max, (6, 300), dtype, endpoint=True)
    weights = b.DequantizeLinear(codes, np.float32(2e-6), dtype(zero_point))
    model = b.model(b.qdq(b.Gemm(b.qdq(b.input(1, 300), 1e-4, 5, np.int16), weights, transB=1), 2e-4, 0, np.int16))
    program = lower(model)
    (op,) = ops_of(program)
    assert op.bound >= 1 << 31
    assert steps_from_onnxruntime(model, random_data(model), program) <= 1.05
    check_kernels([op], "portable")


@pytest.mark.cross
@pytest.mark.parametrize("target", TUNED)
def test_a_recurrent_layer_runs_with_16_bit_weights(target):
    b = Builder()
    steps = b.Transpose(b.input(1, 6, 5), perm=[1, 0, 2])
    _, last = b.GRU(steps, b.weights(1, 24, 5), b.weights(1, 24, 8), hidden_size=8, linear_before_reset=1, outputs=2)
    model = b.model(b.Reshape(last, [1, 8]))
    data = random_data(model)
    formats = {"insert_qdq": {"weight_bits": 16, "activation_bits": 16}}
    qdq = quantized(model, data, ["unify_recurrence", "simplify", "calibrate", formats])
    compiled = qonnx_tools.compile(qdq, target=target, self_check=False)
    program = compiled.build.program
    assert min(op.weight_bits for op in ops_of(program) if isinstance(op, Conv)) > 10
    assert sqnr(run_onnx(model, data)[0], simulated(program, data)[0]) > 60
    compare(program, compiled.generated, machine_for(target), random_inputs(program, 3))


@pytest.mark.cross
@pytest.mark.parametrize("target", TUNED)
def test_products_of_tensors_of_any_widths(target):
    random = np.random.default_rng(1)
    sizes = [(1, 1, 1, 1, 1), (2, 2, 5, 3, 7), (1, 3, 4, 4, 32), (2, 1, 3, 9, 75), (1, 1, 2, 6, 200)]
    types = [(I16, I16, I16), (I16, I8, I16), (U8, I16, I8), (U16, I16, U8), (I8, U16, U16)]
    ops = []
    for (lefts, rights, rows, columns, depth), dtypes in product(sizes, types):
        left = random_tensor(random, (lefts, rows, depth), dtypes[0])
        right = random_tensor(random, (rights, columns, depth), dtypes[1])
        if rows % 2:
            left, right = (centred(x) for x in (left, right))
        y = random_tensor(random, (max(lefts, rights), rows, columns), dtypes[2])
        bound = product_bound(left, right)
        ops.append(MatMul("product", (left, right), y, multipliers_into(y.encoding, 4 / bound, bound)))
    ops.append(unaligned(ops[11]))
    if "scalar" in CORES[target].isas:
        assert check_kernels(ops, target)
    else:
        check(target, ops)


def between(bits, build):
    """`build` takes the builder, and a function that makes each input in turn. The last width is the output's."""
    b = Builder()
    widths = iter(bits)

    def with_quantizer(value, reach):
        width = next(widths)
        return b.qdq(value, reach / 2 ** (width - 1), 3, I8 if width == 8 else I16)

    result = build(b, lambda *shape: with_quantizer(b.input(*shape), 3.1 + len(b.inputs)))
    return b.model(with_quantizer(result, 7.3))


MIXED = {
    "add": lambda b, x: b.Add(x(1, 2000), x(1, 2000)),
    "multiply": lambda b, x: b.Mul(x(1, 2000), x(1, 2000)),
    "matrix product": lambda b, x: b.MatMul(x(1, 24, 32), b.Transpose(x(1, 24, 32), perm=[0, 2, 1])),
}


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("bits", [(8, 8, 16), (16, 8, 8), (8, 16, 16), (16, 16, 8), (16, 16, 16)])
def test_two_tensors_of_mixed_widths_follow_onnxruntime_at_no_great_cost(name, bits):
    model = between(bits, MIXED[name])
    program = lower(model)
    assert steps_from_onnxruntime(model, random_data(model, 2), program) <= 1.05
    (op,) = ops_of(program)
    (narrow,) = ops_of(lower(between((8, 8, 8), MIXED[name])))
    slowdowns = {target: fastest(op, target) / fastest(narrow, target) for target in TUNED}
    assert max(slowdowns.values()) < (3.5 if name == "matrix product" else MOST_SLOWDOWN), slowdowns


@pytest.mark.parametrize("target", TUNED)
@pytest.mark.parametrize("pixels", [1, 16])
def test_long_sums_of_16_bit_inputs_cost_little_more_than_those_of_bytes(target, pixels):
    wide, narrow = (
        random_conv(np.random.default_rng(2), (pixels, 1, 3000), 16, dtypes=(kind, I8)) for kind in (I16, I8)
    )
    assert wide.bound >= 1 << 31
    assert fastest(wide, target) < MOST_SLOWDOWN * fastest(narrow, target)
