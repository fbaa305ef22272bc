"""Linear and cubic resizing."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Integers, Multipliers
from qonnx_tools.program.steps import Op


@dataclass(frozen=True, eq=False)
class Taps:
    """For each output along one axis, the inputs that it blends and their weights. Both are (outputs, taps)."""

    positions: Integers
    weights: Integers

    @property
    def gain(self) -> int:
        return int(np.abs(self.weights).sum(axis=1).max())


@dataclass(frozen=True, eq=False)
class Resize(Op):
    """Blends the rows and the columns of a (rows, columns, channels) image."""

    rows: Taps
    columns: Taps
    multipliers: Multipliers

    @property
    def bound(self) -> int:
        return self.rows.gain * self.columns.gain * self.inputs[0].encoding.reach

    def evaluate(self, *inputs: Integers) -> Integers:
        down = np.einsum("nytwc,yt->nywc", inputs[0][:, self.rows.positions], self.rows.weights)
        return self.multipliers.apply(
            np.einsum("nyxtc,xt->nyxc", down[:, :, self.columns.positions], self.columns.weights)
        )
