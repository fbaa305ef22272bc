"""The way into and out of float32, for ops that compute on floats between quantized neighbours."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.access import Elementwise
from qonnx_tools.program.op import Op


@dataclass(frozen=True, eq=False)
class ToFloat(Op):
    """What DequantizeLinear computes."""

    access = Elementwise()

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].astype(np.float32) * np.float32(self.inputs[0].encoding.scale)


@dataclass(frozen=True, eq=False)
class FromFloat(Op):
    """What QuantizeLinear computes. NaN becomes zero."""

    access = Elementwise()

    def evaluate(self, *inputs: Array) -> Array:
        encoding = self.output.encoding
        return encoding.centre(encoding.quantize(inputs[0]))
