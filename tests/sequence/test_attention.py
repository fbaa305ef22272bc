"""Products of two tensors, normalization and masks."""

import numpy as np
import pytest

from qonnx_tools.lower import lower
from qonnx_tools.passes.simplify import Simplify
from qonnx_tools.program import all_ops
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.programs import check_kernels
from tests.quantized import FORMATS, converter, quantized, simulated, steps_from_onnxruntime
from tests.rewriting import ops, rewritten

CAUSAL = np.tril(np.ones((6, 6), bool))


def added(mask):
    return lambda b, x: b.Softmax(b.Add(x, np.float32(mask)))


OPERATORS = {
    "heads": ([(1, 2, 5, 4), (1, 2, 4, 3)], lambda b, x, y: b.MatMul(x, y)),
    "shared_right": ([(1, 3, 5, 4), (1, 4, 1)], lambda b, x, y: b.MatMul(x, y)),
    "both_broadcast": ([(1, 2, 1, 3, 4), (1, 1, 3, 4, 2)], lambda b, x, y: b.MatMul(x, y)),
    "by_vector": ([(1, 5, 4), (1, 4)], lambda b, x, y: b.MatMul(x, b.Reshape(y, [4]))),
    "of_vector": ([(1, 5), (1, 2, 5, 4)], lambda b, x, y: b.MatMul(b.Reshape(x, [5]), y)),
    "gram_scaled": ([(1, 5, 4)], lambda b, x: b.Mul(b.MatMul(x, b.Transpose(x, perm=[0, 2, 1])), 0.3)),
    "constant_heads": ([(1, 2, 5, 4)], lambda b, x: b.MatMul(x, b.weights(2, 4, 3))),
    "norm": ([(1, 5, 12)], lambda b, x: b.LayerNormalization(x, b.weights(12), b.weights(12))),
    "norm_of_two_axes": ([(1, 3, 4, 5)], lambda b, x: b.LayerNormalization(x, b.weights(4, 5), axis=2, epsilon=0.5)),
    "norm_of_long_rows": ([(1, 3000)], lambda b, x: b.LayerNormalization(x, np.ones(3000, np.float32))),
    "norm_then_scale": ([(1, 5, 8)], lambda b, x: b.Mul(b.LayerNormalization(x, b.weights(8)), b.weights(8))),
    "unit_length": ([(1, 7, 3)], lambda b, x: b.LpNormalization(x, axis=1)),
    "mask": ([(1, 2, 6, 6)], added(np.where(CAUSAL, 0, -1e9))),
    "mild_mask": ([(1, 6, 6)], added(np.where(CAUSAL, 0, -100))),
    "mask_with_bias": ([(1, 6, 6)], added(np.where(CAUSAL, -np.arange(6) / 2, -1e4))),
    "mask_of_whole_row": ([(1, 6, 6)], added(np.where(np.tril(CAUSAL, -1), 0, -1e9))),
    "chosen_mask": ([(1, 2, 6, 6)], lambda b, x: b.Softmax(b.Where(CAUSAL, x, -np.inf))),
    "sum_of_scores": ([(1, 6, 6), (1, 1, 6)], lambda b, x, y: b.Softmax(b.Add(x, y), axis=1)),
}


converted = converter(OPERATORS)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", OPERATORS)
def test_the_simulator_follows_onnxruntime(name, kind):
    model, data, qdq, program = converted(name, kind)
    assert sqnr(run_onnx(model, data)[0], simulated(program, data)[0]) > (50 if kind == "int16" else 29)
    if kind != "int16":
        assert steps_from_onnxruntime(qdq, data, program) < 1.05


@pytest.mark.parametrize("kind", FORMATS)
def test_portable_kernels_match_the_simulator(kind):
    found = [op for name in OPERATORS for op, _ in all_ops(converted(name, kind)[3].steps)]
    assert len(check_kernels(found, "portable")) >= len(found)


def test_a_row_of_equal_values_is_normalized_to_the_bias():
    b = Builder()
    model = b.model(
        b.qdq(b.LayerNormalization(b.qdq(b.input(1, 4), 0.1), np.float32([1] * 4), np.float32([2] * 4)), 0.5)
    )
    assert (simulated(lower(model), {"input0": np.full((1, 4), 3.0)})[0] == 2).all()


@pytest.mark.parametrize("lowest", [-1e4, np.finfo(np.float32).min / 4])
def test_a_mask_that_is_an_input_does_not_set_the_range(lowest):
    b = Builder()
    model = b.model(b.Softmax(b.Add(b.input(1, 4, 6), b.Mul(b.Sub(1.0, b.input(1, 1, 6)), float(lowest)))))
    data = random_data(model) | {"input1": np.float32(CAUSAL[np.arange(16) % 6, None])}
    assert sqnr(run_onnx(model, data)[0], simulated(lower(quantized(model, data, "fast")), data)[0]) > 32


def test_attention_with_an_infinite_mask_needs_no_op_for_its_scale():
    b = Builder()
    query, key, value = (b.input(1, 6, 4) for _ in range(3))
    scores = b.MatMul(b.Mul(query, 0.7), b.Div(b.Transpose(key, perm=[0, 2, 1]), 1.4))
    model = b.model(b.MatMul(b.Softmax(b.Add(scores, np.float32(np.where(CAUSAL, 0, -np.inf)))), value))
    data = random_data(model)
    program = lower(quantized(model, data, "fast"))
    assert sqnr(run_onnx(model, data)[0], simulated(program, data)[0]) > 30
    kinds = [type(op).__name__ for op in program.steps]
    assert [kind for kind in kinds if kind != "Rearrange"] == ["MatMul", "Affine", "Softmax", "MatMul"]


def mean(b, x, axis=-1):
    return b.ReduceMean(x, [axis])


def by_deviation(b, x, axis=-1, shape=(8,)):
    centred = b.Sub(x, mean(b, x, axis))
    unit = b.Div(centred, b.Sqrt(b.Add(mean(b, b.Pow(centred, 2.0), axis), 1e-5)))
    return b.Add(b.Mul(unit, b.weights(*shape)), b.weights(*shape))


def by_moments(b, x):
    first = mean(b, x)
    variance = b.Relu(b.Sub(mean(b, b.Mul(x, x)), b.Mul(first, first)))
    gain = b.Mul(b.Reciprocal(b.Sqrt(b.Add(variance, 1e-3))), b.weights(8))
    return b.Add(b.Mul(x, gain), b.Sub(b.weights(8), b.Mul(first, gain)))


def root_mean_square(b, x):
    return b.Mul(b.Mul(x, b.Pow(b.Add(mean(b, b.Mul(x, x)), 0.01), -0.5)), b.weights(8))


@pytest.mark.parametrize(
    ("form", "node"),
    [
        (by_deviation, "LayerNormalization"),
        (by_moments, "LayerNormalization"),
        (lambda b, x: by_deviation(b, x, 1, (5, 1)), "LayerNormalization"),
        (lambda b, x: by_deviation(b, x, -1, (5, 1)), "LayerNormalization"),
        (root_mean_square, "LpNormalization"),
    ],
)
def test_a_written_out_normalization_becomes_one_node(form, node):
    b = Builder()
    model = b.model(form(b, b.Add(b.input(1, 5, 8), b.weights(8))))
    found = ops(rewritten(model, Simplify())[0])
    assert node in found
    assert "Reduce" not in found
    data = random_data(model)
    assert sqnr(run_onnx(model, data)[0], simulated(lower(quantized(model, data, "fast")), data)[0]) > 28


def test_what_only_looks_like_a_normalization_stays():
    b = Builder()
    x = b.input(1, 5, 8)
    centred = b.Sub(x, b.Mul(mean(b, x), 0.99))
    model = b.model(b.Div(x, b.Sqrt(b.Add(mean(b, b.Mul(centred, centred)), 1e-5))))
    assert "Normalization" not in ops(rewritten(model, Simplify())[0])


def test_very_low_scores_with_nothing_beside_them_are_no_mask():
    b = Builder()
    x = b.input(1, 4)
    y = b.input(1, 4)
    model = b.model(b.Softmax(b.Add(x, b.Neg(b.Neg(x)))), b.Softmax(b.Add(y, y)))
    data = {name: array * 9000 for name, array in random_data(model).items()}
    assert [port.tensor.shape for port in lower(quantized(model, data)).outputs] == [(1, 4)] * 2
