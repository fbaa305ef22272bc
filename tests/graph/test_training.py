"""ONNX files that were exported in training mode."""

import numpy as np
import pytest

from qonnx_tools import quantize
from qonnx_tools.errors import QonnxError
from tests.builder import Builder, random_data

STATISTICS = np.ones((4, 4), np.float32)


@pytest.mark.parametrize("target", ["portable", "onnx"])
@pytest.mark.parametrize(
    ("opset", "make"),
    [
        (9, lambda b, x: b.BatchNormalization(x, *STATISTICS, outputs=5, name="mine")[0]),
        (15, lambda b, x: b.BatchNormalization(x, *STATISTICS, outputs=3, training_mode=1, name="mine")[0]),
        (13, lambda b, x: b.Dropout(x, 1e-6, True, name="mine")),
        (13, lambda b, x: b.Add(x, b.Dropout(b.weights(4, 6), 0.5, True, name="mine"))),
    ],
)
def test_a_file_from_training_mode_is_refused(opset, make, target):
    b = Builder(opset=opset)
    model = b.model(b.Relu(make(b, b.Conv(b.input(1, 4, 6), b.weights(4, 4, 1)))))
    with pytest.raises(QonnxError, match=r'"mine".* training mode.*eval\(\)'):
        quantize(model, random_data(model), target=target)
