"""Saved statistics convert their model without data, whatever the rewrites made of the data that they came from."""

import numpy as np
import pytest

from qonnx_tools import QonnxError, quantize
from tests.builder import Builder, run_onnx, sqnr

RANDOM = np.random.default_rng(0)


def camera(size=6):
    """Its rescaling folds for whole pixels, and stays for the values that are assumed without data."""
    b = Builder()
    x = b.Mul(b.input(1, 3, size, size, name="x"), np.float32([0.0171, 0.0175, 0.025]).reshape(3, 1, 1))
    x = b.Add(x, np.float32([-2.12, -2.04, -1.5]).reshape(3, 1, 1))
    return b.model(b.Conv(x, b.weights(4, 3, 3, 3), b.weights(4), pads=[1] * 4))


def weather():
    """Takes a pressure and a humidity in their own units, so a rescaling is added to it."""
    b = Builder()
    weights = b.weights(2, 4) * np.float32([[0.01], [100]])
    return b.model(b.Gemm(b.input(1, 2, name="x"), weights, b.weights(4)))


PIXELS = RANDOM.integers(0, 256, (16, 3, 6, 6)).astype(np.float32)
READINGS = RANDOM.normal([1013, 0.02], [10, 0.005], (16, 2)).astype(np.float32)


def passes(**calibrate):
    return ["optimize", {"calibrate": calibrate}, "insert_qdq"]


@pytest.mark.parametrize(("model", "data"), [(camera(), PIXELS), (camera("size"), PIXELS), (weather(), READINGS)])
def test_loading_gives_the_model_that_saving_gave(tmp_path, model, data):
    saved = tmp_path / "saved.json"
    merged = tmp_path / "merged.json"
    wanted = quantize(model, data, passes=passes(save=saved))
    assert quantize(model, passes=passes(load=saved)) == wanted
    assert quantize(model, data[:3] * 1.01, passes=passes(load=saved)) == wanted
    quantize(model, passes=passes(load=[saved, saved], save=merged))
    assert quantize(model, passes=passes(load=merged)) == wanted


def test_statistics_of_a_model_with_another_input_are_refused(tmp_path):
    quantize(weather(), READINGS, passes=passes(save=tmp_path / "saved.json"))
    with pytest.raises(QonnxError, match="of another model"):
        quantize(camera(), passes=passes(load=tmp_path / "saved.json"))


def test_a_later_shard_can_follow_the_rescaling_that_the_first_led_to(tmp_path):
    monday, tuesday = tmp_path / "monday.json", tmp_path / "tuesday.json"
    quantize(weather(), READINGS[:8], passes=passes(save=monday))
    quantize(weather(), READINGS[8:], passes=passes(save=tuesday))
    with pytest.raises(QonnxError, match="behind a `calibrate` that loads the first"):
        quantize(weather(), passes=passes(load=[monday, tuesday]))
    following = ["optimize", {"calibrate": {"load": monday}}, {"calibrate": {"save": tuesday}}]
    quantize(weather(), READINGS[8:], passes=following)
    merged = quantize(weather(), passes=passes(load=[monday, tuesday]))
    data = {"x": READINGS}
    assert sqnr(run_onnx(weather(), data)[0], run_onnx(merged, data)[0]) > 35
