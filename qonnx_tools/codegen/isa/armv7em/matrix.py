"""Convolutions and dense layers as matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.im2col import (
    PatchKernel,
    PatchSource,
    can_gather,
    is_better_depthwise,
    roomy_block,
    source_of,
)
from qonnx_tools.codegen.drivers.packing import Words, filters, folded_bias, result_bounds
from qonnx_tools.codegen.drivers.pointwise import DirectKernel
from qonnx_tools.codegen.isa.armv7em.assembler import ISA
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.gemm import Product, multiply
from qonnx_tools.codegen.isa.armv7em.gemm_long import LongProduct, multiply_long
from qonnx_tools.codegen.isa.armv7em.im2col import gather, origin_of, patch_order
from qonnx_tools.codegen.isa.armv7em.packing import Bytes, Nibbles, OffsetBytes, SwarPacking, Wide
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core

_UNROLLED = 290
"""Instructions, which is about 1 KB: what a flash cache holds."""
_COMPACT = 64


@dataclass(frozen=True, eq=False)
class Packed:
    """The routines of a product, with the pixels of each one's tile, and their table."""

    title: str
    steps: int
    tiles: list[tuple[int, Routine]]
    weights: Words
    is_compact: bool = False


def packings(op: Conv, order: Integers) -> Iterator[Packed]:
    """The products that can compute a layer whose patches hold its taps in this order."""
    bounds, x, y = result_bounds(op), op.inputs[0].encoding, op.output.encoding
    bound = int(bounds.max())
    output = (RequantizeEpilogue.of if bound < 1 << 31 else RequantizeEpilogue.of_long)(op.multipliers, bound, y)
    if not output or x.bits > 16:
        return
    weights, image = filters(op, order), Image.of(op, op.window)
    constants = weights, folded_bias(op, origin_of(x.dtype)), output.form.words(op.multipliers)
    steps, channels = len(order) // 2, len(weights) // op.groups
    groups = [slice(first, first + channels) for first in range(0, len(weights), channels)]

    def table_of(product: Product | LongProduct) -> Words:
        return np.concatenate([product.pack(*(values[group] for values in constants)) for group in groups])

    if bound >= 1 << 31:
        if op.weight_bits <= 8:
            long = LongProduct(steps, channels, output, image.out_bytes)
            yield Packed("64-bit sums", steps, [(1, multiply_long(long))], table_of(long))
        return
    reach = max(4 * steps + 4 * _UNROLLED, image.out_bytes + channels * y.dtype.itemsize)
    width, sizes = (4, (2, 1)) if image.pixels > 1 and reach <= MOST_OFFSET else (8, (1,))
    traits = output.stores_words(op, bound), not np.ptp(op.multipliers.values)
    for choices in _lanes(weights):
        for lanes in choices:
            product = Product(steps, channels, width, lanes, output, image.out_bytes, *traits, _UNROLLED)
            if all(product.holds(weights[group], bounds[group]) for group in groups):
                table = table_of(product)
                for each in (product, replace(product, unrolled=_COMPACT)):
                    tiles = [(pixels, multiply(each, pixels)) for pixels in sizes]
                    yield Packed(lanes.title, steps, tiles, table, each is not product)
                break


def _lanes(weights: Integers) -> Iterator[list[SwarPacking]]:
    """Lists of which the first that holds the layer is worth offering."""
    low, high = min(int(weights.min()), 0), max(int(weights.max()), 0)
    if low >= -8 and high < 8:
        yield [Nibbles()]
    if low >= -128 and high < 128:
        yield [Bytes(), OffsetBytes(-128)]
    else:
        yield [OffsetBytes(low) if high - low < 256 else Wide()]


class _HasProduct:
    packed: Packed

    @property
    def tiles(self) -> Sequence[tuple[int, Routine]]:
        return self.packed.tiles

    @property
    def weights(self) -> Array:
        return self.packed.weights


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class Matrix(_HasProduct, PatchKernel):
    packed: Packed

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        is_planar = is_better_depthwise(op, core)
        if is_planar or not can_gather(op):
            return
        for packed in packings(op, patch_order(source_of(op))):
            tile = packed.tiles[0][0]
            roomy = roomy_block(4 * packed.steps, tile)
            for block in dict.fromkeys((roomy,) if packed.is_compact else (roomy, tile)):
                yield cls(op, core, min(block, image.pixels), packed)

    algorithm = "im2col GEMM"

    @property
    def variant(self) -> str:
        return self.packed.title

    @property
    def patch_bytes(self) -> int:
        return 4 * self.packed.steps

    def gather(self, source: PatchSource) -> Routine:
        return gather(source)


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class DirectMatrix(_HasProduct, DirectKernel):
    """The pixels of an int16 tensor are patches already."""

    packed: Packed

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        x, depth = op.inputs[0], op.weights.shape[3]
        is_dense = op.groups == 1 and Image.of(op, op.window).is_pointwise
        if is_dense and x.dtype == np.int16 and x.is_word_aligned and depth % 2 == 0:
            yield from (cls(op, core, packed) for packed in packings(op, np.arange(depth)))

    algorithm = "pointwise GEMM"

    @property
    def variant(self) -> str:
        return self.packed.title
