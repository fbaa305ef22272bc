"""The position of an extreme value."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Integers
from qonnx_tools.program.steps import Op


@dataclass(frozen=True, eq=False)
class ArgMax(Op):
    """The position of the greatest (or least) value along the middle axis of (outer, count, inner)."""

    least: bool
    last: bool
    """Whether the last of equal values wins."""

    def evaluate(self, *inputs: Integers) -> Integers:
        x = -inputs[0] if self.least else inputs[0]
        return np.asarray(x.shape[2] - 1 - x[:, :, ::-1].argmax(axis=2) if self.last else x.argmax(axis=2))
