"""Convolutions and dense layers as matrix products."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.gemm import GemmMicrokernel, offers_gemm
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import result_bounds
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.drivers.sparsity import expected_density
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Scalar, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import scaling_for
from qonnx_tools.codegen.isa.scalar.gemm import Product, widest
from qonnx_tools.codegen.isa.scalar.gemm_long import LongProduct, long_scaling
from qonnx_tools.codegen.isa.scalar.im2col import gather
from qonnx_tools.codegen.isa.scalar.packing import Folded, Shifted, SwarPacking
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core

_UNROLLED_FORMS, _COMPACT_FORMS = 96, 12
"""The most accumulations in the body of a loop: 96 are up to 1 KB of code, which is what a flash cache holds."""
_MOST_TAPS = 16


class _Style(NamedTuple):
    pixels: int = 1
    density: float | None = None
    """Of the input, if its zeros are skipped."""
    presums: bool = False


def plans(assembler: type[Scalar], op: Conv, patch_bytes: int, is_aligned: bool) -> Iterator["SwarMicrokernel"]:
    """For patches so many bytes apart, which perhaps start on word boundaries."""
    x, y, image, bounds = op.inputs[0].encoding, op.output.encoding, Image.of(op, op.window), result_bounds(op)
    low, high = min(int(op.weights.min()), 0), max(int(op.weights.max()), 0)
    taps, channels, bound = op.weights[0].size, len(op.weights) // op.groups, int(bounds.max())
    is_long = bound >= 1 << 31 and high - low < 1 << 8
    scaling = (
        long_scaling(op.multipliers, bound, taps, y) if is_long else scaling_for(assembler, op.multipliers, bound, y)
    )
    if not scaling or x.bits > 16:
        return
    styles = dict.fromkeys([_Style(), _Style(density=expected_density(op))])
    if not is_long and not assembler.has_few_registers and scaling.form.words == 1:
        styles |= dict.fromkeys(_tile_styles(assembler, op, patch_bytes))
    has_words = assembler.has_few_registers and is_aligned and x.dtype == np.uint8 and not x.zero_point
    for lanes, style in itertools.product(
        _lanes(high - low, int((bounds + np.abs(scaling.origins(op.multipliers))).max())), styles
    ):
        usual, skips = -(1 << lanes.bits - 1), style.density is not None
        for width, body in _shapes(
            -(-channels // lanes.channels), widest(assembler, lanes, style.pixels, style.presums), style
        ):
            sums = width * len(lanes.gains(assembler)) * style.pixels
            unrolled = min(max(body // sums, 1), _MOST_TAPS)
            product = Product(
                assembler=assembler,
                lanes=lanes,
                offset=usual if usual <= low and high < -usual else low,
                taps=taps,
                channels=channels,
                width=width,
                unrolled=unrolled,
                x_type=x.dtype,
                patch_bytes=patch_bytes,
                skipped=x.zero_point if skips else None,
                tests_words=skips and has_words and unrolled >= 4 and sums <= len(assembler.upper),
                presums=style.presums,
                form=scaling.form,
                is_uniform=not np.ptp(scaling.constants(op.multipliers), axis=0).any() and not is_long,
                y_type=y.dtype,
                out_bytes=image.out_bytes,
            )
            product = LongProduct(**vars(product)) if is_long else product
            yield SwarMicrokernel(
                mr=tuple(dict.fromkeys((style.pixels, 1))),
                nr=product.group_channels,
                weights=product,
                epilogue=scaling,
                patch_bytes=patch_bytes,
                out_bytes=image.out_bytes,
                origin=product.skipped or 0,
                variant="zeros skipped" if skips else "",
                product=product,
                density=style.density or 1,
            )


def _tile_styles(assembler: type[Scalar], op: Conv, patch_bytes: int) -> Iterator[_Style]:
    """Pixels share the forms of the weights, if one pointer reaches all their patches and one all their outputs."""
    image = Image.of(op, op.window)
    for style in (_Style(2), _Style(3, presums=True)):
        farthest = (style.pixels - 1) * max(patch_bytes, image.out_bytes) + 8 * _MOST_TAPS
        if style.pixels <= image.pixels and farthest in assembler().offset_range(op.inputs[0].dtype):
            yield style


def _lanes(spread: int, bound: int) -> Iterator[SwarPacking]:
    if spread < 1 << 4:
        yield Shifted(4)
    if spread < 1 << 8:
        yield Folded() if bound <= Folded.limit else Shifted(8)
    elif spread < 1 << 16:
        yield Shifted(16)


def _shapes(needed: int, most: int, style: _Style) -> list[tuple[int, int]]:
    """Widths of groups, with their loops' sizes. A width that leaves no smaller last group needs half the code."""
    if not (most := min(most, needed)):
        return []
    even = next(width for width in range(most, 0, -1) if needed % width == 0)
    shapes = [(width, _UNROLLED_FORMS) for width in dict.fromkeys((most, even)) if 2 * width >= most]
    return shapes + [(min(most, 2 - needed % 2), _COMPACT_FORMS)] * (style.pixels == 1)


@offers_gemm(ISA)
@dataclass(frozen=True, eq=False, kw_only=True)
class SwarMicrokernel(GemmMicrokernel):
    product: Product
    density: float

    driver_stack = 96

    @classmethod
    def after_im2col(cls, op: Conv, core: Core) -> Iterator["SwarMicrokernel"]:
        if not Image.of(op, op.window).is_pointwise or op.groups > 1:
            patch_bytes = round_up(op.weights[0].size * op.inputs[0].dtype.itemsize, 4)
            yield from plans(assembler_for(core), op, patch_bytes, True)

    @classmethod
    def in_place(cls, op: Conv, patches: PatchSource, core: Core) -> Iterator["SwarMicrokernel"]:
        image = Image.of(op, op.window)
        if image.is_pointwise:
            is_aligned = image.alignment == 4 and (image.pixel_bytes % 4 == 0 or image.pixels == 1)
            yield from plans(assembler_for(core), op, image.pixel_bytes, is_aligned)

    def im2col(self, source: PatchSource) -> Routine:
        return gather(self.product.assembler, source)

    def routine(self, mr: int) -> Routine:
        return self.product.routine(mr, self.density)

    @property
    def slowest(self) -> Self | None:
        return None if self.product.skipped is None else replace(self, density=1)
