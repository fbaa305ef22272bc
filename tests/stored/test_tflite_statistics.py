"""Statistics that 0.1.0 gathered on float TFLite files, which it read through tf2onnx."""

from pathlib import Path

import numpy as np
import pytest

from qonnx_tools import evaluate, quantize
from qonnx_tools.errors import QonnxError

pytestmark = pytest.mark.frameworks
pytest.importorskip("ai_edge_litert")

OLD = Path(__file__).parent / "0.1.0"
DATA = np.random.default_rng(0).normal(size=(32, 6, 6, 2)).astype(np.float32)


def assert_quantizes(model, data=None):
    calibrate = {"calibrate": {"load": model.with_suffix(".statistics.json")}}
    quantized = quantize(model, data, passes=["optimize", calibrate, "insert_qdq"])
    assert evaluate(model, quantized, DATA).worst.sqnr_db > 20


def test_they_still_fit_a_model_of_plain_layers():
    assert_quantizes(OLD / "classifier.tflite")


def test_where_they_do_not_the_data_takes_their_place():
    with pytest.warns(UserWarning, match="calibrated anew"):
        assert_quantizes(OLD / "upsampler.tflite", DATA)


def test_without_data_they_fit_the_onnx_model_that_the_release_made():
    with pytest.raises(QonnxError, match="For a TFLite file, give the calibration data too, or the ONNX model"):
        assert_quantizes(OLD / "upsampler.tflite")
    assert_quantizes(OLD / "upsampler.onnx")
