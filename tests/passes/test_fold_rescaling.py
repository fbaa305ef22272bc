import numpy as np
import pytest
from onnx import TensorProto

from qonnx_tools.passes.fold_rescaling import FoldRescaling
from tests.builder import Builder
from tests.rewriting import attributes, constant_input, ops, rewritten

MEAN = np.float32([0.485, 0.456, 0.406])
DEVIATION = np.float32([0.229, 0.224, 0.225])
PIXELS = {"input0": np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3)).astype(np.float32)}
CENTERS = np.float32([1013, 0.02, 25])
SPREADS = np.float32([5, 0.01, 3])
SENSORS = {"input0": (np.random.default_rng(0).normal(size=(32, 3)) * SPREADS + CENTERS).astype(np.float32)}


def image(b, x=None):
    x = b.Div(b.Sub(b.Div(x or b.input("batch", 6, 6, 3), 255.0), MEAN), DEVIATION)
    return b.Transpose(x, perm=[0, 3, 1, 2])


def conv(b, x, **settings):
    return b.Conv(x, b.weights(4, 3, 3, 3), **settings)


def test_without_padding_only_the_weights_and_a_new_bias_change():
    b = Builder()
    result, log = rewritten(b.model(conv(b, image(b))), FoldRescaling(), data=PIXELS)
    assert (ops(result), len(log.changes)) == ("Transpose Conv", 3)


@pytest.mark.parametrize("data", [PIXELS, None])
def test_one_offset_pads_with_the_raw_value_that_becomes_zero(data):
    b = Builder()
    x = b.Transpose(b.Add(b.Mul(b.input(1, 6, 6, 3), 1 / 127.5), -1.0), perm=[0, 3, 1, 2])
    result, _ = rewritten(b.model(conv(b, x, auto_pad="SAME_UPPER", strides=[2, 2])), FoldRescaling(), data=data)
    _, pad, layer = result.graph.node
    assert constant_input(result, pad, 2) == pytest.approx(127.5)
    assert (constant_input(result, pad, 1).tolist(), attributes(layer)["pads"]) == ([0] * 6 + [1, 1], [0] * 4)


@pytest.mark.parametrize(
    "pad", [lambda b, x: conv(b, x, pads=[1, 0, 1, 2]), lambda b, x: conv(b, b.Pad(x, [1, 0, 1, 2], None, [2, 3]))]
)
def test_an_offset_for_each_channel_gets_a_border_for_each(pad):
    b = Builder()
    result, _ = rewritten(b.model(pad(b, image(b))), FoldRescaling())
    for_borders = ("Shape", "Slice", "Expand", "Concat")
    assert [op for op in ops(result).split() if op not in for_borders] == ["Transpose", "Conv"]
    borders = [tensor for tensor in result.graph.initializer if list(tensor.dims) == [1, 3, 1, 6]]
    np.testing.assert_allclose(np.frombuffer(borders[0].raw_data, np.float32)[::6], MEAN * 255, rtol=1e-6)


def test_a_reader_that_cannot_take_it_over_gets_it_behind_its_pool():
    b = Builder()
    x = image(b)
    both = b.Concat(conv(b, x), b.MaxPool(x, kernel_shape=[3, 3]), axis=1)
    result, log = rewritten(b.model(both), FoldRescaling(), data=PIXELS)
    assert ops(result) == "Transpose Conv MaxPool Mul Add Concat"
    assert "Concat" in log.refusals[0]


def test_an_integer_input_is_folded_behind_its_cast():
    b = Builder()
    x = b.Cast(b.input(1, 6, 6, 3, dtype=np.uint8), to=TensorProto.FLOAT)
    assert ops(rewritten(b.model(conv(b, image(b, x))), FoldRescaling())[0]) == "Cast Transpose Conv"


@pytest.mark.parametrize("data", [SENSORS, None])
def test_features_in_unrelated_units_are_scaled_ahead_of_the_quantizer(data):
    b = Builder()
    x = b.BatchNormalization(b.Flatten(b.input("batch", 3)), [1.0] * 3, [0.0] * 3, CENTERS, SPREADS**2)
    result, log = rewritten(b.model(b.MatMul(x, b.weights(3, 2))), FoldRescaling(), data=data)
    assert ops(result) == "Mul Add Gemm"
    assert "dB of noise" in log.refusals[0]


def test_one_feature_far_from_zero_is_not_folded_either():
    b = Builder()
    proto = b.model(b.MatMul(b.Sub(b.input(1, 1), 1013.0), b.weights(1, 2)))
    assert ops(rewritten(proto, FoldRescaling(), data={"input0": SENSORS["input0"][:, :1]})[0]) == "Sub Gemm"
    assert ops(rewritten(proto, FoldRescaling(max_loss_db=60))[0]) == "Gemm"


def test_inputs_that_are_joined_first_are_each_judged_alone():
    b = Builder()
    joined = b.Concat(b.input(1, 2), b.input(1, 1), axis=1)
    result, _ = rewritten(b.model(b.MatMul(b.Div(b.Sub(joined, CENTERS), SPREADS), b.weights(3, 2))), FoldRescaling())
    assert ops(result) == "Add Mul Add Mul Concat Gemm"


def test_a_channel_that_is_scaled_to_a_constant_has_no_border_value():
    b = Builder()
    x = b.Add(b.Mul(b.input(1, 3, 4, 4), np.float32([1, 0, 1]).reshape(3, 1, 1)), 0.5)
    result, log = rewritten(b.model(conv(b, x, pads=[1] * 4)), FoldRescaling())
    assert ops(result) == "Mul Add Conv"
    assert "no input gives the zeros" in log.refusals[0]


@pytest.mark.parametrize(("limit", "wanted"), [(2, "Mul Add Split Gemm Gemm Add"), (200, "Split Gemm Gemm Add")])
def test_an_input_that_is_cut_up_first_is_judged_as_a_whole(limit, wanted):
    b = Builder()
    pressure, others = b.Split(b.input("batch", 3), [1, 2], axis=1, outputs=2)
    first = b.MatMul(b.Div(b.Sub(pressure, CENTERS[0]), SPREADS[0]), b.weights(1, 2))
    second = b.MatMul(b.Div(b.Sub(others, CENTERS[1:]), SPREADS[1:]), b.weights(2, 2))
    result, _ = rewritten(b.model(b.Add(first, second)), FoldRescaling(max_loss_db=limit), data=SENSORS)
    assert ops(result) == wanted


def test_whole_numbers_of_unrelated_size_are_not_folded_as_the_weights_would_suffer():
    b = Builder()
    data = {"input0": b.random.integers(0, [2, 256, 31], (32, 3)).astype(np.float32)}
    proto = b.model(b.MatMul(b.Div(b.input(1, 3), [1.0, 255.0, 30.0]), b.weights(3, 2)))
    assert ops(rewritten(proto, FoldRescaling(), data=data)[0]) == "Div Gemm"


def test_a_rescaling_that_the_weights_hide_is_taken_out_again():
    b = Builder()
    weights = b.weights(3, 2) / SPREADS[:, None]
    proto = b.model(b.Gemm(b.input("batch", 3), weights, -CENTERS @ weights))
    result, _ = rewritten(proto, FoldRescaling(), data=SENSORS)
    assert ops(result) == "Mul Add Gemm"
    scale, shift = (constant_input(result, node, 1) for node in result.graph.node[:2])
    np.testing.assert_allclose((SENSORS["input0"] * scale + shift).max(0), 1, atol=1e-3)
    assert rewritten(result, FoldRescaling(), data=SENSORS)[1].changes == []


def test_an_input_with_one_range_and_no_rescaling_is_left_alone():
    b = Builder()
    proto = b.model(conv(b, b.Transpose(b.input(1, 6, 6, 3), perm=[0, 3, 1, 2])))
    assert rewritten(proto, FoldRescaling(), data=PIXELS)[1].changes == []
