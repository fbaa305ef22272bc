import itertools

import numpy as np
import pytest

from qonnx_tools.fixedpoint import Encoding, Multipliers, partial_sum_bound, round_shift, sum_range
from tests.builder import Builder, run_onnx


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, -7), (np.uint8, 200), (np.int16, 0)])
def test_quantizing_equals_onnxruntime_on_ties_and_extremes(dtype, zero_point):
    values = np.float32([[*np.arange(-300, 300) * 0.05, 1e9, -1e9]])
    b = Builder()
    model = b.model(b.QuantizeLinear(b.input(*values.shape), 0.1, dtype(zero_point)))
    wanted = run_onnx(model, {"input0": values})[0][0]
    np.testing.assert_array_equal(Encoding.of(0.1, zero_point, dtype).quantize(values), wanted)


def test_changing_sign_keeps_the_real_values():
    signed = Encoding.of(0.1, -100, np.int8).clamped(0, 6)
    unsigned = signed.with_sign(False)
    assert (unsigned.dtype, unsigned.span, unsigned.with_sign(True)) == (np.uint8, (0, 60), signed)


def test_halves_round_up():
    assert round_shift(np.array([-3, -1, 1, 3]), 1).tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize("factor", [1e-7, 0.3, 0.5, 1.0, 4000.0])
def test_fitted_multipliers_use_all_their_bits(factor):
    multipliers = Multipliers.fitting([factor, -factor / 3])
    assert 2**30 <= multipliers.values[0] < 2**31
    np.testing.assert_allclose(multipliers.factors, [factor, -factor / 3], rtol=1e-8)


def test_the_range_of_a_sum_is_reached_at_corners_of_the_inputs():
    weights = np.array([[3, -2, 0], [-1, -4, 5]])
    low = np.array([-7, 2, -1])
    high = np.array([4, 9, 6])
    corners = list(itertools.product(*zip(low, high, strict=True)))
    sums = np.array(corners) @ weights.T
    np.testing.assert_array_equal(sum_range(weights, low, high), [sums.min(axis=0), sums.max(axis=0)])


def test_partial_sums_may_exceed_every_final_sum():
    weights = np.array([[100, -100]])
    assert np.abs(sum_range(weights, 9, 10)).max() == 100
    assert partial_sum_bound(weights, 10, bias=-5).tolist() == [2005]
