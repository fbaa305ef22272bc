"""Transposed convolutions: a scale for each output channel, GPTQ and bias correction."""

import numpy as np
import onnx
import pytest

from qonnx_tools.calibrate.network import Network
from qonnx_tools.graph import Model
from qonnx_tools.lower import lower
from qonnx_tools.quantizer.patches import mean_patch
from qonnx_tools.quantizer.reading import quantized_layers
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.quantized import run, simulated
from tests.quantizer.support import level

KINDS = {
    "depthwise": ((4, 5, 5), 4, 1, (3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
    "multiplier": ((3, 4, 5), 3, 2, (2, 2), {"strides": [2, 2]}),
    "one output a group": ((6, 4, 4), 2, 1, (3, 2), {"dilations": [2, 1], "pads": [3, 0, 1, 1]}),
    "grouped": ((6, 1, 9), 2, 4, (1, 5), {"strides": [1, 2], "pads": [0, 2, 0, 2]}),
    "1D depthwise": ((4, 9), 4, 1, (4,), {"strides": [3]}),
    "1D grouped": ((6, 9), 3, 3, (3,), {"strides": [2], "pads": [4, 0]}),
    "output shape": ((4, 6), 2, 2, (4,), {"strides": [2], "output_shape": [11]}),
    "ungrouped": ((3, 4, 4), 1, 4, (3, 3), {"strides": [2, 1]}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def transposed(kind, imbalance=1.0):
    """`imbalance` is the ratio between the weights of the first group and those of the last."""
    shape, groups, outputs, kernel, attributes = KINDS[kind]
    b = Builder()
    gains = np.geomspace(1, imbalance, groups, dtype=np.float32)
    weights = (b.weights(shape[0], outputs, *kernel).T * np.repeat(gains, shape[0] // groups)).T
    bias = b.weights(groups * outputs) * np.repeat(gains, outputs) / 8
    return b.model(b.ConvTranspose(b.input(1, *shape, name="x"), weights, bias, group=groups, **attributes))


@each_kind
@pytest.mark.parametrize("recipe", ["int16", ["calibrate", {"insert_qdq": {"activation_bits": 16}}]], ids=["gptq", ""])
def test_a_group_with_small_weights_is_as_exact_as_the_others(kind, recipe):
    model = transposed(kind, imbalance=20)
    data = random_data(model, 32)
    result, _ = run(model, data, recipe)
    onnx.checker.check_model(result, full_check=True)
    (wanted,) = run_onnx(model, data)
    for got in (run_onnx(result, data)[0], simulated(lower(result), data)[0].reshape(wanted.shape)):
        assert min(sqnr(wanted[:, :, channel], got[:, :, channel]) for channel in range(wanted.shape[2])) > 38


@each_kind
def test_the_mean_patch_gives_the_mean_output(kind):
    model = transposed(kind)
    data = {"x": random_data(model)["x"] + 1}
    (layer,) = Network(Model.from_proto(model)).linear_layers
    weights = layer.weights
    patch = mean_patch(weights, data["x"][:, None]).reshape(weights.groups, -1, 1)
    got = (weights.rows.reshape(weights.groups, -1, patch.shape[1]) @ patch).ravel() + weights.bias
    wanted = np.moveaxis(run_onnx(model, data)[0], 2, 0).reshape(len(got), -1).mean(1)
    assert np.allclose(got, wanted, atol=1e-5)


def test_fitting_removes_the_mean_error_of_coarse_weights():
    b = Builder()
    model = b.model(b.ConvTranspose(b.input(1, 16, 8, name="x"), b.weights(16, 4, 3), b.weights(8), group=2))
    data = {"x": random_data(model, 128)["x"] + 8}
    coarse = {"insert_qdq": {"weight_bits": 4, "activation_bits": 16}}
    nearest, _ = run(model, data, ["calibrate", coarse])
    fitted, _ = run(model, data, ["calibrate", "round_weights", coarse])
    assert level(model, fitted, data) > level(model, nearest, data) + 6


@pytest.mark.parametrize("kind", ["depthwise", "grouped"])
def test_the_check_reads_each_channels_weights_back(kind):
    model = transposed(kind, imbalance=20)
    result, _ = run(model, random_data(model), ["calibrate", "insert_qdq"])
    (layer,) = quantized_layers(Network(Model.from_proto(result)))
    assert (np.abs(layer.weights).max(1) > 115).all()
