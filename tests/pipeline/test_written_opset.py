"""The opset of the files that runs write, and what other toolchains and our own back end make of them."""

import json

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import qonnx_tools
from qonnx_tools.calibrate.collect import Collector
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.passes.calibrate import Calibrate
from qonnx_tools.passes.insert_qdq import InsertQdq
from tests.builder import Builder, random_data, sqnr
from tests.graph.test_lowest_opset import opset_of
from tests.projects import write_project
from tests.rewriting import ops, run_plainly

EVERY_LAYER = ["fast", {"insert_qdq": {"only_faster": False}}]
SYMMETRIC = ["int8", {"insert_qdq": {"symmetric": True}}]


def network():
    """With operators whose form changed after opset 13, as PyTorch's exporter writes them."""
    b = Builder()
    x = b.Pad(b.input("batch", 2, 6, 6, name="x"), [1, 1], None, [3], mode="reflect")
    x = b.Relu(b.Conv(x, b.weights(7, 2, 3, 3), b.weights(7), name="first"))
    x, other = b.Split(b.Resize(x, None, [2.0, 2.0], axes=[2, 3]), axis=1, num_outputs=2, outputs=2)
    x = b.Add(b.Conv(x, b.weights(3, 4, 1, 1), name="second"), other)
    x = b.Reshape(b.ReduceMean(x, [3], noop_with_empty_axes=0), [-1, 24], allowzero=1)
    return b.model(b.Gemm(x, b.weights(5, 24), b.weights(5), transB=1, name="dense"))


def with_newer_operators():
    b = Builder()
    x = b.HardSwish(b.Gemm(b.input("batch", 8, name="x"), b.weights(16, 8), transB=1), name="swish")
    x = b.LayerNormalization(b.Gemm(x, b.weights(16, 16), transB=1), 1 + b.weights(16) / 4, b.weights(16), name="norm")
    return b.model(b.Gemm(b.Gelu(b.Gemm(x, b.weights(16, 16), transB=1), name="gelu"), b.weights(4, 16), transB=1))


def recurrent():
    b = Builder()
    x = b.Transpose(b.input(1, 5, 4, name="x"), perm=[1, 0, 2])
    return b.model(b.GRU(x, b.weights(1, 9, 4), b.weights(1, 9, 3), hidden_size=3, name="memory"))


def quantized(model, **keys):
    return qonnx_tools.quantize(model, random_data(model, 32), **keys)


@pytest.mark.parametrize("passes", ["fast", "float"])
def test_the_c_is_the_same_from_every_opset(passes):
    lowest, latest = (quantized(network(), passes=passes, opset=opset) for opset in (None, 21))
    assert (opset_of(lowest), lowest.ir_version, opset_of(latest)) == (13, 7, 21)
    assert [node.name for node in lowest.graph.node] == [node.name for node in latest.graph.node]
    assert metadata_of(lowest) == metadata_of(latest)
    first, second = (qonnx_tools.compile(each, target="cortex-m4", self_check=False) for each in (lowest, latest))
    assert first.files == second.files


def test_a_run_writes_the_same_c_report_and_metadata_in_every_opset(tmp_path):
    b = Builder()
    x = b.ReduceMean(b.input(1, 4, 3, name="x"), [2], keepdims=0)
    model = b.model(b.Tanh(b.Gemm(b.Concat(x, b.input(1, 4, name="previous"), axis=1), b.weights(8, 3))), x)
    state = {"previous": x}
    passes = ["fast", {"insert_qdq": {"overrides": [{"op": "Tanh", "float": True}]}}]
    found = []
    for opset in (None, 21):
        config = write_project(tmp_path / str(opset), model, state=state, passes=passes, opset=opset)
        folder = qonnx_tools.convert(config).folder
        written = onnx.load(folder / "net.qdq.onnx")
        assert opset_of(written) == (opset or 13)
        layers = json.loads((folder / "report.json").read_text("utf-8"))["layers"]
        found.append(((folder / "net.c").read_bytes(), layers, metadata_of(written)))
    assert found[0] == found[1]
    assert {"qonnx_tools.state", "qonnx_tools.float_steps"} <= set(found[0][2])


@pytest.mark.parametrize(
    ("passes", "least"),
    [("fast", 25), ("float", 100), (["fast", {"insert_qdq": {"overrides": [{"name": "norm", "float": True}]}}], 25)],
)
def test_operators_that_are_spelled_out_compile(passes, least):
    model = with_newer_operators()
    result = quantized(model, passes=passes, opset=13)
    assert not {"HardSwish", "LayerNormalization", "Gelu"} & set(ops(result).split())
    feed = random_data(model, 8)
    (got,) = qonnx_tools.compile(result, self_check=False).predict(feed).values()
    assert sqnr(run_plainly(model, feed)[0], got) > least


def test_auto_keeps_to_8_bits_where_the_opset_has_no_more():
    assert opset_of(quantized(network())) == 21
    assert opset_of(quantized(network(), opset=13)) == 13


@pytest.mark.parametrize(
    ("make", "passes", "cause"),
    [
        (network, "int16", "the type int16"),
        (network, "int4", "the type int4"),
        (network, "mixed", "choose_widths"),
        (network, ["fast", {"insert_qdq": {"overrides": [{"name": "dense", "weight_bits": 12}]}}], 'int16 of "dense"'),
        (recurrent, "fast", 'int16 inside Scan "memory'),
    ],
)
def test_wide_types_are_refused_before_calibration(monkeypatch, make, passes, cause):
    monkeypatch.delattr(Collector, "collect")
    with pytest.raises(QonnxError, match=f"`opset: 20` cannot hold .*{cause}.*Set `opset: 21`"):
        quantized(make(), passes=passes, opset=20)


def test_a_newer_node_is_refused_before_calibration(monkeypatch):
    b = Builder()
    x = b.Conv(b.input(1, 2, 6, 6), b.weights(2, 2, 1, 1))
    model = b.model(b.AveragePool(x, kernel_shape=[2, 2], dilations=[2, 2], name="pool"))
    assert opset_of(quantized(model, passes="fast", opset=19)) == 19
    monkeypatch.delattr(Collector, "collect")
    with pytest.raises(QonnxError, match=r'cannot hold AveragePool "pool".*Set `opset: 19`'):
        quantized(model, passes="fast", opset=18)


def test_a_recurrent_layer_fits_opset_13_in_float():
    assert opset_of(quantized(recurrent(), passes="float", opset=13)) == 13


def test_statistics_still_suit_a_model_that_one_call_hands_to_the_next():
    model = network()
    assert opset_of(InsertQdq()(Calibrate()(model, random_data(model)))) == 13
    calibrated = quantized(model, passes=["optimize", "calibrate"])
    assert opset_of(qonnx_tools.quantize(calibrated, passes=["insert_qdq"])) == 13


@pytest.mark.parametrize(
    "keys",
    [
        {"passes": "fast"},
        {"passes": "auto"},
        {"passes": "int4", "min_sqnr": 0},
        {"passes": EVERY_LAYER, "target": "onnx"},
        {"passes": EVERY_LAYER, "target": "onnx", "opset": 19},
        {"passes": SYMMETRIC, "target": "onnx"},
    ],
)
def test_a_default_session_and_the_reference_evaluator_agree_with_the_original(keys):
    model = network()
    result = quantized(model, **keys)
    onnx.checker.check_model(result, full_check=True)
    feed = random_data(model, 8)
    (wanted,) = run_plainly(model, feed)
    (as_written,) = run_plainly(result, feed)
    assert sqnr(wanted, as_written) > (15 if keys["passes"] == "int4" else 30)
    # The reference evaluator has no DequantizeLinear below opset 19.
    evaluated = result if opset_of(result) >= 19 else onnx.version_converter.convert_version(result, 19)
    assert sqnr(as_written, ReferenceEvaluator(evaluated).run(None, feed)[0]) > 35
    if keys.get("target") == "onnx":  # Files for C may saturate its kernels.
        assert sqnr(as_written, ort.InferenceSession(result.SerializeToString()).run(None, feed)[0]) > 35


@pytest.mark.parametrize("target", ["onnx", "cortex-m4"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_the_settings_for_symmetric_int8_give_nothing_else(target, per_channel):
    passes = ["int8", {"insert_qdq": {"symmetric": True, "per_channel": per_channel}}]
    result = quantized(network(), passes=passes, target=target)
    assert opset_of(result) == 13
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    makers = {node.output[0]: node for node in result.graph.node}
    for node in result.graph.node:
        if node.op_type in ("Conv", "Gemm"):
            assert {makers[name].op_type for name in node.input} == {"DequantizeLinear"}
            assert np.abs(constants[makers[node.input[1]].input[0]].astype(int)).max() <= 127
        if node.op_type.endswith("Linear"):
            zero_point = constants[node.input[2]]
            assert not zero_point.any()
            assert zero_point.dtype == (np.int32 if "bias" in node.name else np.int8)
            assert zero_point.ndim == (per_channel and node.input[0] in constants)
