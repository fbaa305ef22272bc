"""Recurrent layers and variables carry their state from call to call, as in TensorFlow Lite Micro."""

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.state import recorded_state
from tests.frontends.tflite.agreement import assert_agrees
from tests.frontends.tflite.cases import VALID, window
from tests.frontends.tflite.files import Tensor, built, constant, in_micro, samples, translated

pytestmark = pytest.mark.frameworks

UNITS = 5


def coded(real, dtype, scale=None):
    """A constant of that type, symmetric if it is quantized."""
    if dtype is np.float32:
        return constant(real.astype(np.float32))
    scale = scale or np.abs(real).max() / np.iinfo(dtype).max
    return constant(np.round(real / scale).astype(dtype), scale=scale)


def encoding(dtype, peak, zero_point=0):
    if dtype is np.float32:
        return {"dtype": dtype}
    return {"dtype": dtype, "scale": peak / (np.iinfo(dtype).max + 1), "zero_point": zero_point * (dtype is np.int8)}


def lstm(b, dtype, batch=1, time_major=False, activation=4, clip=10.0, cell_peak=8):
    is_float = dtype is np.float32
    leading = (4, batch) if time_major else (batch, 4)
    x = b.input(*leading, 3, **encoding(dtype, 2.2, 7))
    weight_type = dtype if is_float else np.int8
    weights = [coded(b.random.normal(0, 0.4, (UNITS, depth)), weight_type) for depth in [3] * 4 + [UNITS] * 4]
    bias_type = {np.int8: np.int32, np.int16: np.int64}.get(dtype, dtype)
    biases = [coded(b.random.normal(0, 0.4, UNITS), bias_type, is_float or x.scale * w.scale) for w in weights[:4]]
    hidden = Tensor(shape=(batch, UNITS), is_variable=True, **encoding(dtype, 1.1, -3))
    cell = Tensor(shape=(batch, UNITS), is_variable=True, **encoding(dtype if is_float else np.int16, cell_peak))
    return b.UNIDIRECTIONAL_SEQUENCE_LSTM(
        *(x, *weights, None, None, None, *biases, None, None, hidden, cell, None, None, None, None),
        table="UnidirectionalSequenceLSTM",
        fusedActivationFunction=activation,
        timeMajor=time_major,
        cellClip=clip,
        results=[Tensor(shape=(*leading, UNITS), **encoding(dtype, 1.1, -3))],
    )


@pytest.mark.parametrize(("dtype", "steps"), [(np.float32, 0), (np.int8, 1), (np.int16, 40)])
@pytest.mark.parametrize(
    "form", [{}, {"batch": 2}, {"batch": 2, "time_major": True}, {"clip": 0.4}, {"clip": 0.0}], ids=str
)
def test_an_lstm_goes_on_where_the_last_call_ended(dtype, steps, form):
    assert_agrees(built(lambda b: lstm(b, dtype, **form)), in_micro, steps)


@pytest.mark.parametrize("cell_peak", [0.5, 1, 2, 64])
def test_an_integer_lstm_saturates_its_cell_where_the_scale_says(cell_peak):
    assert_agrees(built(lambda b: lstm(b, np.int8, cell_peak=cell_peak)), in_micro, steps=2)


def test_an_lstm_with_a_projection_is_refused_by_name():
    graph = built(lambda b: lstm(b, np.float32))
    graph.operators[0].inputs[16] = graph.weights(UNITS, UNITS)
    graph.outputs[0].name = "encoder/lstm"
    with pytest.raises(QonnxError, match=r'"encoder/lstm" \(UNIDIRECTIONAL_SEQUENCE_LSTM\): an LSTM with a projection'):
        translated(graph)


def svdf(b, dtype, state_type, rank, frames, activation):
    is_float = dtype is np.float32
    filters = UNITS * rank
    x = b.input(2, 6, **encoding(dtype, 2.2, 7))
    features = coded(b.random.normal(0, 0.4, (filters, 6)), dtype)
    taps = b.random.normal(0, 0.4, (filters, frames))
    taps = coded(taps, state_type, 2**-11 if state_type is np.int16 else None)
    state = Tensor(shape=(2, filters * frames), is_variable=True, **encoding(state_type, 5, 6))
    bias = coded(b.random.normal(size=UNITS), dtype if is_float else np.int32, is_float or state.scale * taps.scale)
    result = Tensor(shape=(2, UNITS), **encoding(dtype, 4, -20))
    return b.SVDF(
        x, features, taps, bias, state, table="SVDF", rank=rank, fusedActivationFunction=activation, results=[result]
    )


@pytest.mark.parametrize(("dtype", "state_type"), [(np.float32, np.float32), (np.int8, np.int8), (np.int8, np.int16)])
@pytest.mark.parametrize(("rank", "frames", "activation"), [(1, 4, 1), (2, 3, 0), (1, 1, 1), (1, 2, 4), (1, 2, 5)])
def test_svdf_filters_the_features_of_the_last_calls(dtype, state_type, rank, frames, activation):
    assert_agrees(built(lambda b: svdf(b, dtype, state_type, rank, frames, activation)), in_micro)


def handle(b, name):
    return b.VAR_HANDLE(table="VarHandle", container="", sharedName=name, results=[object])


def initialize(b, **values):
    def assign_all(init):
        for name, value in values.items():
            init.ASSIGN_VARIABLE(handle(init, name), value, results=[])
        return []

    b.CALL_ONCE(table="CallOnce", initSubgraphIndex=b.body(assign_all), results=[])


def streaming(b, dtype, first):
    """The largest of the last three frames."""
    like = encoding(dtype, 2.2, -11)
    if first is not None:
        codes = first if dtype is np.float32 else np.round(first / like["scale"]) + like["zero_point"]
        initialize(b, past=Tensor(shape=(1, 2, 1, 3), data=np.broadcast_to(codes, (1, 2, 1, 3)).astype(dtype), **like))
    variable = handle(b, "past")
    past = b.READ_VARIABLE(variable, results=[Tensor(shape=(1, 2, 1, 3), **like)])
    frames = Tensor(shape=(1, 3, 1, 3), **like)
    b.CONCATENATION(past, b.input(1, 1, 1, 3, **like), table="Concatenation", axis=1, results=[frames])
    kept = b.SLICE(frames, [0, 1, 0, 0], [1, 2, 1, 3], results=[Tensor(shape=(1, 2, 1, 3), **like)])
    b.ASSIGN_VARIABLE(variable, kept, results=[])
    options = window(padding=VALID, filterHeight=3, filterWidth=1)
    return b.MAX_POOL_2D(frames, table="Pool2D", **options, results=[Tensor(shape=(1, 1, 1, 3), **like)])


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int16])
@pytest.mark.parametrize("first", [0, np.array([1.5, -2, 0.5])], ids=["zeros", "values"])
def test_a_variable_is_state_that_starts_from_its_first_value(dtype, first):
    graph = built(lambda b: streaming(b, dtype, first))
    assert recorded_state(translated(graph))["past_in"] == "past_out"
    assert_agrees(graph, in_micro, steps=0)


def test_a_counter_is_read_again_after_it_is_assigned():
    def build(b):
        initialize(b, count=constant([40]))
        variable = handle(b, "count")
        before = b.READ_VARIABLE(variable, results=[Tensor(np.int32, (1,))])
        step = b.input(1, dtype=np.int32, range=(1, 9))
        b.ASSIGN_VARIABLE(variable, b.ADD(before, step, table="Add", results=[Tensor(np.int32, (1,))]), results=[])
        return b.READ_VARIABLE(variable, results=[Tensor(np.int32, (1,))])

    assert_agrees(built(build), in_micro)


def test_a_variable_that_is_only_read_is_a_constant():
    def build(b):
        initialize(b, weights=b.weights(4, 3))
        weights = b.READ_VARIABLE(handle(b, "weights"), results=[Tensor(np.float32, (4, 3))])
        return b.FULLY_CONNECTED(
            b.input(1, 3), weights, None, table="FullyConnected", results=[Tensor(np.float32, (1, 4))]
        )

    graph = built(build)
    assert not recorded_state(translated(graph))
    assert_agrees(graph, in_micro)


@pytest.mark.parametrize(
    "build",
    [lambda b: lstm(b, np.int8), lambda b: svdf(b, np.int8, np.int16, 2, 3, 1), lambda b: streaming(b, np.int8, 1.0)],
    ids=["lstm", "svdf", "variable"],
)
def test_the_c_keeps_the_state_in_its_struct_and_uses_no_floats(build):
    graph = built(build)
    compiled = qonnx_tools.compile(translated(graph), target="cortex-m4")
    assert compiled.resources.state > 0
    assert not any(op.has_floats for op in compiled.build.times)
    (x,) = samples(graph)
    (got,) = compiled.predict({"tensor0": x}).values()
    (wanted,) = in_micro(graph, [x])
    np.testing.assert_allclose(got.reshape(wanted.shape), wanted, atol=1)
