"""An input whose samples are bytes takes those bytes as its codes."""

import json

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.lower import lower
from qonnx_tools.program import Simulator, all_ops
from tests.builder import Builder, run_onnx, sqnr
from tests.users import parsed

BYTES = Encoding.of(1, 0, np.uint8)
MEAN = np.float32([123.7, 116.3, 103.5]).reshape(1, 3, 1, 1)
STD = np.float32([58.4, 57.1, 57.4]).reshape(1, 3, 1, 1)
STARTS = {
    "raw": "b = Identity(x)",
    "standardized": "a = Sub(x, mean) b = Div(a, std)",
    "no layer to fold into": "a = Div(x, top) b = Tanh(a)",
    "each channel scaled, then a function": "a = Sub(x, mean) e = Div(a, std) b = Tanh(e)",
}


def camera(start="raw"):
    text = f"n (float[1,3,6,6] x) => (float[1,4,6,6] y) {{ {STARTS[start]} y = Conv <pads = [1,1,1,1]> (b, w) }}"
    return parsed(text, mean=MEAN, std=STD, top=np.float32([255]), w=(4, 3, 3, 3))


def dense(body="b = Identity(x)", outputs=4, **constants):
    text = f"n (float[1,16] x) => (float[1,{outputs}] y) {{ {body} y = Gemm <transB = 1> (b, w, c) }}"
    return parsed(text, w=(outputs, 16), c=(outputs,), **constants)


def whole(*shape, low=0, high=255, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, endpoint=True).astype(np.float32)


def program_for(model, x, passes="fast", **keys):
    return lower(qonnx_tools.quantize(model, None if x is None else {"x": x}, passes=passes, **keys))


def port_type(program):
    return program.inputs[0].tensor.type


def level_with_raw_bytes(model, program, pixels, scale=1):
    (codes,) = Simulator(program).run([pixels.astype(np.uint8)[:, None]])
    wanted = run_onnx(model, {"x": pixels / np.float32(scale)})[0]
    return sqnr(wanted.ravel(), program.outputs[0].decode(codes).ravel())


def op_count(program):
    return len(list(all_ops(program.steps)))


@pytest.mark.parametrize(
    ("start", "recipe"),
    [*((start, "fast") for start in STARTS), *(("standardized", each) for each in ("auto", "int16", "pow2"))],
)
def test_the_codes_are_the_pixels_even_of_dim_images(start, recipe):
    model = camera(start)
    pixels = whole(16, 3, 6, 6, low=20, high=180)
    program = program_for(model, pixels, recipe)
    assert port_type(program) == BYTES
    assert not program.inputs[0].is_scaled
    assert level_with_raw_bytes(model, program, pixels) > 28


@pytest.mark.parametrize("start", list(STARTS)[:3])
def test_bytes_take_no_further_op(start):
    pixels = whole(8, 3, 6, 6)
    signed = program_for(camera(start), pixels, ["fast", {"insert_qdq": {"byte_inputs": False}}])
    assert port_type(signed).dtype == np.int8
    assert op_count(program_for(camera(start), pixels)) == op_count(signed)


def test_pixels_over_255_are_their_codes_too():
    pixels = whole(8, 3, 6, 6, high=90)
    program = program_for(camera(), pixels / np.float32(255))
    assert port_type(program) == Encoding.of(np.float32(1 / 255), 0, np.uint8)
    assert level_with_raw_bytes(camera(), program, pixels, scale=255) > 30


@pytest.mark.parametrize("last", [0.5, -1, 256])
def test_one_late_value_that_is_no_byte_is_enough(last):
    x = whole(300, 16)
    x[-1, -1] = last
    assert port_type(program_for(dense(), x)).dtype == np.int8


def test_an_override_for_the_input_has_the_last_word():
    wide = {"insert_qdq": {"overrides": [{"name": "x", "activation_bits": 16}]}}
    assert port_type(program_for(dense(), whole(8, 16), ["fast", wide])).dtype == np.int16


@pytest.mark.parametrize("kind", ["one-hot", "unlike units"])
def test_whole_numbers_that_are_no_pixels_lose_nothing(kind):
    if kind == "one-hot":
        model = dense()
        x = np.tile(np.eye(16, dtype=np.float32), (2, 1))
    else:
        tops = np.float32([200, 3] * 8)
        model = dense("b = Div(x, tops)", tops=tops)
        x = np.rint(whole(32, 16) * tops / 255)
    levels = []
    for byte_inputs in (False, True):
        program = program_for(model, x, ["fast", {"insert_qdq": {"byte_inputs": byte_inputs}}])
        levels.append(sqnr(run_onnx(model, {"x": x})[0].ravel(), Simulator(program).predict({"x": x})["y"].ravel()))
    assert port_type(program) == BYTES
    assert levels[1] > levels[0] - 0.2


def test_a_threshold_between_two_bytes_stays_between_them():
    model = parsed("n (float[1,256] x) => (bool[1,256] y) { y = Greater(x, limit) }", limit=np.float32([127.5]))
    x = np.tile(np.arange(256, dtype=np.float32), (4, 1))
    assert np.array_equal(Simulator(program_for(model, x)).predict({"x": x})["y"][:, 0], x > 127.5)


def test_a_model_that_tests_for_a_marker_keeps_room_for_it():
    model = dense("m = Equal(x, marker) b = Where(m, fill, x)", marker=np.float32([-1]), fill=np.float32([50]))
    assert port_type(program_for(model, whole(8, 16, high=100))).quantize(-1) != 0


def test_an_anomaly_score_keeps_room_for_readings_beyond_a_byte():
    text = """n (float[1,16] x) => (float[1,1] y) {
        r = Gemm <transB = 1> (x, w)  d = Sub(x, r)  s = Mul(d, d)  y = ReduceMean(s, axes) }"""
    model = parsed(text, w=(16, 16), axes=np.array([1]))
    encoding = port_type(program_for(model, whole(16, 16, high=120), "auto"))
    assert encoding.span[1] * encoding.scale > 500


def test_saved_statistics_remember_bytes(tmp_path):
    def with_saved(*names):
        return program_for(dense(), None, [{"calibrate": {"load": [tmp_path / each for each in names]}}, "insert_qdq"])

    for name, x in {"bytes": whole(8, 16), "halves": whole(8, 16) / 2}.items():
        program_for(dense(), x, [{"calibrate": {"save": tmp_path / name}}, "insert_qdq"])
    saved = json.loads((tmp_path / "bytes").read_text())
    for name, key in (("earlier", "levels"), ("earliest", "inputs")):
        del saved[key]
        (tmp_path / name).write_text(json.dumps(saved))
    assert port_type(with_saved("bytes")) == port_type(with_saved("earlier", "bytes")) == BYTES
    assert port_type(with_saved("earlier")) == BYTES
    assert port_type(with_saved("bytes", "halves")).dtype == port_type(with_saved("earliest")).dtype == np.int8


@pytest.mark.parametrize("given", [np.float32, np.int8])
def test_a_quantized_file_takes_bytes_unless_its_own_input_is_int8(given):
    b = Builder()
    x = b.input(1, 3, 4, 4, name="x", dtype=given)
    x = b.qdq(x, 1.0, -128) if given is np.float32 else b.DequantizeLinear(x, np.float32(1), np.int8(-128))
    model = b.model(b.qdq(b.MaxPool(x, kernel_shape=[2, 2]), 1.0, -128))
    program = lower(model)
    assert port_type(program) == (BYTES if given is np.float32 else BYTES.with_sign(True))
    x = (whole(4, 3, 4, 4) - (0 if given is np.float32 else 128)).astype(given)
    (got,) = Simulator(program).predict({"x": x}).values()
    assert np.array_equal(got.ravel(), run_onnx(model, {"x": x})[0].ravel())
