"""Files as TensorFlow's converter writes them."""

import numpy as np
import pytest

from qonnx_tools.frontends import load_model
from tests.builder import run_onnx, sqnr
from tests.frontends.tflite.agreement import in_onnxruntime, in_simulator
from tests.frontends.tflite.files import schema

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


def test_float16_weights_make_a_float_model(model, tmp_path):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16]
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    (got,) = in_simulator(load_model(tmp_path / "model.tflite"), [IMAGES[:, None]])
    assert 60 < sqnr(model(IMAGES), got.reshape(-1, 5)) < 90


def test_a_16x8_file_keeps_its_precision(model, tmp_path):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in IMAGES)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
    path = tmp_path / "model.tflite"
    path.write_bytes(converter.convert())
    (got,) = in_simulator(load_model(path), [IMAGES[:, None]])
    assert sqnr(tf.lite.Interpreter(str(path)).get_signature_runner()(image=IMAGES)["score"], got.reshape(-1, 5)) > 60


def test_pruned_weights_that_are_stored_sparse_are_filled_in(tmp_path):
    model = keras.Sequential([keras.Input((32,), name="x"), keras.layers.Dense(16), keras.layers.Dense(32)])
    random = np.random.default_rng(0)
    for layer, block in zip(model.layers, (1, 4), strict=True):
        weights, bias = layer.get_weights()
        is_kept = np.repeat(random.random((len(weights) // block, len(bias))) < 0.15, block, axis=0)
        layer.set_weights([weights * is_kept, bias])
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    content = converter.convert()
    tensors = schema.ModelT.InitFromPackedBuf(content, 0).subgraphs[0].tensors
    assert sorted(len(each.sparsity.dimMetadata) for each in tensors if each.sparsity) == [2, 3]
    (tmp_path / "model.tflite").write_bytes(content)
    x = random.normal(size=(4, 32)).astype(np.float32)
    assert sqnr(model(x), run_onnx(load_model(tmp_path / "model.tflite"), {"x": x})[0][:, 0]) > 100


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_a_recurrent_layer_computes_the_model_in_its_first_call(tmp_path, layer):
    """The converter fuses an LSTM, and writes a GRU as a loop over lists of tensors."""
    model = keras.Sequential(
        [keras.Input((4, 2), batch_size=1), getattr(keras.layers, layer)(3, return_sequences=True)]
    )
    x = IMAGES[:1, :1, :4]
    (got,) = in_simulator(load_model(write(model, tmp_path / "model.tflite")), [x])
    assert sqnr(model(x[0]), got.reshape(1, 4, 3)) > 100


def test_the_audio_front_end_of_speech_commands_converts(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec((1600, 1), name="sound")])
    def features(sound):
        power = tf.raw_ops.AudioSpectrogram(input=sound, window_size=480, stride=320, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000, dct_coefficient_count=10)

    converter = tf.lite.TFLiteConverter.from_concrete_functions([features.get_concrete_function()], features)
    converter.allow_custom_ops = True
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    sound = np.random.default_rng(0).normal(0, 0.1, (1, 1600, 1)).astype(np.float32)
    (got,) = in_onnxruntime(load_model(tmp_path / "model.tflite"), [sound])
    assert sqnr(features(sound[0]), got[0]) > 80
