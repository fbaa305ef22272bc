"""Squares, roots and logarithms keep quiet signals beside loud ones, in integers and under every recipe."""

import json
from functools import cache

import numpy as np
import pytest

from qonnx_tools.graph import Model
from qonnx_tools.graph.state import STATE_KEY
from qonnx_tools.lower import lower
from qonnx_tools.program import all_ops
from qonnx_tools.quantizer.check import check
from tests.builder import Builder, run_onnx, sqnr
from tests.quantized import quantized, simulated
from tests.sequence.cells import body_of
from tests.sequence.checks import assert_c_matches
from tests.sequence.test_state import converted, on_own_state, predicted

BINS, BANDS = 24, 6
EPSILON = 1e-9
FLOOR = np.log(np.float32(EPSILON))
CHANNELS = np.linspace(0, 1, BINS, dtype=np.float32)
BANK = np.float32(np.maximum(1 - np.abs(np.arange(BINS)[:, None] - np.linspace(3, 20, BANDS)) / 4, 0))


def amplitudes(shape, count, seed):
    """From full scale down to 60 dB below it, with the loudest first."""
    loudness = np.geomspace(1, 1e-3, count).reshape(-1, *[1] * len(shape))
    return np.float32(np.random.default_rng(seed).normal(size=(count, *shape)) * loudness)


def energies(shape, count, seed):
    return amplitudes(shape, count, seed) ** 2


def log(b, x):
    return b.Log(b.Add(x, EPSILON))


def power(b, x):
    real, imaginary = b.Split(x, [1, 1], axis=1, outputs=2)
    return b.Add(b.Pow(real, 2.0), b.Mul(imaginary, imaginary))


def log_energy_of_filters(b, x):
    squares = b.Pow(b.Conv(x, b.weights(4, 2, 5)), 2.0)
    return b.Log(b.Clip(b.AveragePool(squares, kernel_shape=[8], strides=[4]), EPSILON))


def smoothed_bands(b, x):
    bands = b.MatMul(x, BANK)
    return log(b, b.Conv(bands, np.full((3, 1, 3), 0.3, np.float32), group=3))


def log_variance_from_moments(b, x):
    mean = b.ReduceMean(x, [2])
    return b.Log(b.Max(b.Sub(b.ReduceMean(b.Mul(x, x), [2]), b.Pow(mean, 2.0)), EPSILON))


def pcen(b, x, smoothed, gain=0.8, root=0.5):
    ratio = b.Div(x, b.Pow(b.Add(smoothed, EPSILON), gain))
    return b.Pow(b.Add(ratio, 0.01), root)


def pcen_in_a_loop(b, x):
    def step(mean, frame):
        mean = b.Add(b.Mul(mean, 0.9), b.Mul(frame, 0.1))
        return mean, mean

    body = body_of(b, {"mean": (np.float32, (1, BINS)), "frame": (np.float32, (1, BINS))}, step)
    axes = {"scan_input_axes": [1], "scan_output_axes": [1]}
    return pcen(b, x, b.Scan(np.zeros((1, BINS), np.float32), x, body=body, num_scan_inputs=1, outputs=2, **axes)[1])


LOGARITHMS = {
    "energies": (energies, lambda b, x: log(b, x)),
    "bands of energies": (energies, lambda b, x: log(b, b.MatMul(x, BANK))),
    "bands of huge energies": (energies, lambda b, x: log(b, b.MatMul(x, BANK * 1e9))),
    "smoothed bands": (energies, smoothed_bands),
    "bands of power": (amplitudes, lambda b, x: log(b, b.MatMul(power(b, x), BANK))),
    "bands of magnitudes": (amplitudes, lambda b, x: log(b, b.MatMul(b.ReduceL2(x, [1]), BANK))),
    "filters": (amplitudes, log_energy_of_filters),
    "envelope": (amplitudes, lambda b, x: log(b, b.ReduceMean(b.Abs(x), [2]))),
    "variance": (amplitudes, log_variance_from_moments),
}
OTHERS = {
    "log1p": (energies, lambda b, x: b.Log(b.Add(b.Mul(x, 1e8), 1.0))),
    "compressed power": (amplitudes, lambda b, x: b.Pow(power(b, x), 0.15)),
    "compressed spectrum": (amplitudes, lambda b, x: b.Mul(x, b.Pow(b.Add(power(b, x), 1e-14), -0.4))),
    "gain control": (amplitudes, lambda b, x: b.Div(x, b.Add(b.ReduceL2(x, [2]), 1e-7))),
    "shares": (energies, lambda b, x: b.Div(x, b.Add(b.ReduceSum(x, [2]), 1e-14))),
    "learned pcen": (energies, lambda b, x: pcen(b, x, b.ReduceMean(x, [1]), 0.8 + CHANNELS / 9, 0.4 + CHANNELS / 9)),
    "pcen in a loop": (energies, pcen_in_a_loop),
}
JOBS = LOGARITHMS | OTHERS
WIDE = ["simplify", "calibrate", {"insert_qdq": {"activation_bits": 16}}]


def built(build, shape):
    b = Builder()
    outputs = build(b, b.input(1, *shape, name="x"))
    return b.model(*([outputs] if isinstance(outputs, str) else outputs))


@cache
def job(name, recipe):
    """The model, its quantized form and its program, and data that calibration has not seen."""
    draw, build = JOBS[name]
    shape = (3 if draw is energies else 2, BINS)
    model = built(build, shape)
    qdq = quantized(model, {"x": draw(shape, 48, seed=0)}, recipe)
    return model, qdq, lower(qdq), {"x": draw(shape, 48, seed=1)[8:]}


def kinds_of_ops(program):
    return [type(op).__name__ for op, _ in all_ops(program.steps)]


@pytest.mark.parametrize(("recipe", "least"), [("int8", 22), ("int16", 28)])
@pytest.mark.parametrize("name", JOBS)
def test_the_quietest_signals_keep_their_precision(name, recipe, least):
    model, qdq, program, data = job(name, recipe)
    (wanted,), (got,) = run_onnx(model, data), simulated(program, data)
    assert sqnr(wanted[-12:], got[-12:]) > least
    assert not any(op.computes_in_float for op, _ in all_ops(program.steps))
    assert not check(Model.from_proto(qdq))


@pytest.mark.parametrize("name", JOBS)
def test_the_c_is_as_accurate_as_the_file(name):
    model, qdq, program, data = job(name, "int16")
    (wanted,), (in_file,), (got,) = run_onnx(model, data), run_onnx(qdq, data), simulated(program, data)
    assert sqnr(wanted, got) > min(sqnr(wanted, in_file) - 1.5, 62)


@pytest.mark.parametrize("recipe", ["int8", "int16"])
@pytest.mark.parametrize("name", LOGARITHMS)
def test_silence_gives_exactly_the_floor_though_calibration_heard_none(name, recipe):
    *_, program, data = job(name, recipe)
    (got,) = simulated(program, {"x": 0 * data["x"][:1]})
    np.testing.assert_allclose(got, FLOOR, rtol=1e-6)


@pytest.mark.parametrize("recipe", ["auto", "mixed", "fast", "pow2", "int4"])
def test_so_it_is_under_the_other_recipes(recipe):
    model, _, program, data = job("bands of power", recipe)
    assert sqnr(run_onnx(model, data)[0][-12:], simulated(program, data)[0][-12:]) > 38


@pytest.mark.parametrize("name", ["pcen in a loop", "learned pcen", "compressed spectrum"])
def test_the_c_gives_the_simulators_bytes(name):
    assert_c_matches(job(name, "int16")[2])


@pytest.mark.parametrize(
    "before",
    [
        lambda b, x: b.Max(b.MatMul(x, b.weights(BINS, 4)), EPSILON),
        lambda b, x: b.Add(x, EPSILON),
        lambda b, x: b.Add(b.MatMul(x, BANK), EPSILON),
    ],
    ids=["clamp", "input", "bias"],
)
def test_an_epsilon_survives_the_quantizer_before_a_logarithm(before):
    model = built(lambda b, x: b.Log(before(b, x)), (BINS,))
    data = {"x": np.float32(np.random.default_rng(0).uniform(1, 2, (16, BINS)))}
    program = lower(quantized(model, data, "int8"))
    assert program.inputs[0].tensor.dtype.kind == "i"
    np.testing.assert_allclose(simulated(program, {"x": 0 * data["x"][:1]})[0], FLOOR, rtol=1e-6)


@pytest.mark.parametrize(("quietest", "dtype"), [(1, np.int8), (1e-3, np.int16)])
def test_amplitudes_get_16_bits_only_where_a_logarithm_needs_them(quietest, dtype):
    loudness = np.geomspace(1, quietest, 16).reshape(-1, 1, 1)
    data = {"x": np.float32(np.random.default_rng(0).normal(size=(16, 2, BINS)) * loudness)}
    program = lower(quantized(built(log_energy_of_filters, (2, BINS)), data, "fast"))
    assert program.inputs[0].tensor.dtype == dtype


def test_counts_that_codes_hold_exactly_stay_codes():
    data = {"x": np.float32(np.random.default_rng(0).integers(0, 256, (32, BINS)))}
    program = lower(quantized(built(log, (BINS,)), data, "int8"))
    assert program.inputs[0].tensor.dtype == np.uint8


def test_a_norm_is_one_exact_sum_and_one_table():
    model = built(lambda b, x: b.Sqrt(power(b, x)), (2, BINS))
    data = {"x": amplitudes((2, BINS), 16, seed=0)}
    program = lower(quantized(model, data, WIDE))
    assert kinds_of_ops(program) == ["LogTermSum", "Interpolate"]
    assert sqnr(run_onnx(model, data)[0], simulated(program, data)[0]) > 68


def test_a_mean_of_squares_is_exact_before_it_is_rounded():
    model = built(lambda b, x: b.ReduceMean(b.Mul(x, x), [1]), (400,))
    data = {"x": np.float32(np.random.default_rng(0).laplace(size=(16, 400)) ** 3)}
    qdq = quantized(model, data, "fast")
    program = lower(qdq)
    assert kinds_of_ops(program) == ["ScaledTermSum"]
    np.testing.assert_array_equal(simulated(program, data)[0], run_onnx(qdq, data)[0])


def test_an_energy_that_is_also_an_output_reaches_its_logarithm_unrounded():
    def build(b, x):
        energy = b.ReduceSumSquare(x, [2])
        return energy, log(b, energy)

    model = built(build, (2, BINS))
    data = {"x": amplitudes((2, BINS), 32, seed=0)}
    for wanted, got in zip(run_onnx(model, data), simulated(lower(quantized(model, data, "fast")), data), strict=True):
        assert sqnr(wanted, got) > 35


def test_state_keeps_an_energy_from_call_to_call():
    b = Builder()
    frame = b.input(1, BINS, name="frame")
    mean = b.input(1, BINS, name="mean")
    following = b.Add(b.Mul(mean, 0.9), b.Mul(frame, 0.1))
    model, pairs = b.model(pcen(b, frame, following), following), {mean: following}
    frames = energies((BINS,), 300, seed=0)
    qdq, _ = converted(model, pairs, {"frame": frames}, "int16")
    assert json.loads({entry.key: entry.value for entry in qdq.metadata_props}[STATE_KEY]) == pairs
    program = lower(qdq)
    assert sqnr(on_own_state(model, pairs, frames)[-50:], predicted(program, frames)[-50:]) > 50
    assert not any(op.computes_in_float for op, _ in all_ops(program.steps))
    assert_c_matches(program)


def test_another_tools_file_gains_where_it_has_no_quantizers():
    b = Builder()
    x = b.qdq(b.input(1, 2, BINS, name="x"), 4 / 32767, dtype=np.int16)
    model = b.model(b.qdq(log(b, b.MatMul(power(b, x), BANK)), 1e-3, dtype=np.int16))
    data = {"x": amplitudes((2, BINS), 16, seed=0)}
    assert np.abs(simulated(lower(model), data)[0] - run_onnx(model, data)[0]).max() < 2.5e-3


def test_a_config_can_quantize_every_tensor():
    model = built(lambda b, x: b.Sqrt(power(b, x)), (2, BINS))
    qdq = quantized(model, {"x": amplitudes((2, BINS), 8, 0)}, ["calibrate", {"insert_qdq": {"keep_energies": False}}])
    read = {name for node in qdq.graph.node if node.op_type == "QuantizeLinear" for name in node.input}
    assert all(node.output[0] in read for node in qdq.graph.node if node.op_type in ("Pow", "Mul", "Add"))


@pytest.mark.parametrize("revision", [2, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_variance_is_taken_round_its_mean_from_the_third_revision_on(is_weighted, revision):
    def build(b, x):
        weights = b.Softmax(x, axis=2)

        def mean(value):
            return b.ReduceSum(b.Mul(weights, value), [2], keepdims=0) if is_weighted else b.ReduceMean(value, [2])

        return b.Sub(mean(b.Pow(x, 2.0)), b.Pow(mean(x), 2.0))

    graph = quantized(built(build, (2, BINS)), None, [{"simplify": {"revision": revision}}]).graph
    (difference,) = (node for node in graph.node if node.op_type == "Sub")
    assert (difference.input[0] == "x") == (revision == 3)
