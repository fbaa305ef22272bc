"""Whatever its depth and its form, a mask costs the scores nothing, and low scores are not taken for one."""

import numpy as np
import pytest

from qonnx_tools.lower import lower
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.quantized import quantized, simulated

CAUSAL = np.tril(np.ones((6, 6), np.float32))
DEPTHS = [1000, 1500, 3000, 10000]
FORMS = {
    "added": lambda b, x, depth: b.Add(x, (CAUSAL - 1) * depth),
    "subtracted": lambda b, x, depth: b.Sub(x, (1 - CAUSAL) * depth),
    "chosen": lambda b, x, depth: b.Where(CAUSAL > 0, x, -float(depth)),
    "whole row": lambda b, x, depth: b.Add(x, (np.tril(CAUSAL, -1) - 1) * depth),
}


def level(model, data):
    qdq = quantized(model, data, ["simplify", "calibrate", {"insert_qdq": {"activation_bits": 16}}])
    return sqnr(run_onnx(model, data)[0], simulated(lower(qdq), data)[0])


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("form", FORMS)
def test_a_constant_mask(form, depth):
    b = Builder()
    model = b.model(b.Softmax(FORMS[form](b, b.Mul(b.input(1, 6, 6), b.input(1, 6, 6)), depth)))
    assert level(model, random_data(model)) > 55


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_mask_that_is_an_input(depth):
    b = Builder()
    model = b.model(b.Softmax(b.Add(b.input(1, 6, 6), b.input(1, 6, 6))))
    masks = np.tile((np.tril(CAUSAL, -1) - 1) * depth, (16, 1, 1))
    assert level(model, random_data(model) | {"input1": masks}) > 55


@pytest.mark.parametrize("lowest", [-1500, -4500])
def test_log_likelihoods_plus_a_tensor_are_no_mask(lowest):
    b = Builder()
    model = b.model(b.Softmax(b.Add(b.input(1, 6, 6), b.input(1, 6, 6))))
    data = random_data(model, 200)
    squares = data["input0"] ** 2
    assert level(model, data | {"input0": squares * (lowest / squares.max())}) > 30
