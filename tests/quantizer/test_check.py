import numpy as np
import pytest

from qonnx_tools.data import open_samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from qonnx_tools.quantizer.check import check
from tests.builder import Builder, random_data
from tests.quantized import run
from tests.quantizer.support import small_cnn


def dense(input_scale=0.03, output_scale=0.03, weight_scales=(0.002, 0.002), bias=0, depth=8, dtype=np.int8):
    """A layer as another tool might write it."""
    b = Builder()
    scales = np.float32(weight_scales)
    x = b.input(1, depth, name="x")
    x = b.qdq(x, input_scale, dtype=dtype) if input_scale else x
    weights = b.DequantizeLinear(np.full((2, depth), 100, np.int8), scales, axis=0)
    offsets = b.DequantizeLinear(np.full(2, bias, np.int32), scales * np.float32(input_scale), axis=0)
    return b.model(b.qdq(b.Gemm(x, weights, offsets, transB=1, name="dense"), output_scale))


def findings(model, data=None, **options):
    return check(Model.from_proto(model), data and open_samples(data, model), **options)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (dense(), {}, []),
        (dense(input_scale=0), {}, [("uncalibrated", 0)]),
        (dense(depth=1000, dtype=np.int16), {}, [("accumulator", 33)]),
        (dense(), {"buffer_bitwidth": 16}, [("accumulator", 18)]),
        (dense(bias=2**31 - 1), {}, [("bias", 33)]),
        (dense(output_scale=1e-9), {}, [("shift", 16)]),
        (dense(output_scale=1e3), {}, [("shift", 24)]),
        (dense(weight_scales=(0.002, 0.0001)), {"scale_bits": 4}, [("multiplier", 0.51)]),
        (dense(weight_scales=(0.002, 0.0001)), {"scale_bits": 10}, []),
    ],
)
def test_arithmetic_that_can_go_wrong_is_found_with_its_figure(model, options, expected):
    found = findings(model, **options)
    assert [(each.kind, round(each.figure, 2)) for each in found] == expected
    assert all(each.layer == 'Gemm "dense"' and each.remedy in str(each) for each in found)


def test_a_scale_of_nothing_is_found():
    assert "zero_range" in [each.kind for each in findings(dense(output_scale=1e-30))]


def test_data_shows_clipping_and_ranges_that_were_never_calibrated():
    data = random_data(dense(), 64)
    assert not findings(dense(), data)
    (clipping,) = findings(dense(input_scale=1 / 128), data)
    assert (clipping.layer, clipping.kind) == ('"x"', "clipping")
    assert clipping.figure == pytest.approx(0.32, abs=0.04)
    assert findings(dense(input_scale=1), {"x": data["x"] / 10})[0].kind == "uncalibrated"
    assert findings(dense(), {"x": data["x"] * 0})[0].kind == "zero_range"


def test_clipping_that_no_reader_notices_is_no_finding():
    b = Builder()
    model = b.model(b.HardSwish(b.Gemm(b.input(1, 8), b.weights(8, 8) * 10)))
    data = random_data(model)
    assert not findings(run(model, data, "fast")[0], data)


@pytest.mark.parametrize("options", [{}, {"scale_bits": 3}, {"buffer_bitwidth": 18}, {"activation_bits": 4}], ids=str)
def test_our_own_models_pass_for_the_hardware_that_they_were_made_for(options):
    model = small_cnn()
    _, context = run(model, random_data(model), ["calibrate", {"insert_qdq": options}, {"check": {"strict": True}}])
    assert context.findings == []


def test_the_pass_can_stop_a_run_and_refuses_a_float_model():
    with pytest.raises(QonnxError, match=r"(?s)the check failed.*needs 18 bits, of 16"):
        run(dense(), None, [{"check": {"buffer_bitwidth": 16, "strict": True}}])
    with pytest.raises(QonnxError, match="not quantized"):
        run(small_cnn(), None, ["check"])
