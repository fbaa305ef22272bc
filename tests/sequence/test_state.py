"""State that the caller's struct holds from one call to the next."""

import json

import numpy as np
import onnx
import pytest

from qonnx_tools.data import open_samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from qonnx_tools.graph.state import STATE_KEY, run_with_state
from qonnx_tools.lower import lower
from qonnx_tools.passes.base import Context, run_passes
from qonnx_tools.passes.registry import load_passes
from qonnx_tools.program import MemorySpace, Simulator
from tests.builder import Builder, sqnr
from tests.sequence.cells import FEATURES, UNITS, Cell, one_step_model
from tests.sequence.checks import assert_c_matches


def frames_for(model, count=60, seed=0):
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    return np.random.default_rng(seed).normal(size=(count, *shape[1:])).astype(np.float32)


def converted(proto, pairs, data, passes="fast", declared=True):
    model = Model.from_proto(proto)
    context = Context(open_samples(data, proto, state=list(pairs)))
    model.metadata.update({STATE_KEY: json.dumps(pairs)} if declared else {})
    run_passes(model, load_passes(passes), context)
    return model.export(), context


def on_own_state(proto, pairs, frames):
    calls = run_with_state(Model.from_proto(proto), ({"frame": frame[None]} for frame in frames), pairs)
    return np.stack([outputs[proto.graph.output[0].name] for _, outputs in calls])


def predicted(program, frames):
    return next(iter(Simulator(program).predict({"frame": frames}).values()))


def written_out_step():
    b = Builder()
    frame = b.input(1, FEATURES, name="frame")
    states = [b.input(1, UNITS), b.input(1, UNITS)]
    ends = Cell(b)(b, frame, *states)
    return b.model(b.MatMul(ends[0], b.weights(UNITS, 2)), *ends), dict(zip(states, ends, strict=True))


@pytest.mark.parametrize("make", [lambda: one_step_model("GRU"), lambda: one_step_model("LSTM"), written_out_step])
def test_state_is_carried_in_16_bits_without_state_samples(make):
    model, pairs = make()
    frames = frames_for(model)
    program = lower(converted(model, pairs, {"frame": frames})[0])
    assert [len(program.inputs), len(program.outputs)] == [1, 1]
    assert [buffer.size for buffer in program.buffers(MemorySpace.STATE)] == [2 * UNITS] * len(pairs)
    assert sqnr(on_own_state(model, pairs, frames), predicted(program, frames)) > 34


def test_a_reset_forgets_and_the_c_agrees():
    model, pairs = one_step_model("LSTM")
    frames = frames_for(model, 20)
    program = lower(converted(model, pairs, {"frame": frames})[0])
    simulator = Simulator(program)
    first, carried_on = (simulator.predict({"frame": frames[:3]}).popitem()[1] for _ in range(2))
    simulator.reset()
    assert np.array_equal(simulator.predict({"frame": frames[:3]}).popitem()[1], first)
    assert not np.array_equal(carried_on, first)
    assert_c_matches(program, calls=5)


def test_exposed_state_has_one_encoding_in_and_out():
    model, pairs = one_step_model("GRU")
    data = {"frame": frames_for(model), "input1": np.tanh(frames_for(model)[..., :1] * np.ones(UNITS, np.float32))}
    program = lower(converted(model, pairs, data, declared=False)[0])
    assert program.inputs[1].tensor.encoding == program.outputs[1].tensor.encoding


def with_state(b, outputs, pairs):
    model = b.model(*outputs)
    onnx.helper.set_model_props(model, {STATE_KEY: json.dumps(pairs)})
    return model


def test_an_output_may_show_the_state_from_before_the_call():
    b = Builder()
    frame = b.qdq(b.input(1, 4, name="frame"), 0.5)
    kept = b.qdq(b.input(1, 4, name="kept"), 0.5, 3)
    total = b.qdq(b.Add(frame, kept), 0.5, 3)
    program = lower(with_state(b, [kept, total], {"kept": total}))
    assert predicted(program, np.ones((3, 4), np.float32))[:, 0, 0].tolist() == [0, 1, 2]
    assert_c_matches(program)


def test_state_that_is_the_only_output_stays_an_output():
    b = Builder()
    total = b.qdq(
        b.Add(b.qdq(b.input(1, 4, name="frame"), 0.5), b.qdq(b.Mul(b.input(1, 4, name="kept"), 2.0), 0.25)), 1
    )
    program = lower(with_state(b, [total], {"kept": total}))
    assert predicted(program, np.ones((3, 4), np.float32))[:, 0, 0].tolist() == [1, 3, 7]


def test_state_of_another_size_is_refused():
    b = Builder()
    result = b.qdq(b.Concat(b.qdq(b.input(1, 4), 0.5), b.qdq(b.input(1, 4, name="kept"), 0.5), axis=1), 0.5)
    with pytest.raises(QonnxError, match=r'state: the output .* cannot feed the input "kept"'):
        lower(with_state(b, [result], {"kept": result}))


def counting_cell(shows_count):
    """One unit of its state only ever counts up. The other is a slow average, which needs fine steps."""
    b = Builder()
    frame = b.input(1, 1, 1, name="frame")
    hidden = b.input(1, 1, 2)
    cell = b.input(1, 1, 2)
    weights = np.zeros((1, 8, 1), np.float32)
    bias = np.zeros((1, 16), np.float32)
    weights[0, 7] = 1
    bias[0, :8] = [9, -3, 9, 9, 20, 4, 9, 0]
    ends = b.LSTM(
        frame, weights, np.full((1, 8, 2), 1e-3, np.float32), bias, None, hidden, cell, hidden_size=2, outputs=3
    )[1:]
    score = b.Mul(ends[shows_count], np.float32([1e-2, 1]))
    return b.model(score, *ends), {hidden: ends[0], cell: ends[1]}


LIMITED = ["simplify", "unify_recurrence", "limit_state", "calibrate", {"insert_qdq": {"activation_bits": 16}}]


def test_a_runaway_cell_is_limited_so_that_the_others_keep_their_bits():
    model, pairs = counting_cell(shows_count=False)
    frames = frames_for(model, 500)
    wanted = on_own_state(model, pairs, frames)
    limited, plain = (
        sqnr(wanted, predicted(lower(converted(model, pairs, {"frame": frames}, passes)[0]), frames))
        for passes in (LIMITED, [step for step in LIMITED if step != "limit_state"])
    )
    assert limited > max(plain + 15, 40)


def test_state_whose_size_matters_keeps_its_range():
    model, pairs = counting_cell(shows_count=True)
    _, context = converted(model, pairs, {"frame": frames_for(model, 100)}, LIMITED)
    assert not context.logs[2].changes
    assert "needs its whole range" in context.logs[2].refusals[0]


def test_limiting_state_that_was_not_named_warns():
    model, pairs = counting_cell(shows_count=False)
    calls = run_with_state(Model.from_proto(model), ({"frame": x[None]} for x in frames_for(model, 100)), pairs)
    feeds = [feed for feed, _ in calls]
    data = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
    _, context = converted(model, pairs, data, LIMITED, declared=False)
    assert "Confirm it with `state:`" in context.logs[2].warnings[0]
