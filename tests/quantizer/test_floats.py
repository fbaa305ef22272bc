"""Tensors that the plan leaves in float."""

import numpy as np
import pytest

from qonnx_tools.quantizer.plan import Plan
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.quantized import run
from tests.quantizer.support import constants, level, maker, node_named, small_cnn

each_rounding = pytest.mark.parametrize("fitting", [[], ["round_weights"]], ids=["nearest", "gptq"])


def with_floats(model, data, names, fitting):
    passes = ["calibrate", *fitting, {"insert_qdq": {"only_faster": False}}]
    return run(model, data, passes, float_fallback=True, plan=Plan(float_tensors=set(names)))[0]


@each_rounding
def test_the_convolutions_on_both_sides_of_a_float_tensor_keep_their_weights(fitting):
    model = small_cnn()
    data = random_data(model, 32)
    between = node_named(model, "depthwise").input[0]
    result = with_floats(model, data, [between], fitting)
    assert maker(result, between).op_type == "Relu"
    for name in ("first", "depthwise"):
        for before, after in zip(node_named(model, name).input[1:], node_named(result, name).input[1:], strict=True):
            assert np.array_equal(constants(model)[before], constants(result)[after])
    assert maker(result, node_named(result, "dense").input[1]).op_type == "DequantizeLinear"
    assert level(model, result, data) > 33


@each_rounding
def test_a_product_that_gives_floats_has_integer_weights_and_keeps_its_smallest_channel(fitting):
    b = Builder()
    gains = np.float32([1e4, 1, 1e-4, 0])
    model = b.model(b.Gemm(b.input(1, 16), b.weights(4, 16) * gains[:, None], b.weights(4) * gains, transB=1))
    data = random_data(model, 64)
    output = model.graph.output[0].name
    result = with_floats(model, data, [output], fitting)
    assert maker(result, maker(result, output).input[1]).op_type == "DequantizeLinear"
    (wanted,) = run_onnx(model, data)
    (got,) = run_onnx(result, data)
    assert min(sqnr(wanted[..., column], got[..., column]) for column in range(3)) > 33
    assert np.abs(got[..., 3]).max() < 1e-9


def test_float_tensors_travel_with_a_stored_plan():
    metadata = {}
    Plan(tie_merges=True, float_tensors={"b", "a"}).store(metadata)
    assert Plan.take(metadata).float_tensors == {"a", "b"}
