import numpy as np
import onnx
import pytest
from PIL import Image

from qonnx_tools import QonnxError, quantize
from qonnx_tools.config import make_settings
from qonnx_tools.data import DataSource
from qonnx_tools.passes.calibrate import Calibrate
from qonnx_tools.pipeline.convert import prepare
from tests.builder import Builder, run_onnx

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 8), np.uint8)
REFUSAL = 'pixels feed the float input "x"'


@pytest.fixture
def photos(tmp_path):
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(tmp_path / f"{number}.png")
    return tmp_path


def camera(start=lambda b, x: x, dtype=np.float32):
    b = Builder()
    return b.model(b.Conv(start(b, b.input(1, 3, 8, 8, name="x", dtype=dtype)), b.weights(4, 3, 3, 3)))


def trained_on(data):
    """Its batch normalization holds the statistics of the data."""
    b = Builder()
    x = b.Relu(b.Conv(b.input(1, 3, 8, 8, name="x"), np.abs(b.weights(4, 3, 3, 3))))
    seen = run_onnx(b.model(x), {"x": data.astype(np.float32)})[0].reshape(len(data), 4, -1)
    ones = np.ones(4, np.float32)
    return b.model(b.BatchNormalization(x, ones, 0 * ones, seen.mean(axis=(0, 2)), seen.var(axis=(0, 2))))


def first_feed(model, data):
    return next(iter(prepare(model, make_settings({})[0], data).context.samples))["x"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: camera(lambda b, x: b.Div(x, np.float32(255))),
        lambda: camera(
            lambda b, x: b.Sub(b.Mul(b.Transpose(x, perm=[0, 1, 3, 2]), np.float32(1 / 127.5)), np.float32(1))
        ),
        lambda: camera(lambda b, x: b.Sub(x, np.float32([104, 117, 124]).reshape(3, 1, 1))),
        lambda: camera(lambda b, x: b.Cast(x, to=onnx.TensorProto.FLOAT), np.uint8),
        lambda: trained_on(PIXELS),
        lambda: quantize(camera(), PIXELS.astype(np.float32), passes="fast"),
    ],
)
def test_a_model_that_shows_its_range_takes_pixels_as_they_are(photos, make):
    np.testing.assert_array_equal(first_feed(make(), photos), PIXELS[:1])


@pytest.mark.parametrize(
    "make",
    [
        camera,
        lambda: camera(lambda b, x: b.Div(b.Sub(x, np.float32(0.45)), np.float32(0.22))),
        lambda: camera(lambda b, x: b.Div(x, np.float32(65535))),
        lambda: trained_on(PIXELS / 255),
        lambda: trained_on(PIXELS - 128.0),
        lambda: quantize(camera(), PIXELS / 255, passes="fast"),
    ],
)
def test_any_other_needs_a_stated_scale(photos, make):
    model = make()
    with pytest.raises(QonnxError, match=f"{REFUSAL}.*scale: 1/255"):
        first_feed(model, photos)
    np.testing.assert_array_equal(first_feed(model, DataSource(path=photos, scale=1)), PIXELS[:1])


def test_a_mean_states_the_scale_only_if_it_is_in_pixels(photos):
    np.testing.assert_allclose(first_feed(camera(), DataSource(path=photos, mean=128, std=64)), PIXELS[:1] / 64 - 2)
    with pytest.raises(QonnxError, match=REFUSAL):
        first_feed(camera(), DataSource(path=photos, mean=[0.485, 0.456, 0.406], std=0.225))


def test_bytes_in_the_shape_of_pictures_are_pixels_too(tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    for data in (tmp_path / "x.npy", PIXELS, iter(PIXELS)):
        with pytest.raises(QonnxError, match=REFUSAL):
            first_feed(camera(), data)
    with pytest.raises(QonnxError, match="Give them as floats"):
        Calibrate()(camera(), PIXELS)
    for data in (PIXELS.astype(np.float32), PIXELS // 128):
        np.testing.assert_array_equal(first_feed(camera(), data), data[:1])
