"""The pointwise driver, for windows of adjacent elements. They are patches where they lie, so it needs no scratch.

That takes in dense layers, and convolutions without padding whose window has one row, or spans whole rows.
"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.loops import LoopPart, split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import byte_pointer
from qonnx_tools.codegen.drivers.gemm import GemmMicrokernel, TileRun, microkernels_of, runs_work
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.drivers.stages import BlockByBlock, StageableGemm, has_weights_to_stage
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Kernel, implements
from qonnx_tools.codegen.overlap import blocks_overlap_offset, window_overlap_offset
from qonnx_tools.program import Window
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work

_EACH_CALL = Work(operations=4)


@implements(Conv)
@dataclass(frozen=True, eq=False)
class PointwiseGemm(StageableGemm):
    algorithm = "pointwise GEMM"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        if op.groups > 1 or Image.of(op, op.window).is_padded:
            return
        joined = _with_rows_as_pixels(op) if _spans_whole_rows(op) else op
        patches = PatchSource.of(joined)
        if patches.size > patches.length:
            return
        for kind in microkernels_of(core):
            for microkernel in kind.in_place(joined, patches, core):
                yield cls(op, core, microkernel)

    def staged(self) -> Iterator[Kernel[Conv]]:
        yield from super().staged()
        if self._rows == 1 and has_weights_to_stage(self):
            yield from StagedPointwiseGemm.of(self)

    def _packed(self) -> Iterator[Kernel[Conv]]:
        yield from super()._packed()
        if self._rows == 1:
            yield from StagedPointwiseGemm.of(self, is_packed=True)

    @property
    def routines(self) -> Sequence[Routine]:
        return [run.routine for run in self._runs]

    @property
    def work(self) -> Work:
        return self._rows * (runs_work(self._runs) + len(self._runs) * _EACH_CALL)

    def overlap_offset(self, index: int) -> int | None:
        tile_starts = np.concatenate([run.first + run.mr * np.arange(run.tiles) for run in self._runs])
        row_starts = np.arange(0, self.image.pixels, self.image.pixels // self._rows)
        return blocks_overlap_offset(self.op, self.op.window, np.add.outer(row_starts, tile_starts).ravel())

    def statement(self, unit: TranslationUnit, call: Call, table: str) -> str:
        x = byte_pointer(call.inputs[0])
        y = byte_pointer(call.output, is_output=True)
        if self._rows == 1:
            return "\n".join(self.microkernel.statement(unit, run, x, y, table) for run in self._runs)
        x += f" + row * {self.image.window.stride[0] * self.image.row_bytes}"
        y += f" + row * {self.image.out_row_bytes}"
        body = [f"    {self.microkernel.statement(unit, run, x, y, table)}" for run in self._runs]
        return "\n".join([f"for (int32_t row = 0; row < {self._rows}; row++) {{", *body, "}"])

    @property
    def _rows(self) -> int:
        """Within each of these, the patches are evenly spaced."""
        return 1 if self.image.is_pointwise or _spans_whole_rows(self.op) else self.image.result[0]

    @cached_property
    def _runs(self) -> list[TileRun]:
        return self.microkernel.runs_for(self.image.pixels // self._rows)


@dataclass(frozen=True, eq=False)
class StagedPointwiseGemm(BlockByBlock, PointwiseGemm):
    """A block needs no scratch, but its outputs must not overlap its inputs."""

    @classmethod
    def of(cls, whole: PointwiseGemm, is_packed: bool = False) -> Iterator[Self]:
        for stages, block in cls.cuts(whole, whole.image.out_bytes, is_packed):
            if block < whole.image.pixels:  # One block is the same as `StageByStage`.
                yield cls(whole.op, whole.core, stages.kinds[0].microkernel, block, stages=stages)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        runs = (stage.microkernel.runs_for(blocks.size) for stage in self.stages.kinds for blocks in self._blocks)
        return [*self.stages.routines, *(run.routine for each in runs for run in each)]

    @property
    def work(self) -> Work:
        return Work.total(count * (self.block_work(pixels) + _EACH_CALL) for count, pixels in self._blocks)

    def overlap_offset(self, index: int) -> int | None:
        return window_overlap_offset(self.op, self.op.window, self.block)

    def statement(self, unit: TranslationUnit, call: Call, table: str) -> str:
        x = f"{byte_pointer(call.inputs[0])} + pixel * {self.microkernel.patch_bytes}"
        y = f"{byte_pointer(call.output, is_output=True)} + pixel * {self.image.out_bytes}"
        scratch = byte_pointer(call.scratch, is_output=True)

        def body(pixels: int, microkernel: GemmMicrokernel, table: str, y: str) -> str:
            return "\n".join(microkernel.statement(unit, run, x, y, table) for run in microkernel.runs_for(pixels))

        lines = []
        first = 0
        for count, pixels in self._blocks:
            stages = self.stages.statements(unit, table, y, scratch, partial(body, pixels))
            lines.append(f"for (int32_t pixel = {first}; pixel < {first + count * pixels}; pixel += {pixels}) {{")
            lines += [textwrap.indent(stages, "    "), "}"]
            first += count * pixels
        return "\n".join(lines)

    @property
    def _blocks(self) -> list[LoopPart]:
        return split_loop(self.image.pixels, self.block)


def _spans_whole_rows(op: Conv) -> bool:
    """For a window with no padding."""
    return op.window.size[1] == op.inputs[0].shape[1] > 1


def _with_rows_as_pixels(op: Conv) -> Conv:
    """The same layer along one axis, for a window that spans whole rows."""
    (x,) = op.inputs
    rows, columns, depth = x.shape
    window = op.window
    return replace(
        op,
        inputs=(x.part(0, (rows, 1, columns * depth)),),
        window=Window((window.size[0], 1), (window.stride[0], 1), (window.dilation[0], 1)),
        weights=op.weights.reshape(len(op.weights), window.size[0], 1, -1),
        fill=np.tile(op.fill, columns),
    )
