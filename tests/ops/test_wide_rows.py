"""Softmax and normalization with 16-bit sides, against floats on identical inputs."""

import numpy as np
import pytest

from qonnx_tools.codegen import build, generate
from qonnx_tools.lower import lower
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare
from tests.builder import Builder
from tests.programs import machine_for
from tests.quantized import simulated, steps_from_onnxruntime

OUTPUT_RANGES = {"Softmax": (0, 1), "LogSoftmax": (-25, 0)}


def softmax_model(kind, count, source, result):
    b = Builder()
    x = b.qdq(b.input(1, count, name="x"), 50 / 2 ** np.iinfo(source).bits, 0, source)
    low, high = OUTPUT_RANGES[kind]
    limits = np.iinfo(result)
    zero_point = limits.max if low else limits.min
    return b.model(b.qdq(b.node(kind, x), (high - low) / (limits.max - limits.min), zero_point, result))


def one_ahead(count):
    """Rows whose other scores are all alike, so that the errors of their exponentials add up. The first is flat."""
    rows = np.zeros((24, count), np.float32)
    rows[:, 0] = np.arange(24)
    return rows


@pytest.mark.parametrize("result", [np.int8, np.int16])
@pytest.mark.parametrize("source", [np.int8, np.int16])
@pytest.mark.parametrize("count", [2, 12, 1000, 30000])
@pytest.mark.parametrize("kind", OUTPUT_RANGES)
def test_many_small_shares_add_up_rightly(kind, count, source, result):
    rows = one_ahead(count)
    rows += np.random.default_rng(0).normal(0, 0.2, rows.shape)
    program = lower(softmax_model(kind, count, source, result))
    given, made = (port.tensor.encoding for port in (*program.inputs, *program.outputs))
    # In float64, since onnxruntime's float32 sum of the longest row is several steps off.
    scores = given.dequantize(given.quantize(rows)).astype(np.float64)
    shares = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    wanted = made.quantize(shares if kind == "Softmax" else np.log(shares))
    got = made.quantize(simulated(program, {"x": rows})[0]).reshape(rows.shape)
    assert np.abs(made.centre(got) - made.centre(wanted)).max() <= 1


@pytest.mark.parametrize("target", ["portable", pytest.param("cortex-m55", marks=pytest.mark.cross)])
@pytest.mark.parametrize("source", [np.int8, np.int16])
@pytest.mark.parametrize("kind", OUTPUT_RANGES)
def test_kernels_hold_a_sum_of_more_than_32_bits(kind, source, target):
    program = lower(softmax_model(kind, 1001, source, np.int16))
    codes = program.inputs[0].encode(one_ahead(1001).reshape(-1, *program.inputs[0].tensor.shape))
    compare(program, generate("net", build(program, CORES[target])), machine_for(target), [codes])


@pytest.mark.parametrize("headroom", [1, 16, 1600])
@pytest.mark.parametrize("count", [2, 64, 4096])
@pytest.mark.parametrize("kind", ["LayerNormalization", "LpNormalization"])
def test_a_norm_of_values_that_are_small_beside_their_range(kind, count, headroom):
    b = Builder()
    x = b.qdq(b.input(1, count, name="x"), headroom * 5 / 32767, 100, np.int16)
    if kind == "LayerNormalization":
        y = b.qdq(b.LayerNormalization(x, np.ones(count, np.float32)), 4 / 32767, 0, np.int16)
    else:
        y = b.qdq(b.LpNormalization(x), 4 / 32767 / count**0.5, 0, np.int16)
    rows = b.random.normal(size=(16, count)).astype(np.float32)
    assert steps_from_onnxruntime(b.model(y), {"x": rows}) <= 1.05
