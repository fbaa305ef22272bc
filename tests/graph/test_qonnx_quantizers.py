"""QONNX's nodes, against their definitions in numpy."""

import numpy as np
import pytest

from qonnx_tools import compile, quantize
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from tests.builder import Builder, run_onnx, sqnr

DOMAIN = {"domain": "qonnx.custom_op.general"}
ROUNDINGS = {
    "ROUND": np.rint,
    "half_even": np.rint,
    "floor": np.floor,
    "CEIL": np.ceil,
    "UP": lambda x: np.where(x > 0, np.ceil(x), np.floor(x)),
    "DOWN": np.trunc,
    "HALF_UP": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "HALF_DOWN": lambda x: np.where(np.abs(x) % 1 == 0.5, np.trunc(x), np.rint(x)),
}


def floats(*values):
    return [np.asarray(value, np.float32) for value in values]


def defined(x, scale, zero_point, bits, signed=1, narrow=0, rounding_mode="ROUND"):
    scale, zero_point = floats(scale, zero_point)
    codes = range(-(2**bits // 2) + narrow, 2**bits // 2) if signed else range(2**bits - narrow)
    return (ROUNDINGS[rounding_mode](np.clip(x / scale + zero_point, codes[0], codes[-1])) - zero_point) * scale


def quant(b, x, scale, zero_point, bits, **attributes):
    return b.Quant(x, *floats(scale, zero_point, bits), **attributes, **DOMAIN)


def loaded(model, x):
    return run_onnx(Model.from_proto(model).to_proto(), {"input0": x})[0][:, 0]


def in_c(model, x, data=None):
    (got,) = compile(quantize(model, data)).predict({"input0": x}).values()
    return got.reshape(len(x), -1)


CASES = [
    *((0.25, 0, 5, {"rounding_mode": mode}) for mode in ROUNDINGS),
    (0.1, 0, 8, {}),
    (0.25, 0, 3, {"narrow": 1}),
    (0.25, 2, 4, {"signed": 0, "narrow": 1}),
    (0.25, 0, 1, {"signed": 0}),
    (0.002, -4, 12, {}),
    ([[0.004], [0.002], [0.01]], 0, 10, {}),
    (0.001, 0, 32, {}),
    (0.25, 0.3, 4, {}),
    ([[0.5], [0.25], [0.1]], [[0], [2], [-2]], 4, {}),
    ([0.5, 0.25, 0.1, 0.3], 0, 4, {"rounding_mode": "floor"}),
    (np.arange(1, 13).reshape(3, 4) / 16, 0, 6, {}),
]


@pytest.mark.parametrize(("scale", "zero_point", "bits", "attributes"), CASES)
def test_quant_rounds_activations_and_weights_as_defined(scale, zero_point, bits, attributes):
    x = (np.random.default_rng(0).integers(-40, 40, (16, 3, 4)) / 8).astype(np.float32)
    x[8:] += 0.03
    b = Builder(opset=11)
    rounded = [quant(b, each, scale, zero_point, bits, **attributes) for each in (b.input(1, 3, 4), x[0])]
    model = b.model(b.Concat(rounded[0], b.Unsqueeze(rounded[1], axes=[0]), axis=1))
    wanted = defined(x, scale, zero_point, bits, **attributes)
    wanted = np.concatenate([wanted, np.broadcast_to(wanted[0], x.shape)], axis=1)
    np.testing.assert_allclose(loaded(model, x), wanted, atol=1e-5)


@pytest.mark.parametrize(("scale", "zero_point", "bits", "attributes"), CASES)
def test_quant_after_a_layer_becomes_c(scale, zero_point, bits, attributes):
    b = Builder()
    x = b.random.normal(size=(64, 3, 8)).astype(np.float32)
    weights = b.weights(4, 8).T
    product = b.MatMul(quant(b, b.input(1, 3, 8), 0.031, 0, 8), quant(b, weights, 0.0113, 0, 8))
    model = b.model(quant(b, product, scale, zero_point, bits, **attributes))
    wanted = defined(defined(x, 0.031, 0, 8) @ defined(weights, 0.0113, 0, 8), scale, zero_point, bits, **attributes)
    assert np.mean(np.abs(in_c(model, x) - wanted.reshape(64, -1)) > 2e-3) < 0.02


@pytest.mark.parametrize(
    ("domain", "op"), [("onnx.brevitas", "Quant"), ("finn.custom_op.general", "Quant"), (DOMAIN["domain"], "IntQuant")]
)
def test_a_network_of_few_bits_gives_its_own_codes_in_c(domain, op):
    b = Builder(opset=9)

    def node(x, scale, bits, **attributes):
        return b.node(op, x, *floats(scale, 0, bits), domain=domain, **attributes)

    x = b.random.normal(size=(64, 8, 1, 1)).astype(np.float32)
    weights = b.weights(16, 8, 1, 1)
    scales = np.abs(weights).max(axis=(1, 2, 3), keepdims=True)
    bias = b.weights(16)
    sums = b.Conv(node(b.input(1, 8, 1, 1), 0.4, 4), node(weights, scales, 2, narrow=1), bias)
    model = b.model(node(b.Relu(sums), 0.3, 3, signed=0))
    rounded = defined(weights[..., 0, 0], scales[..., 0, 0], 0, 2, narrow=1)
    wanted = defined(defined(x[..., 0, 0], 0.4, 0, 4) @ rounded.T + bias, 0.3, 0, 3, signed=0)
    assert np.mean(np.abs(in_c(model, x) - wanted) > 1e-4) < 0.005


@pytest.mark.parametrize("as_quant", [False, True])
def test_a_binary_network_becomes_c(as_quant):
    b = Builder()

    def bipolar(x, scale):
        return quant(b, x, scale, 0, 1) if as_quant else b.BipolarQuant(x, np.float32(scale), **DOMAIN)

    x = b.random.integers(-3, 3, (16, 8)).astype(np.float32)
    weights = b.weights(8, 4)
    model = b.model(b.MatMul(bipolar(b.input(1, 8), 2), bipolar(weights, 0.1)))
    np.testing.assert_allclose(in_c(model, x), np.where(x < 0, -2, 2) @ np.where(weights < 0, -0.1, 0.1), atol=1e-3)


@pytest.mark.parametrize("mode", ["ROUND", "floor", "CEIL"])
@pytest.mark.parametrize("version", [1, 2])
def test_trunc_drops_low_bits(version, mode):
    x = (np.arange(-128, 128).reshape(4, 64) / 8 + 0.01).astype(np.float32)
    b = Builder()
    parameters = floats(1 / 8, 0, 8, 4) if version == 1 else floats(1 / 8, 0, 8, 1, 4)
    model = b.model(b.Trunc(b.input(1, 64), *parameters, rounding_mode=mode, **DOMAIN))
    codes = np.rint(x * 8)
    wanted = ROUNDINGS[mode](codes / 16) / 8 if version == 1 else ROUNDINGS[mode](codes / 8).clip(-8, 7)
    np.testing.assert_array_equal(loaded(model, x), wanted)
    np.testing.assert_array_equal(in_c(model, x), wanted)


def test_a_model_that_rounds_only_its_weights_is_calibrated():
    b = Builder()
    x = b.random.normal(size=(64, 8)).astype(np.float32)
    weights = b.weights(8, 4)
    model = b.model(b.MatMul(b.input(1, 8), quant(b, weights, 0.3, 0, 3)))
    assert not Model.from_proto(model).is_quantized
    assert sqnr(x @ defined(weights, 0.3, 0, 3), in_c(model, x, x)) > 35


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b, x: b.Quant(x, b.ReduceMax(x), 0.0, 8.0, name="q", **DOMAIN), "computed from the data"),
        (lambda b, x: quant(b, x, 0, 0, 8, name="q"), "not a positive number"),
        (lambda b, x: quant(b, x, 1, 0, 2.5, name="q"), "bit width"),
        (lambda b, x: quant(b, x, 1, np.inf, 8, name="q"), "zero point"),
        (lambda b, x: quant(b, x, [1, 2, 3], 0, 8, name="q"), "do not fit"),
        (lambda b, x: quant(b, x, [1, 2, 3, 4], [0, 1], 8, name="q"), "do not fit"),
        (lambda b, x: quant(b, x, 1, 0, 8, name="q", rounding_mode="STOCHASTIC"), "rounding mode"),
        (lambda b, x: b.Quant(x, 1.0, name="q", **DOMAIN), "has 2 inputs"),
    ],
)
def test_a_quant_that_has_no_fixed_grid_is_refused_by_name(make, message):
    b = Builder()
    with pytest.raises(QonnxError, match=f'Quant "q".*{message}'):
        Model.from_proto(b.model(make(b, b.input(1, 4))))


@pytest.mark.parametrize(("op", "way_out"), [("FloatQuant", "integer quantizers"), ("MultiThreshold", "before FINN")])
def test_other_quantizers_of_qonnx_are_refused_with_a_way_out(op, way_out):
    b = Builder()
    with pytest.raises(QonnxError, match=f'{op} "q".*{way_out}'):
        Model.from_proto(b.model(b.node(op, b.input(1, 4), 1.0, name="q", **DOMAIN)))
