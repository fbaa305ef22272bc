import numpy as np
import pytest

from qonnx_tools.passes.fuse_batchnorm import FuseBatchnorm
from tests.builder import Builder
from tests.rewriting import ops, rewritten


def norm(b, x, channels=4, signs=(1, -1)):
    gamma = b.random.uniform(0.5, 2, channels).astype(np.float32) * np.resize(np.float32(signs), channels)
    return b.BatchNormalization(
        x, gamma, b.weights(channels), b.weights(channels), np.abs(gamma), epsilon=0.1, name="norm"
    )


def conv(b, x, **settings):
    return b.Conv(x, b.weights(4, 4, 2, 2), **settings)


def written_out(b, x):
    return b.Sub(b.weights(4), b.Div(b.Mul(b.weights(4), b.Sub(x, b.weights(4))), 3.0))


def pool(b, x, op="MaxPool", **settings):
    return b.node(op, x, kernel_shape=[2, 2], **settings)


FOLDED = {
    "conv": (lambda b, x: norm(b, conv(b, x)), "Conv"),
    "depthwise with a multiplier": (lambda b, x: norm(b, b.Conv(x, b.weights(8, 1, 2, 2), group=4), 8), "Conv"),
    "grouped transposed conv": (
        lambda b, x: norm(b, b.ConvTranspose(x, b.weights(4, 3, 2, 2), group=2), 6),
        "ConvTranspose",
    ),
    "dense": (lambda b, x: norm(b, b.MatMul(b.Flatten(x), b.weights(64, 4))), "Flatten Gemm"),
    "chain behind a transpose": (
        lambda b, x: written_out(b, b.Transpose(conv(b, x), perm=[0, 2, 3, 1])),
        "Conv Transpose",
    ),
    "behind a reshape": (lambda b, x: norm(b, b.Reshape(conv(b, x), [-1, 4, 9])), "Conv Reshape"),
    "behind a max pool": (lambda b, x: norm(b, pool(b, conv(b, x)), signs=[1]), "Conv MaxPool"),
    "forward into a conv": (lambda b, x: conv(b, norm(b, b.Tanh(x))), "Tanh Conv"),
    "forward into a dense layer": (
        lambda b, x: b.MatMul(b.Flatten(norm(b, b.Tanh(x))), b.weights(64, 2)),
        "Tanh Flatten Gemm",
    ),
    "scale forward into a padded conv": (
        lambda b, x: conv(b, b.Mul(b.Tanh(x), b.weights(4, 1, 1)), pads=[1] * 4),
        "Tanh Conv",
    ),
    "merged where nothing takes it": (lambda b, x: written_out(b, b.Tanh(x)), "Tanh Mul Add"),
}


@pytest.mark.parametrize("name", FOLDED)
def test_a_scale_and_shift_go_into_a_layer(name):
    make, wanted = FOLDED[name]
    b = Builder()
    assert ops(rewritten(b.model(make(b, b.input("batch", 4, 4, 4))), FuseBatchnorm())[0]) == wanted


def added_to_its_norm(b, x):
    y = conv(b, x)
    return b.Add(y, norm(b, y))


KEPT = {
    "into or past Relu": lambda b, x: norm(b, b.Relu(conv(b, x))),
    "into or past MaxPool": lambda b, x: norm(b, pool(b, conv(b, x))),
    "into or past AveragePool": lambda b, x: norm(
        b, pool(b, conv(b, x), "AveragePool", pads=[1] * 4, count_include_pad=1)
    ),
    "also needed as it is": added_to_its_norm,
    "another axis": lambda b, x: norm(b, b.Transpose(conv(b, x, pads=[1, 1, 0, 0]), perm=[0, 3, 2, 1])),
    "zeros that pad": lambda b, x: conv(b, norm(b, b.Tanh(x)), auto_pad="SAME_UPPER"),
    "a bias of its own": lambda b, x: b.ConvTranspose(norm(b, b.Tanh(x)), b.weights(4, 3, 2, 2)),
    "for fold_rescaling": lambda b, x: conv(b, norm(b, x)),
}


@pytest.mark.parametrize("reason", KEPT)
def test_a_fold_that_would_not_be_exact_is_left_with_its_reason(reason):
    b = Builder()
    result, log = rewritten(b.model(KEPT[reason](b, b.input("batch", 4, 4, 4))), FuseBatchnorm())
    assert "BatchNormalization" in ops(result)
    assert any(line.startswith('BatchNormalization "norm"') and reason in line for line in log.refusals)


def test_shared_weights_are_copied_before_they_change():
    b = Builder()
    x = b.input(1, 4, 3, 3)
    weights = b.constant(b.weights(4, 4, 1, 1))
    result, _ = rewritten(b.model(b.Conv(b.Tanh(norm(b, b.Conv(x, weights))), weights)), FuseBatchnorm())
    assert ops(result) == "Conv Tanh Conv"


def test_a_layer_whose_result_is_an_output_is_left_alone():
    b = Builder()
    result = conv(b, b.input(1, 4, 3, 3))
    assert ops(rewritten(b.model(result, norm(b, result)), FuseBatchnorm())[0]) == "Conv BatchNormalization"
