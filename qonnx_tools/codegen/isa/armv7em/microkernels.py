"""The GEMM microkernels that take patches of halfwords, and which of them suit a layer."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET
from qonnx_tools.codegen.drivers.gemm import GemmMicrokernel, offers_gemm
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import filters, result_bounds
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.armv7em.assembler import ISA
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.gemm import Product, multiply
from qonnx_tools.codegen.isa.armv7em.gemm_long import LongProduct, multiply_long
from qonnx_tools.codegen.isa.armv7em.im2col import gather, origin_of, patch_order
from qonnx_tools.codegen.isa.armv7em.packing import Bytes, Nibbles, OffsetBytes, SwarPacking, Wide
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core

_UNROLLED = 290
"""Instructions, which is about 1 KB: what a flash cache holds."""
_COMPACT = 64


class HalfwordMicrokernel(GemmMicrokernel):
    @classmethod
    @abstractmethod
    def for_order(cls, op: Conv, tap_order: Integers) -> Iterator[Self]:
        """The variants that can compute a layer whose patches hold its taps in this order."""

    @classmethod
    def after_im2col(cls, op: Conv, core: Core) -> Iterator[Self]:
        if op.inputs[0].encoding.bits <= 16:
            yield from cls.for_order(op, patch_order(PatchSource.of(op)))

    @classmethod
    def in_place(cls, op: Conv, patches: PatchSource, core: Core) -> Iterator[Self]:
        """The pixels of an int16 tensor are patches already."""
        x = op.inputs[0]
        if Image.of(op, op.window).is_pointwise and x.dtype == np.int16 and x.is_word_aligned and patches.size % 2 == 0:
            yield from cls.for_order(op, np.arange(patches.size))

    def im2col(self, source: PatchSource) -> Routine:
        return gather(source)


@offers_gemm(ISA)
@dataclass(frozen=True, eq=False, kw_only=True)
class SmladMicrokernel(HalfwordMicrokernel):
    product: Product

    @classmethod
    def for_order(cls, op: Conv, tap_order: Integers) -> Iterator[Self]:
        bounds, y = result_bounds(op), op.output.encoding
        bound = int(bounds.max())
        if bound >= 1 << 31 or not (output := RequantizeEpilogue.of(op.multipliers, bound, y)):
            return
        weights, image = filters(op, tap_order), Image.of(op, op.window)
        steps, channels = len(tap_order) // 2, len(weights) // op.groups
        groups = [slice(first, first + channels) for first in range(0, len(weights), channels)]
        reach = max(4 * steps + 4 * _UNROLLED, image.out_bytes + channels * y.dtype.itemsize)
        width, sizes = (4, (2, 1)) if image.pixels > 1 and reach <= MOST_OFFSET else (8, (1,))
        traits = output.stores_words(op, bound), not np.ptp(op.multipliers.values)
        for choices in _lanes(weights):
            for lanes in choices:
                product = Product(steps, channels, width, lanes, output, image.out_bytes, *traits, _UNROLLED)
                if all(product.holds(weights[group], bounds[group]) for group in groups):
                    for each in (product, replace(product, unrolled=_COMPACT)):
                        yield cls(
                            mr=sizes,
                            nr=width,
                            weights=each,
                            epilogue=output,
                            patch_bytes=4 * steps,
                            out_bytes=image.out_bytes,
                            origin=origin_of(op.inputs[0].dtype),
                            tap_order=tap_order,
                            product=each,
                        )
                    break

    def routine(self, mr: int) -> Routine:
        return multiply(self.product, mr)

    @property
    def block_sizes(self) -> Sequence[int]:
        return super().block_sizes[:1] if self.product.unrolled == _COMPACT else super().block_sizes


@offers_gemm(ISA)
@dataclass(frozen=True, eq=False, kw_only=True)
class SmlaldMicrokernel(HalfwordMicrokernel):
    product: LongProduct

    @classmethod
    def for_order(cls, op: Conv, tap_order: Integers) -> Iterator[Self]:
        bound = int(result_bounds(op).max())
        if bound < 1 << 31 or op.weight_bits > 8:
            return
        if output := RequantizeEpilogue.of_long(op.multipliers, bound, op.output.encoding):
            out_bytes = Image.of(op, op.window).out_bytes
            product = LongProduct(len(tap_order) // 2, len(op.weights) // op.groups, output, out_bytes)
            yield cls(
                mr=(1,),
                nr=4,
                weights=product,
                epilogue=output,
                patch_bytes=4 * product.steps,
                out_bytes=out_bytes,
                origin=origin_of(op.inputs[0].dtype),
                tap_order=tap_order,
                variant="64-bit sums",
                product=product,
            )

    def routine(self, mr: int) -> Routine:
        return multiply_long(self.product)


def _lanes(weights: Integers) -> Iterator[list[SwarPacking]]:
    """Lists of which the first that holds the layer is worth offering."""
    low, high = min(int(weights.min()), 0), max(int(weights.max()), 0)
    if low >= -8 and high < 8:
        yield [Nibbles()]
    if low >= -128 and high < 128:
        yield [Bytes(), OffsetBytes(-128)]
    else:
        yield [OffsetBytes(low) if high - low < 256 else Wide()]
