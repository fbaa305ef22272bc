import numpy as np
import onnx
import pytest

import qonnx_tools
from benchmarks.architectures import perceptron
from qonnx_tools.passes.registry import load_passes
from qonnx_tools.passes.scale_outputs import ScaleOutputs
from qonnx_tools.report import text
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.differential.graphs import layered_graph
from tests.projects import classifier, write_project
from tests.quality.models import anomaly_score, dense, fall_detector, integrator, magnitudes, normal, weather
from tests.quantized import run


def wanted_and_got(model, calibration, test, **keys):
    """For each output, a row for each sample."""
    compiled = qonnx_tools.compile(qonnx_tools.quantize(model, calibration, **keys), self_check=False)
    pairs = zip(run_onnx(model, {"x": test}), compiled.predict({"x": test}).values(), strict=True)
    return [(wanted.reshape(len(test), -1), got.reshape(len(test), -1)) for wanted, got in pairs]


def worst_column(wanted, got):
    return 10 * np.log10((wanted.astype(float).var(0) / np.square(got - wanted).mean(0)).min())


UNITS = np.array([900, 8, 0.1], np.float32)
MEANS = np.array([101300, 15, 0.5], np.float32)


def in_units(b, y):
    return b.Add(b.Mul(y, UNITS), MEANS)


def pooled_head(b, x):
    return [in_units(b, b.Flatten(b.GlobalAveragePool(b.Conv(b.Reshape(x, [1, 3, 8]), b.weights(3, 3, 3)))))]


def split_heads(b, x):
    return b.Split(in_units(b, dense(b, x, 24, 3)), [1, 1, 1], axis=1, outputs=3)


def forecast(b, x):
    return [in_units(b, b.Reshape(dense(b, x, 24, 72), [1, 24, 3]))]


def counts_and_shares(b, x):
    return [b.Concat(b.Mul(b.Exp(b.Mul(dense(b, x, 24, 2), 0.3)), 1e6), b.Sigmoid(dense(b, x, 24, 2)), axis=1)]


def also_raw(b, x):
    y = dense(b, x, 24, 3)
    return [y, in_units(b, y)]


ENDINGS = {
    "dense": lambda b, x: [in_units(b, dense(b, x, 24, 3))],
    "relu": lambda b, x: [b.Relu(b.Mul(b.Add(dense(b, x, 24, 3), 4.0), [1e5, 1.0, 1e-3]))],
    "tanh": lambda b, x: [in_units(b, b.Tanh(dense(b, x, 24, 3)))],
    "sum": lambda b, x: [in_units(b, b.Add(dense(b, x, 24, 3), dense(b, b.Tanh(x), 24, 3)))],
    **{each.__name__: each for each in (pooled_head, split_heads, forecast, counts_and_shares, also_raw)},
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_quantity_of_an_output_survives(ending):
    b = Builder()
    model = b.model(*ENDINGS[ending](b, b.Relu(dense(b, b.input(1, 8, name="x"), 8, 24))))
    for wanted, got in wanted_and_got(model, normal(8)(300), normal(8)(200, seed=1) * 0.9):
        assert worst_column(wanted, got) > 30


def test_a_forecast_that_adds_to_its_raw_input_survives():
    b = Builder()
    x = b.input(1, 3, name="x")
    change = dense(b, b.Tanh(dense(b, b.Div(b.Sub(x, MEANS), UNITS), 3, 16)), 16, 3)
    model = b.model(b.Add(x, b.Mul(change, UNITS / 10)))
    ((wanted, got),) = wanted_and_got(model, normal(3)(300) * UNITS + MEANS, normal(3)(100, 1) * UNITS * 0.8 + MEANS)
    assert worst_column(wanted, got) > 30


def test_ordinary_outputs_keep_one_scale():
    b = Builder()
    x = dense(b, b.input(1, 8, name="x"), 8, 10)
    model = b.model(x, b.Softmax(x), b.Relu(dense(b, x, 10, 40)))
    header = qonnx_tools.compile(qonnx_tools.quantize(model, normal(8)(200)), self_check=False).header
    assert all(f"NET_OUTPUT_{index}_SCALE " in header for index in range(3))


def test_scaling_the_outputs_alone_gives_the_same_function_and_is_not_done_twice():
    model, draw = weather()
    once = ScaleOutputs()(model, draw(100))
    twice = ScaleOutputs()(once, draw(100))
    assert [node.op_type for node in twice.graph.node] == ["Gemm", "Relu", "Gemm", "Mul", "Add"]
    test = {"x": draw(50, seed=1)}
    assert worst_column(*(run_onnx(each, test)[0][:, 0] for each in (model, twice))) > 90


def test_rare_events_survive():
    model, draw = fall_detector()
    ((wanted, got),) = wanted_and_got(model, draw(300), draw(300))
    assert (wanted > 0.5).sum() == 5
    assert np.array_equal(wanted > 0.5, got > 0.5)


def test_an_outlier_is_kept_without_ruining_the_usual_samples():
    b = Builder()
    model = b.model(dense(b, b.Relu(dense(b, b.input(1, 16, name="x"), 16, 32)), 32, 4))
    calibration = normal(16)(64)
    calibration[9] *= 100
    ((wanted, got),) = wanted_and_got(model, calibration, np.concatenate([calibration[9:10], normal(16)(100, 1)]))
    assert min(sqnr(wanted[0], got[0]), sqnr(wanted[1:], got[1:])) > 28


@pytest.mark.parametrize("reduction", ["ReduceMean", "ReduceSum", "Gemm"])
def test_an_anomaly_scores_far_above_all_that_calibration_saw(reduction):
    model, draw = anomaly_score(reduction)
    anomalies = draw(50, seed=5) + normal(16)(50, seed=9) / 5
    ((wanted, got),) = wanted_and_got(model, draw(300), np.concatenate([draw(300), anomalies]))
    assert np.median(wanted[300:]) > 5 * wanted[:300].max()
    assert np.median(got[300:] / wanted[300:]) == pytest.approx(1, abs=0.05)
    assert sqnr(wanted[:300], got[:300]) > 30


@pytest.mark.parametrize("recipe", ["auto", "int8"])
def test_a_softmax_over_many_classes_keeps_its_small_scores(recipe):
    b = Builder()
    model = b.model(b.Softmax(b.Gemm(b.input(1, 16, name="x"), b.weights(2000, 16) / 2, transB=1)))
    ((wanted, got),) = wanted_and_got(model, normal(16)(100), normal(16)(50, seed=1), passes=recipe)
    assert wanted.max() < 2 / 255
    assert sqnr(wanted, got) > 22


def test_squares_before_a_root_are_rescued():
    model, draw = magnitudes()
    ((wanted, got),) = wanted_and_got(model, draw(300), draw(200, seed=3))
    assert sqnr(wanted - wanted.mean(0), got - wanted.mean(0)) > 29


def test_slow_state_is_widened_and_the_summary_says_what_that_cost(tmp_path):
    model, draw, state = integrator()
    config = write_project(tmp_path, model, state=state, passes="auto", target="cortex-m4")
    np.savez(tmp_path / "calibration.npz", x=draw(1000))
    report = qonnx_tools.convert(config).report
    lines = dict(text.summary(report))
    assert report.evaluation.worst.sqnr_db > 30
    assert "state tensor" in lines["widened"] and "% cycles" in lines["widened"] and "% RAM" in lines["widened"]


def conv_net():
    b = Builder()
    x = b.input(1, 3, 24, 24, name="x")
    for inputs in (3, 16, 16):
        x = b.Relu(b.Conv(x, b.weights(16, inputs, 3, 3), b.weights(16) / 4, pads=[1] * 4))
    return b.model(dense(b, b.Flatten(b.MaxPool(x, kernel_shape=[8, 8], strides=[8, 8])), 144, 10))


def resources(model, recipe, **keys):
    qdq = qonnx_tools.quantize(model, random_data(model, 48), passes=recipe, target="cortex-m4", **keys)
    return qonnx_tools.compile(qdq, target="cortex-m4", self_check=False, **keys).resources, qdq


def test_a_good_model_gets_only_what_is_nearly_free():
    model = conv_net()
    passes = [each if each.name() != "auto_widths" else type(each)(aim=15) for each in load_passes("auto")]
    (plain, narrow), (used, wide) = resources(model, "int8"), resources(model, passes)
    assert used.cycles < 1.06 * plain.cycles
    assert used.ram < 1.25 * plain.ram
    test = random_data(model, 32, seed=1)
    (wanted,) = run_onnx(model, test)
    assert sqnr(wanted, run_onnx(wide, test)[0]) > sqnr(wanted, run_onnx(narrow, test)[0]) + 1


@pytest.mark.parametrize("key", ["flash", "ram"])
def test_a_limit_that_int8_just_keeps_is_kept(key):
    model = conv_net()
    limit = getattr(resources(model, "int8")[0], key)
    assert getattr(resources(model, "auto", **{key: limit})[0], key) <= limit


def test_int8_stays_plain():
    model = classifier()
    qdq = qonnx_tools.quantize(model, random_data(model, 32), passes="int8")
    assert onnx.TensorProto.INT16 not in {tensor.data_type for tensor in qdq.graph.initializer}


def test_what_the_back_end_cannot_compile_in_16_bits_stays_narrow():
    def measure(model):
        if any(node.name.startswith("x_") and node.outputs[0].dtype == np.int16 for node in model.nodes):
            raise qonnx_tools.QonnxError("no kernel")
        return qonnx_tools.passes.base.Cost(flash=1000, ram=1000, cycles=10**6)

    model = classifier()
    result, _ = run(model, random_data(model, 32), "auto", measure=measure)
    types = {tensor.name: tensor.data_type for tensor in result.graph.initializer}
    assert types["x_zero_point"] == onnx.TensorProto.INT8
    assert onnx.TensorProto.INT16 in types.values()


def test_for_onnxruntime_what_needs_more_bits_stays_in_float():
    model = perceptron(512, 512, 512)
    (name,) = (value.name for value in model.graph.input)
    data = random_data(model, 64)
    data[name][5] *= 100
    result, context = run(model, data, "auto", float_fallback=True)
    assert context.widened.endswith("to float")
    assert onnx.TensorProto.INT16 not in {tensor.data_type for tensor in result.graph.initializer}
    test = random_data(model, 16, seed=1)
    assert sqnr(run_onnx(model, test)[0], run_onnx(result, test)[0]) > 28


def test_an_output_that_only_scales_the_input_still_converts():
    b = Builder()
    x = b.input(1, 3, name="x")
    model = b.model(in_units(b, x), dense(b, x, 3, 2))
    qdq = qonnx_tools.quantize(model, normal(3)(100), min_sqnr=-100)
    assert [port.name for port in qonnx_tools.compile(qdq, self_check=False).program.inputs] == ["x"]


def test_a_clamped_softmax_is_calibrated():
    b = Builder()
    model = b.model(dense(b, b.Clip(b.Softmax(dense(b, b.input(1, 8, name="x"), 8, 6)), 0.01, 0.9), 6, 3))
    ((wanted, got),) = wanted_and_got(model, normal(8)(100), normal(8)(50, seed=1))
    assert sqnr(wanted, got) > 30


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_is_not_stopped(seed):
    model = layered_graph(seed)
    assert qonnx_tools.quantize(model, random_data(model, 32, seed), target="cortex-m4").graph.node


@pytest.mark.parametrize("columns", [17, 60, 300])
def test_many_columns_whose_units_are_in_the_weights_survive_or_are_stopped(columns):
    b = Builder()
    units = np.resize(UNITS, columns)
    hidden = b.Relu(dense(b, b.input(1, 8, name="x"), 8, 24))
    model = b.model(b.Gemm(hidden, b.weights(columns, 24) * units[:, None], np.resize(MEANS, columns), transB=1))
    ((wanted, got),) = wanted_and_got(model, normal(8)(300), normal(8)(100, seed=1) * 0.9)
    assert worst_column(wanted, got) > 20
    with pytest.raises(qonnx_tools.QonnxError, match="too poor"):
        qonnx_tools.quantize(model, normal(8)(300), passes="int8")


@pytest.mark.parametrize("squash", ["Sigmoid", "Tanh"])
def test_an_alarm_rises_though_calibration_saw_none(squash):
    model, draw = anomaly_score(ending=lambda b, score: b.node(squash, b.Mul(b.Sub(score, 0.02), 300.0)))
    anomalies = draw(50, seed=5) + normal(16)(50, seed=9) / 3
    ((wanted, got),) = wanted_and_got(model, draw(300), np.concatenate([draw(300), anomalies]))
    assert wanted[:300].max() < 0.1 < 0.9 < np.median(wanted[300:])
    assert np.abs(got - wanted).max() < 0.1


def test_a_detector_fires_though_calibration_saw_no_event():
    b = Builder()
    model = b.model(b.Sigmoid(b.Gemm(b.input(1, 64, name="x"), np.full((1, 64), 0.1, np.float32), [-6.0], transB=1)))
    ((wanted, got),) = wanted_and_got(model, normal(64)(200), 1.5 + normal(64)(20, seed=1) / 2)
    assert wanted.min() > 0.9
    assert np.abs(got - wanted).max() < 0.02


def test_plain_int8_says_that_it_caps_a_score():
    model, draw = anomaly_score()
    with pytest.warns(UserWarning, match="is a score.*passes: auto"):
        qonnx_tools.quantize(model, draw(100), passes="int8")


def test_state_that_is_still_rising_at_the_end_of_calibration_has_room():
    model, _, state = integrator()
    frames = 1 + normal(4)(1500) / 10
    compiled = qonnx_tools.compile(qonnx_tools.quantize(model, frames[:80], state=state), self_check=False)
    (got,) = compiled.predict({"x": frames}).values()
    assert got[-1] / got[79] == pytest.approx(1 / (1 - 0.995**80), rel=0.05)


def test_large_counts_that_the_model_centres_pass_the_comparison_of_rewrites():
    b = Builder()
    x = b.InstanceNormalization(b.input(1, 2, 64, name="x"), np.ones(2, np.float32), np.zeros(2, np.float32))
    model = b.model(dense(b, b.Flatten(x), 128, 3))
    counts = np.rint(1.5e5 + 300 * normal(2, 64)(64))
    assert qonnx_tools.quantize(model, counts, passes="optimize").graph.node


def test_the_passes_of_auto_work_one_call_at_a_time():
    model, draw = fall_detector()
    for step in load_passes("auto"):
        model = step(model, draw(300))
    (got,) = qonnx_tools.compile(model, self_check=False).predict({"x": draw(300)}).values()
    assert (got > 0.5).sum() == 5


def test_the_weights_are_fitted_once_where_nothing_needs_a_rescue():
    model = classifier()
    _, context = run(model, random_data(model, 64), "auto")
    assert sum("GPTQ" in line for log in context.logs for line in (*log.changes, *log.refusals)) == 1
