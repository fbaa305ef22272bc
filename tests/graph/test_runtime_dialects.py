"""What onnxruntime's optimizer and quantizers write, against onnxruntime on the same file."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from qonnx_tools import compile, quantize
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from tests.builder import Builder, random_data, run_onnx, sqnr

RUNTIME = {"domain": "com.microsoft"}
FLOAT = {"to": onnx.TensorProto.FLOAT}


def standard(model):
    proto = Model.from_proto(model).to_proto()
    assert not any(node.domain or "Integer" in node.op_type for node in proto.graph.node)
    return proto


def in_c(model, data, calibration=None, **options):
    return next(iter(compile(quantize(model, calibration, **options)).predict(data).values())).ravel()


def conv(activation, *parameters, has_sum=False):
    attributes = {"activation": activation, "activation_params": list(parameters) or None, "pads": [1] * 4}
    return lambda b, x: b.FusedConv(x, b.weights(3, 3, 3, 3), b.weights(3), *[x] * has_sum, **attributes, **RUNTIME)


def as_rows(b, x):
    return b.Reshape(x, [1, 12, 4])


def skip_normalization(b, x):
    rows = as_rows(b, x)
    results = b.SkipLayerNormalization(rows, b.Abs(rows), *b.weights(3, 4), outputs=4, epsilon=0.1, **RUNTIME)
    return b.Sub(results[0], results[3])


FUSED = {
    "relu": conv("Relu"),
    "sum": conv("Relu", has_sum=True),
    "clip": conv("Clip", -0.5, 1.0),
    "leaky": conv("LeakyRelu", 0.3),
    "hard_sigmoid": conv("HardSigmoid", 0.3, 0.4),
    "tanh": conv("Tanh"),
    "gemm": lambda b, x: b.FusedGemm(
        b.Flatten(x), b.weights(5, 48), b.weights(5), transB=1, activation="LeakyRelu", activation_alpha=0.3, **RUNTIME
    ),
    "product": lambda b, x: b.FusedMatMul(b.Gelu(x, **RUNTIME), x, transB=1, alpha=0.3, **RUNTIME),
    "product_of_batches": lambda b, x: b.FusedMatMul(x, b.Abs(x), transBatchA=1, transBatchB=1, transA=1, **RUNTIME),
    "bias_gelu": lambda b, x: b.BiasGelu(x, b.weights(4), **RUNTIME),
    "fast_gelu": lambda b, x: b.FastGelu(x, b.weights(4), **RUNTIME),
    "quick_gelu": lambda b, x: b.QuickGelu(x, **RUNTIME),
    "skip_normalization": skip_normalization,
    "skip_rms": lambda b, x: b.SkipSimplifiedLayerNormalization(
        as_rows(b, x), as_rows(b, b.Abs(x)), *b.weights(2, 4), **RUNTIME
    ),
    "rms": lambda b, x: b.SimplifiedLayerNormalization(x, b.weights(4, 4), axis=2),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_node_is_taken_apart(name):
    b = Builder(opset=13)
    model = b.model(FUSED[name](b, b.input(1, 3, 4, 4)))
    data = random_data(model, count=4)
    np.testing.assert_allclose(run_onnx(standard(model), data), run_onnx(model, data), atol=1e-5)


def network():
    b = Builder(opset=17)
    ids = b.input(1, 6, dtype=np.int64)
    rows = b.Gather(3 * b.weights(10, 8), ids)
    image = b.Relu(b.Conv(b.Reshape(rows, [1, 6, 2, 4]), b.weights(6, 6, 3, 3), b.weights(6), pads=[1] * 4))
    steps = b.Reshape(image, [6, 1, 8])
    last = b.LSTM(steps, 4 * b.weights(1, 16, 8), 4 * b.weights(1, 16, 4), hidden_size=4, outputs=2)[1]
    model = b.model(b.Add(b.MatMul(b.Flatten(last), b.weights(4, 5)), 0.1 * b.weights(5)))
    return model, {ids: b.random.integers(0, 10, (64, 6))}


def optimized(path, level):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    ort.InferenceSession(path, options)
    return path.with_name("optimized.onnx")


@pytest.mark.parametrize(("per_channel", "is_optimized"), [(False, False), (True, False), (True, True)])
def test_a_dynamically_quantized_model_is_calibrated_with_its_weights(tmp_path, per_channel, is_optimized):
    model, data = network()
    path = tmp_path / "dynamic.onnx"
    quantize_dynamic(model, path, per_channel=per_channel, weight_type=QuantType.QUInt8)
    if is_optimized:
        path = optimized(path, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
    dynamic = onnx.load(path)
    assert {"ConvInteger", "DynamicQuantizeLSTM"} <= {node.op_type for node in dynamic.graph.node}
    assert not Model.from_proto(dynamic).is_quantized
    wanted = run_onnx(dynamic, data)[0].ravel()
    assert sqnr(wanted, in_c(path, data, passes="float")) > 35
    assert sqnr(wanted, in_c(path, data, data)) > 25


def test_a_layout_for_one_processor_is_refused_with_the_level_to_save_at():
    b = Builder()
    model = b.model(b.ReorderInput(b.input(1, 16, 2, 2), name="first", domain="com.microsoft.nchwc"))
    with pytest.raises(QonnxError, match=r'"first" is laid out .* ORT_ENABLE_EXTENDED'):
        quantize(model, passes="float")


def codes(b, *shape, dtype=np.int8):
    return b.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def scales(b, *shape):
    return b.random.uniform(1e-4, 2e-4, shape).astype(np.float32)


def product(b, x):
    return b.MatMulInteger(x, codes(b, 4, 5), np.uint8(120), np.int8([0, 3, -2, 0, 1]))


def convolution(b, x):
    return b.ConvInteger(x, codes(b, 2, 3, 3, 3, dtype=np.uint8), np.uint8(120), np.uint8(130), pads=[1] * 4)


STATIC = {
    "scaled": lambda b, x: b.Add(b.Mul(b.Cast(product(b, x), **FLOAT), scales(b, 5)), b.weights(5)),
    "scaled_twice": lambda b, x: b.Mul(b.Mul(0.5, b.Cast(convolution(b, x), **FLOAT)), scales(b, 2, 1, 1)),
    "scaled_by_row": lambda b, x: b.Mul(b.Cast(product(b, x), **FLOAT), -scales(b, 4, 1)),
    "integer_bias": lambda b, x: b.Mul(b.Cast(b.Add(product(b, x), np.int32([900] * 5)), **FLOAT), 1e-4),
    "dequantized": lambda b, x: b.DequantizeLinear(convolution(b, x), scales(b, 2), axis=1),
    "requantized": lambda b, x: b.qdq(b.Relu(b.Mul(b.Cast(convolution(b, x), **FLOAT), 1e-4)), 0.03, -128),
    "two_activations": lambda b, x: b.Mul(b.Cast(b.MatMulInteger(x, x, *[np.uint8(120)] * 2), **FLOAT), 1e-4),
    "fused": lambda b, x: b.MatMulIntegerToFloat(
        x, codes(b, 4, 5), 0.5, scales(b, 5), np.uint8(120), np.zeros(5, np.int8), b.weights(5), **RUNTIME
    ),
    "sums_of_product": product,
    "sums_of_convolution": convolution,
    "sums_with_bias": lambda b, x: b.Add(product(b, x), np.int32([900] * 5)),
}


@pytest.mark.parametrize("takes_codes", [False, True])
@pytest.mark.parametrize("name", STATIC)
def test_integer_products_with_static_scales_become_c(name, takes_codes):
    b = Builder(opset=13)
    x = b.input(1, 3, 4, 4, dtype=np.uint8 if takes_codes else np.float32)
    model = b.model(STATIC[name](b, x if takes_codes else b.QuantizeLinear(x, 0.02, np.uint8(120))))
    data = random_data(model, count=4)
    (wanted,) = run_onnx(model, data)
    assert sqnr(wanted, run_onnx(standard(model), data)[0]) > 60
    if name.startswith("sums"):
        np.testing.assert_array_equal(in_c(model, data), wanted.ravel())
    else:
        assert sqnr(wanted.ravel(), in_c(model, data)) > 55


@pytest.mark.parametrize("zero_point", ["constant", "input", "rows"])
def test_the_bare_sums_of_two_activations_are_exact_in_float(zero_point):
    b = Builder(opset=13)
    left = b.random.integers(0, 256, (3, 64), np.uint8)
    right = b.random.integers(0, 256, (64, 2), np.uint8)
    zeros = np.uint8([7, 120, 200] if zero_point == "rows" else [7])
    feed = {b.input(3, 64, dtype=np.uint8): left[None], b.input(64, 2, dtype=np.uint8): right[None]}
    if zero_point == "input":
        feed[b.input(1, dtype=np.uint8)] = zeros[None]
    model = b.model(b.MatMulInteger(*feed, *[zeros] * (zero_point != "input")))
    got = in_c(model, feed, passes="float", inputs={name: array.shape[1:] for name, array in feed.items()})
    np.testing.assert_array_equal(got, ((left.astype(int) - zeros[:, None]) @ right).ravel())
