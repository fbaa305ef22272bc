import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from tests.builder import Builder, random_data
from tests.rewriting import ops, rewritten, run_plainly


def positive(*shape):
    return np.random.default_rng(1).uniform(0.5, 2, shape).astype(np.float32)


OLD_FORMS = {
    "clip": (7, lambda b, x: b.Clip(x, max=0.5)),
    "pad": (7, lambda b, x: b.Pad(x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5)),
    "slice": (9, lambda b, x: b.Slice(x, starts=[1], ends=[3], axes=[2])),
    "top_k": (9, lambda b, x: b.TopK(x, k=2, outputs=2)[0]),
    "dropout": (7, lambda b, x: b.Dropout(x, ratio=0.3, outputs=2)[0]),
    "upsample_7": (7, lambda b, x: b.Upsample(x, scales=[1.0, 1.0, 2.0, 3.0])),
    "upsample_9": (9, lambda b, x: b.Upsample(x, [1.0, 1.0, 2.0, 1.5], mode="linear")),
    "resize_10_up": (10, lambda b, x: b.Resize(x, [1.0, 1.0, 1.7, 2.0])),
    "resize_10_down": (10, lambda b, x: b.Resize(x, [1.0, 1.0, 0.6, 0.7])),
    "resize_11": (11, lambda b, x: b.Resize(x, positive(0), positive(0), [1, 4, 7, 9], mode="linear")),
    "resize_11_tf": (
        11,
        lambda b, x: b.Resize(
            x,
            positive(0),
            [1.0, 1.0, 2.0, 1.5],
            coordinate_transformation_mode="tf_half_pixel_for_nn",
            nearest_mode="floor",
        ),
    ),
    "softmax": (11, lambda b, x: b.Softmax(x)),
    "log_softmax": (9, lambda b, x: b.LogSoftmax(x, axis=2)),
    "squeeze": (11, lambda b, x: b.Squeeze(b.Unsqueeze(x, axes=[-1]), axes=[0])),
    "split_sizes": (11, lambda b, x: b.Split(x, axis=1, split=[1, 3], outputs=2)[1]),
    "split_evenly": (13, lambda b, x: b.Split(x, axis=1, outputs=2)[1]),
    "reduce": (12, lambda b, x: b.ReduceSum(b.ReduceMax(x, axes=[1]), axes=[-1], keepdims=0)),
    "scatter": (9, lambda b, x: b.Scatter(x, np.ones((1, 1, 1, 2), np.int64), positive(1, 1, 1, 2), axis=1)),
    "norm_by_element": (7, lambda b, x: b.BatchNormalization(x, *[positive(4, 5, 6)] * 4, spatial=0)),
    "norm": (7, lambda b, x: b.BatchNormalization(x, *[positive(4)] * 4, spatial=1)),
    "grid_sample": (16, lambda b, x: b.GridSample(x, positive(1, 2, 2, 2) - 1, mode="bilinear")),
    "window_in_padding": (
        17,
        lambda b, x: b.MaxPool(x, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1),
    ),
}


@pytest.mark.parametrize("name", OLD_FORMS)
def test_an_old_form_keeps_its_meaning(name):
    opset, make = OLD_FORMS[name]
    b = Builder(opset=opset)
    proto = b.model(make(b, b.input(1, 4, 5, 6)))
    del proto.graph.value_info[:]
    proto.graph.output[0].ClearField("type")
    assert rewritten(proto)[0].opset_import[0].version == (16 if name == "grid_sample" else 13)


def assert_as_specified(proto):
    """For what onnxruntime cannot run as it is written."""
    feed = random_data(proto, 1)
    result = Model.from_proto(proto).export()
    onnx.checker.check_model(result, full_check=True)
    for wanted, got in zip(ReferenceEvaluator(proto).run(None, feed), run_plainly(result, feed), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


NEW_FORMS = {
    "pool": (22, lambda b, x: b.AveragePool(x, kernel_shape=[2, 2])),
    "rms_norm": (23, lambda b, x: b.RMSNormalization(x, positive(6))),
    "attention": (23, lambda b, x: b.Attention(x, x, x, is_causal=1)),
    "swish": (24, lambda b, x: b.Swish(x, alpha=0.5)),
    "cast": (24, lambda b, x: b.Cast(x, to=onnx.TensorProto.INT32, round_mode="up")),
    "log1p": (29, lambda b, x: b.Log1p(b.Expm1(x))),
    "gemm": (29, lambda b, x: b.Gemm(x, b.weights(3, 6), positive(3), transB=1)),
}


@pytest.mark.parametrize("name", NEW_FORMS)
def test_a_newer_form_keeps_its_meaning(name):
    opset, make = NEW_FORMS[name]
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip("this onnx does not know the opset")
    b = Builder(opset=opset)
    assert_as_specified(b.model(make(b, b.input(1, 4, 5, 6))))


def test_group_normalization_18_has_one_scale_for_each_group():
    b = Builder(opset=18)
    result = b.GroupNormalization(b.input(1, 4, 3), [2.0, 3.0], [0.0, 10.0], num_groups=2, epsilon=0.0)
    proto = b.model(result)
    feed = random_data(proto, 1)
    (got,) = run_plainly(Model.from_proto(proto).export(), feed)
    np.testing.assert_allclose([got.reshape(2, 6).std(1), got.reshape(2, 6).mean(1)], [[2, 3], [0, 10]], atol=1e-4)


def test_a_batch_first_recurrent_layer_is_turned_round():
    b = Builder()
    x = b.input(1, 5, 3)
    weights = (b.weights(1, 6, 3), b.weights(1, 6, 2))
    steps, last = b.GRU(b.Transpose(x, perm=[1, 0, 2]), *weights, hidden_size=2, outputs=2)
    by_hand = b.Transpose(steps, perm=[2, 0, 1, 3]), b.Transpose(last, perm=[1, 0, 2])
    proto = b.model(*by_hand, *b.GRU(x, *weights, hidden_size=2, layout=1, outputs=2))
    results = run_plainly(Model.from_proto(proto).export(), random_data(proto, 1))
    for wanted, got in zip(results[:2], results[2:], strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_weights_that_are_listed_as_inputs_are_constants():
    b = Builder(opset=8)
    proto = b.model(b.MatMul(b.input(1, 4), b.weights(4, 3)))
    proto.ir_version = 3
    proto.graph.input.append(onnx.helper.make_tensor_value_info("constant0", onnx.TensorProto.FLOAT, [4, 3]))
    result, _ = rewritten(proto)
    assert (len(result.graph.input), result.ir_version, ops(result)) == (1, 7, "MatMul")


@pytest.mark.parametrize(("opset", "message"), [(6, "oldest supported is 7"), (999, "pip install -U onnx")])
def test_an_opset_out_of_reach_is_refused(opset, message):
    b = Builder()
    proto = b.model(b.Add(b.input(1, 2), 1.0))
    proto.opset_import[0].version = opset
    with pytest.raises(QonnxError, match=message):
        Model.from_proto(proto)
