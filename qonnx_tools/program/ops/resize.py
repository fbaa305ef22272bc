"""Linear and cubic resizing."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qonnx_tools.fixedpoint import Integers, Multipliers
from qonnx_tools.program.op import Op
from qonnx_tools.program.tensor import Tensor
from qonnx_tools.program.tiling import ElementsRead, RowTiling


@dataclass(frozen=True, eq=False)
class Taps:
    """For each output along one axis, the inputs that it interpolates and their weights. Both are (outputs, taps)."""

    positions: Integers
    weights: Integers

    @property
    def gain(self) -> int:
        return int(np.abs(self.weights).sum(axis=1).max())


@dataclass(frozen=True, eq=False)
class Resize(Op):
    """Interpolates along the rows and the columns of a (rows, columns, channels) image."""

    rows: Taps
    columns: Taps
    multipliers: Multipliers

    @property
    def bound(self) -> int:
        return self.rows.gain * self.columns.gain * self.inputs[0].encoding.reach

    def evaluate(self, *inputs: Integers) -> Integers:
        down = np.einsum("nytwc,yt->nywc", inputs[0][:, self.rows.positions], self.rows.weights)
        across = np.einsum("nyxtc,xt->nyxc", down[:, :, self.columns.positions], self.columns.weights)
        return self.multipliers.apply(across)

    def row_tiling(self) -> RowTiling | None:
        return _ResizeTiling(self) if self.output.shape[0] > 1 else None

    @property
    def tied_inputs(self) -> tuple[Tensor, ...]:
        return self.inputs


class _ResizeTiling(RowTiling):
    """A tile reads the rows that it interpolates."""

    op: Resize

    @cached_property
    def _positions(self) -> Integers:
        """Taps without weight point at a row that is read anyway."""
        taps = self.op.rows
        return np.where(taps.weights == 0, taps.positions[:, :1], taps.positions)

    @property
    def elements_read(self) -> list[ElementsRead]:
        return [ElementsRead.in_rows(self.op.inputs[0], 0, self._positions)]

    def slice_rows(self, start: int, stop: int) -> list[Op]:
        op = self.op
        positions = self._positions[start:stop]
        first, last = int(positions.min()), int(positions.max())
        tile = replace(
            op,
            inputs=(op.inputs[0].rows(first, last + 1),),
            output=op.output.rows(start, stop),
            rows=Taps(positions - first, op.rows.weights[start:stop]),
        )
        return [tile]
