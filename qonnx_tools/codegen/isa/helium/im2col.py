"""Gathering patches into scratch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.im2col import PatchSource, roomy_block
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.copy_loops import Run, Stride, move
from qonnx_tools.codegen.isa.helium.gemm import Product
from qonnx_tools.codegen.isa.helium.packing import Filters
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.targets import Work

_BLOCK_BYTES = 768


def gathered(filters: Filters) -> PatchSource:
    """Patches as `gather` leaves them. Each is at least a whole vector."""
    size = filters.lane_bits // 8
    step = max(round_up(filters.depth * size, 4), VECTOR_BYTES)
    return PatchSource(np.dtype(f"i{size}"), filters.depth, 1, 1, 0, 0, step, 4)


def block_of(filters: Filters) -> int:
    """The pixels that are worth gathering at a time."""
    return roomy_block(gathered(filters).pixel_step, 3, _BLOCK_BYTES)


def gather(source: PatchSource, filters: Filters, addend: int) -> Routine:
    piece = source.length * filters.lane_bits // 8
    run = Run(source.length, source.dtype, filters.lane_bits, math.gcd(source.alignment, piece), addend)
    rows = Stride(source.rows, source.row_step, piece * source.columns)
    columns = Stride(source.columns, source.column_step, piece)
    return move("gather", run, (source.pixel_step, gathered(filters).pixel_step), (rows, columns))


@dataclass(frozen=True)
class Blocks:
    """A run of pixels whose windows need no padding, gathered and multiplied a block at a time."""

    product: Product
    source: PatchSource
    addend: int
    pixels: int

    @property
    def scratch(self) -> int:
        return self._sizes[0][0] * self.product.pixel_step

    @property
    def routines(self) -> Sequence[Routine]:
        return [self._gather, *(tiles.routine for size, _ in self._sizes for tiles in self.product.calls(size))]

    @property
    def work(self) -> Work:
        return Work.total(
            times * (self._gather.work(size) + Work.total(tiles.work for tiles in self.product.calls(size)))
            for size, times in self._sizes
        )

    def statements(self, unit: TranslationUnit, x: str, y: str, table: str, patches: str) -> list[str]:
        """The operands are pointers to bytes."""
        x, y = f"{x} + pixel * {self.source.pixel_step}", f"{y} + pixel * {self.product.out_step}"
        lines, first = [], 0
        for size, times in self._sizes:
            body = [tiles.statement(unit, patches, y, table) for tiles in self.product.calls(size)]
            lines.append(f"for (int32_t pixel = {first}; pixel < {first + times * size}; pixel += {size}) {{")
            lines += [f"    {line}" for line in (f"{self._gather.add_to(unit)}({x}, {patches}, {size});", *body)]
            lines.append("}")
            first += times * size
        return lines

    @property
    def _sizes(self) -> list[tuple[int, int]]:
        """Each with the number of blocks that have it."""
        size = min(block_of(self.product.filters), self.pixels)
        whole, rest = divmod(self.pixels, size)
        return [(size, whole), *([(rest, 1)] if rest else [])]

    @property
    def _gather(self) -> Routine:
        return gather(self.source, self.product.filters, self.addend)
