import numpy as np
import pytest

from qonnx_tools.calibrate.bins import Bins
from qonnx_tools.calibrate.dataset import outlier_samples
from qonnx_tools.calibrate.grid import UNLIMITED, Grid, Range
from qonnx_tools.calibrate.ranges import RangeRule, choose_range
from qonnx_tools.calibrate.statistics import Extremes, TensorStatistics
from tests.builder import Builder, random_data
from tests.quantized import run
from tests.quantizer.support import activation_encodings, level, small_cnn

RANDOM = np.random.default_rng(0)
HEAVY = RANDOM.standard_t(3, (100, 1000)).astype(np.float32)
EVEN = RANDOM.uniform(-1, 3, (100, 1000)).astype(np.float32)


def chosen(values, method, grid=None, **options):
    seen = TensorStatistics(Extremes.of(values.min(1), values.max(1)), Bins.counting(values))
    return choose_range([seen], RangeRule(method, **options), grid or Grid(), UNLIMITED)


def squared_error(values, grid, covered):
    encoding = grid.encoding(covered)
    return np.mean((encoding.dequantize(encoding.quantize(values)) - values) ** 2)


def test_percentiles_are_numpy_s_to_within_a_bin():
    assert chosen(HEAVY, "percentile", percentile=99) == pytest.approx(np.percentile(HEAVY, [1, 99]), rel=0.01)


@pytest.mark.parametrize("grid", [Grid(4), Grid(6, symmetric=True), Grid(4, symmetric=True, power_of_two=True)])
def test_mse_is_as_good_as_a_search_on_the_values(grid):
    shares = np.geomspace(0.05, 1, 8)
    tried = [Range(HEAVY.min() * low, HEAVY.max() * high) for low in shares for high in shares]
    best = min(squared_error(HEAVY, grid, covered) for covered in tried)
    assert squared_error(HEAVY, grid, chosen(HEAVY, "mse", grid)) < 1.02 * best


@pytest.mark.parametrize("grid", [Grid(), Grid(symmetric=True, power_of_two=True)])
def test_kl_clips_heavy_tails(grid):
    covered = chosen(HEAVY, "kld", grid)
    assert covered.width < 0.6 * np.ptp(HEAVY)
    assert np.mean((covered.low <= HEAVY) & (covered.high >= HEAVY)) > 0.99


@pytest.mark.parametrize("values", [EVEN, np.where(EVEN < 2, 0.123, EVEN), np.maximum(EVEN, 0), np.rint(EVEN * 4)])
def test_kl_keeps_a_distribution_without_tails_whatever_its_spikes(values):
    assert chosen(values.astype(np.float32), "kld").high > 0.95 * values.max()


@pytest.mark.parametrize("method", ["percentile", "mse", "kld"])
@pytest.mark.parametrize("value", [0.0, 2.5, -1e-20])
def test_a_constant_is_kept(method, value):
    wanted = Range(min(value, 0), max(value, 0))
    assert chosen(np.full((4, 4), value, np.float32), method) == pytest.approx(wanted, rel=0.02, abs=1e-30)


def test_a_power_of_two_range_of_one_has_seven_fraction_bits():
    assert Grid(symmetric=True, power_of_two=True).encoding(Range(-1, 1)).scale == 2**-7


def test_output_aware_ranges_beat_min_max_on_unseen_data_with_heavy_tails():
    model = small_cnn()
    data, unseen = ({"x": part} for part in np.random.default_rng(0).laplace(size=(2, 100, 3, 8, 8)).astype(np.float32))
    narrow = {"insert_qdq": {"activation_bits": 5}}
    plain, aware = (run(model, data, [{"calibrate": {"method": each}}, narrow])[0] for each in ("minmax", "output"))
    assert level(model, aware, unseen) > level(model, plain, unseen) + 1


def test_a_side_shorter_than_a_step_does_not_cut_the_other(monkeypatch):
    monkeypatch.setattr("qonnx_tools.passes.calibrate.shows_loss", lambda *_: False)
    b = Builder()
    model = b.model(b.LeakyRelu(b.input(1, 16), alpha=1e-4))
    data = random_data(model, 48)
    result, _ = run(model, data, [{"calibrate": {"method": "output"}}, "insert_qdq"])
    assert level(model, result, data) > 40


def test_a_method_can_be_set_for_one_tensor():
    b = Builder()
    model = b.model(b.Neg(b.input(1, 1000, name="x")))
    options = {"overrides": [{"name": "x", "method": "percentile", "percentile": 99}]}
    result, _ = run(model, {"x": HEAVY}, [{"calibrate": options | {"keep_outliers": True}}, "insert_qdq"])
    (first, _), (second, _) = activation_encodings(result)
    assert first * 255 == pytest.approx(np.ptp(np.percentile(HEAVY, [1, 99])), rel=0.01)
    assert second * 255 == pytest.approx(np.ptp(HEAVY))


def test_only_samples_beyond_a_wide_gap_are_outliers():
    assert outlier_samples(np.r_[np.ones(20), 50, np.ones(20), 60]) == [20, 41]
    assert outlier_samples(np.r_[np.ones(20), np.full(10, 50)]) == []
    assert outlier_samples(np.geomspace(1, 1e4, 30)) == []
    assert outlier_samples(np.r_[np.zeros(30), 1]) == []
