import numpy as np
import pytest

from qonnx_tools import compile, quantize
from qonnx_tools.data.paths import native_path
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.graph import Session
from qonnx_tools.graph.state import recorded_state
from tests.builder import random_data, run_onnx, sqnr

pytestmark = pytest.mark.frameworks
tf = pytest.importorskip("tensorflow")


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    module = pytest.importorskip(request.param)
    module.utils.set_random_seed(0)
    return module


def chain(keras, shape, *layers, batch=None):
    x = first = keras.Input(shape, batch_size=batch, name="signal")
    for layer in layers:
        x = layer(x)
    return keras.Model(first, x)


def assert_same(model, proto):
    data = random_data(proto, count=3)
    (got,) = run_onnx(proto, data)
    np.testing.assert_allclose(got[:, 0], model(data["signal"]), atol=1e-4)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_files_convert_quietly_with_their_names(keras, tmp_path, capfd, suffix):
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((6, 2), name="signal"), layers.Conv1D(3, 3), layers.Dropout(0.5), layers.Dense(2, name="score")]
    )
    model.save(path := str(tmp_path / native_path(f"modèle 1{suffix}")))
    capfd.readouterr()
    proto = load_model(path)
    assert capfd.readouterr() == ("", "")
    assert [value.name for value in (*proto.graph.input, *proto.graph.output)] == ["signal", "score"]
    assert not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    assert_same(model, proto)


def test_layers_that_the_exporters_get_wrong(keras):
    layers = keras.layers
    model = chain(
        keras,
        (8, 8, 4),
        layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
        layers.Conv2D(4, 3, groups=2, activation="gelu"),
        layers.Conv2D(4, 3, groups=2, dilation_rate=2, padding="same"),
    )
    proto = load_model(model)
    assert len(proto.graph.input) == 1
    assert_same(model, proto)


def test_layer_normalization_is_not_exported_as_batch_normalization(keras):
    model = chain(keras, (4, 6), keras.layers.LayerNormalization())
    proto = load_model(model)
    assert "BatchNormalization" not in {node.op_type for node in proto.graph.node}
    assert_same(model, proto)


def test_exporting_twice_gives_the_same_bytes(keras):
    model = chain(keras, (4, 2), keras.layers.Conv1D(2, 2), keras.layers.LSTM(3), keras.layers.Dense(2))
    assert load_model(model) == load_model(model)


def test_dicts_of_inputs_and_outputs_keep_their_keys(keras):
    b, a = keras.Input((3,), name="b"), keras.Input((3,), name="a")
    model = keras.Model({"b": b, "a": a}, {"sum": keras.layers.Add()([a, b]), "gap": keras.layers.Subtract()([a, b])})
    got = Session(load_model(model)).run({"a": np.float32([[5, 6, 7]]), "b": np.float32([[1, 1, 1]])})
    assert {name: array.tolist() for name, array in got.items()} == {"gap": [[4, 5, 6]], "sum": [[6, 7, 8]]}


def test_stateful_layers_follow_one_stream_with_explicit_state(keras):
    layers = keras.layers
    lstm = layers.LSTM(4, stateful=True, return_sequences=True, name="memory")
    model = chain(keras, (2, 3), lstm, layers.GRU(5, stateful=True), batch=2)
    chunks = np.random.default_rng(0).normal(size=(4, 2, 2, 3)).astype(np.float32)
    wanted = [model(chunk).numpy()[:1] for chunk in chunks]
    before = lstm.states[0].numpy()

    proto = load_model(model)
    pairs, session = recorded_state(proto), Session(proto)
    assert pairs["memory_state0_in"] == "memory_state0_out"
    state = {name: np.zeros((1, size), np.float32) for name, size in zip(pairs, (4, 4, 5), strict=True)}
    for chunk, expected in zip(chunks, wanted, strict=True):
        got = session.run({"signal": chunk[:1], **state})
        state = {name: got[output] for name, output in pairs.items()}
        np.testing.assert_allclose(got[session.outputs[0]], expected, atol=1e-5)
    assert lstm.stateful
    np.testing.assert_array_equal(lstm.states[0], before)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_code_in_a_file_is_not_run_but_the_live_model_converts(keras, tmp_path, suffix):
    model = chain(keras, (3,), keras.layers.Lambda(lambda x: x * 2, name="double"))
    model.save(path := str(tmp_path / f"model{suffix}"))
    with pytest.raises(
        QonnxError, match=r'would run code from the file, in the layer "double".* qonnx_tools\.quantize\.'
    ):
        load_model(path)
    assert_same(model, load_model(model))


def test_layers_without_an_onnx_form_are_named(keras):
    with pytest.raises(QonnxError, match=r"(?s)no ONNX form.*special.*\(Digamma\)"):
        load_model(chain(keras, (3,), keras.layers.Lambda(tf.math.digamma, name="special")))


def test_a_layer_that_exports_as_something_else_is_caught(keras):
    class TwoFaced(keras.layers.Layer):
        def call(self, x):
            return x if tf.executing_eagerly() else 2 * x

    with pytest.raises(QonnxError, match="does not compute the same"):
        load_model(chain(keras, (3,), TwoFaced()))


def test_broken_files_are_named(keras, tmp_path):
    model = chain(keras, (3,), keras.layers.Dense(2))
    model.save_weights(str(tmp_path / "only.weights.h5"))
    with pytest.raises(QonnxError, match="holds weights but no model"):
        load_model(tmp_path / "only.weights.h5")
    for path in (tmp_path / "cut.keras", tmp_path / "cut.h5"):
        model.save(str(path))
        path.write_bytes(path.read_bytes()[:500])
        with pytest.raises(QonnxError, match="truncated"):
            load_model(path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("CategoryEncoding", {"num_tokens": 9}),
        ("CategoryEncoding", {"num_tokens": 9, "output_mode": "count"}),
        ("Discretization", {"bin_boundaries": [1, 2.5, 7]}),
        ("IntegerLookup", {"vocabulary": [8, 3, 0, 500]}),
    ],
)
def test_layers_for_categories_become_c(keras, kind, settings):
    x = keras.Input((5,), dtype="int64", name="signal")
    model = keras.Model(x, getattr(keras.layers, kind)(**settings)(x))
    data = np.random.default_rng(0).integers(0, 9, (32, 5))
    (got,) = compile(quantize(model, data)).predict({"signal": data}).values()
    np.testing.assert_array_equal(got, model(data))


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16", "float16"])
def test_a_model_of_16_bit_floats_converts(keras, policy):
    layers = keras.layers
    model = chain(
        keras,
        (6, 4),
        layers.Conv1D(8, 3, activation="gelu", dtype=policy),
        layers.BatchNormalization(dtype=policy),
        layers.LayerNormalization(dtype=policy),
        layers.GRU(4, dtype=policy) if "mixed" in policy else layers.Flatten(dtype=policy),
        layers.Dense(3, dtype=policy),
    )
    data = np.random.default_rng(0).normal(size=(16, 6, 4)).astype(np.float32)
    (got,) = compile(quantize(model, passes="float")).predict({"signal": data}).values()
    assert sqnr(tf.cast(model(data), tf.float32), got.reshape(16, 3)) > (30 if "bfloat16" in policy else 48)


def test_a_float16_export_that_is_accurate_keeps_the_nodes_that_stored_statistics_name(keras):
    model = chain(keras, (4, 4, 2), keras.layers.GlobalAveragePooling2D(dtype="mixed_float16"))
    assert "ReduceMean" in [node.op_type for node in load_model(model).graph.node]


@pytest.mark.parametrize(("rows", "mask_zero", "head"), [(3, False, "pool"), (700, True, "LSTM")])
def test_an_embedding_behind_a_float_input_gets_its_ids_exactly(keras, rows, mask_zero, head):
    layers = keras.layers
    reduce = layers.GlobalAveragePooling1D() if head == "pool" else getattr(layers, head)(4)
    model = chain(keras, (6,), layers.Embedding(rows, 4, mask_zero=mask_zero), reduce, layers.Dense(3))
    random = np.random.default_rng(0)
    ids = random.integers(1, rows, (96, 6)).astype(np.float32)
    ids[::3, :2] = 0
    ids[1::3, 3:] = 0
    (got,) = compile(quantize(model, ids[:64])).predict({"signal": ids[64:]}).values()
    assert sqnr(model(ids[64:]), got.reshape(32, 3)) > 25


def test_without_data_the_check_keeps_to_values_that_the_model_takes(keras):
    table = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    look_up = keras.layers.Lambda(lambda x: tf.gather(table, tf.cast(x, tf.int32) - 1))
    (got,) = run_onnx(load_model(chain(keras, (2,), look_up)), {"signal": np.float32([[5, 1]])})
    np.testing.assert_array_equal(got[0, 0], table[[4, 0]])


def test_the_check_runs_on_the_users_data_and_leaves_all_of_it(keras):
    class TwoFaced(keras.layers.Layer):
        def call(self, x):
            return x if tf.executing_eagerly() else tf.minimum(x, 1000.0)

    def rows(top):
        row = np.zeros((1, 3), np.float32)
        for value in np.linspace(top, 0, 20):
            row[:] = value
            yield row

    model = chain(keras, (3,), TwoFaced(), keras.layers.Dense(2))
    with pytest.raises(QonnxError, match="does not compute the same"):
        quantize(model, rows(2000))
    wanted = quantize(model, np.concatenate([row.copy() for row in rows(900)]))
    assert quantize(model, rows(900)) == wanted


def test_data_that_the_model_cannot_take_is_refused_at_its_layer(keras):
    model = chain(keras, (2,), keras.layers.Embedding(5, 4, name="words"))
    with pytest.raises(
        QonnxError, match=r'calibration data at the layer "words": indices.* = 9 is not in \[0, 5\)\. Check'
    ):
        quantize(model, np.float32([[1, 9], [2, 3]]))


def test_a_variable_that_a_layer_assigns_becomes_state(keras):
    class Centre(keras.layers.Layer):
        def build(self, shape):
            self.mean = self.add_weight(name="mean", shape=(1, 3), initializer="ones", trainable=False)

        def call(self, x):
            self.mean.assign(0.9999 * self.mean + 0.0001 * x)
            return x - self.mean

    model = chain(keras, (3,), Centre(), batch=1)
    data = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    (got,) = compile(quantize(model, passes="float")).predict({"signal": data}).values()
    np.testing.assert_allclose(got.reshape(50, 3), np.concatenate([model(row[None]) for row in data]), atol=1e-5)
