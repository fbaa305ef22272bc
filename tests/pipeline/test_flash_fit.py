"""Under `flash:`, weights get as few bits as it takes, and as many as there is room for."""

import json
import re
from functools import cache

import numpy as np
import onnx
import pytest

import qonnx_tools
from qonnx_tools import QonnxError
from qonnx_tools.codegen.selection.options import FLASH_PRIORITIES
from qonnx_tools.pipeline.measuring import measure
from qonnx_tools.program.ops import Conv
from qonnx_tools.quantizer.tuning import FIT_PRIORITIES
from qonnx_tools.verify import compare
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.programs import machine_for
from tests.projects import command, write_project

pytestmark = pytest.mark.cross


def two_branches():
    """Both have the same shapes, but the quiet one hardly reaches the output."""
    b = Builder()
    x = b.Relu(b.Conv(b.input(1, 4, 8, 8, name="x"), b.weights(24, 4, 1, 1)))
    loud = b.Conv(x, b.weights(32, 24, 3, 3), name="loud")
    quiet = b.Conv(x, b.weights(32, 24, 3, 3), name="quiet")
    return b.model(b.Add(b.Relu(loud), b.Mul(b.Tanh(quiet), 0.03)))


MODEL = two_branches()
DATA = random_data(MODEL, 48)
TEST = random_data(MODEL, 16, seed=1)
LIMIT = 9_500
"""The weights alone take 13,920 bytes in int8."""
AMPLE = 30_000


_costs = {}


@pytest.fixture(autouse=True)
def shared_measurements(monkeypatch):
    """Searches under different limits try many of the same designs, and each is measured with no limit on flash."""

    def measure_once(model, settings, thrift=None):
        chip = settings.core.name, settings.ram, settings.optimize, bool(settings.flash)
        key = model.whole().to_proto().SerializeToString(), chip, thrift
        if key not in _costs:
            _costs[key] = measure(model, settings, thrift)
        return _costs[key]

    monkeypatch.setattr("qonnx_tools.pipeline.convert.measure", measure_once)


def level(quantized, model=MODEL, data=TEST):
    return sqnr(run_onnx(model, data)[0], run_onnx(quantized, data)[0])


def widths(compiled):
    return {op.name: op.weight_bits for op in compiled.build.kernels if isinstance(op, Conv)}


def compiled_for(quantized, flash=None):
    return qonnx_tools.compile(quantized, target="cortex-m4", flash=flash, self_check=False)


@cache
def fitted(flash, target="cortex-m4", passes="auto"):
    quantized = qonnx_tools.quantize(MODEL, DATA, passes=passes, target=target, flash=flash)
    return qonnx_tools.compile(quantized, target=target, flash=flash, self_check=False)


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32", "portable"])
def test_the_model_fills_its_limit_on_every_target_and_gives_the_simulators_bytes(target):
    compiled = fitted(LIMIT, target)
    assert compiled.resources.basis == "linked"
    assert 0.88 * LIMIT < compiled.resources.flash <= LIMIT
    assert level(compiled.qdq) > 20
    onnx.checker.check_model(compiled.qdq, full_check=True)
    compare(compiled.program, compiled.generated, machine_for(target), compiled.test_inputs(None))


def test_the_bits_go_to_the_layer_that_matters_and_beat_one_width_for_all():
    compiled = fitted(LIMIT)
    assert widths(compiled)["loud"] >= widths(compiled)["quiet"] + 3
    uniform = qonnx_tools.quantize(MODEL, DATA, passes=["int8", {"insert_qdq": {"weight_bits": 4}}])
    assert qonnx_tools.compile(uniform, target="cortex-m4", self_check=False).resources.flash > 0.95 * LIMIT
    assert level(compiled.qdq) > level(uniform) + 5


def test_a_layer_of_many_pixels_pays_little_for_unpacking():
    build = fitted(LIMIT).build
    assert 0 < sum(kernel.cost.unpacking for kernel in build.kernels.values()) < 0.15 * build.cycles
    assert build.cycles < 2 * fitted(None).build.cycles


def test_more_flash_gives_less_noise_and_ample_flash_narrows_nothing():
    assert level(fitted(8_300).qdq) + 3 < level(fitted(LIMIT).qdq)
    assert min(widths(fitted(AMPLE)).values()) >= 8
    assert level(fitted(AMPLE).qdq) >= level(fitted(None).qdq) - 0.5


def test_an_opset_without_int4_holds_the_narrow_weights_in_bytes():
    quantized = qonnx_tools.quantize(MODEL, DATA, target="cortex-m4", flash=LIMIT, opset=13)
    assert [each.version for each in quantized.opset_import] == [13]
    assert widths(compiled_for(quantized, LIMIT))["quiet"] <= 4


def test_mixed_fits_too():
    assert fitted(LIMIT, passes="mixed").resources.flash <= LIMIT


def test_a_budget_of_the_pass_alone_holds_in_a_build_with_no_limit():
    passes = ["calibrate", {"choose_widths": {"flash": 13_000}}, "insert_qdq"]
    quantized = qonnx_tools.quantize(MODEL, DATA, passes=passes, target="cortex-m4")
    assert compiled_for(quantized).resources.flash <= 1.05 * 13_000


def test_an_override_keeps_its_width():
    override = {"insert_qdq": {"overrides": [{"name": "quiet", "weight_bits": 7}]}}
    quantized = qonnx_tools.quantize(MODEL, DATA, passes=["auto", override], target="cortex-m4", flash=13_000)
    assert widths(compiled_for(quantized, 13_000))["quiet"] == 7


def test_saved_statistics_do_without_data(tmp_path):
    path = tmp_path / "statistics.json"
    qonnx_tools.quantize(MODEL, DATA, passes=[{"calibrate": {"method": "output", "save": path}}, "insert_qdq"])
    passes = [{"calibrate": {"method": "output", "load": path}}, "auto_widths", "insert_qdq"]
    quantized = qonnx_tools.quantize(MODEL, passes=passes, target="cortex-m4", flash=LIMIT)
    bits = widths(compiled_for(quantized, LIMIT))
    assert bits["loud"] > bits["quiet"]


def test_the_weights_of_a_recurrent_layer_are_narrowed():
    b = Builder()
    _, last = b.node(
        "GRU",
        b.Transpose(b.input(1, 6, 16), perm=[1, 0, 2]),
        b.weights(1, 192, 16),
        b.weights(1, 192, 64) / 2,
        hidden_size=64,
        outputs=2,
    )
    model = b.model(b.Gemm(b.Reshape(last, [1, 64]), b.weights(64, 4)))
    quantized = qonnx_tools.quantize(model, random_data(model, 48), target="cortex-m4", flash=16_000)
    assert compiled_for(quantized, 16_000).resources.flash <= 16_000
    assert level(quantized, model, random_data(model, seed=1)) > 15


def test_too_little_flash_is_refused_with_what_the_narrowest_weights_take():
    with pytest.raises(
        QonnxError, match=r'needs about \d+ bytes of flash with its narrowest weights.*"loud" \(6,912\)'
    ) as error:
        fitted(3000)
    least, ample = map(int, re.findall(r"(?:about|From `flash:) (\d+)", str(error.value)))
    quantized = qonnx_tools.quantize(MODEL, DATA, target="cortex-m4", flash=least, min_sqnr=-100)
    assert compiled_for(quantized, least).resources.flash <= least
    assert ample <= AMPLE


def test_the_gate_stops_a_model_that_narrowing_ruins_and_names_a_limit():
    with pytest.raises(QonnxError, match=r"Set `flash: \d+`"):
        qonnx_tools.quantize(MODEL, DATA, target="cortex-m4", flash=8_300, min_sqnr=28)


def test_the_report_shows_what_other_limits_would_give(tmp_path, capsys):
    config = write_project(tmp_path, MODEL, target="cortex-m4", flash=LIMIT, passes="auto")
    np.savez(tmp_path / "calibration.npz", **DATA)
    status, out, _ = command(capsys, "run", config)
    assert status == 0 and "narrowed" in out and "this run" in out
    assert "What flash and cycles buy" in (tmp_path / "build/report.html").read_text()
    points = json.loads((tmp_path / "build/report.json").read_text())["trade_offs"]
    (own,) = (each for each in points if each["is_chosen"])
    smaller = points[0]
    assert smaller["flash"] < own["flash"] < points[-1]["flash"]
    measured = level(fitted(smaller["flash"]).qdq) - level(fitted(LIMIT).qdq)
    assert smaller["gain_db"] == pytest.approx(measured, abs=3)


@pytest.mark.parametrize(("bits", "share"), [(3, 0.6), (4, 0.65), (6, 0.9)])
def test_narrow_weights_save_flash_with_no_limit(bits, share):
    def flash(bits):
        quantized = qonnx_tools.quantize(
            MODEL, DATA, passes=["fast", {"insert_qdq": {"weight_bits": bits}}], min_sqnr=0
        )
        return qonnx_tools.compile(quantized, target="cortex-m4", self_check=False).resources.flash

    assert flash(bits) < share * flash(8)


@pytest.mark.parametrize("flash", [9_500, 10_300, 11_500])
def test_a_model_that_is_nearly_all_one_dense_layer_stays_within_twice_its_cycles(flash):
    b = Builder()
    features = b.Relu(b.Conv(b.input(1, 3, 24), b.weights(8, 3, 3)))
    model = b.model(b.Gemm(b.Relu(b.Gemm(b.Flatten(features), b.weights(176, 64))), b.weights(64, 3)))

    def cycles(limit):
        quantized = qonnx_tools.quantize(model, random_data(model, 48), target="cortex-m4", flash=limit)
        used = compiled_for(quantized, limit).resources
        return used.cycles - used.stalls

    assert cycles(flash) < 2 * cycles(None)


def test_the_fit_asks_only_for_prices_of_flash_that_compiling_tries():
    """Or the build that it chose could not be found again from the QDQ file."""
    assert set(FIT_PRIORITIES) <= set(FLASH_PRIORITIES)
