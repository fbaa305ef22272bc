"""onnxruntime's integer kernels give numpy's exact sums, whatever the processor."""

import numpy as np
import pytest

from qonnx_tools.graph import Session
from qonnx_tools.graph.saturation import with_unsigned_weights
from tests.builder import Builder

WEIGHTS = np.int8([[127, -128, 100]] * 16)
PRODUCTS = {
    "MatMulInteger": (lambda b, x: b.MatMulInteger(x, WEIGHTS), lambda sums: sums),
    "MatMulInteger with zero points": (
        lambda b, x: b.MatMulInteger(x, WEIGHTS, None, np.int8(-3)),
        lambda sums: sums + 3 * 16 * 255,
    ),
    "QLinearMatMul": (
        lambda b, x: b.QLinearMatMul(x, 1.0, np.uint8(0), WEIGHTS, 1.0, np.int8(0), 8192.0, np.uint8(128)),
        lambda sums: np.rint(sums / 8192) + 128,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_largest_products_do_not_saturate(name):
    build, expected = PRODUCTS[name]
    b = Builder()
    model = b.model(build(b, b.input(1, 16, dtype=np.uint8, name="x")))
    x = np.full((1, 16), 255, np.uint8)
    (got,) = Session(model).run({"x": x}).values()
    np.testing.assert_array_equal(got, expected(x.astype(np.int64) @ WEIGHTS))
    # Processors with VNNI pass that either way.
    assert with_unsigned_weights(model).graph.node[-1].input[1:] != model.graph.node[-1].input[1:]


def test_signed_activations_keep_signed_weights():
    b = Builder()
    model = b.model(b.MatMulInteger(b.input(1, 16, dtype=np.int8), WEIGHTS))
    assert with_unsigned_weights(model) == model
