"""im2col and GEMM for a run of pixels whose windows need no padding, as statements within another driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.gemm import GemmMicrokernel, TileRun, runs_work
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.targets import Work


class _Loop(NamedTuple):
    """Over blocks of one size."""

    pixels: int
    trips: int
    runs: list[TileRun]


@dataclass(frozen=True)
class Im2colBlocks:
    microkernel: GemmMicrokernel
    im2col: Routine
    pixel_step: int
    """The bytes from one window to the next."""
    pixels: int

    @property
    def scratch(self) -> int:
        return self._loops[0].pixels * self.microkernel.patch_bytes

    @property
    def routines(self) -> Sequence[Routine]:
        return [self.im2col, *(run.routine for loop in self._loops for run in loop.runs)]

    @property
    def work(self) -> Work:
        return Work.total(loop.trips * (self.im2col.work(loop.pixels) + runs_work(loop.runs)) for loop in self._loops)

    def statements(self, unit: TranslationUnit, x: str, y: str, table: str, patches: str) -> list[str]:
        """The operands are pointers to bytes."""
        x += f" + pixel * {self.pixel_step}"
        y += f" + pixel * {self.microkernel.out_bytes}"
        lines = []
        first = 0
        for loop in self._loops:
            end = first + loop.trips * loop.pixels
            gemm = [f"    {self.microkernel.statement(unit, run, patches, y, table)}" for run in loop.runs]
            lines.append(f"for (int32_t pixel = {first}; pixel < {end}; pixel += {loop.pixels}) {{")
            lines.append(f"    {self.im2col.add_to(unit)}({x}, {patches}, {loop.pixels});")
            lines += [*gemm, "}"]
            first = end
        return lines

    @cached_property
    def _loops(self) -> list[_Loop]:
        size = min(max(self.microkernel.block_sizes), self.pixels)
        whole, rest = divmod(self.pixels, size)
        loops = [_Loop(size, whole, self.microkernel.runs_for(size))]
        if rest:
            loops.append(_Loop(rest, 1, self.microkernel.runs_for(rest)))
        return loops
