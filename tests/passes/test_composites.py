"""Operators without a kernel, and forms that `simplify` must see through, from float model to integers."""

import numpy as np
import pytest

from qonnx_tools.lower import lower
from qonnx_tools.passes.simplify import Simplify
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.quantized import quantized, simulated
from tests.rewriting import has_dynamic_batch, ops, rewritten

IMAGE = (6, 5, 4)
VOLUME = (4, 5, 4, 6)
CAUSAL = np.tri(5, 4, dtype=np.float32)


def masked(b, x):
    return b.Add(b.Tanh(x), (CAUSAL - 1) * 1e9)


def layer_norm_of_tf2onnx(b, x):
    rows = b.Reshape(x, [1, -1, 4, 1])
    mean = b.ReduceMean(rows, [0, 2, 3])
    variance = b.Div(b.ReduceSum(b.Pow(b.Sub(rows, mean), 2.0), [0, 2, 3], keepdims=0), 4.0)
    ones = b.Expand(1.0, b.Shape(variance))
    unit = b.BatchNormalization(rows, ones, b.Sub(ones, ones), b.Squeeze(mean, [0, 2, 3]), variance, epsilon=1e-3)
    return b.Add(b.Mul(b.Reshape(unit, b.Shape(x)), b.weights(4)), b.weights(4))


def group_norm_of_keras(b, x):
    mean = b.Where([False], 0.0, b.ReduceMean(x, [1, 3]))
    variance = b.ReduceMean(b.Pow(b.Sub(x, mean), 2.0), [1, 3])
    gain = b.Mul(b.Reciprocal(b.Sqrt(b.Add(variance, 1e-3))), b.weights(5, 4))
    return b.Add(b.Mul(x, gain), b.Sub(b.weights(5, 4), b.Mul(mean, gain)))


CASES = {
    "subtracted mask": (IMAGE, lambda b, x: b.Softmax(b.Sub(b.Tanh(x), (1 - CAUSAL) * 1e9))),
    "scaled mask": (IMAGE, lambda b, x: b.Softmax(b.Mul(masked(b, x), 0.5))),
    "scaled choice": (IMAGE, lambda b, x: b.Softmax(b.Div(b.Where(CAUSAL == 0, -1e20, b.Tanh(x)), 2.0))),
    "scaled infinite choice": (IMAGE, lambda b, x: b.Softmax(b.Div(b.Where(CAUSAL > 0, b.Tanh(x), -np.inf), 2.0))),
    "resize to 7 of 12": ((2, 12, 4), lambda b, x: b.Tanh(b.Resize(x, None, [1, 1, 7 / 12, 0.75], mode="linear"))),
    "mask before a transpose": (IMAGE, lambda b, x: b.Softmax(b.Transpose(masked(b, x), perm=[0, 1, 3, 2]), axis=2)),
    "mask before a reshape": (IMAGE, lambda b, x: b.Softmax(b.Reshape(masked(b, x), [-1, 30, 4]))),
    "layer norm of tf2onnx": (IMAGE, layer_norm_of_tf2onnx),
    "group norm of Keras": (IMAGE, group_norm_of_keras),
    "instance norm": (IMAGE, lambda b, x: b.InstanceNormalization(x, b.weights(6), b.weights(6), epsilon=0.1)),
    "group norm": (IMAGE, lambda b, x: b.GroupNormalization(x, b.weights(6), b.weights(6), num_groups=2)),
    "local response": (IMAGE, lambda b, x: b.LRN(x, size=3, alpha=0.3, beta=0.6, bias=2.0)),
    "power pool": (IMAGE, lambda b, x: b.LpPool(x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])),
    "global power pool": (IMAGE, lambda b, x: b.GlobalLpPool(x, p=3)),
    "sum of magnitudes": (IMAGE, lambda b, x: b.ReduceL1(x, [1, -1], keepdims=0)),
    "length": (IMAGE, lambda b, x: b.ReduceL2(x, [1])),
    "sum of squares": (IMAGE, lambda b, x: b.ReduceSumSquare(x, [2, 3])),
    "log of a sum": (IMAGE, lambda b, x: b.ReduceLogSum(b.Sigmoid(x), [1])),
    "soft maximum": (IMAGE, lambda b, x: b.ReduceLogSumExp(x, [2], keepdims=0)),
    "running sum": (IMAGE, lambda b, x: b.CumSum(x, 1)),
    "running sum from the end": (IMAGE, lambda b, x: b.CumSum(x, -1, reverse=1, exclusive=1)),
    "3D convolution": (
        VOLUME,
        lambda b, x: b.Conv(x, b.weights(6, 2, 3, 2, 3), b.weights(6), group=2, pads=[2, 0, 1, 0, 1, 1]),
    ),
    "strided 3D convolution": (
        VOLUME,
        lambda b, x: b.Relu(b.Conv(x, b.weights(3, 4, 2, 3, 1), strides=[2, 1, 2], dilations=[2, 1, 1])),
    ),
    "3D maximum": (VOLUME, lambda b, x: b.MaxPool(x, kernel_shape=[2, 3, 2], strides=[2, 1, 2], ceil_mode=1)),
    "3D average": (VOLUME, lambda b, x: b.AveragePool(x, kernel_shape=[3, 2, 3], auto_pad="SAME_UPPER")),
    "mask as a product and a sum": (IMAGE, lambda b, x: b.Softmax(b.Add(b.Mul(CAUSAL, b.Tanh(x)), (CAUSAL - 1) * 1e9))),
}


def built(shape, build):
    b = Builder()
    return b.model(build(b, b.input("N", *shape)))


@pytest.mark.parametrize("name", CASES)
def test_the_rewrite_is_exact_and_runs_in_integers(name):
    model = built(*CASES[name])
    assert has_dynamic_batch(rewritten(model, Simplify())[0])
    data = random_data(model, 8)
    program = lower(quantized(model, data, "fast"))
    assert sqnr(run_onnx(model, data)[0], simulated(program, data)[0]) > 28


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: b.Div(x, b.Expand(b.Clip(b.ReduceL2(x, [1]), 1e-12), b.Shape(x))),
        lambda b, x: b.Mul(x, b.Reciprocal(b.Sqrt(b.Max(b.ReduceSum(b.Mul(x, x), [1]), 1e-12)))),
        lambda b, x: b.Mul(x, b.Min(b.Reciprocal(b.Sqrt(b.ReduceSumSquare(x, [1]))), 1e12)),
    ],
)
def test_scaling_to_unit_length_becomes_one_node(build):
    assert ops(rewritten(built((7,), build), Simplify())[0]) == "LpNormalization"


@pytest.mark.parametrize("build", [layer_norm_of_tf2onnx, group_norm_of_keras])
def test_written_out_statistics_become_a_layer_normalization(build):
    found = ops(rewritten(built(IMAGE, build), Simplify())[0])
    assert "LayerNormalization" in found and "Reduce" not in found


@pytest.mark.parametrize("limits", [(0.01, None), (1e-12, 1000.0)])
def test_a_length_with_real_limits_is_no_normalization(limits):
    model = built((7,), lambda b, x: b.Div(x, b.Clip(b.ReduceL2(x, [1]), *limits)))
    assert "LpNormalization" not in ops(rewritten(model, Simplify())[0])
