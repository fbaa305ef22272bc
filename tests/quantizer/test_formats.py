import numpy as np
import onnx
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.lower import lower
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.quantized import run, simulated
from tests.quantizer.support import (
    activation_encodings,
    level,
    multipliers,
    node_named,
    output_encoding,
    small_cnn,
    stored,
    warnings_of,
)

MODEL = small_cnn()
DATA = random_data(MODEL, 24)


def with_format(model=MODEL, data=DATA, **options):
    return run(model, data, ["calibrate", {"insert_qdq": options}])[0]


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({}, 33),
        ({"per_channel": False}, 32),
        ({"symmetric": True}, 29),
        ({"signed": False}, 33),
        ({"signed": False, "symmetric": True}, 31),
        ({"power_of_two": True}, 24),
        ({"power_of_two": True, "per_channel": False}, 24),
        ({"activation_bits": 16}, 40),
        ({"activation_bits": 16, "symmetric": False, "signed": False}, 40),
        ({"activation_bits": 12}, 40),
        ({"activation_bits": 5}, 15),
        ({"activation_bits": 2}, 0),
        ({"weight_bits": 16}, 33),
        ({"weight_bits": 10, "activation_bits": 16}, 52),
        ({"weight_bits": 16, "activation_bits": 16}, 60),
        ({"weight_bits": 6}, 26),
        ({"weight_bits": 4}, 15),
        ({"weight_bits": 2}, 3),
        ({"scale_bits": 4}, 32),
        ({"buffer_bitwidth": 17}, 15),
    ],
    ids=str,
)
def test_each_format_is_valid_onnx_and_gives_the_same_in_integers(options, least):
    result = with_format(**options)
    onnx.checker.check_model(result, full_check=True)
    (wanted,) = run_onnx(MODEL, DATA)
    (got,) = simulated(lower(result), DATA)
    assert level(MODEL, result, DATA) > least
    assert sqnr(wanted.ravel(), got.ravel()) == pytest.approx(level(MODEL, result, DATA), abs=1.5)


def test_powers_of_two_have_no_zero_point_and_rescale_by_shifts():
    result = with_format(power_of_two=True)
    assert all(np.log2(scale) % 1 == 0 and zero == 0 for scale, zero in activation_encodings(result))
    assert not (np.log2(multipliers(result, "first")) % 1).any()


@pytest.mark.parametrize("bits", [2, 3, 4, 7, 9, 12, 16])
def test_weights_stay_within_their_width(bits):
    result = with_format(weight_bits=bits)
    codes = stored(result, node_named(result, "dense").input[1])[0]
    assert codes.dtype.name == ("int4" if bits <= 4 else "int8" if bits <= 8 else "int16")
    assert -(2 ** (bits - 1)) <= codes.astype(int).min() < codes.astype(int).max() < 2 ** (bits - 1)


@pytest.mark.parametrize("bits", [3, 10])
def test_narrow_activations_saturate_at_their_width(bits):
    (got,) = run_onnx(with_format(activation_bits=bits), {"x": DATA["x"] * 20})
    step = output_encoding(with_format(activation_bits=bits), "dense")[0]
    assert np.rint(np.ptp(got) / step) == 2**bits - 1


def test_multipliers_fit_the_scale_bits():
    factors = multipliers(with_format(scale_bits=4), "first")
    values = factors * 2.0 ** np.floor(np.log2(15.001 / factors.max()))
    assert np.allclose(values, np.rint(values), atol=1e-4)


def test_no_input_overflows_a_narrow_accumulator():
    result = with_format(buffer_bitwidth=16)
    _, weights, bias = node_named(result, "dense").input
    worst = np.abs(stored(result, weights)[0].astype(int)).sum(1) * 255 + np.abs(stored(result, bias)[0])
    assert 2**14 < worst.max() < 2**15


@pytest.mark.parametrize("fitting", [[], ["round_weights"]], ids=["nearest", "gptq"])
def test_wide_weights_get_as_many_bits_as_the_accumulator_allows(fitting):
    passes = ["calibrate", *fitting, {"insert_qdq": {"activation_bits": 16, "weight_bits": 16}}]
    result, _ = run(MODEL, DATA, passes)
    _, weights, bias = node_named(result, "dense").input
    worst = np.abs(stored(result, weights)[0].astype(int)).sum(1) * 2**15 + np.abs(stored(result, bias)[0])
    assert 0.9 * 2**31 < worst.min() <= worst.max() < 2**31
    assert level(MODEL, result, DATA) > 60


def test_an_ordinary_bias_beside_tiny_weights_fits_and_the_dead_channel_gets_no_weights():
    b = Builder()
    weights = b.weights(4, 8) * np.float32([[1], [1], [1e-9], [0]])
    model = b.model(b.Gemm(b.input(1, 8), weights, np.float32([0, 1, 2, -1]), transB=1, name="dense"))
    data = random_data(model)
    result = with_format(model, data)
    assert level(model, result, data) > 38
    assert not stored(result, node_named(result, "dense").input[1])[0][2:].any()


def test_overrides_apply_to_the_layers_that_they_name():
    overrides = [{"name": "dep*", "activation_bits": 16}, {"op": "Gemm", "weight_bits": 4}]
    result = with_format(per_channel=False, overrides=overrides)
    assert [output_encoding(result, name)[1].dtype for name in ("first", "depthwise")] == [np.int8, np.int16]
    codes, scale, _ = stored(result, node_named(result, "dense").input[1])
    assert (codes.dtype.name, scale.shape) == ("int4", ())


def test_an_override_that_matches_nothing_is_refused():
    with pytest.raises(QonnxError, match=r'"frist" matches no layer. Did you mean "first"'):
        with_format(overrides=[{"name": "frist", "weight_bits": 4}])


def test_a_concat_shares_its_encoding_with_inputs_that_nothing_else_reads():
    b = Builder()
    x = b.input(1, 4)
    sides = [b.Gemm(x, b.weights(4, 4) * gain, name=name) for name, gain in (("small", 1), ("large", 5))]
    model = b.model(b.Concat(*sides, axis=1, name="join"))
    result = with_format(model, random_data(model))
    assert output_encoding(result, "small") == output_encoding(result, "large") == output_encoding(result, "join")


def test_align_scales_brings_the_inputs_of_an_add_to_one_power_of_two():
    b = Builder()
    x = b.input(1, 4)
    model = b.model(b.Add(b.Gemm(x, b.weights(4, 4), name="small"), b.Gemm(x, b.weights(4, 4) * 8, name="large")))
    for passes, shared in ([[], False], [["align_scales"], True]):
        result, _ = run(model, random_data(model), ["calibrate", *passes, {"insert_qdq": {"power_of_two": True}}])
        assert (output_encoding(result, "small") == output_encoding(result, "large")) == shared


def test_a_range_ends_where_its_only_reader_saturates():
    b = Builder()
    model = b.model(b.HardSigmoid(b.Gemm(b.input(1, 8), b.weights(8, 8) * 10, name="dense"), alpha=0.25))
    assert output_encoding(with_format(model, random_data(model)), "dense")[0] == pytest.approx(4 / 255, rel=0.05)


def test_a_mask_that_is_an_input_does_not_ruin_the_softmax():
    b = Builder()
    scores = b.input(1, 6)
    keep = b.input(1, 6, name="keep")
    model = b.model(b.Softmax(b.Add(scores, b.Mul(b.Sub(1.0, keep), float(np.finfo(np.float32).min)))))
    data = random_data(model) | {"keep": np.tril(np.ones((16, 6), np.float32))}
    assert level(model, with_format(model, data), data) > 35


def test_a_tensor_that_is_always_zero_gets_a_finite_scale_and_a_warning():
    b = Builder()
    x = b.input(1, 4)
    model = b.model(b.Add(x, b.Relu(b.Gemm(x, b.weights(4, 4), np.full(4, -100, np.float32)))))
    data = random_data(model)
    result, context = run(model, data, "int8")
    assert level(model, result, data) > 35
    assert "is zero on all the calibration data" in warnings_of(context)


def test_an_integer_input_keeps_its_codes():
    b = Builder()
    model = b.model(b.Gemm(b.Cast(b.input(1, 4, dtype=np.uint8), to=1), b.weights(4, 4), name="dense"))
    result = with_format(model, {"input0": np.arange(64, dtype=np.uint8).reshape(16, 4)})
    scale, zero_point = stored(result, node_named(result, "dense").input[0])
    assert (scale, zero_point, zero_point.dtype) == (1, 0, np.uint8)
