"""The key `constants` fixes inputs."""

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from tests.users import assert_near, converted, normal, parsed, predicted

X = normal(16, 4)
GAIN = np.array([1.0, -2.0, 0.5, 3.0], np.float32)


def scaled(gain="float[N,4]"):
    return parsed(f"net ({gain} gain, float[N,4] x) => (float[N,4] y) {{ g = Cast<to=1>(gain) y = Mul(x, g) }}")


@pytest.mark.parametrize(
    ("declared", "given", "wanted"),
    [
        ("float[N,4]", 2, 2),
        ("float[N,4]", GAIN.tolist(), GAIN),
        ("float[N,4]", GAIN[:, None].tolist(), GAIN),
        ("float16[N,C]", GAIN.tolist(), GAIN),
        ("int64", 16000, 16000),
        ("int64", [3.0], 3),
        ("bool[1]", True, 1),
        ("float[N,4]", "gain.npy", GAIN),
        ("float[N,4]", "several.npz", GAIN),
    ],
)
def test_a_number_a_list_or_a_file(tmp_path, declared, given, wanted):
    np.save(tmp_path / "gain.npy", GAIN)
    np.savez(tmp_path / "several.npz", other=X, gain=GAIN[None])
    _, written = converted(tmp_path, scaled(declared), {"x": X}, constants={"gain": given}, self_check=False)
    assert [value.name for value in written.graph.input] == ["x"]
    assert_near(X * wanted, predicted(written, {"x": X})["y"])


def test_from_python_with_data_that_still_holds_the_input():
    model = scaled()
    keys = {"constants": {"gain": GAIN}}
    written = qonnx_tools.quantize(model, {"x": X, "gain": X}, passes="fast", **keys)
    assert model == scaled()
    assert qonnx_tools.evaluate(model, written, X, **keys).worst.sqnr_db > 25


def test_an_input_of_a_model_that_is_quantized_already():
    written = qonnx_tools.quantize(scaled(), {"x": X, "gain": np.tile(GAIN, (16, 1))}, passes="fast")
    compiled = qonnx_tools.compile(written, constants={"gain": GAIN})
    assert_near(X * GAIN, compiled.predict({"x": X})["y"])
    assert qonnx_tools.evaluate(scaled(), written, X, constants={"gain": GAIN}).worst.sqnr_db > 20


def test_a_number_fills_the_shape_that_the_config_states():
    written = qonnx_tools.quantize(
        scaled("float[N,C]"), X, passes="fast", constants={"gain": 2}, inputs={"gain": [1, 4]}
    )
    assert_near(X * 2, predicted(written, {"x": X})["y"])


def test_it_replaces_the_default_in_the_file():
    model = parsed("net (float[1,4] x, float[4] gain) => (float[1,4] y) { y = Mul(x, gain) }", gain=(4,))
    written = qonnx_tools.quantize(model, passes="float", constants={"gain": GAIN})
    assert_near(X * GAIN, predicted(written, {"x": X})["y"], 100)


@pytest.mark.parametrize(("rate", "wanted"), [(16000, np.tanh(X)), (8000, np.abs(X))])
def test_it_settles_a_branch(rate, wanted):
    model = parsed(
        "net (float[1,4] x, int64 rate) => (float[1,4] y) <int64 high = {16000}> { c = Equal(rate, high) y = If<"
        "then_branch = a () => (float[1,4] t) { t = Tanh(x) },"
        "else_branch = b () => (float[1,4] e) { e = Abs(x) }>(c) }"
    )
    written = qonnx_tools.quantize(model, X, passes="fast", constants={"rate": rate})
    assert_near(wanted, predicted(written, {"x": X})["y"])


def test_it_is_the_way_out_of_a_setting_that_is_an_input():
    model = parsed("net (float[1,4] x, int64 axis) => (float[1,4] y) { y = CumSum(x, axis) }")
    with pytest.raises(QonnxError, match=r'its input "axis" is computed at run time.*`constants:`'):
        qonnx_tools.quantize(model, passes="float")
    written = qonnx_tools.quantize(model, passes="float", constants={"axis": 1})
    assert_near(X.cumsum(axis=1), predicted(written, {"x": X})["y"], 100)


@pytest.mark.parametrize(
    ("declared", "keys", "message"),
    [
        ("float[N,4]", {"constants": {"gian": 1}}, 'no input "gian". Did you mean "gain"'),
        ("float[N,4]", {"constants": {"gain": [1, 2, 3]}}, r"takes \[\?, 4\], but its value has the shape \[3\]"),
        ("float[N,C]", {"constants": {"gain": 1}}, "State its shape in `inputs:`"),
        ("float[N,4]", {"constants": {"gain": [[1], [2, 3]]}}, "lists of equal lengths"),
        ("float[N,4]", {"constants": {"gain": None}}, "must be numbers"),
        ("float[N,4]", {"constants": {"gain": ["a"]}}, "must be numbers"),
        ("float[N,4]", {"constants": {"gain": "two"}}, "Give a number, a list, or a .npy or .npz file"),
        ("float[N,4]", {"constants": {"gain": "gone.npy"}}, "gone.npy: No such file"),
        ("float[N,4]", {"constants": {"gain": float("nan")}}, "holds NaN"),
        ("float16[N,4]", {"constants": {"gain": 1e6}}, "that float16 cannot"),
        ("int8[N,4]", {"constants": {"gain": 300}}, "cannot hold the value 300"),
        ("int64", {"constants": {"gain": 0.5}}, "cannot hold the value 0.5"),
        ("string", {"constants": {"gain": 1}}, "no tensor of numbers"),
        ("float[N,4]", {"constants": {"gain": 1}, "state": {"gain": "y"}}, "is state"),
        ("float[N,4]", {"constants": {"gain": 1, "x": 1}}, "no input that the calibration data could feed"),
    ],
)
def test_what_does_not_fit_is_refused(declared, keys, message):
    with pytest.raises(QonnxError, match=message):
        qonnx_tools.quantize(scaled(declared), X, **keys)
