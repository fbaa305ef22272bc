"""Dilated windows with automatic or wide padding, against sums in numpy that follow the standard's formulas."""

import itertools

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from tests.builder import Builder
from tests.rewriting import run_plainly
from tests.users import assert_near, normal, predicted

GEOMETRIES = [
    ([16], [3], [1], [2]),
    ([11], [2], [2], [5]),
    ([7, 8], [3, 2], [2, 1], [2, 3]),
    ([9, 8], [2, 1], [4, 3], [2, 2]),
    ([4, 5, 4], [2, 2, 2], [1, 2, 1], [2, 1, 3]),
]
"""Sizes, kernel, strides and dilations."""


def padding(mode, total):
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return before, total - before


def windows(x, mode, kernel, strides, dilations):
    """The taps of each window along a new last axis, with NaN in the padding."""
    spans = (np.array(kernel) - 1) * dilations + 1
    sizes = np.array(x.shape[2:])
    totals = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0) * (mode != "VALID")
    padded = np.pad(x, [(0, 0), (0, 0), *(padding(mode, total) for total in totals)], constant_values=np.nan)
    view = np.lib.stride_tricks.sliding_window_view(padded, spans, axis=tuple(range(2, x.ndim)))
    taps = view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    return taps.reshape(*taps.shape[: x.ndim], -1)


POOLS = {
    "max": ("MaxPool", {}, lambda taps: np.nanmax(taps, -1)),
    "max with ceil_mode": ("MaxPool", {"ceil_mode": 1}, lambda taps: np.nanmax(taps, -1)),
    "mean": ("AveragePool", {}, lambda taps: np.nanmean(taps, -1)),
    "mean with padding": ("AveragePool", {"count_include_pad": 1}, lambda taps: np.nan_to_num(taps).mean(-1)),
    "norm": ("LpPool", {}, lambda taps: np.sqrt(np.nansum(taps**2, -1))),
}


def assert_converts(model, x, wanted):
    for passes, decibels in (("fast", 25), ("float", 100)):
        written = qonnx_tools.quantize(model, x, passes=passes)
        (got,) = predicted(written, {"x": x}).values()
        assert got.shape == wanted.shape
        assert_near(wanted, got, decibels)
        assert_near(wanted[:1], run_plainly(written, {"x": x[:1]})[0], decibels)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("sizes", "kernel", "strides", "dilations"), GEOMETRIES)
def test_convolutions(mode, sizes, kernel, strides, dilations):
    b = Builder()
    weights = b.weights(3, 2, *kernel)
    y = b.Conv(b.input(1, 2, *sizes, name="x"), weights, auto_pad=mode, strides=strides, dilations=dilations)
    x = normal(8, 2, *sizes)
    taps = np.nan_to_num(windows(x, mode, kernel, strides, dilations))
    assert_converts(b.model(y), x, np.einsum("nc...t,oct->no...", taps, weights.reshape(3, 2, -1)))


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize(("mode", "geometry"), list(zip(itertools.cycle(["SAME_UPPER", "SAME_LOWER"]), GEOMETRIES)))
def test_pools(kind, mode, geometry):
    sizes, kernel, strides, dilations = geometry
    op, attributes, reduce = POOLS[kind]
    b = Builder()
    window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "auto_pad": mode}
    y = b.Neg(b.node(op, b.input(1, 2, *sizes, name="x"), **window, **attributes))
    x = normal(8, 2, *sizes) - 1
    assert_converts(b.model(y), x, -reduce(windows(x, mode, kernel, strides, dilations)))


@pytest.mark.parametrize("kind", ["max", "mean"])
@pytest.mark.parametrize(("mode", "padding"), [("VALID", {"auto_pad": "VALID"}), ("SAME_UPPER", {"pads": [2, 2]})])
def test_pools_with_no_padding_or_more_than_their_kernel(kind, mode, padding):
    op, _, reduce = POOLS[kind]
    b = Builder()
    y = b.node(op, b.input(1, 2, 9, name="x"), kernel_shape=[2], dilations=[4], **padding)
    x = normal(8, 2, 9) - 1
    assert_converts(b.model(y), x, reduce(windows(x, mode, [2], [1], [4])))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 2), (2, 2, 2), (3, 2, 3), (2, 3, 3)])
def test_transposed_convolutions(mode, taps, stride, dilation):
    b = Builder()
    weights = b.weights(2, 3, taps)
    y = b.ConvTranspose(b.input(1, 2, 5, name="x"), weights, auto_pad=mode, strides=[stride], dilations=[dilation])
    x = normal(8, 2, 5)
    whole = np.zeros((8, 3, 4 * stride + (taps - 1) * dilation + 1))
    for position, tap in itertools.product(range(5), range(taps)):
        whole[..., position * stride + tap * dilation] += x[..., position] @ weights[..., tap]
    before, after = (0, 0) if mode == "VALID" else padding(mode, whole.shape[2] - 5 * stride)
    assert_converts(b.model(y), x, whole[..., before : whole.shape[2] - after])


def test_a_convolution_of_constants_is_folded_with_the_right_padding():
    b = Builder()
    image = normal(1, 1, 6)
    offsets = b.Conv(image, np.ones((1, 1, 2), np.float32), auto_pad="SAME_UPPER", dilations=[3])
    x = normal(8, 1, 6, seed=2)
    wanted = x + np.nansum(windows(image, "SAME_UPPER", [2], [1], [3]), -1)
    assert_converts(b.model(b.Add(b.input(1, 1, 6, name="x"), offsets)), x, wanted)


def test_a_window_of_only_padding_is_refused():
    b = Builder()
    y = b.MaxPool(b.input(1, 1, 2), kernel_shape=[2], dilations=[6], auto_pad="SAME_UPPER", name="pool")
    with pytest.raises(QonnxError, match='MaxPool "pool" has a window that holds only padding'):
        qonnx_tools.quantize(b.model(y), passes="float")
