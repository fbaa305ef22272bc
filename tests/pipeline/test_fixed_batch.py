"""A fixed batch becomes 1 where its samples do not mix, and stays where they do."""

import numpy as np
import onnx
import pytest

import qonnx_tools
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.errors import QonnxError
from qonnx_tools.passes.calibrate import Calibrate
from tests.quantized import quantized
from tests.rewriting import run_plainly
from tests.users import assert_near, converted, normal, parsed, predicted, row_by_row

pytestmark = pytest.mark.filterwarnings("ignore:the fixed batch", "ignore:.*is a score")
X = normal(24, 4, 4)
"""Every axis has the size of the batch, so no size tells which one holds it."""


def whole(*numbers):
    return np.array(numbers, np.int64)


def network(nodes, inputs="float[4,4,4] x", **weights):
    """`t` is the result of a layer, and `y` the output."""
    common = {"w": (4, 4), "zero": whole(0), "one": whole(1), "four": whole(4)}
    model = parsed(f"net ({inputs}) => (float y) {{ t = MatMul(x, w) {nodes} }}", **common | weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model)


def repeated(*shape, axis=0):
    return np.repeat(normal(*shape), 4, axis)


RECURRENT = {"iw": (1, 12, 4), "rw": (1, 12, 3)}
APART = {
    "a Reshape that holds the batch": ("y = Reshape(t, s)", {"s": whole(4, -1)}),
    "one that copies it": ("y = Reshape(t, s)", {"s": whole(0, 2, 8)}),
    "one that computes it": ("n = Shape<end=1>(t) s = Concat<axis=0>(n, m) y = Reshape(t, s)", {"m": whole(16)}),
    "merged with time": ("a = Reshape(t, s) b = Gemm(a, w) y = Reshape(b, u)", {"s": whole(16, 4), "u": whole(4, 16)}),
    "merged with heads, behind time": (
        "a = Transpose<perm=[1,0,2]>(t) b = Reshape(a, s) q = Transpose<perm=[1,0,2]>(b) k = Transpose<perm=[1,2,0]>(b)"
        " c = MatMul(q, k) d = Add(c, mask) e = Softmax(d) f = MatMul(e, q) y = Reshape(f, u)",
        {"s": whole(4, 8, 2), "u": whole(4, 16), "mask": np.tile(normal(2, 4, 4), (4, 1, 1))},
    ),
    "a class token": ("c = Expand(token, s) y = Concat<axis=1>(c, t)", {"token": (1, 1, 4), "s": whole(4, 1, 4)}),
    "an expansion": ("a = Unsqueeze(t, one) y = Expand(a, s)", {"s": whole(4, 2, 4, 4)}),
    "a slice of all samples": ("a = Slice(t, zero, four, zero) y = Slice(a, one, four, one)", {}),
    "parts": ("a, b = Split<axis=2, num_outputs=2>(t) c = Mul(a, b) y = Gather<axis=1>(c, i)", {"i": np.array(-1)}),
    "a resize to sizes": ('a = Unsqueeze(t, one) y = Resize<mode="nearest">(a, "", "", s)', {"s": whole(4, 1, 8, 8)}),
    "a squeeze of every 1": ("a = ReduceL2(t, one) b = Squeeze(a) y = Softmax<axis=1>(b)", {}),
    "an Einsum": ('y = Einsum<equation="...tc,...sc->...ts">(t, t)', {}),
    "an LSTM with an initial state": (
        'a = Transpose<perm=[1,0,2]>(t) all, h = LSTM<hidden_size=3>(a, iw, rw, "", "", h0, h0) y = Squeeze(h, zero)',
        RECURRENT | {"h0": repeated(1, 1, 3, axis=1)},
    ),
    "a Scan": (
        "last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], body = step (float[4,4] h,"
        " float[4,4] f) => (float[4,4] g, float[4,4] o) { a = Gemm(h, w, f) g = Tanh(a) o = Identity(g) }>(h0, t)",
        {"h0": repeated(1, 4)},
    ),
    "a Loop": (
        "y = Loop<body = step (int64 i, bool go, float[4,4] h) => (bool on, float[4,4] g)"
        " { on = Identity(go) f = Gather<axis=1>(t, i) a = Gemm(h, w, f) g = Tanh(a) }>(steps, yes, h0)",
        {"h0": repeated(1, 4), "steps": np.array(4), "yes": np.array(True)},
    ),
}
MIXED = {
    "a mean over the batch": ("m = ReduceMean(t, zero) y = Sub(t, m)", {}),
    "a Softmax over it": ("y = Softmax<axis=0>(t)", {}),
    "samples as a matrix's columns": ("a = Flatten(t) y = Gemm<transB=1>(a, a)", {}),
    "a reversal": ("y = Slice(t, four, far, zero, back)", {"far": whole(-9), "back": whole(-1)}),
    "a permutation": ("y = Gather(t, order)", {"order": whole(0, 2, 1, 3)}),
    "a constant for each sample": ("y = Add(t, c)", {"c": (4, 1, 4)}),
    "a transposed twin": ("a = Transpose<perm=[1,0,2]>(t) y = Add(t, a)", {}),
    "pairs of samples": ("a = Reshape(t, s) b = Softmax(a) y = Reshape(b, u)", {"s": whole(2, 32), "u": whole(4, 16)}),
    "a maximum that noise never shows": (
        "m = ReduceMax(t, zero) a = Sub(m, high) b = Relu(a) y = Add(t, b)",
        {"high": np.array(100, np.float32)},
    ),
    "an LSTM that takes them for steps": ("y = LSTM<hidden_size=3>(t, iw, rw)", RECURRENT),
}


def input_shapes(written, **keys):
    return [port.tensor.shape for port in qonnx_tools.compile(written, self_check=False, **keys).program.inputs]


@pytest.mark.parametrize(("nodes", "weights"), APART.values(), ids=APART)
def test_it_becomes_one_where_samples_stay_apart(nodes, weights):
    model = network(nodes, **weights)
    with pytest.warns(UserWarning, match=r'batch of 4 is now 1.*`inputs: {"x": \[4, 4, 4\]}`'):
        written = qonnx_tools.quantize(model, passes="float")
    assert input_shapes(written) == [(1, 4, 4)]
    assert_near(row_by_row(model, {"x": X}, rows=4)[0], predicted(written, {"x": X})["y"], 90)


@pytest.mark.parametrize(("nodes", "weights"), MIXED.values(), ids=MIXED)
def test_it_stays_where_they_mix(nodes, weights):
    model = network(nodes, **weights)
    written = qonnx_tools.quantize(model, X, passes=["simplify"])
    assert [size.dim_value for size in written.graph.input[0].type.tensor_type.shape.dim] == [4, 4, 4]
    assert_near(row_by_row(model, {"x": X}, rows=4)[0], row_by_row(written, {"x": X}, rows=4)[0], 90)
    with pytest.raises(QonnxError, match=r'The batch of 4 stays, as \w+ "\w+" may mix'):
        qonnx_tools.quantize(model, X[:23])
    with pytest.raises(QonnxError, match=r'the batch of "x" cannot become 1, as \w+ "\w+" may mix'):
        qonnx_tools.quantize(model, X, inputs={"x": [1, 4, 4]})


def plain(inputs="float[4,4,4] x"):
    return network("a = Tanh(t) y = Reshape(a, s)", inputs, s=whole(4, -1))


WANTED = row_by_row(plain(), {"x": X}, rows=4)[0]


@pytest.mark.parametrize("target", ["portable", "onnx"])
def test_a_run_takes_any_number_of_labelled_samples_and_its_file_the_original_feeds(tmp_path, target):
    data = {"x": X[:23], "labels": WANTED[:23].argmax(axis=1)}
    outcome, written = converted(tmp_path, plain(), data, evaluation="data.npz", target=target)
    assert outcome.report.evaluation.samples == 23
    assert outcome.report.evaluation.classes.original.top_1 == 1
    assert_near(WANTED[:4], run_plainly(written, {"x": X[:4]})[0])


@pytest.mark.parametrize(
    ("inputs", "data", "keys"),
    [
        ("float[4,4,4] x", lambda: (X[start : start + 4] for start in range(0, 24, 4)), {}),
        ("float[4,4,4] x", lambda: X, {"inputs": {"x": [1, 4, 4]}}),
        ("float[4,T,4] x", lambda: X[:23], {}),
        ("float[4,T,4] x", lambda: X, {"inputs": {"x": [1, 4, 4]}}),
    ],
)
def test_other_ways_to_give_the_samples_and_their_sizes(inputs, data, keys):
    written = qonnx_tools.quantize(plain(inputs), data(), passes="fast", **keys)
    assert input_shapes(written) == [(1, 4, 4)]
    assert_near(WANTED, predicted(written, {"x": X})["y"])


def test_a_part_of_the_model():
    written = qonnx_tools.quantize(plain(), {"x": X[:23]}, passes="fast", start=["t"])
    assert input_shapes(written) == [(1, 4, 4)]
    mixing = network(MIXED["a Softmax over it"][0])
    assert input_shapes(qonnx_tools.quantize(mixing, X[:23], passes="fast", outputs=["t"])) == [(1, 4, 4)]


@pytest.mark.parametrize(
    ("inputs", "data", "keys"),
    [
        ("float[4,4,4] x", X, {"inputs": {"x": [4, 4, 4]}}),
        ("float[N,4,4] x", X, {"inputs": {"x": [4, 4, 4]}}),
        ("float[4,4,4] x", X.reshape(6, 4, 4, 4), {}),
    ],
)
def test_it_stays_from_call_to_call_if_the_config_or_a_stack_of_whole_feeds_says_so(inputs, data, keys):
    written = qonnx_tools.quantize(plain(inputs), data, passes="fast", **keys)
    assert input_shapes(written) == [(4, 4, 4)]
    assert_near(WANTED, predicted(written, {"x": X})["y"])
    assert qonnx_tools.evaluate(plain(inputs), written, data).worst.sqnr_db > 25


def test_other_toolchains_get_the_batch_that_they_had_if_the_data_fills_it():
    written = qonnx_tools.quantize(plain(), X, target="onnx")
    assert written.graph.input[0] == plain().graph.input[0]


def test_a_model_without_layers_keeps_its_first_axis_unless_the_data_counts_samples_by_it():
    model = parsed("net (float[4,4,4] x) => (float[4,4,4] y) { y = Tanh(x) }")
    assert input_shapes(qonnx_tools.quantize(model, X, passes="fast")) == [(4, 4, 4)]
    assert input_shapes(qonnx_tools.quantize(model, X[:23], passes="fast")) == [(1, 4, 4)]


def test_state_and_an_input_that_all_samples_share():
    model = parsed(
        "net (float[4,4,4] x, float[1,4,3] h, float[4] gain) => (float[4,3] y, float[1,4,3] g) { a = Mul(x, gain)"
        ' b = Transpose<perm=[1,0,2]>(a) all, g = GRU<hidden_size=3>(b, iw, rw, "", "", h) y = Squeeze(g, zero) }',
        iw=(1, 9, 4),
        rw=(1, 9, 3),
        zero=whole(0),
    )
    gain = normal(4)
    written = qonnx_tools.quantize(model, passes="float", state={"h": "g"})
    assert input_shapes(written) == [(1, 4, 4), (4,)]
    got = predicted(written, {"x": X[:3], "gain": np.tile(gain, (3, 1))})["y"]
    state = np.zeros((1, 4, 3), np.float32)
    for frame, own in zip(X, got, strict=False):
        wanted, state = run_plainly(model, {"x": np.stack([frame] * 4), "h": state, "gain": gain})
        assert_near(wanted[0], own, 90)


def test_a_batch_behind_the_steps():
    model = parsed("net (float[5,8,4] x) => (float[1,8,3] y) { all, y = LSTM<hidden_size=3>(x, iw, rw) }", **RECURRENT)
    x = normal(8, 5, 4)
    written = qonnx_tools.quantize(model, x, passes="fast")
    assert input_shapes(written) == [(5, 1, 4)]
    assert_near(run_plainly(model, {"x": x.transpose(1, 0, 2)})[0], predicted(written, {"x": x})["y"])


def test_a_file_that_was_quantized_with_its_batch():
    foreign = quantized(plain(), {"x": X})
    assert input_shapes(foreign) == [(1, 4, 4)]
    assert input_shapes(foreign, inputs={"x": [4, 4, 4]}) == [(4, 4, 4)]
    assert_near(WANTED, predicted(foreign, {"x": X})["y"])
    assert qonnx_tools.evaluate(plain(), foreign, X[:23]).worst.sqnr_db > 25


@pytest.mark.parametrize(("data", "shape"), [(X, (1, 4, 4)), (X.reshape(6, 4, 4, 4), (4, 4, 4))])
def test_saved_statistics_load_without_data(tmp_path, data, shape):
    path = tmp_path / "statistics.json"
    qonnx_tools.quantize(plain(), data, passes=["simplify", Calibrate(save=path)])
    written = qonnx_tools.quantize(plain(), passes=["simplify", Calibrate(load=path), "insert_qdq"])
    assert input_shapes(written) == [shape]


def test_statistics_from_when_every_batch_stayed_still_load(tmp_path):
    path = tmp_path / "statistics.json"
    quantized(plain(), {"x": X}, [Calibrate(save=path)])
    saved = Statistics.load(path)
    Statistics(saved.model, saved.tensors).save(path)
    written = qonnx_tools.quantize(plain(), X, passes=[Calibrate(load=path), "insert_qdq"])
    assert input_shapes(written) == [(4, 4, 4)]
