"""The steps of the default recipe: each helps where it should, and none can leave a worse model."""

import numpy as np
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.passes import channel_rescaling
from qonnx_tools.quantizer.fitting import Fitter
from qonnx_tools.quantizer.gptq import Gptq
from qonnx_tools.quantizer.hessian import Hessian
from qonnx_tools.quantizer.rounding import RoundedWeights
from qonnx_tools.quantizer.tuning import GPTQ_DAMPING
from tests.builder import Builder, random_data
from tests.quantized import run
from tests.quantizer.support import activation_encodings, changes, level, small_cnn, warnings_of
from tests.random_graphs import random_graph

PLAIN = ["calibrate", "insert_qdq"]


def gain(model, passes, data, test, baseline=PLAIN):
    return level(model, run(model, data, passes)[0], test) - level(model, run(model, data, baseline)[0], test)


def smooth_data(count, seed):
    """Neighbouring values are alike, as they are in real signals."""
    walk = np.random.default_rng(seed).normal(size=(count, 3, 8, 8)).cumsum(2).cumsum(3)
    return {"x": np.tanh(walk / 8).astype(np.float32)}


def test_equalizing_rescues_channels_of_very_different_ranges():
    model = small_cnn(imbalance=256)
    assert gain(model, ["align_scales", *PLAIN], random_data(model, 32), random_data(model, 32, seed=1)) > 12


def test_equalizing_crosses_residual_sums_and_concats_exactly_but_not_relu6():
    b = Builder()
    uneven = np.float32([1, 8, 64, 1 / 8]).reshape(4, 1, 1, 1)

    def conv(x, gains=uneven, channels=4):
        return b.Conv(x, b.weights(4, channels, 1, 1) * gains, b.weights(4))

    x = b.input(1, 4, 4, 4)
    left = b.LeakyRelu(b.Add(conv(x), b.Relu(conv(x))))
    joined = b.Concat(left, b.Clip(conv(x, 4), 0.0, 6.0), axis=1)
    model = b.model(conv(b.AveragePool(joined, kernel_shape=[2, 2]), 1, 8))
    data = random_data(model, 32)
    result, context = run(model, data, ["align_scales"], compare_rewrites=False)
    assert "equalized" in changes(context, "align_scales")
    assert level(model, result, data) > 100


def padded_between_layers(pads, fill, axes):
    """The first layer has channels of very different ranges."""
    b = Builder()
    uneven = np.float32([1, 16, 256, 1 / 16]).reshape(4, 1, 1, 1)
    x = b.Relu(b.Conv(b.input(1, 4, 4, 4), b.weights(4, 4, 1, 1) * uneven, b.weights(4) * uneven.ravel()))
    weights = b.weights(3, 4, 2, 2) / uneven.reshape(1, 4, 1, 1)
    return b.model(b.Conv(b.Pad(x, pads, fill, axes), weights, b.weights(3)))


@pytest.mark.parametrize(
    ("pads", "fill", "axes"),
    [
        ([1, 0, 2, 1], None, [2, 3]),
        ([1, 0, 2, 1], 0.0, [-1, -2]),
        ([0, 1, 0, 1], None, [1, 3]),
        ([1, -1], 0.0, [1]),  # Each channel moves to the next one's place.
    ],
)
def test_equalizing_crosses_a_pad_of_zeros_that_names_its_axes(pads, fill, axes):
    model = padded_between_layers(pads, fill, axes)
    data = random_data(model, 32)
    result, context = run(model, data, ["align_scales"], compare_rewrites=False)
    assert "equalized" in changes(context, "align_scales")
    assert level(model, result, data) > 100


def test_equalizing_stops_at_a_pad_of_another_value():
    model = padded_between_layers([1, 0, 2, 1], 0.5, [2, 3])
    assert not changes(run(model, random_data(model, 32), ["align_scales"])[1], "align_scales")


def test_centring_helps_where_channels_sit_far_from_zero():
    b = Builder()
    offsets = np.float32([40, -40, 20, 0])
    after = b.weights(4, 4)
    x = b.Gemm(b.input(1, 4), b.weights(4, 4), offsets, transB=1)
    model = b.model(b.Gemm(x, after, -after @ offsets, transB=1))
    data = random_data(model, 64)
    assert gain(model, ["shift_means", *PLAIN], data, data) > 10


def test_centring_leaves_what_a_padded_layer_reads():
    b = Builder()
    x = b.Conv(b.input(1, 2, 4, 4), b.weights(2, 2, 1, 1), np.float32([40, -40]))
    model = b.model(b.Conv(x, b.weights(2, 2, 3, 3), b.weights(2), pads=[1] * 4))
    assert not changes(run(model, random_data(model), ["shift_means"])[1], "shift_means")


def test_features_in_unrelated_units_each_get_their_own_scale():
    b = Builder()
    spreads = np.float32([5, 0.01, 1, 0.1])
    means = np.float32([1013, 0, 20, 0])
    weights = b.weights(6, 4) / spreads
    model = b.model(b.Gemm(b.input(1, 4), weights, -weights @ means, transB=1))
    data = {"input0": random_data(model, 128)["input0"] * spreads + means}
    assert level(model, run(model, data, ["shift_means", "align_scales", *PLAIN])[0], data) > 30


@pytest.mark.parametrize(("step", "start"), [(1 / 255, 0), (2 / 255, -1), (1, 3)])
def test_evenly_spaced_inputs_are_quantized_in_their_own_steps(step, start):
    model = small_cnn()
    data = {"x": (np.random.default_rng(0).integers(0, 240, (16, 3, 8, 8)) * step + start).astype(np.float32)}
    result, _ = run(model, data, ["snap_inputs", *PLAIN])
    assert activation_encodings(result)[0][0] == pytest.approx(step)
    assert level(model, result, data) > 33


def test_fitted_rounding_gains_much_with_narrow_weights():
    model = small_cnn()
    narrow = {"insert_qdq": {"weight_bits": 4}}
    fitted = ["calibrate", "round_weights", narrow]
    assert gain(model, fitted, smooth_data(200, 0), smooth_data(50, 1), ["calibrate", narrow]) > 4


def test_compensated_rounding_agrees_with_solving_for_the_free_weights_after_each_step():
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(1, 200, 40)) @ random.normal(size=(40, 40))).astype(np.float32)
    hessian = Hessian.of(inputs, inputs[:, :, :1])
    steps = random.normal(size=(1, 3, 40)) * 3
    order = np.argsort(-hessian.diagonal[0])
    damped = hessian.damped(GPTQ_DAMPING)[0][order][:, order]
    left = steps[0][:, order].copy()
    for index in range(40):
        error = left[:, index] - np.rint(left[:, index])
        rest = slice(index + 1, None)
        left[:, rest] += np.outer(error, np.linalg.solve(damped[rest, rest], damped[rest, index]))
    assert np.array_equal(Gptq(hessian).round(steps, -127, 127)[0][:, order], np.rint(left))


def test_weights_that_lose_on_held_out_samples_are_dropped(monkeypatch):
    def spoiled(self, dataset, fit=Fitter.fit):
        return {name: RoundedWeights(w.codes, w.scales, w.bias + 1) for name, w in fit(self, dataset).items()}

    monkeypatch.setattr(Fitter, "fit", spoiled)
    model = small_cnn()
    data = random_data(model, 32)
    assert run(model, data, ["calibrate", "round_weights", "insert_qdq"])[0] == run(model, data, PLAIN)[0]


def test_factors_that_lose_on_held_out_samples_are_dropped(monkeypatch):
    def spoiled(count, *_):
        return np.r_[1, np.geomspace(1, 1e9, count - 1)]

    monkeypatch.setattr("qonnx_tools.passes.align_scales.equalizing_factors", spoiled)
    model = small_cnn()
    result, context = run(model, random_data(model, 32), [{"align_scales": {"merges": False}}])
    assert result == run(model, None, [])[0]
    assert "would take" in context.logs[0].refusals[0]


@pytest.mark.parametrize("count", [1, 3, 16, 32])
def test_with_few_samples_the_default_is_no_worse_than_min_max(count):
    assert gain(small_cnn(4), "int8", smooth_data(count, 0), smooth_data(64, 1), "fast") > -0.5


def test_one_outlier_is_named_and_left_out():
    model = small_cnn()
    clean = random_data(model, 32)
    data = {"x": clean["x"].copy()}
    data["x"][11, 0, 3, 3] = 400
    result, context = run(model, data, "fast")
    assert level(model, result, clean) > 30
    assert "reaches 400 in sample 11" in warnings_of(context)
    assert level(model, run(model, data, [{"calibrate": {"keep_outliers": True}}, "insert_qdq"])[0], clean) < 15


def test_a_model_that_overflows_on_the_data_is_refused():
    b = Builder()
    model = b.model(b.Exp(b.Mul(b.input(1, 8), 200.0)))
    with pytest.raises(QonnxError, match="infinite or NaN on the calibration data"):
        run(model, random_data(model), "int8")


def test_the_same_input_gives_the_same_bytes():
    model = small_cnn(8)
    first, second = (run(model, random_data(model), "int8")[0].SerializeToString() for _ in range(2))
    assert first == second


@pytest.mark.parametrize("seed", range(12))
def test_rescaling_random_graphs_keeps_their_outputs(seed, monkeypatch):
    monkeypatch.setattr(channel_rescaling, "shows_loss", lambda *_: False)
    model = random_graph(seed)
    data = random_data(model, 8)
    result, _ = run(model, data, ["simplify", "shift_means", "align_scales"], compare_rewrites=False)
    silent = level(model, model, data) == 0
    assert silent or level(model, result, data) > 80


@pytest.mark.parametrize("size", [1e-12, 1e20])
def test_the_size_of_activations_does_not_matter(size):
    b = Builder()
    model = b.model(b.Gemm(b.Gemm(b.input(1, 4), b.weights(4, 4) * np.float32(size)), b.weights(4, 4)))
    data = random_data(model, 32)
    assert level(model, run(model, data, "int8")[0], data) > 35


@pytest.mark.parametrize(
    ("options", "methods"),
    [
        ({}, "refitting, GPTQ and bias correction"),
        ({"refit": False}, "GPTQ and bias correction"),
        ({"refit": False, "compensate": False}, "bias correction"),
    ],
)
def test_the_log_names_the_methods_of_rounding(options, methods):
    model = small_cnn()
    _, context = run(model, random_data(model, 64), ["calibrate", {"round_weights": options}])
    assert f"get {methods}, which takes" in changes(context, "round_weights")
