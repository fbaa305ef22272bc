"""An input that no output depends on needs no data, and is no port."""

import hashlib
import warnings

import numpy as np
import onnxruntime as ort
import pytest

import qonnx_tools
from qonnx_tools.calibrate.fingerprint import fingerprint
from qonnx_tools.data import ArraySamples, open_samples
from qonnx_tools.graph import Model
from qonnx_tools.passes.base import Context, run_passes
from qonnx_tools.passes.calibrate import Calibrate
from qonnx_tools.program import Simulator
from tests.builder import Builder, run_onnx, sqnr
from tests.users import assert_near, parsed, predicted

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)


def with_unused(shape=(), dtype=np.int64):
    b = Builder()
    spare = b.input(*shape, name="spare", dtype=dtype)
    b.Identity(spare)  # Read, but by a node that leads nowhere.
    return b.model(b.Gemm(b.input("batch", 4, name="x"), b.weights(4, 3)))


@pytest.mark.parametrize("shape, dtype", [((), np.int64), (("batch", "length"), np.float32)])
def test_it_is_no_port_but_stays_in_the_onnx_file(shape, dtype):
    model = with_unused(shape, dtype)
    quantized = qonnx_tools.quantize(model, X, passes="fast")
    compiled = qonnx_tools.compile(quantized, self_check=False)

    assert [port.name for port in compiled.program.inputs] == ["x"]
    assert quantized.graph.input[0] == model.graph.input[0]
    feed = {"spare": np.zeros([5] * len(shape), dtype), "x": X}
    wanted, got = (ort.InferenceSession(each.SerializeToString()).run(None, feed)[0] for each in (model, quantized))
    assert sqnr(wanted, got) > 30
    assert qonnx_tools.evaluate(model, quantized, X).worst.sqnr_db > 30


@pytest.mark.parametrize(
    "data",
    [
        {"x": X, "spare": np.array(16000)},
        {"features": X, "spare": np.full(7, np.nan)},
        (np.zeros(32), X),
        (X,),
        [(np.array(16000), row) for row in X],
    ],
)
def test_data_that_holds_it_is_passed_over(data):
    feeds = list(open_samples(data, with_unused()))
    assert all(list(feed) == ["x"] for feed in feeds)
    np.testing.assert_array_equal(np.concatenate([feed["x"] for feed in feeds]), X)


def test_an_input_that_only_a_cut_off_part_reads_needs_no_data():
    b = Builder()
    hidden = b.Gemm(b.input(1, 4, name="x"), b.weights(4, 3))
    model = b.model(b.Add(hidden, b.input(1, 3, name="late")))
    quantized = qonnx_tools.quantize(model, X, passes="fast", outputs=[hidden])
    assert [value.name for value in quantized.graph.input] == ["x"]


def test_an_input_of_which_only_the_shape_counts_is_no_port():
    b = Builder()
    like = b.input(1, 2, 2, name="like")
    model = b.model(b.Reshape(b.Gemm(b.input(1, 4, name="x"), b.weights(4, 4)), b.Shape(like)))
    data = {"x": X}
    compiled = qonnx_tools.compile(qonnx_tools.quantize(model, data, passes="fast"), self_check=False)
    assert [port.name for port in compiled.program.inputs] == ["x"]
    assert qonnx_tools.evaluate(model, compiled, data).worst.sqnr_db > 30


def kept_by_a_product_with_zero(shape, dtype):
    b = Builder()
    nothing = b.Cast(b.Mul(b.input(*shape, name="spare", dtype=dtype), dtype(0)), to=1)
    return b.model(b.Add(b.Gemm(b.input(1, 4, name="x"), b.weights(4, 3)), nothing))


@pytest.mark.parametrize("shape, dtype", [((), np.int64), ((1, 3), np.float32)])
def test_a_product_with_zero_is_no_dependence(shape, dtype):
    model = kept_by_a_product_with_zero(shape, dtype)
    quantized = qonnx_tools.quantize(model, X, passes="fast")
    compiled = qonnx_tools.compile(quantized, self_check=False)

    assert [value.name for value in quantized.graph.input] == ["spare", "x"]
    assert [port.name for port in compiled.program.inputs] == ["x"]
    (wanted,) = run_onnx(model, {"spare": np.full((32, *shape[1:]), 7, dtype), "x": X})
    assert sqnr(wanted.ravel(), Simulator(compiled.program).predict({"x": X})[model.graph.output[0].name].ravel()) > 30


@pytest.mark.filterwarnings("ignore:.*is zero on all the calibration data")
def test_statistics_of_an_earlier_revision_keep_an_input_that_is_multiplied_by_zero(tmp_path):
    model = kept_by_a_product_with_zero((1, 3), np.float32)
    path = tmp_path / "statistics.json"
    as_released = Model.from_proto(model, unused=())
    samples = ArraySamples({"spare": X[:, :3], "x": X})
    run_passes(as_released, [Calibrate(save=path)], Context(samples, revision=2))

    quantized = qonnx_tools.quantize(model, passes=[Calibrate(load=path), "insert_qdq"])
    assert Model.from_proto(quantized).is_quantized


def test_statistics_of_an_earlier_revision_still_take_its_dynamic_sizes_from_the_data(tmp_path):
    model = with_unused(("batch", "length"), np.float32)
    path = tmp_path / "statistics.json"
    data = {"spare": X[:, :3], "x": X}
    as_released = Model.from_proto(model, {"spare": (1, 3)}, unused=())
    run_passes(as_released, [Calibrate(save=path)], Context(ArraySamples(data), revision=2))

    with warnings.catch_warnings(action="error"):  # It would warn, were it to calibrate anew.
        quantized = qonnx_tools.quantize(model, data, passes=[Calibrate(load=path), "insert_qdq"])
    assert [port.name for port in qonnx_tools.compile(quantized, self_check=False).program.inputs] == ["x"]


def test_it_stays_in_the_digest_that_stored_statistics_carry():
    b = Builder()
    b.input("batch", 3, name="spare")
    model = Model.from_proto(b.model(b.Relu(b.input(1, 4, name="x"))))
    lines = ["Relu [] ['x'] [('value0_0', None)]", "spare [1, 3]", "x [1, 4]"]
    assert fingerprint(model) == hashlib.sha256("\n".join(lines).encode()).hexdigest()


def test_an_input_that_a_function_takes_and_never_reads_needs_no_data():
    model = parsed(
        "net (float[1,4] x, float[1,3] spare) => (float[1,4] y) { y = local.F(x, spare) }"
        '<domain: "local", opset_import: ["": 18]> F (p, q) => (r) { r = Tanh(p) }'
    )
    assert_near(np.tanh(X), predicted(qonnx_tools.quantize(model, X, passes="fast"), {"x": X})["y"])
