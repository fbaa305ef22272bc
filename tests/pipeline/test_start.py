"""`start:`, and the refusals that recommend it."""

import json
import re

import numpy as np
import onnx
import pytest

import qonnx_tools
from qonnx_tools import QonnxError, convert
from qonnx_tools.graph import Session
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.projects import command, write_project

X = np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32)


def front_end_and_network(features=6, batch=1):
    """The model, the tensor between its parts, and the values of that tensor for `X`."""
    b = Builder()
    x = b.input(batch, 8, name="x")
    inner = b.Cos(b.MatMul(x, b.weights(8, features)))
    # As exporters write it, the network takes the batch size from the input.
    shape = b.Concat(b.Shape(x, end=1), [-1], axis=0)
    model = b.model(b.Gemm(b.Reshape(inner, shape), b.weights(features, 3)))
    return model, inner, inner_values(model, inner)


def inner_values(model, name):
    session = Session(model, [name])
    return np.concatenate([session.run({"x": row[None]})[name] for row in X])


def assert_computes_the_rest(quantized, model, name, values):
    assert [value.name for value in quantized.graph.input] == [name]
    assert "Cos" not in {node.op_type for node in quantized.graph.node}
    assert sqnr(run_onnx(model, {"x": X})[0], run_onnx(quantized, {name: values})[0]) > 30


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize("form", ["inner", "original", "iterator"])
def test_data_is_for_the_start_or_for_the_original_input(form, batch):
    model, name, values = front_end_and_network(batch=batch)
    data = {"inner": values, "original": X, "iterator": iter(X)}[form]
    quantized = qonnx_tools.quantize(model, data, passes="fast", start=[name])
    assert_computes_the_rest(quantized, model, name, values)
    assert bool(quantized.graph.input[0].type.tensor_type.shape.dim[0].dim_param) == (batch != 1)
    assert qonnx_tools.evaluate(model, quantized, X, start=[name]).samples == len(X)


def test_data_that_fits_both_is_told_by_its_name_or_by_the_config(tmp_path):
    model, name, values = front_end_and_network(features=8)
    by_name = [qonnx_tools.quantize(model, data, passes="fast", start=[name]) for data in ({"x": X}, {name: values})]
    assert by_name[0] == by_name[1]

    config = write_project(tmp_path, model, start=name)
    np.save(tmp_path / "data.npy", X)
    with pytest.raises(QonnxError, match=r"fits both .* `feeds: inputs`"):
        convert(config, calibration="data.npy")
    convert(config, calibration={"path": "data.npy", "feeds": "inputs"})
    assert onnx.load(tmp_path / "build/net.qdq.onnx") == by_name[0]


def test_labels_follow_the_samples_that_are_computed(tmp_path):
    model, name, _ = front_end_and_network()
    chosen = run_onnx(model, {"x": X})[0].reshape(len(X), -1).argmax(1)
    np.savez(tmp_path / "labelled.npz", x=X, labels=np.array(["a", "b", "c"])[chosen])
    evaluation = {"path": "labelled.npz", "classes": ["a", "b", "c"]}
    report = convert(write_project(tmp_path, model, start=name, evaluation=evaluation)).report
    assert report.evaluation.classes.original.top_1 == 1


def test_dynamic_sizes_come_from_either_kind_of_data():
    b = Builder()
    inner = b.Cos(b.Slice(b.input(1, "length", name="x"), [2], [100], [1]))
    model = b.model(b.Relu(inner))
    for data in ({"x": X}, {inner: np.cos(X[:, 2:])}):
        quantized = qonnx_tools.quantize(model, data, passes="fast", start=[inner])
        assert [size.dim_value for size in quantized.graph.input[0].type.tensor_type.shape.dim] == [1, 6]


def test_state_before_the_start_is_carried_for_the_data_and_then_gone():
    b = Builder()
    x, early, late = b.input(1, 8, name="x"), b.input(1, 8, name="early"), b.input(1, 3, name="late")
    total = b.Add(x, early)
    smoothed = b.Add(b.Gemm(total, b.weights(8, 3)), b.Mul(late, 0.5))
    model = b.model(b.Relu(smoothed), total, smoothed)
    keys = {"passes": "fast", "start": [total], "state": {"early": total, "late": smoothed}}
    quantized = qonnx_tools.quantize(model, {"x": X}, **keys)
    assert [value.name for value in quantized.graph.input] == [total, "late"]
    assert quantized == qonnx_tools.quantize(model, {total: np.cumsum(X, 0)}, **keys)


@pytest.mark.parametrize(
    "start, data, message",
    [
        (["x"], X, 'start: no node of the model computes "x"'),
        (["value1_0", "value1_0"], X, "listed twice"),
        (["value5_0"], X, "computes no output from"),
        (["value0_0", "value1_0"], X, 'computes no output from "value0_0"'),
        (["value1_0"], X[:, :5], r'(?s)takes \[1, 6\].*Nor is the data for .* "x" takes \[1, 8\]'),
    ],
)
def test_faults_are_named(start, data, message):
    with pytest.raises(QonnxError, match=message):
        qonnx_tools.quantize(front_end_and_network()[0], data, passes="fast", start=start)


def unsupported(b, x, kind):
    """Of a kind that onnxruntime can run, or of one that it cannot."""
    if kind == "unknown":
        return b.node("Mystery", x, domain="com.example")
    return b.node("Trilu", x, domain="com.microsoft", upper=1)


def chain(kind, *places):
    """Three dense layers, with unsupported nodes before those at `places`. A fold renames the tensors round them."""
    b = Builder()
    x = b.Mul(b.input(1, 8, name="x"), 2.0)
    for place in range(4):
        if place in places:
            x = b.Identity(unsupported(b, b.Identity(x), kind))
        if place < 3:
            x = b.Add(b.MatMul(x, b.weights(8, 8)), b.weights(8))
    return b.model(x)


def recommended(message):
    return {key: json.loads(names) for key, names in re.findall(r"`(start|outputs): (\[.*?\])`", message)}


@pytest.mark.parametrize("kind", ["known", "unknown"])
@pytest.mark.parametrize("places, keys", [([0], {"start"}), ([3], {"outputs"}), ([0, 3], {"start", "outputs"})])
def test_following_a_refusal_works(tmp_path, capsys, kind, places, keys):
    config = write_project(tmp_path, chain(kind, *places))
    status, _, message = command(capsys, "run", config)
    advice = recommended(message)
    assert status == 1 and advice.keys() == keys and "plugin" not in message

    settings = [part for key, names in advice.items() for part in ("--set", f"{key}={json.dumps(names)}")]
    if kind == "unknown" and "start" in keys:
        status, _, message = command(capsys, "run", config, *settings)
        assert status == 1 and f'Give data for "{advice["start"][0]}"' in message
        np.savez(tmp_path / "calibration.npz", **{advice["start"][0]: X})
    status, _, message = command(capsys, "run", config, *settings)
    assert status == 0, message
    assert (
        sum(node.op_type in ("Gemm", "MatMul") for node in onnx.load(tmp_path / "build/net.qdq.onnx").graph.node) == 3
    )


def test_a_node_in_the_middle_needs_a_plugin():
    b = Builder()
    model = b.model(b.Gemm(unsupported(b, b.Gemm(b.input(1, 8), b.weights(8, 8)), "known"), b.weights(8, 3)))
    with pytest.raises(QonnxError, match='add "Trilu" in a plugin') as refusal:
        qonnx_tools.quantize(model, X, passes="fast")
    assert not recommended(str(refusal.value))


def test_the_advice_has_every_tensor_that_crosses_the_cut():
    b = Builder()
    scaled = b.Mul(b.input(1, 8, name="x"), 2.0)
    odd = unsupported(b, scaled, "known")
    hidden = b.Gemm(b.Add(b.Add(odd, scaled), b.input(1, 8, name="other")), b.weights(8, 8))
    scores = b.Gemm(hidden, b.weights(8, 8))
    model = b.model(b.Relu(hidden), b.Add(unsupported(b, scores, "known"), hidden))
    data = random_data(model)
    with pytest.raises(QonnxError) as refusal:
        qonnx_tools.quantize(model, data, passes="fast")
    advice = recommended(str(refusal.value))
    assert advice == {"start": [scaled, odd], "outputs": [model.graph.output[0].name, scores, hidden]}
    quantized = qonnx_tools.quantize(model, data, passes="fast", **advice)
    assert [value.name for value in quantized.graph.input] == [scaled, odd, "other"]


def test_a_quantized_model_is_refused_with_a_start_that_works():
    b = Builder()
    odd = unsupported(b, b.qdq(b.input(1, 8), 0.05), "known")
    model = b.model(b.qdq(b.Gemm(b.qdq(odd, 0.01), b.qdq(b.constant(b.weights(8, 3)), 0.02)), 0.05))
    with pytest.raises(QonnxError) as refusal:
        qonnx_tools.compile(model)
    compiled = qonnx_tools.compile(model, self_check=False, **recommended(str(refusal.value)))
    assert [port.name for port in compiled.program.inputs] == [odd]


def test_what_an_exporter_left_invalid_can_be_started_after():
    b = Builder(opset=12)
    spectrum = b.Real(b.RFFT(b.input(1, 14), np.array([14], np.int32)))
    model = b.model(b.Gemm(spectrum, b.weights(8, 3)))
    with pytest.raises(QonnxError, match="give the source model") as refusal:
        qonnx_tools.quantize(model, random_data(model), passes="fast")
    quantized = qonnx_tools.quantize(model, X, passes="fast", **recommended(str(refusal.value)))
    assert [value.name for value in quantized.graph.input] == [spectrum]
