"""The two epilogues that only extreme scales call for."""

from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen.isa.armv7em.epilogue import Clamp, RequantizeEpilogue
from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.program import Tensor
from tests.programs import check_kernels, random_conv

pytestmark = pytest.mark.cross


def layer(random, input_dtype, output, multipliers):
    op = random_conv(random, (4, 4, 32), 8, dtypes=(input_dtype, output.dtype))
    return replace(op, output=Tensor.new("y", op.output.shape, output), multipliers=multipliers)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_the_zero_point_is_added_after_a_long_shift(dtype):
    random = np.random.default_rng(0)
    output = Encoding.of(1, 1234, dtype)
    op = layer(random, np.int16, output, Multipliers(random.integers(1 << 29, 1 << 30, 8), shift=47))
    assert RequantizeEpilogue.of_layer(op).clamp == Clamp.of(output).with_late_offset()
    assert check_kernels([op], "cortex-m4")


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_an_accumulator_is_saturated_before_a_large_gain(dtype):
    random = np.random.default_rng(0)
    op = layer(random, np.int8, Encoding.of(1, 5, dtype), Multipliers(random.integers(1 << 29, 1 << 30, 8), shift=26))
    # Most channels have sums small enough not to saturate. One has a bias that would overflow when shifted.
    bias = np.zeros(8, np.int64)
    bias[3] = 1 << 29
    op = replace(op, weights=np.sign(op.weights) * (random.random(op.weights.shape) < 0.04), bias=bias)
    assert RequantizeEpilogue.of_layer(op).accumulator_bits
    assert check_kernels([op], "cortex-m4")
