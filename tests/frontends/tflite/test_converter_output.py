import numpy as np
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from tests.builder import run_onnx, sqnr

pytestmark = pytest.mark.frameworks
tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("tf_keras")

IMAGES = np.random.default_rng(0).uniform(-1, 1, (16, 8, 8, 2)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [layers.Conv2D(8, 3, activation="gelu"), layers.Flatten(), layers.Dense(5, name="score")]
    return keras.Sequential([keras.Input((8, 8, 2), name="image"), *stack])


def write(model, path, quantized=False, ends=tf.float32):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if quantized:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image[None]] for image in IMAGES)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = ends
    path.write_bytes(converter.convert())
    return path


@pytest.mark.parametrize(("quantized", "least_db"), [(False, 100), (True, 30)])
def test_float_and_int8_files_compute_the_model(model, tmp_path, quantized, least_db):
    proto = load_model(write(model, tmp_path / "model.tflite", quantized))
    assert [value.name for value in (*proto.graph.input, *proto.graph.output)] == ["image", "score"]
    assert any(node.op_type == "QuantizeLinear" for node in proto.graph.node) == quantized
    assert sqnr(model(IMAGES), run_onnx(proto, {"image": IMAGES})[0][:, 0]) > least_db


def test_int8_inputs_and_outputs_stay_codes(model, tmp_path):
    path = write(model, tmp_path / "model.tflite", quantized=True, ends=tf.int8)
    codes = (IMAGES * 127).astype(np.int8)
    runner = tf.lite.Interpreter(str(path)).get_signature_runner()
    (got,) = run_onnx(load_model(path), {"image": codes})
    assert got.dtype == np.int8
    np.testing.assert_allclose(got[:, 0].astype(int), runner(image=codes)["score"], atol=1)


def test_tanh_gelu_converts(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 2), name="image"), keras.layers.Lambda(lambda x: tf.nn.gelu(x, True))])
    proto = load_model(write(model, tmp_path / "model.tflite"))
    assert sqnr(model(IMAGES), run_onnx(proto, {"image": IMAGES})[0][:, 0]) > 100


def test_a_file_with_only_its_weights_quantized_is_a_float_model(model, tmp_path):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    proto = load_model(tmp_path / "model.tflite")
    assert not any("Linear" in node.op_type for node in proto.graph.node)
    assert 35 < sqnr(model(IMAGES), run_onnx(proto, {"image": IMAGES})[0][:, 0]) < 70


def test_a_fused_lstm_is_refused_by_name(tmp_path):
    model = keras.Sequential([keras.Input((4, 2), batch_size=1), keras.layers.LSTM(3)])
    with pytest.raises(QonnxError, match=r"UNIDIRECTIONAL_SEQUENCE_LSTM\) keeps state"):
        load_model(write(model, tmp_path / "model.tflite"))


def test_a_truncated_file_is_named(model, tmp_path):
    path = write(model, tmp_path / "cut.tflite")
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(QonnxError, match=r"cut\.tflite: TensorFlow Lite cannot load it"):
        load_model(path)
