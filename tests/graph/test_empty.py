"""Tensors without elements, wherever a model has them."""

import numpy as np
import onnx
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.state import recorded_state
from tests.rewriting import run_plainly
from tests.users import assert_near, converted, normal, parsed, predicted, row_by_row

X = normal(16, 2, 6)
INDICES = "<int64[1] zero = {0}, int64[1] two = {2}, int64[1] six = {6}, int64[3] parts = {4, 0, 2}>"
NOTHING = "e = Slice(x, six, six, two)"


def with_empty_output(batch=1):
    return parsed(
        f"net (float[{batch},2,6] x) => (float[{batch},2,0] e, float[{batch},2,3] y) {INDICES}"
        f"{{ {NOTHING} y = MatMul(x, w) }}",
        w=(6, 3),
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"passes": "auto", "target": "cortex-m4", "firmware": ["cmake", "arduino", "example", "self_test"]},
        {"passes": "float"},
    ],
)
def test_an_empty_output_keeps_its_number_in_c(tmp_path, keys):
    model = with_empty_output()
    outcome, written = converted(tmp_path, model, {"x": X}, **keys)
    header = (outcome.folder / "net.h").read_text()
    assert "NET_OUTPUT_0_ELEMENTS 0\n" in header and "NET_OUTPUT_1_ELEMENTS 6\n" in header
    assert outcome.report.self_check.startswith("passed")
    got = predicted(written, {"x": X})
    assert got["e"].shape == (16, 2, 0)
    assert_near(row_by_row(model, {"x": X})[1], got["y"])
    assert qonnx_tools.evaluate(model, qonnx_tools.compile(written, self_check=False), X).worst.sqnr_db > 25


@pytest.mark.parametrize("target", ["portable", "onnx"])
def test_an_empty_output_follows_the_batch_in_the_written_file(target):
    written = qonnx_tools.quantize(with_empty_output("N"), X, passes="fast", target=target)
    onnx.checker.check_model(written, full_check=True)
    assert [array.shape for array in run_plainly(written, {"x": X})] == [(16, 2, 0), (16, 2, 3)]


INNER = {
    "a slice that is joined on": f"{NOTHING} t = Tanh(e) j = Concat<axis=2>(t, x, e)",
    "a constant that is joined on": "j = Concat<axis=2>(x, hollow, x)",
    "a part of a split": "a, e, b = Split<axis=2>(x, parts) t = Relu(e) j = Concat<axis=2>(b, t, a)",
    "a part that nothing reads": "a, e, b = Split<axis=2>(x, parts) j = Concat<axis=2>(b, a)",
    "a sum of nothing": f"{NOTHING} s = ReduceSum(e, two) j = Add(x, s)",
    "a product of no terms": f"{NOTHING} p = MatMul(e, flat) j = Add(x, p)",
    "a Gemm of no terms": f"{NOTHING} a = Squeeze(e, zero) c = Squeeze(x, zero) j = Gemm<beta=2.0>(a, flat, c)",
    "a gather of nothing": "e = Gather<axis=2>(x, none) j = Concat<axis=2>(x, e)",
    "a scatter of nothing": f"{NOTHING} i = Cast<to=7>(e) j = ScatterElements<axis=2>(x, i, e)",
    "a padding of nothing": f"{NOTHING} p = Pad(e, widths) j = Concat<axis=2>(p, x)",
}


@pytest.mark.parametrize("passes", ["fast", "float", ["calibrate", "insert_qdq"]])
@pytest.mark.parametrize("nodes", INNER.values(), ids=INNER)
def test_empty_inner_values(nodes, passes):
    model = parsed(
        f"net (float[1,2,6] x) => (float y) {INDICES} {{ {nodes} y = Sigmoid(j) }}",
        hollow=(1, 2, 0),
        flat=(0, 6),
        none=np.zeros(0, np.int64),
        widths=np.array([0, 0, 1, 0, 0, 2]),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    written = qonnx_tools.quantize(model, X, passes=passes)
    assert_near(row_by_row(model, {"x": X})[0], predicted(written, {"x": X})["y"])


def with_past(length):
    return parsed(
        f"net (float[1,2,{length}] past, float[1,2,6] x) => (float[1,2,?] y)"
        "{ j = Concat<axis=2>(past, x) y = Tanh(j) }"
    )


@pytest.mark.parametrize(
    ("length", "data", "keys"),
    [
        (0, X, {}),
        (0, None, {"passes": "float"}),
        (0, {"x": X, "past": X[..., :0]}, {}),
        ("T", {"x": X, "past": X[..., :0]}, {}),
        ("T", [{"x": row[None], "past": row[None, :, :0]} for row in X], {}),
        ("T", X, {"inputs": {"past": [1, 2, 0]}}),
    ],
)
def test_an_empty_input_needs_no_data_and_is_no_port(length, data, keys):
    written = qonnx_tools.quantize(with_past(length), data, **{"passes": "fast"} | keys)
    assert_near(np.tanh(X), predicted(written, {"x": X})["y"])
    assert_near(np.tanh(X[:1]), run_plainly(written, {"past": X[:1, :, :0], "x": X[:1]})[0])
    with pytest.raises(Exception, match="invalid dimensions"):  # It would be ignored.
        run_plainly(written, {"past": X[:1], "x": X[:1]})


def test_a_size_of_zero_stands_for_a_dynamic_one_if_the_data_has_elements():
    data = {"past": X[..., :2], "x": X}
    written = qonnx_tools.quantize(with_past(0), data, passes="fast")
    assert_near(np.tanh(np.concatenate([X[..., :2], X], axis=2)), predicted(written, data)["y"])


def test_an_input_without_rows_is_not_taken_for_a_batch():
    model = parsed("net (float[0,6] e, float[1,6] x) => (float[1,6] y) { j = Concat<axis=0>(e, x) y = Tanh(j) }")
    assert_near(np.tanh(X[:, 0]), predicted(qonnx_tools.quantize(model, passes="float"), {"x": X[:, 0]})["y"])


def test_empty_state_is_no_state_in_c(tmp_path):
    model = parsed(
        "net (float[1,2,6] x, float[1,2,0] h, float[1,2,6] s) => (float[1,2,0] e, float[1,2,6] y, float[1,2,6] t)"
        f"{INDICES} {{ j = Concat<axis=2>(h, x) e = Slice(j, six, six, two) t = Tanh(j) y = Add(t, s) }}"
    )
    state = {"h": "e", "s": "t"}
    _, written = converted(tmp_path, model, {"x": X}, state=state)
    assert recorded_state(written) == state
    got = predicted(written, {"x": X})
    assert list(got) == ["y"]
    assert_near(np.tanh(X[1:]) + np.tanh(X[:-1]), got["y"][1:])


def test_a_model_that_gives_nothing_is_refused():
    with pytest.raises(QonnxError, match=r'the output "e" has the shape \[1, 2, 0\]'):
        qonnx_tools.quantize(with_empty_output(), X, outputs=["e"])
