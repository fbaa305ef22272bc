"""For onnxruntime, only what gets faster is quantized. `benchmarks.runtime` has the times."""

import itertools

import numpy as np
import onnx
import pytest

from benchmarks.architectures import mobilenet, perceptron, plain, recurrent, transformer
from qonnx_tools import convert
from qonnx_tools.calibrate.min_cut import source_side
from qonnx_tools.errors import QonnxError
from tests.builder import Builder, random_data
from tests.projects import write_project
from tests.quantized import run
from tests.quantizer.runtime import default_level, for_runtime, kernels, worst_pair_sum
from tests.quantizer.support import activation_encodings, small_cnn
from tests.rewriting import ops

each_recipe = pytest.mark.parametrize("recipe", ["fast", "int8"])


def converted(model, recipe="fast", least=28):
    data = random_data(model)
    result, _ = run(model, data, recipe, float_fallback=True)
    assert default_level(model, result, data) > least
    assert worst_pair_sum(result) < 2**15
    return result


@each_recipe
@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4), ("RNN", 1)])
def test_a_recurrent_layer_stays_as_it_is_behind_integer_convolutions(op, gates, recipe):
    found = kernels(converted(recurrent(op, gates), recipe, least=22))
    assert (found[op], found["Scan"], found["QLinearConv"], found["QuantizeLinear"]) == (1, 0, 2, 1)


@each_recipe
def test_every_quantized_layer_of_a_network_with_relu6_is_fused(recipe):
    result = converted(mobilenet(64, (32, 64)), recipe, least=22)
    found = kernels(result)
    assert found["QLinearConv"] >= 9
    assert found["DequantizeLinear"] <= 2


def test_a_relu_is_fused_beside_a_branch_that_can_be_negative():
    b = Builder()
    x = b.input(1, 64, 16, 16)
    branches = [b.Conv(x, b.weights(32, 64, 3, 3), b.weights(32)) for _ in range(2)]
    model = b.model(b.Conv(b.Concat(b.Relu(branches[0]), branches[1], axis=1), b.weights(64, 64, 3, 3), b.weights(64)))
    assert kernels(converted(model))["QLinearConv"] == 3


def test_a_first_convolution_of_few_channels_stays_in_float_with_its_pool():
    result = converted(plain((3, 48, 48), (32, 64, 64)))
    assert ops(result).startswith("Conv Relu MaxPool Sum QuantizeLinear")
    assert kernels(result)["QLinearConv"] == 2


def test_a_large_product_gives_floats_and_softmax_is_never_fused():
    found = kernels(converted(transformer(32, 256), least=25))
    assert (found["QGemm"], found["QLinearSoftmax"]) == (12, 0)
    b = Builder()
    model = b.model(b.Gemm(b.input(1, 512), b.weights(512, 512), b.weights(512), transB=1))
    assert kernels(converted(model)) == {"QuantizeLinear": 1, "QGemm": 1}


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Reciprocal"])
def test_rounding_never_takes_a_value_out_of_the_domain_of_a_function(op):
    b = Builder()
    powers = b.Gemm(b.Relu(b.input(1, 512)), np.eye(512, dtype=np.float32), np.full(512, 1e-9, np.float32), transB=1)
    model = b.model(b.node(op, b.Reshape(powers, [1, 2, 256])))
    assert "QuantizeLinear" not in ops(converted(model, ["calibrate", "insert_qdq"], least=100))


@each_recipe
def test_a_model_that_gains_nothing_is_written_in_float_and_the_way_out_works(tmp_path, recipe):
    config = write_project(tmp_path, small_cnn(), target="onnx")
    with pytest.warns(UserWarning, match="whole model stays in float.*only_faster: false"):
        assert "net.qdq.onnx" in convert(config, passes=[recipe, "check"]).files
    assert "QuantizeLinear" not in ops(onnx.load(tmp_path / "build/net.qdq.onnx"))
    convert(config, passes=[recipe, {"insert_qdq": {"only_faster": False}}])
    assert kernels(onnx.load(tmp_path / "build/net.qdq.onnx"))["QLinearConv"] == 2


def test_a_run_reports_on_an_input_that_layers_in_float_read_too(tmp_path):
    b = Builder()
    x = b.input(1, 512)
    model = b.model(b.Tanh(x), b.Gemm(x, b.weights(512, 512), b.weights(512), transB=1))
    config = write_project(tmp_path, model, target="onnx", passes="fast", evaluation="fresh.npz")
    np.savez(tmp_path / "fresh.npz", **random_data(model, seed=1))
    with pytest.warns(UserWarning, match="1 Tanh"):
        exact, rounded = convert(config).report.evaluation.outputs
    assert exact.sqnr_db > 100 > rounded.sqnr_db > 25


@pytest.mark.parametrize(
    "passes",
    [
        "int16",
        "mixed",
        ["calibrate", "choose_widths", "insert_qdq"],
        ["calibrate", {"insert_qdq": {"overrides": [{"name": "first", "activation_bits": 16}]}}],
    ],
    ids=str,
)
def test_sixteen_bits_that_are_asked_for_are_given(passes):
    result = converted(small_cnn(), passes)
    assert any(zero_point.itemsize == 2 for _, zero_point in activation_encodings(result))


@pytest.mark.parametrize("model", [plain((3, 48, 48), (32, 64, 64)), recurrent("GRU", 3)], ids=["cnn", "gru"])
@pytest.mark.parametrize("for_c", [False, True])
def test_saved_statistics_serve_onnxruntime_whatever_they_were_gathered_for(tmp_path, model, for_c):
    data = random_data(model, 8)
    saved = tmp_path / "statistics.json"
    run(model, data, ["optimize", {"calibrate": {"save": saved}}, "insert_qdq"], float_fallback=not for_c)
    result = for_runtime(model, None, ["optimize", {"calibrate": {"load": saved}}])
    assert kernels(result)["QLinearConv"] == 2
    assert default_level(model, result, data) > 22


def test_statistics_that_lack_the_layers_in_float_are_refused_for_c(tmp_path):
    model = perceptron(512, 512)
    saved = tmp_path / "statistics.json"
    for_runtime(model, random_data(model), ["optimize", {"calibrate": {"save": saved}}])
    with pytest.raises(QonnxError, match="stayed in float in the run that gathered them"):
        run(model, None, ["optimize", {"calibrate": {"load": saved}}, "insert_qdq"])


@pytest.mark.parametrize("seed", range(10))
def test_no_cut_is_cheaper_than_the_one_found(seed):
    random = np.random.default_rng(seed)
    edges = [(*random.choice(8, 2, replace=False).tolist(), random.random()) for _ in range(24)]

    def cost(side):
        return sum(price for start, end, price in edges if start in side and end not in side)

    sides = ({0, *others} for count in range(7) for others in itertools.combinations(range(1, 7), count))
    assert cost(source_side(edges, 0, 7)) == pytest.approx(min(map(cost, sides)))
