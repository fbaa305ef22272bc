"""Pointwise and dense layers whose pixels are patches as they lie, so that they need no scratch."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, byte_pointer
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call
from qonnx_tools.codegen.overlap import blocks_overlap_offset
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Work


class DirectKernel(Tuned[Conv]):
    """A core supplies the same `tiles` and `weights` as for a `PatchKernel`."""

    @property
    @abstractmethod
    def tiles(self) -> Sequence[tuple[int, Routine]]: ...

    @property
    @abstractmethod
    def weights(self) -> Array: ...

    @cached_property
    def _calls(self) -> list[tuple[Routine, int, int]]:
        """Each routine with its first pixel and its count."""
        calls, done, pixels = [], 0, self.op.output.size // len(self.op.weights)
        for size, routine in self.tiles:
            if count := (pixels - done) // size:
                calls.append((routine, done, count))
                done += count * size
        return calls

    @property
    def routines(self) -> Sequence[Routine]:
        return [routine for routine, _, _ in self._calls]

    @property
    def tables(self) -> Sequence[Array]:
        return [self.weights]

    @property
    def work(self) -> Work:
        return Work.total(routine.work(count) + Work(operations=4) for routine, _, count in self._calls)

    def overlap_offset(self, index: int) -> int | None:
        sizes = {routine: size for size, routine in self.tiles}
        starts = [first + sizes[routine] * np.arange(count) for routine, first, count in self._calls]
        return blocks_overlap_offset(self.op, self.op.window, np.concatenate(starts))

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        outputs, _, _, depth = self.op.weights.shape
        weights = unit.constant("weights", self.weights)
        x_step, y_step = depth * self.op.inputs[0].dtype.itemsize, outputs * self.op.output.dtype.itemsize
        return "\n".join(
            f"{routine.add_to(unit)}({byte_pointer(call.inputs[0], first * x_step)}, "
            f"{byte_pointer(call.output, first * y_step, is_output=True)}, {weights}, {count});"
            for routine, first, count in self._calls
        )
