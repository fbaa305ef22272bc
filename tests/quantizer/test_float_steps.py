"""Float steps between quantized neighbours: by an override, and as the last remedy of `auto`."""

import json

import numpy as np
import onnx
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.float_steps import FloatSteps
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.lower import lower
from qonnx_tools.program import all_ops
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.projects import classifier, command, write_project
from tests.quantized import quantized, simulated


def in_float(*selectors):
    return ["int8", {"insert_qdq": {"overrides": [each | {"float": True} for each in selectors]}}]


def float_steps(qdq):
    return FloatSteps.of(metadata_of(qdq)).names


def kinds(program):
    return [type(op).__name__ for op, _ in all_ops(program.steps)]


def test_a_named_layer_keeps_its_float_weights_between_quantized_neighbours():
    model = classifier()
    data = random_data(model)
    qdq = quantized(model, data, in_float({"name": "dense"}))
    onnx.checker.check_model(qdq, full_check=True)
    program = lower(qdq)
    assert float_steps(qdq) == {"dense"}
    assert kinds(program)[-5:] == ["MaxPool", "ToFloat", "FloatConv", "FromFloat", "Softmax"]
    assert sqnr(run_onnx(qdq, data)[0], simulated(program, data)[0]) > 40


def test_no_quantizer_lies_between_float_steps_or_at_their_ports():
    model = classifier()
    data = random_data(model)
    qdq = quantized(model, data, in_float({"name": "*"}))
    assert not any(node.op_type == "QuantizeLinear" for node in qdq.graph.node)
    assert (
        sqnr(
            run_onnx(model, data)[0],
            qonnx_tools.compile(qdq, self_check=False).predict(data)[model.graph.output[0].name][:, None],
        )
        > 110
    )


def test_an_operator_with_only_a_float_form_needs_no_setting():
    b = Builder()
    x = b.Sigmoid(b.Gemm(b.input(1, 6), b.weights(4, 6), transB=1))
    model = b.model(b.Gemm(b.Pow(x, np.float32([0.5, 1.5, 2, 3]), name="gamma"), b.weights(3, 4), transB=1))
    data = random_data(model, 64)
    qdq = qonnx_tools.quantize(model, data)
    assert float_steps(qdq) == {"gamma"}
    assert sqnr(run_onnx(model, data)[0], simulated(lower(qdq), data)[0]) > 30


def test_an_override_after_a_recipe_that_matches_nothing_is_an_error():
    with pytest.raises(QonnxError, match='"dens" matches no layer'):
        quantized(classifier(), random_data(classifier()), in_float({"name": "dens"}))


def pressure_sensor():
    """Readings that vary by a millionth about a level which changes from sample to sample, then an ordinary network."""
    b = Builder()
    x = b.input(1, 32, name="x")
    features = b.Sub(x, b.ReduceMean(x, [1], name="level"), name="centre")
    hidden = b.Relu(b.Gemm(features, b.weights(64, 32), transB=1, name="hidden"))
    random = np.random.default_rng(0)
    data = random.normal(size=(128, 32)) + random.uniform(-6e4, 6e4, (128, 1))
    return b.model(b.Gemm(hidden, b.weights(4, 64), transB=1, name="head")), {"x": data.astype(np.float32)}


def test_auto_takes_float_for_just_what_16_bits_cannot_hold(tmp_path, capsys):
    model, data = pressure_sensor()
    config = write_project(tmp_path, model, passes="auto", target="cortex-m0plus", self_check=True)
    np.savez(tmp_path / "calibration.npz", **data)
    status, summary, warnings = command(capsys, "run", config)
    assert (status, warnings) == (0, "")
    report = json.loads((tmp_path / "build/report.json").read_text("utf-8"))
    assert report["noise"]["sqnr_db"] > 27
    assert set(report["floats"]["steps"]) == {"level", "centre"}
    assert f'about {report["floats"]["steps"]["centre"]:,} for "centre"' in summary
    assert "no FPU" in summary
    assert "typedef float net_input_0_t" in (tmp_path / "build/net.h").read_text()


@pytest.mark.parametrize(("key", "limit"), [("ram", 200), ("flash", 4500)])
def test_a_limit_that_rules_out_float_is_named(key, limit):
    with pytest.raises(QonnxError, match=rf"Set `{key}: \d+`"):
        qonnx_tools.quantize(*pressure_sensor(), **{key: limit})


def test_auto_can_be_told_to_stay_in_integers():
    passes = ["simplify", "calibrate", {"auto_widths": {"float_steps": False}}, "insert_qdq"]
    with pytest.raises(QonnxError, match="16 bits are too few"):
        qonnx_tools.quantize(*pressure_sensor(), passes=passes)


def test_a_model_that_does_well_has_no_float_code():
    model = classifier()
    compiled = qonnx_tools.compile(qonnx_tools.quantize(model, random_data(model, 64)), self_check=False)
    assert "QONNX_FLOATS" not in compiled.source
