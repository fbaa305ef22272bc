"""Convolutions and dense layers as matrix products, on patches that are gathered or that lie in the input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, byte_pointer
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.im2col import PatchKernel, PatchSource, can_gather, is_better_depthwise, source_of
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.isa.helium.assembler import ISA
from qonnx_tools.codegen.isa.helium.epilogue import LANES
from qonnx_tools.codegen.isa.helium.gemm import Product, Tiles
from qonnx_tools.codegen.isa.helium.im2col import block_of, gather, gathered
from qonnx_tools.codegen.isa.helium.packing import Packed
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.codegen.overlap import blocks_overlap_offset
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class Matrix(PatchKernel):
    packed: Packed
    product: Product

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        is_swept = is_better_depthwise(op, core)
        if is_swept or not can_gather(op) or not (packed := Packed.in_scratch(op)):
            return
        for product in Product.variants(packed.filters, packed.output, gathered(packed.filters), image.out_bytes):
            blocks = dict.fromkeys(min(pixels, image.pixels) for pixels in (block_of(packed.filters), 3))
            yield from (cls(op, core, block, packed, product) for block in blocks)

    algorithm = "im2col GEMM"

    @property
    def variant(self) -> str:
        return self.packed.title

    @property
    def patch_bytes(self) -> int:
        return self.product.pixel_step

    def gather(self, source: PatchSource) -> Routine:
        return gather(source, self.packed.filters, self.packed.origin)

    @cached_property
    def tiles(self) -> Sequence[tuple[int, Routine]]:
        return self.product.tiles({self.block, self.image.pixels % self.block})

    @property
    def weights(self) -> Array:
        return self.packed.table


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class DirectMatrix(Tuned[Conv]):
    """For windows of adjacent elements, which are patches where they lie."""

    image: Image
    packed: Packed
    product: Product

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image, source = Image.of(op, op.window), source_of(op)
        if op.groups > 1 or image.is_padded or source.rows * source.columns > 1:
            return
        packed = Packed.of(op, 8 if source.dtype == np.int8 and source.size > LANES else 16)
        if packed and not packed.origin:
            products = Product.variants(packed.filters, packed.output, source, image.out_bytes, is_tight=True)
            yield from (cls(op, core, image, packed, product) for product in products)

    algorithm = "pointwise GEMM"

    @property
    def variant(self) -> str:
        return self.packed.title

    @property
    def _rows(self) -> int:
        return 1 if self.image.is_pointwise else self.image.result[0]

    @cached_property
    def _calls(self) -> list[Tiles]:
        return self.product.calls(self.image.pixels // self._rows)

    @property
    def routines(self) -> Sequence[Routine]:
        return [tiles.routine for tiles in self._calls]

    @property
    def tables(self) -> Sequence[Array]:
        return [self.packed.table]

    @property
    def work(self) -> Work:
        return self._rows * Work.total(tiles.work + Work(operations=4) for tiles in self._calls)

    def overlap_offset(self, index: int) -> int | None:
        run = self.image.pixels // self._rows
        firsts = [tiles.y_offset // self.image.out_bytes for tiles in self._calls]
        spans = zip(firsts, [*firsts[1:], run], self._calls, strict=True)
        starts = np.concatenate([np.arange(first, end, (end - first) // tiles.number) for first, end, tiles in spans])
        return blocks_overlap_offset(self.op, self.op.window, np.add.outer(run * np.arange(self._rows), starts).ravel())

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        image, table = self.image, unit.constant("weights", self.packed.table)
        x, y = byte_pointer(call.inputs[0]), byte_pointer(call.output, is_output=True)
        if self._rows == 1:
            return "\n".join(tiles.statement(unit, x, y, table) for tiles in self._calls)
        x, y = f"{x} + row * {image.window.stride[0] * image.row_bytes}", f"{y} + row * {image.out_row_bytes}"
        body = (f"    {tiles.statement(unit, x, y, table)}" for tiles in self._calls)
        return "\n".join([f"for (int32_t row = 0; row < {self._rows}; row++) {{", *body, "}"])
