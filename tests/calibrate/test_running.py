import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper

from qonnx_tools.calibrate.gradients import Gradients
from qonnx_tools.calibrate.network import Network
from qonnx_tools.data import Samples
from qonnx_tools.graph import Model
from qonnx_tools.graph.runner import Runner
from qonnx_tools.graph.state import STATE_KEY
from qonnx_tools.passes.base import Context, run_passes
from qonnx_tools.passes.registry import load_passes
from qonnx_tools.progress import with_progress
from tests.builder import Builder, random_data

LAYERS = {
    "strided conv": lambda b, x: b.Relu(b.Conv(x, b.weights(6, 2, 3, 2), group=2, strides=[2, 3], pads=[0, 2, 1, 0])),
    "dilated conv": lambda b, x: b.Clip(b.Conv(x, b.weights(3, 4, 2, 1), dilations=[2, 1], pads=[1] * 4), 0.0, 1.0),
    "dense": lambda b, x: b.Gemm(b.Flatten(b.Transpose(x, perm=[0, 2, 3, 1])), b.weights(120, 5), alpha=2.0),
    "max pool": lambda b, x: b.MaxPool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0]),
    "average pool": lambda b, x: b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 1]),
    "gate": lambda b, x: b.Mul(x, b.Sigmoid(b.GlobalAveragePool(x))),
    "reductions": lambda b, x: b.Sub(b.ReduceMax(x, [2], keepdims=0), b.ReduceSum(x, [-2], keepdims=0)),
    "movement": lambda b, x: b.Concat(b.Pad(b.Slice(x, [1], [4], [3]), [0, 0, 0, 1, 0, 0, 0, 0], 2.0), x, x, axis=3),
    "attention": lambda b, x: b.MatMul(b.Softmax(b.MatMul(x, b.Transpose(x, perm=[0, 1, 3, 2]))), x),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_predict_what_a_small_change_does(name):
    b = Builder()
    y = LAYERS[name](b, b.input(1, 4, 5, 6, name="x"))
    proto = b.model(y)
    network = Network(Model.from_proto(proto))
    gradients = Gradients(network)
    runner = Runner(network.parts.proto, gradients.needs)
    x, change = (random_data(proto, 32, seed)["x"][:, None] for seed in (0, 1))
    found = gradients.of(runner.run({"x": x}))
    above, below = (runner.run({"x": x + step * change})[y] for step in (np.float32(1e-3), np.float32(-1e-3)))
    measured = ((above - below) / 2e-3 * found[y]).reshape(32, -1).sum(1)
    predicted = (found["x"] * change).reshape(32, -1).sum(1)
    assert np.median(np.abs(predicted - measured)) < 0.02 * measured.std()


def test_an_operator_without_a_rule_gets_gradients_of_the_right_size():
    b = Builder()
    weights = b.weights(4, 4, 2, 2) * 7
    y = b.ConvTranspose(b.input(1, 4, 5, 5, name="x"), weights, strides=[2, 2])
    proto = b.model(y)
    network = Network(Model.from_proto(proto))
    gradients = Gradients(network)
    found = gradients.of(Runner(network.parts.proto, gradients.needs).run({"x": random_data(proto)["x"][:, None]}))
    assert np.mean(found["x"] ** 2) / np.mean(found[y] ** 2) == pytest.approx((weights**2).sum() / 4, rel=0.1)


def test_tensors_inside_a_loop_are_seen_at_every_step():
    def declared(*names):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in names]

    nodes = [helper.make_node("Add", ["total", "item"], ["sum"]), helper.make_node("Relu", ["sum"], ["next"])]
    body = helper.make_graph(nodes, "body", declared("total", "item"), declared("next"))
    b = Builder()
    proto = b.model(b.Scan(np.zeros(2, np.float32), b.input(3, 2, name="x"), body=body, num_scan_inputs=1))
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    seen = Runner(proto, ["sum", "item"]).run({"x": x})
    assert np.array_equal(seen["sum"], x.cumsum(1))
    assert np.array_equal(seen["item"], x)


class Made(Samples):
    source = "the generator"

    def __init__(self, count, make, recordings=None):
        self._count = count
        self._make = make
        self._recordings = recordings

    def __len__(self):
        return self._count

    def __iter__(self):
        return ({"x": self._make(index)} for index in range(self._count))

    @property
    def recordings(self):
        return self._recordings


def test_state_is_carried_within_each_recording_and_has_one_encoding():
    b = Builder()
    total = b.Add(b.input(1, 1, name="x"), b.input(1, 1, name="state"))
    model = Model.from_proto(b.model(total))
    model.metadata[STATE_KEY] = f'{{"state": "{total}"}}'
    samples = Made(12, lambda _: np.ones((1, 1), np.float32), np.repeat([0, 1], [5, 7]))
    run_passes(model, load_passes(["calibrate", "insert_qdq"]), Context(samples))
    scales = sorted(float(node.inputs[1].values) for node in model.nodes if node.op == "QuantizeLinear")
    assert scales == pytest.approx([1 / 255, 7 / 255, 7 / 255])


@pytest.mark.parametrize("passes", [[{"calibrate": {"method": "kld"}}], "int8"], ids=["kld", "int8"])
def test_memory_does_not_grow_with_the_samples(passes, monkeypatch):
    for bound in ("calibrate.network.BATCH_VALUES", "calibrate.dataset.KEPT_VALUES", "quantizer.fitting.LIVE_VALUES"):
        monkeypatch.setattr(f"qonnx_tools.{bound}", 1 << 17)
    b = Builder()
    proto = b.model(
        b.Conv(b.Relu(b.Conv(b.input(1, 2, 64, 64, name="x"), b.weights(2, 2, 1, 1))), b.weights(2, 2, 1, 1))
    )
    steps = load_passes(passes)
    peaks = []
    for count in (24, 24, 240):
        samples = Made(count, lambda seed: np.random.default_rng(seed).standard_normal((1, 2, 64, 64), np.float32))
        tracemalloc.start()
        run_passes(Model.from_proto(proto), steps, Context(samples))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(capsys, monkeypatch):
    assert list(with_progress(range(3), "Counting", 3)) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert list(with_progress(range(3), "Counting", 3)) == [0, 1, 2]
    assert "Counting" in capsys.readouterr().err
