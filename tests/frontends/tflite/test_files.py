"""Old, odd and damaged files, and the check of a translation."""

import subprocess
import sys

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.frontends.tflite.layer import TRANSLATIONS
from tests.frontends.tflite.agreement import assert_agrees, in_onnxruntime
from tests.frontends.tflite.cases import conv, dense, depthwise
from tests.frontends.tflite.files import (
    Tensor,
    finished,
    flatbuffers,
    in_micro,
    samples,
    schema,
    serialized,
    translated,
)

pytestmark = pytest.mark.frameworks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def edited(graph, edit):
    model = schema.ModelT.InitFromPackedBuf(serialized(graph), 0)
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def assert_loads_as(graph, path):
    inputs = samples(graph)
    (got,) = in_onnxruntime(load_model(path), inputs)
    np.testing.assert_allclose(got, in_micro(graph, inputs)[0], atol=1)


def test_a_depthwise_bias_may_have_the_axis_of_its_weights():
    graph = finished(lambda b: depthwise(b, 2), np.int8)
    graph.operators[0].inputs[2].axis = 3
    assert_agrees(graph, in_micro)


def test_a_channel_of_zeros_may_have_the_scale_zero():
    graph = finished(conv, np.int8)
    for tensor in graph.operators[0].inputs[1:]:
        tensor.data[2] = 0
        tensor.scale[2] = 0
    assert_agrees(graph, in_micro)


def test_a_constant_of_zeros_may_have_the_scale_zero():
    graph = finished(lambda b: b.ADD(b.input(2, 4), b.values(4), table="Add"), np.int16)
    zeros = graph.operators[0].inputs[1]
    zeros.data[:] = 0
    inputs = samples(graph)
    (wanted,) = in_micro(graph, inputs)
    zeros.scale = 0
    assert_agrees(graph, lambda *_: [wanted], steps=2)


def test_zeros_that_are_filled_in_to_a_dynamic_size_may_have_the_scale_zero():
    def build(b):
        x = b.input(2, 4)
        return b.ADD(x, b.FILL(b.SHAPE(x, table="Shape", outType=2, results=[np.int32]), 1.0), table="Add")

    graph = finished(build, np.int16)
    filling = graph.operators[1]
    filling.inputs[1].data[...] = filling.inputs[1].scale = filling.outputs[0].scale = 0
    graph.inputs[0].signature = (-1, 4)
    graph.outputs[0].scale = graph.inputs[0].scale
    (x,) = samples(graph)
    np.testing.assert_array_equal(in_onnxruntime(translated(graph), [x])[0], x)


def test_an_old_file_numbers_its_operators_in_one_byte(path):
    def forget_the_wide_field(model):
        for code in model.operatorCodes:
            code.builtinCode = 0

    graph = finished(conv, np.int8)
    path.write_bytes(edited(graph, forget_the_wide_field))
    assert_loads_as(graph, path)


def test_what_is_appended_to_a_file_is_ignored(path):
    """Tools for metadata append a zip archive with the labels."""
    graph = finished(conv, np.int8)
    path.write_bytes(serialized(graph) + b"PK\x03\x04labels.txt")
    assert_loads_as(graph, path)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.6, 0.9])
def test_a_file_that_is_cut_short_is_named(path, share):
    content = serialized(finished(conv, np.int8))
    path.write_bytes(content[: int(len(content) * share)])
    with pytest.raises(QonnxError, match=r"model\.tflite: is damaged or cut short"):
        load_model(path)


def test_a_c_array_of_the_file_is_not_taken_for_it(path):
    path.write_text("const unsigned char model[] = {0x1c, 0x00, 0x00, 0x00, 0x54, 0x46, 0x4c, 0x33};")
    with pytest.raises(QonnxError, match="no TFLite flatbuffer"):
        load_model(path)


def test_compressed_weights_are_not_read_as_plain_ones(path):
    def mark(model):
        model.metadata = [schema.MetadataT(name="COMPRESSION_METADATA")]

    path.write_bytes(edited(finished(conv, np.int8), mark))
    with pytest.raises(QonnxError, match="from before the compression"):
        load_model(path)


@pytest.mark.filterwarnings("ignore:the fixed batch")
@pytest.mark.parametrize(
    ("dtype", "inputs", "rows"), [(np.int8, None, 3), (np.int8, {"tensor0": [1, 12]}, 1), (np.float32, None, 1)]
)
def test_a_quantized_file_keeps_the_batch_that_its_firmware_feeds(dtype, inputs, rows):
    proto = translated(finished(lambda b: dense(b, 3, 12), dtype))
    converted = qonnx_tools.quantize(proto, passes="auto" if dtype is np.int8 else "float", inputs=inputs)
    assert f"_INPUT_0_ELEMENTS {rows * 12}" in qonnx_tools.compile(converted, self_check=False).header


def with_custom_end(kind):
    graph = finished(conv, np.int8)
    features = graph.outputs[0]
    features.name = "body/conv"
    graph.outputs = [graph.operator(kind, features, results=[Tensor(np.float32, (1, 3), name="head/decode")])]
    return graph


def test_code_for_an_accelerator_is_refused():
    with pytest.raises(QonnxError, match=r'"head/decode" \(ethos-u\).*the file that Vela started from'):
        translated(with_custom_end("ethos-u"))


def test_a_custom_operator_is_refused_with_the_outputs_that_leave_it_out(path):
    path.write_bytes(serialized(with_custom_end("MyDecoder")))
    with pytest.raises(QonnxError, match=r'MyDecoder "head/decode.*not supported.*outputs: ') as refusal:
        qonnx_tools.compile(path)
    advised = str(refusal.value).partition("outputs: [")[2].partition("]")[0].strip("\"'")
    compiled = qonnx_tools.compile(qonnx_tools.quantize(path, outputs=[advised]))
    plain = finished(conv, np.int8)
    (x,) = samples(plain)
    (got,) = compiled.predict({"tensor0": x}).values()
    result = plain.outputs[0]
    wanted = (in_micro(plain, [x])[0].astype(int) - result.zero_point) * result.scale
    np.testing.assert_allclose(got.reshape(wanted.shape), wanted, atol=1.01 * result.scale)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_translation_that_differs_from_the_kernel_stops_the_run(path, monkeypatch, dtype):
    graph = finished(lambda b: b.TANH(conv(b)), dtype)
    graph.outputs[0].name = "head/tanh"
    path.write_bytes(serialized(graph))
    monkeypatch.setitem(TRANSLATIONS, "TANH", lambda layer: layer.add("Sigmoid", layer.real(0)))
    with pytest.raises(QonnxError, match=r'"head/tanh" \(TANH\): LiteRT computes.*compare_rewrites: false'):
        load_model(path)


def test_the_config_can_turn_the_check_off(path, monkeypatch):
    path.write_bytes(serialized(finished(lambda b: b.TANH(conv(b)), np.int8)))
    monkeypatch.setitem(TRANSLATIONS, "TANH", lambda layer: layer.add("Sigmoid", layer.real(0)))
    config = path.with_name("passes.yaml")
    config.write_text("model: model.tflite\noutput: out\ncompare_rewrites: false\n")
    qonnx_tools.convert(config)
    assert list(path.with_name("out").glob("*.c"))


def test_reading_a_file_imports_no_tensorflow(path):
    path.write_bytes(serialized(finished(conv, np.int8)))
    script = (
        "import sys; from qonnx_tools.frontends import load_model; load_model(sys.argv[1]);"
        "assert not {'keras', 'tensorflow', 'tf2onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
