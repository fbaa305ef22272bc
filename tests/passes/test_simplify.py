import numpy as np
import onnx
import pytest

from qonnx_tools.lower import lower
from qonnx_tools.passes.fold_rescaling import FoldRescaling
from qonnx_tools.passes.fuse_batchnorm import FuseBatchnorm
from qonnx_tools.passes.simplify import Simplify
from tests.builder import Builder, random_data
from tests.quantized import quantized, simulated
from tests.rewriting import attributes, constant_input, ops, rewritten

TO_FIRST = {"perm": [0, 3, 1, 2]}
TO_LAST = {"perm": [0, 2, 3, 1]}


def conv(b, x, **settings):
    return b.Conv(x, b.weights(3, 3, 3, 3), **({"pads": [1] * 4} | settings))


def conv_last(b, x):
    return b.Transpose(conv(b, b.Transpose(x, **TO_FIRST)), **TO_LAST)


def keras_conv1d(b, x):
    image = b.Transpose(b.Unsqueeze(b.Pad(x, [0, 2, 0, 0, 0, 0]), [1]), **TO_FIRST)
    return b.Relu(b.Add(b.Squeeze(b.Transpose(b.Conv(image, b.weights(3, 3, 1, 3)), **TO_LAST), [1]), b.weights(3)))


def residual_1d(b, x):
    first = keras_conv1d(b, b.ReduceMax(x, [1], keepdims=0))
    return keras_conv1d(b, b.Add(first, keras_conv1d(b, first)))


def residual(b, x):
    return conv_last(b, b.Tanh(b.Add(x, conv_last(b, x))))


CASES = {
    "no-ops": (lambda b, x: b.Identity(b.Dropout(b.Mul(b.Tanh(b.Reshape(x, [-1, 3, 3, 3])), 1.0))), "Tanh"),
    "bias": (lambda b, x: b.Add(conv(b, x), b.weights(3, 1, 1)), "Conv"),
    "addend along the width": (lambda b, x: b.Add(conv(b, x), b.weights(3)), "Conv Add"),
    "dense on a sequence": (
        lambda b, x: b.Relu(b.Add(b.weights(5), b.MatMul(x, b.weights(3, 5)))),
        "Reshape Gemm Relu Reshape",
    ),
    "cap": (lambda b, x: b.Max(b.Min(b.Relu(conv(b, x)), 6.0), 0.0), "Conv Clip"),
    "clamp behind a pool": (
        lambda b, x: b.Relu(b.Flatten(b.MaxPool(conv(b, x), kernel_shape=[2, 2]))),
        "Conv Relu MaxPool Flatten",
    ),
    "clamp behind an average": (lambda b, x: b.Relu(b.GlobalAveragePool(conv(b, x))), "Conv GlobalAveragePool Relu"),
    "clamp behind a concat": (
        lambda b, x: b.Relu(b.Concat(conv(b, x), conv(b, x), axis=1)),
        "Conv Relu Conv Relu Concat",
    ),
    "residual": (residual, "Transpose Conv Add Tanh Conv Transpose"),
    "wrapped 1D layers": (
        residual_1d,
        "ReduceMax Transpose Reshape Conv Relu Conv Relu Add Conv Relu Transpose Squeeze",
    ),
    "zero pad": (lambda b, x: conv(b, b.Pad(x, [1, 0], None, [-1])), "Conv"),
    "other pad": (lambda b, x: conv(b, b.Pad(x, [1, 0], -1.5, [-1])), "Pad Conv"),
    "reflecting pad": (lambda b, x: conv(b, b.Pad(x, [1, 0], None, [-1], mode="reflect")), "Pad Conv"),
    "pad before a max pool": (lambda b, x: b.MaxPool(b.Pad(x, [1, 0], None, [-1]), kernel_shape=[2, 2]), "Pad MaxPool"),
    "duplicates": (lambda b, x: b.Add(b.Tanh(b.Mul(x, 2.0)), b.Tanh(b.Mul(x, 2.0))), "Mul Tanh Add"),
    "near duplicates": (lambda b, x: b.Add(b.Elu(x, alpha=1.0), b.Elu(x, alpha=2.0)), "Elu Elu Add"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_gets_its_canonical_form(name):
    make, wanted = CASES[name]
    b = Builder()
    result, _ = rewritten(b.model(make(b, b.input("batch", 3, 3, 3))), Simplify())
    assert ops(result) == wanted


CROSSED_CLIPS = {
    "after a relu": (lambda b, x: b.Clip(b.Relu(x), 2.0, -1.0), -1),
    "before a relu": (lambda b, x: b.Relu(b.Clip(x, 2.0, -1.0)), 0),
    "after a clip": (lambda b, x: b.Clip(b.Clip(x, -3.0, 3.0), 2.0, 1.0), 1),
    "before a clip": (lambda b, x: b.Clip(b.Clip(x, 2.0, 1.0), -3.0, 3.0), 1),
    "twice": (lambda b, x: b.Clip(b.Clip(x, 2.0, 1.0), 0.5, 0.25), 0.25),
}


@pytest.mark.parametrize("name", CROSSED_CLIPS)
def test_a_clip_whose_min_is_above_its_max_merges_as_the_constant_max(name):
    make, wanted = CROSSED_CLIPS[name]
    b = Builder()
    result, _ = rewritten(b.model(make(b, b.input("batch", 16))), Simplify())
    (node,) = result.graph.node
    assert node.op_type == "Clip"
    assert constant_input(result, node, 1) == constant_input(result, node, 2) == wanted


@pytest.mark.parametrize("passes", [["calibrate", "insert_qdq"], "int8"])
@pytest.mark.parametrize("name", CROSSED_CLIPS)
def test_such_a_clip_behind_a_layer_gives_that_constant_in_integers(name, passes):
    make, wanted = CROSSED_CLIPS[name]
    b = Builder()
    model = b.model(make(b, conv(b, b.input(1, 3, 3, 3))))
    data = random_data(model)
    (got,) = simulated(lower(quantized(model, data, passes)), data)
    np.testing.assert_allclose(got, wanted, atol=0.01)


def test_gemm_has_its_factors_in_its_weights_and_a_bias_for_each_output():
    b = Builder()
    result, log = rewritten(
        b.model(b.Gemm(b.input(1, 4), b.weights(4, 3), [2.0], alpha=0.5, beta=3.0, name="layer")), Simplify()
    )
    (node,) = result.graph.node
    assert (node.name, attributes(node), constant_input(result, node, 2).tolist()) == (
        "layer",
        {"transB": 1},
        [6, 6, 6],
    )
    assert log.changes[0].startswith('Gemm "layer": written with transB=1')


@pytest.mark.parametrize(
    ("mode", "pads"), [("SAME_UPPER", [0, 1, 1, 1]), ("SAME_LOWER", [1, 1, 0, 1]), ("VALID", [0] * 4)]
)
def test_automatic_padding_is_written_out(mode, pads):
    b = Builder()
    result, _ = rewritten(
        b.model(b.Conv(b.input(1, 1, 6, 7), b.weights(2, 1, 3, 3), strides=[2, 2], auto_pad=mode)), Simplify()
    )
    assert attributes(result.graph.node[0]) == {"pads": pads, "strides": [2, 2]}


@pytest.mark.parametrize("sizes", [[8, 9], [7, 8], [9, 10]])
def test_the_output_shape_of_a_transposed_convolution_keeps_its_meaning(sizes):
    b = Builder()
    rewritten(
        b.model(b.ConvTranspose(b.input(1, 1, 4, 4), b.weights(1, 2, 3, 3), strides=[2, 2], output_shape=sizes)),
        Simplify(),
    )


@pytest.mark.parametrize("step", [Simplify(), FuseBatchnorm(), FoldRescaling()])
def test_a_quantized_model_keeps_its_integers_and_encodings(step):
    b = Builder()
    weights = b.DequantizeLinear(b.random.integers(-99, 99, (3, 3, 1, 1), np.int8), [0.1, 0.2, 0.3], axis=0)
    x = b.qdq(b.Transpose(b.qdq(b.Mul(b.input("batch", 4, 4, 3), 2.0), 0.05), **TO_FIRST), 0.07)
    original = b.model(b.qdq(b.Relu(b.qdq(b.Mul(b.Conv(x, weights), 0.5), 0.3, 5)), 0.2, -128))
    result, _ = rewritten(original, step)
    assert sorted(ops(result).split()) == sorted(ops(original).split())
    assert {tensor.SerializeToString() for tensor in result.graph.initializer} == {
        tensor.SerializeToString() for tensor in original.graph.initializer
    }


def test_weights_from_quantization_aware_training_become_integers():
    b = Builder()
    result, _ = rewritten(b.model(b.MatMul(b.qdq(b.input(1, 4), 0.1), b.qdq(b.weights(4, 2), 0.01))), Simplify())
    (stored,) = (tensor for tensor in result.graph.initializer if tensor.dims)
    assert stored.data_type == onnx.TensorProto.INT8


@pytest.mark.parametrize(
    ("equation", "weights", "product"),
    [
        ("btc,chd->bthd", (4, 2, 5), "Gemm"),
        ("btc,tcd->bd", (3, 4, 5), "Gemm"),
        ("...c,dc", (5, 4), "Gemm"),
        ("btc,tcd->btd", (3, 4, 5), "MatMul"),
        ("btc,bsc->bts", None, "MatMul"),
        ("btc,bsc->b", None, "Einsum"),
    ],
)
def test_einsum_becomes_a_matrix_product_where_it_is_one(equation, weights, product):
    b = Builder()
    x = b.input("batch", 3, 4)
    result, _ = rewritten(b.model(b.Einsum(x, b.weights(*weights) if weights else x, equation=equation)), Simplify())
    assert [op for op in ops(result).split() if op not in ("Reshape", "Transpose")] == [product]


@pytest.mark.parametrize("shape", [(5, 3), (3,)])
def test_weights_on_the_left_become_a_gemm_too(shape):
    b = Builder()
    assert "Gemm" in ops(rewritten(b.model(b.MatMul(b.weights(*shape), b.input("batch", 3, 4))), Simplify())[0])
