"""The GEMM microkernel, and which of its forms suit a layer."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.gemm import TileRun, offers_gemm, roomy_block
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import result_bounds
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.drivers.strips import StripCopy, StripMicrokernel
from qonnx_tools.codegen.isa.helium.assembler import ISA, VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.copy_loops import Run, move
from qonnx_tools.codegen.isa.helium.epilogue import LANES, RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.gemm import COMPACT, Product, multiply
from qonnx_tools.codegen.isa.helium.im2col import gather, gathered
from qonnx_tools.codegen.isa.helium.packing import THIN, Filters
from qonnx_tools.fixedpoint import Integers, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core

_BLOCK_BYTES = 768


class Layout(NamedTuple):
    """The constants for patches that hold `code - origin`."""

    filters: Filters
    output: RequantizeEpilogue
    origin: int = 0
    tap_order: Integers | None = None


def _layout_in_scratch(op: Conv, order: Integers) -> Layout | None:
    """For patches that may be read up to a word boundary, so that their last vector is aligned."""
    return _layout(op, 8, np.pad(order, (0, -len(order) % 4), constant_values=-1))


def _layout(op: Conv, lane_bits: int, order: Integers) -> Layout | None:
    """With lanes of at least so many bits, and the taps in this order."""
    x, channels = op.inputs[0].encoding, len(op.weights)
    output = RequantizeEpilogue.of(op.multipliers, result_bounds(op), op.output.encoding)
    if not output or max(x.bits, op.weight_bits) > 16:
        return None
    multipliers = output.constants(op.multipliers)
    weight_bits = next(bits for bits in (4, 8, 16) if op.weight_bits <= bits)
    lane_bits, width = max(lane_bits, x.bits, weight_bits), 2 if op.output.size > channels else 4
    depth, channels = len(order), channels // op.groups
    vectors = -(-depth * lane_bits // 128)
    is_thin = width == 2 and vectors <= 2 and round_up(channels, 4) * vectors <= THIN
    shared = None if is_thin or np.ptp(multipliers) else int(multipliers[0])
    origin = 1 << x.bits - 1 if x.bits == lane_bits and not x.signed else 0
    return Layout(Filters(depth, channels, lane_bits, weight_bits, width, is_thin, shared), output, origin, order)


@offers_gemm(ISA)
@dataclass(frozen=True, eq=False, kw_only=True)
class VmladavMicrokernel(StripMicrokernel):
    product: Product

    vector_bytes = VECTOR_BYTES

    @classmethod
    def variants(cls, layout: Layout, patches: PatchSource, out_bytes: int, is_tight: bool = False) -> Iterator[Self]:
        filters = layout.filters
        for product in Product.variants(filters, layout.output, patches, out_bytes, is_tight):
            yield cls(
                mr=(3, 2, 1) if filters.width == 2 else (1,),
                nr=filters.width,
                weights=filters,
                epilogue=layout.output,
                patch_bytes=patches.pixel_step,
                out_bytes=out_bytes,
                origin=layout.origin,
                tap_order=layout.tap_order,
                variant=f"{filters.lanes} lanes",
                product=product,
            )

    @classmethod
    def after_im2col(cls, op: Conv, core: Core) -> Iterator[Self]:
        if layout := _layout_in_scratch(op, np.arange(op.weights[0].size)):
            yield from cls.variants(layout, gathered(layout.filters), Image.of(op, op.window).out_bytes)

    @classmethod
    def in_place(cls, op: Conv, patches: PatchSource, core: Core) -> Iterator[Self]:
        layout = _layout(op, 8 if patches.dtype == np.int8 and patches.size > LANES else 16, np.arange(patches.size))
        if layout and not layout.origin:
            yield from cls.variants(layout, patches, Image.of(op, op.window).out_bytes, is_tight=True)

    @classmethod
    def on_strip(cls, op: Conv, tap_order: Integers, patch_step: int, core: Core) -> Iterator[Self]:
        if layout := _layout_in_scratch(op, tap_order):
            patches = gathered(layout.filters)
            step = patch_step * patches.dtype.itemsize
            patches = replace(patches, pixel_step=step, alignment=math.gcd(step, 4))
            yield from cls.variants(layout, patches, Image.of(op, op.window).out_bytes)

    @property
    def element_type(self) -> np.dtype[Any]:
        return gathered(self.product.filters).dtype

    def im2col(self, source: PatchSource) -> Routine:
        return gather(source, self.product.filters, self.origin)

    def im2col_from_strip(self, source: PatchSource) -> Routine:
        return gather(source, self.product.filters, 0)

    def copy_to_strip(self, hint: str, copy: StripCopy) -> Routine:
        run = Run(copy.length, copy.dtype, self.product.filters.lane_bits, copy.alignment, self.origin)
        return move(hint, run, (copy.source_step, copy.strip_step), copy.inner)

    def routine(self, mr: int) -> Routine:
        return multiply(self.product, mr)

    @property
    def block_sizes(self) -> Sequence[int]:
        return roomy_block(self.patch_bytes, 3, _BLOCK_BYTES), 3

    def tiles_for(self, counts: Collection[int]) -> dict[int, Routine]:
        """The fewest routines that can compute each count of pixels."""
        tiles: dict[int, Routine] = {}
        while counts := set(counts) - {0}:
            size = min(max(counts), self.mr[0])
            is_rest = bool(tiles) and size == 1  # It adds too little to be worth long code.
            tiles[size] = multiply(replace(self.product, unrolled=COMPACT) if is_rest else self.product, size)
            counts = {count % size for count in counts}
        return tiles

    def runs_for(self, pixels: int) -> list[TileRun]:
        """Two tiles of two are faster than one of three and one of one."""
        pairs = (0, 2, 1)[pixels % 3]
        parts = [(3, 0, (pixels - 2 * pairs) // 3), (2, pixels - 2 * pairs, pairs)] if pixels > 1 else [(1, 0, 1)]
        return [TileRun(self.routine(mr), mr, first, tiles) for mr, first, tiles in parts if tiles]
