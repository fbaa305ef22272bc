"""The second-order model of a layer's squared output error, which refitting and GPTQ both minimise.

Arrays have the layer's groups as their first axis. Weights are [group, output, input].
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.calibrate.statistics import TINY
from qonnx_tools.fixedpoint import Array
from qonnx_tools.quantizer import tuning


@dataclass(frozen=True)
class Hessian:
    """With X the quantized inputs, and E the float layer's outputs less those that the same weights make of X."""

    matrix: Array
    """X^T X, as [group, input, input]."""
    error_correlation: Array
    """X^T E, as [group, input, output]: the linear term of the same quadratic."""

    @classmethod
    def of(cls, inputs: Array, errors: Array) -> Self:
        """From centred arrays of [group, row, value]."""
        return cls((inputs.mT @ inputs).astype(np.float64), (inputs.mT @ errors).astype(np.float64))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.matrix + other.matrix, self.error_correlation + other.error_correlation)

    @property
    def diagonal(self) -> Array:
        """The energy of each input."""
        return np.asarray(np.einsum("gkk->gk", self.matrix))

    @property
    def damping_unit(self) -> Array:
        """The mean of each group's diagonal, and never zero."""
        mean = self.diagonal.mean(1)[:, None, None]
        return np.asarray(mean + tuning.QUIET_GROUP_SHARE * mean.mean() + TINY)

    def damped(self, share: Array | float) -> Array:
        return np.asarray(self.matrix + share * self.damping_unit * np.eye(self.matrix.shape[1]))
