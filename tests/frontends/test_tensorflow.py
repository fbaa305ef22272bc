"""SavedModels and frozen graphs."""

import shutil
import wave

import numpy as np
import pytest

from qonnx_tools import compile, quantize
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.graph.state import recorded_state
from tests.builder import sqnr

pytestmark = pytest.mark.frameworks
tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1

ROWS = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(4, 4)).astype(np.float32)


def in_c(source, data, **options):
    (name,) = data
    results = compile(quantize(source, data[name], **{"passes": "float"} | options)).predict(data)
    return {key: array.reshape(len(data[name]), -1) for key, array in results.items()}


def save_module(folder, compute, **variables):
    module = tf.Module()
    for name, values in variables.items():
        setattr(module, name, tf.Variable(values, name=name))
    module.step = tf.function(lambda rows: compute(module, rows), input_signature=[tf.TensorSpec((1, 4), name="rows")])
    tf.saved_model.save(module, str(folder))
    return module


def save_graph(path, build):
    with tf.Graph().as_default() as graph:
        build()
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return graph


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_saved_model_of_keras_converts(tmp_path, capfd, package):
    keras = pytest.importorskip(package)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 4), name="signal"),
            layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
            layers.Conv1D(4, 3, groups=2, activation="gelu"),
            layers.BatchNormalization(),
            layers.LayerNormalization(),
            layers.Lambda(lambda x: 2 * x),
            layers.Dropout(0.5),
            layers.LSTM(3),
            layers.Dense(2),
        ]
    )
    (model.export if package == "keras" else model.save)(str(tmp_path / "saved"))
    signal = np.random.default_rng(0).normal(size=(32, 8, 4)).astype(np.float32)
    capfd.readouterr()
    (got,) = in_c(tmp_path / "saved", {"signal": signal}, passes="auto").values()
    assert capfd.readouterr() == ("", "")
    assert sqnr(model(signal), got) > 25


def test_a_module_converts_from_its_folder_its_graph_or_its_function(tmp_path):
    module = save_module(tmp_path, lambda self, x: {"b": x @ self.weights, "a": -x}, weights=WEIGHTS)
    for source in (tmp_path, tmp_path / "saved_model.pb", module.step.get_concrete_function()):
        got = in_c(source, {"rows": ROWS})
        assert list(got) == ["a", "b"]
        np.testing.assert_allclose(got["b"], ROWS @ WEIGHTS, atol=1e-5)


def test_a_variable_that_is_assigned_becomes_state(tmp_path):
    def compute(self, x):
        before = x - self.mean
        self.mean.assign_add(0.001 * before)
        self.calls.assign_add(1)
        result = before @ self.weights + self.last + self.mean
        self.last.assign(x)
        return result

    start = np.ones((1, 4), np.float32)
    module = save_module(tmp_path, compute, weights=WEIGHTS, mean=start, last=0 * start, calls=0)
    assert sorted(recorded_state(load_model(tmp_path))) == ["last_in", "mean_in"]
    (got,) = in_c(tmp_path, {"rows": ROWS}).values()
    np.testing.assert_allclose(got, np.concatenate([module.step(row[None]) for row in ROWS]), atol=1e-5)


def test_a_saved_stateful_layer_keeps_its_state(tmp_path):
    keras = pytest.importorskip("tf_keras")
    x = keras.Input((1, 4), batch_size=1, name="rows")
    model = keras.Model(x, keras.layers.GRU(3, stateful=True)(x))
    model.save(str(tmp_path / "saved"))
    (got,) = in_c(tmp_path / "saved", {"rows": ROWS[:, None]}).values()
    np.testing.assert_allclose(got, np.concatenate([model(row[None, None]) for row in ROWS]), atol=1e-4)


def test_a_saved_model_of_tensorflow_1_converts_without_its_training_part(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 4))
        weights = v1.Variable(WEIGHTS, use_resource=False)
        y = x @ weights * v1.placeholder_with_default(2.0, ()) + v1.Variable(1.0, use_resource=True)
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        tf.print(y)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"rows": x}, {"score": y})
    np.testing.assert_allclose(in_c(tmp_path / "saved", {"rows": ROWS})["score"], 2 * ROWS @ WEIGHTS + 1, atol=1e-5)


def keyword_spotter(path, length):
    """Returns what TensorFlow makes of a WAV file."""

    def build():
        audio, rate = tf.audio.decode_wav(v1.placeholder(tf.string, (), "wav_data"), 1, length, name="decoded")
        spectrogram = tf.raw_ops.AudioSpectrogram(input=audio, window_size=256, stride=128, magnitude_squared=True)
        features = tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=rate, dct_coefficient_count=4)
        image = tf.nn.conv2d(features[..., None], WEIGHTS.reshape(2, 2, 1, 4), 2, "SAME")
        ones = np.ones(4, np.float32)
        image = v1.nn.fused_batch_norm(image, ones, ones, ones, 9 * ones, is_training=False)[0]
        tf.nn.softmax(tf.reduce_mean(tf.nn.relu(image), (1, 2)) @ WEIGHTS / 8, name="labels_softmax")

    session = v1.Session(graph=save_graph(path, build))
    return lambda file: session.run("labels_softmax:0", {"wav_data:0": file.read_bytes()})[0]


@pytest.mark.parametrize("rate", [8000, 16000])
def test_a_frozen_keyword_spotter_takes_samples_at_the_rate_of_the_data(tmp_path, rate):
    run = keyword_spotter(tmp_path / "kws.pb", 1024)
    random = np.random.default_rng(0)
    sounds = (random.normal(size=(4, 1024)) * 50 + 9000 * np.sin(np.outer([0.3, 0.5, 1, 2], range(1024)))).astype("<i2")
    (tmp_path / "sounds").mkdir()
    for index, sound in enumerate(sounds):
        with wave.open(str(tmp_path / "sounds" / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(sound.tobytes())
    model = quantize(tmp_path / "kws.pb", tmp_path / "sounds", passes="float")
    got = compile(model).predict({"decoded": sounds / 32768})["labels_softmax"]
    np.testing.assert_allclose(got.reshape(4, -1), [run(each) for each in sorted(tmp_path.glob("*/*.wav"))], atol=1e-3)


def test_a_sample_rate_that_is_assumed_is_reported(tmp_path):
    keyword_spotter(tmp_path / "kws.pb", 1024)
    with pytest.warns(UserWarning, match="converted for 16000 Hz"):
        quantize(tmp_path / "kws.pb", passes="float")


def test_the_config_gives_a_frozen_graph_its_shape_and_its_end(tmp_path):
    def build():
        logits = tf.matmul(v1.placeholder(tf.float32, name="rows"), WEIGHTS, name="logits")
        tf.as_string(tf.argmax(logits, 1))

    save_graph(tmp_path / "net.pb", build)
    with pytest.raises(QonnxError, match=r'"rows" has no shape.*inputs: \{rows'):
        load_model(tmp_path / "net.pb")
    got = in_c(tmp_path / "net.pb", {"rows": ROWS}, inputs={"rows": [1, 4]}, outputs=["logits"])
    np.testing.assert_allclose(got["logits"], ROWS @ WEIGHTS, atol=1e-5)


def test_the_config_turns_off_the_dropout_of_a_frozen_graph(tmp_path):
    def build():
        keep = v1.placeholder(tf.float32, (), "keep_prob")
        tf.matmul(tf.nn.dropout(v1.placeholder(tf.float32, (None, 4), "rows"), 1 - keep), WEIGHTS, name="score")

    save_graph(tmp_path / "net.pb", build)
    with pytest.raises(QonnxError, match=r"draws random numbers.*`constants:`"):
        load_model(tmp_path / "net.pb")
    got = in_c(tmp_path / "net.pb", {"rows": ROWS}, constants={"keep_prob": 1.0})
    np.testing.assert_allclose(got["score"], ROWS @ WEIGHTS, atol=1e-5)


def test_a_frozen_graph_keeps_the_ranges_of_quantization_aware_training(tmp_path):
    def compute(x):
        rounded = tf.quantization.fake_quant_with_min_max_vars
        product = rounded(x, -4.0, 4.0) @ rounded(WEIGHTS, -2.0, 2.0, narrow_range=True)
        return rounded(tf.nn.relu(product), 0.0, 6.0, name="score")

    save_graph(tmp_path / "net.pb", lambda: compute(v1.placeholder(tf.float32, (None, 4), "rows")))
    got = compile(tmp_path / "net.pb").predict({"rows": ROWS})["score"]
    np.testing.assert_allclose(got.reshape(ROWS.shape), compute(ROWS), atol=6.1 / 255)


@pytest.mark.parametrize(
    "effect",
    [
        lambda path: tf.io.write_file(path, "text"),
        lambda path: tf.print("text", output_stream=f"file://{path}"),
        lambda path: tf.raw_ops.SaveV2(prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]),
        lambda path: tf.io.read_file(path),
        lambda _: tf.numpy_function(np.ones, [1], tf.float64, stateful=False),
    ],
)
def test_nodes_that_touch_files_or_call_python_are_not_run(tmp_path, effect):
    def compute(_, x):
        with tf.control_dependencies([effect(str(tmp_path / "touched"))]):
            return x + 1

    save_module(tmp_path / "saved", compute)
    save_graph(tmp_path / "net.pb", lambda: tf.function(compute)(None, v1.placeholder(tf.float32, (1, 4))))
    for source in ("saved", "net.pb"):
        with pytest.raises(QonnxError, match="could run code from the file or touch other files"):
            load_model(tmp_path / source)
    assert not list(tmp_path.glob("touched*"))


def test_the_initializer_of_a_saved_model_is_not_run_and_its_restorer_is_checked(tmp_path):
    from tensorflow.core.protobuf import saved_model_pb2

    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (1, 4))
        y = x @ v1.Variable(WEIGHTS)
        session.run(v1.global_variables_initializer())
        write = tf.io.write_file(str(tmp_path / "touched"), "text", name="write")
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"rows": x}, {"score": y}, write)
    load_model(tmp_path / "saved")
    file = tmp_path / "saved" / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    saved.meta_graphs[0].saver_def.restore_op_name = "write"
    file.write_bytes(saved.SerializeToString())
    with pytest.raises(QonnxError, match=r'"write" \(WriteFile\)'):
        load_model(file)
    assert not (tmp_path / "touched").exists()


def test_files_that_hold_no_whole_model_say_what_to_do(tmp_path):
    def refusal(path):
        with pytest.raises(QonnxError) as caught:
            load_model(path)
        return str(caught.value)

    module = save_module(tmp_path / "1", lambda self, x: x @ self.weights, weights=WEIGHTS)
    assert refusal(tmp_path).endswith(f"Give {tmp_path / '1'}.")
    shutil.rmtree(tmp_path / "1" / "variables")
    assert "Copy the whole folder" in refusal(tmp_path / "1")
    file = tmp_path / "1" / "saved_model.pb"
    file.write_bytes(file.read_bytes()[:300])
    assert "truncated" in refusal(file)
    assert "truncated" in refusal(file.rename(tmp_path / "cut.pb"))
    tf.saved_model.save(module, str(tmp_path / "2"), signatures={"left": module.step, "right": module.step})
    assert 'signatures=model.signatures["left"]' in refusal(tmp_path / "2")
    save_graph(tmp_path / "net.pb", lambda: v1.placeholder(tf.float32, (1, 4)) @ v1.Variable(WEIGHTS, name="kernel"))
    assert 'is not frozen: it has no values for the variables "kernel"' in refusal(tmp_path / "net.pb")


def test_a_layer_of_a_saved_model_is_refused_by_its_own_name(tmp_path):
    save_module(tmp_path, lambda _, x: tf.math.digamma(x, name="special"))
    with pytest.raises(QonnxError, match=r'\n  "special" \(Digamma\)'):
        load_model(tmp_path)
