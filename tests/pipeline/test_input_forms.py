"""Inputs as firmware has them: interleaved, and as the integers that the data was made from."""

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.lower import lower
from qonnx_tools.program import Simulator, all_ops
from qonnx_tools.program.ops import Rearrange
from qonnx_tools.report.text import resource_lines
from tests.users import converted, normal, parsed

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 3, 6, 7)).astype(np.uint8)
MEAN = np.array([0.485, 0.456, 0.406])
STD = np.array([0.229, 0.224, 0.225])
STANDARDIZED = np.float32((PIXELS / 255 - MEAN[:, None, None]) / STD[:, None, None])


def camera(shape="1,3,6,7", start="b = Identity(x)", **constants):
    text = f"n (float[{shape}] x) => (float[1,4] y) {{ {start} c = Conv(b, w) y = Flatten(c) }}"
    return parsed(text, w=(4, 3, 6, 7), **constants)


def copies(program):
    return sum(isinstance(op, Rearrange) for op, _ in all_ops(program.steps))


def scanning():
    text = "n (float[1,3,6,7] x) => (float[1,4,1,1] y) { c = Conv(x, w) y = GlobalMaxPool(c) }"
    return parsed(text, w=(4, 3, 3, 3))


def test_an_interleaved_input_takes_a_cameras_bytes_with_no_copy(tmp_path):
    data = {"x": np.float32(PIXELS), "labels": np.arange(8) % 4}
    keys = {"interleaved": True, "keep_inputs": True, "evaluation": "data.npz", "firmware": "test_data"}
    outcome, written = converted(tmp_path, scanning(), data, **keys)
    header = (outcome.folder / "net.h").read_text()
    assert "#define NET_INPUT_0_INTERLEAVED 1" in header
    assert "#define NET_INPUT_0_SHAPE {1, 6, 7, 3}" in header
    assert outcome.report.evaluation.outputs[0].sqnr_db > 20
    frames = np.moveaxis(PIXELS, 1, -1)
    assert next(outcome.folder.glob("*.bin")).read_bytes().endswith(frames.tobytes())

    interleaved = qonnx_tools.compile(written, self_check=False)
    planar = qonnx_tools.compile(written, interleaved=False, self_check=False)
    assert (copies(planar.program), copies(interleaved.program)) == (1, 0)
    (codes,) = Simulator(interleaved.program).run([frames])
    assert np.array_equal(codes, Simulator(planar.program).run([PIXELS])[0])
    assert np.array_equal(interleaved.predict(data)["y"], planar.predict(data)["y"])


def test_a_scale_for_each_channel_follows_its_axis():
    model = camera(start="a = Mul(x, gains) b = Tanh(a)", gains=np.float32([1, 5, 0.1]).reshape(3, 1, 1))
    data = {"x": normal(8, 3, 6, 7)}
    qdq = qonnx_tools.quantize(model, data, passes="fast")
    got, wanted = (qonnx_tools.compile(qdq, interleaved=each, self_check=False) for each in ("x", False))
    assert got.program.inputs[0].gain.shape[-1] == 3
    assert np.array_equal(got.predict(data)["y"], wanted.predict(data)["y"])


def test_an_input_whose_channels_are_last_stays_as_it_is():
    model = camera("1,6,7,3", "b = Transpose <perm = [0,3,1,2]> (x)")
    (port,) = lower(qonnx_tools.quantize(model, passes="float", interleaved=True)).inputs
    assert port.tensor.shape == (1, 6, 7, 3)


def test_the_channels_of_a_stream_can_be_interleaved():
    text = "n (float[1,6,12] x) => (float[1,4,1] y) { c = Conv <strides = [2]> (x, w) y = Conv(c, v) }"
    model = parsed(text, w=(5, 6, 4), v=(4, 5, 5))
    qdq = qonnx_tools.quantize(model, normal(8, 6, 12), passes=["fast", {"stream": {"axis": 2}}], interleaved=True)
    assert lower(qdq).inputs[0].tensor.shape == (1, 1, 6)


@pytest.mark.parametrize(("interleaved", "message"), [("z", 'no input "z"'), (True, "which axis has its channels")])
def test_what_cannot_be_interleaved_is_refused(interleaved, message):
    model = parsed("n (float[1,6] x) => (float[1,6] y) { y = Relu(x) }")
    with pytest.raises(QonnxError, match=message):
        qonnx_tools.quantize(model, passes="float", interleaved=interleaved)


@pytest.mark.parametrize("is_stated", [True, False])
def test_pixels_are_scaled_as_the_data_was(tmp_path, is_stated):
    stated = {"path": "data.npz", "scale": "1/255", "mean": list(MEAN), "std": list(STD)}
    keys = {"calibration": stated} if is_stated else {}
    data = {"x": PIXELS if is_stated else STANDARDIZED}
    _, written = converted(tmp_path, camera(), data, self_check=False, min_sqnr=0, **keys)
    compiled = qonnx_tools.compile(written, target="cortex-m0plus", self_check=False)
    assert "net_set_input_0_uint8_interleaved(void *arena, const uint8_t *values)" in compiled.header
    samples = compiled.program.inputs[0].samples
    assert np.allclose(PIXELS * samples.gain + samples.offset, STANDARDIZED, atol=1e-6)
    used = compiled.resources
    assert used.cycles_from_floats > 20 * used.cycles_from_integers > 0
    assert f"{used.cycles_from_floats:,}" in dict(resource_lines(used, "", compiled.build.core.memory))["set inputs"]


@pytest.mark.parametrize(
    ("x", "gain", "types"),
    [
        (np.rint(normal(8, 6) * 900), 1, ["int16"]),
        (np.rint(np.abs(normal(8, 6)) * 900), 1, ["int16", "uint16"]),
        (np.rint(normal(8, 6) * 900) / 32768, 2**-15, ["int16"]),
        (normal(8, 6), None, None),
    ],
)
def test_the_data_shows_which_integers_there_are(x, gain, types):
    model = parsed("n (float[1,6] x) => (float[1,6] y) { y = Relu(x) }")
    samples = lower(qonnx_tools.quantize(model, x, passes="fast")).inputs[0].samples
    assert (samples and [each.name for each in samples.types]) == types
    assert (samples and samples.gain.item()) == gain
