"""The GEMM microkernel as the drivers see it, and which lanes, tile and weight format a layer gets."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.bit_packing import Shape
from qonnx_tools.codegen.drivers.gemm import TileRun, offers_gemm, roomy_block
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import result_bounds
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.drivers.strips import RowStripMicrokernel, StripCopy
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, ISA, VECTOR_BYTES, vector_load
from qonnx_tools.codegen.isa.helium.copy_loops import CopyRun, Offsets, copy_routine
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.gemm import LoopedGemm
from qonnx_tools.codegen.isa.helium.gemm_spec import GemmSpec
from qonnx_tools.codegen.isa.helium.gemm_unrolled import UnrolledGemm
from qonnx_tools.codegen.isa.helium.im2col import im2col_patches, im2col_routine
from qonnx_tools.codegen.isa.helium.packing import ChunkedWeights, Int4Panel, Panel, UnrolledWeights
from qonnx_tools.codegen.isa.helium.spreading import can_spread, spread_routine
from qonnx_tools.fixedpoint import Integers, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core

_LARGEST_MR = 3
_BLOCK_BYTES = 768
"""The budget for a block of patches in scratch."""
_LONG_UNROLL = 18
"""Steps in the body of a loop, which is then about 1 KB of code."""
_SHORT_UNROLL = 4
_LEAST_STEPS_FOR_SHORT_UNROLL = 13
"""From here on, the short loop is a candidate too."""
_MOST_UNROLLED_STEPS = 2
"""For `UnrolledGemm`, which keeps the patches of three pixels in registers beside two vectors of weights."""
_MOST_UNROLLED_WEIGHT_VECTORS = 32
"""Likewise. A tile is then about 1 KB of code."""


class Layout(NamedTuple):
    """How a layer's constants are stored, for patches that hold `code - origin`."""

    weights: ChunkedWeights | UnrolledWeights
    epilogue: RequantizeEpilogue
    shared_multiplier: int | None
    origin: int = 0
    tap_order: Integers | None = None


@offers_gemm(ISA)
@dataclass(frozen=True, eq=False, kw_only=True)
class VmladavMicrokernel(RowStripMicrokernel):
    spec: GemmSpec

    vector_bytes = VECTOR_BYTES

    @classmethod
    def variants(
        cls, layout: Layout, patches: PatchSource, out_bytes: int, may_overread: bool = True
    ) -> Iterator[Self]:
        """`may_overread` says whether a whole vector may be loaded from a patch that is shorter than that."""
        panel = layout.weights.panel
        predicates_patches = not may_overread and panel.kc < panel.kr
        unrolls = [_LONG_UNROLL]
        if panel.steps >= _LEAST_STEPS_FOR_SHORT_UNROLL:
            unrolls.append(_SHORT_UNROLL)
        for unroll in unrolls:
            spec = GemmSpec(
                weights=layout.weights,
                epilogue=layout.epilogue,
                shared_multiplier=layout.shared_multiplier,
                patch_load=_patch_load(panel, patches, predicates_patches),
                patch_addend=layout.origin if patches.dtype.kind == "u" else 0,
                element_bytes=patches.dtype.itemsize,
                patch_bytes=patches.pixel_step,
                out_bytes=out_bytes,
                predicates_patches=predicates_patches,
                unroll=unroll,
            )
            yield cls(
                mr=(3, 2, 1) if panel.nr == 2 else (1,),
                nr=panel.nr,
                weights=layout.weights,
                epilogue=layout.epilogue,
                patch_bytes=patches.pixel_step,
                out_bytes=out_bytes,
                origin=layout.origin,
                tap_order=layout.tap_order,
                variant=f"{panel.kr} lanes",
                spec=spec,
            )

    @classmethod
    def after_im2col(cls, op: Conv, core: Core) -> Iterator[Self]:
        if layout := _layout_in_scratch(op, np.arange(op.weights[0].size)):
            yield from cls.variants(layout, im2col_patches(layout.weights.panel), Image.of(op, op.window).out_bytes)

    @classmethod
    def in_place(cls, op: Conv, patches: PatchSource, core: Core) -> Iterator[Self]:
        # Widening as they are loaded makes unsigned bytes signed, and costs nothing if one vector still holds a patch.
        # A tile of one pixel has a register and the time to move them down as it loads them.
        may_be_unsigned = patches.dtype == np.uint8 and op.output.size == len(op.weights)
        takes_bytes = (patches.dtype == np.int8 or may_be_unsigned) and patches.size > HALFWORD_LANES
        layout = _layout(op, np.arange(patches.size), least_lane_bits=8 if takes_bytes else 16)
        if layout and (may_be_unsigned or not layout.origin):
            yield from cls.variants(layout, patches, Image.of(op, op.window).out_bytes, may_overread=False)

    @classmethod
    def on_strip(cls, op: Conv, tap_order: Integers, patch_step: int, core: Core) -> Iterator[Self]:
        if layout := _layout_in_scratch(op, tap_order):
            patches = im2col_patches(layout.weights.panel)
            patch_bytes = patch_step * patches.dtype.itemsize
            patches = replace(patches, pixel_step=patch_bytes, alignment=math.gcd(patch_bytes, 4))
            yield from cls.variants(layout, patches, Image.of(op, op.window).out_bytes)

    @property
    def element_type(self) -> np.dtype[Any]:
        return im2col_patches(self._panel).dtype

    def im2col(self, source: PatchSource) -> Routine:
        return im2col_routine(source, self._panel, self._addend)

    def im2col_from_strip(self, source: PatchSource) -> Routine:
        return im2col_routine(source, self._panel, addend=0)

    def copy_to_strip(self, hint: str, copy: StripCopy) -> Routine:
        if self._panel.lane_bits == 8 and can_spread(copy):
            return spread_routine(hint, copy, self._addend)
        run = CopyRun(
            length=copy.length,
            dtype=copy.dtype,
            lane_bits=self._panel.lane_bits,
            alignment=copy.alignment,
            addend=self._addend,
        )
        return copy_routine(hint, run, Offsets(copy.source_step, copy.strip_step), (copy.row,))

    def routine(self, mr: int) -> Routine:
        return _gemm_routine(self.spec, mr)

    def for_channels(self, count: int) -> Self | None:
        if not isinstance(self.spec.weights, ChunkedWeights):
            return None
        weights = replace(self.spec.weights, channels=count)
        return replace(self, weights=weights, spec=replace(self.spec, weights=weights))

    @property
    def panel_shapes(self) -> Sequence[Shape]:
        weights = self.spec.weights
        return weights.panel_shapes if isinstance(weights, ChunkedWeights) else ()

    @property
    def block_sizes(self) -> Sequence[int]:
        return roomy_block(self.patch_bytes, _LARGEST_MR, _BLOCK_BYTES), _LARGEST_MR

    def tiles_for(self, counts: Collection[int]) -> dict[int, Routine]:
        """The fewest routines that can compute each count of pixels."""
        tiles: dict[int, Routine] = {}
        while any(counts):
            mr = min(max(counts), self.mr[0])
            spec = self.spec
            if tiles and mr == 1:  # A pixel that is left over takes too little time to be worth long code.
                spec = replace(spec, unroll=_SHORT_UNROLL)
            tiles[mr] = _gemm_routine(spec, mr)
            counts = {count % mr for count in counts}
        return tiles

    def runs_for(self, pixels: int) -> list[TileRun]:
        """Two tiles of two are faster than one of three and one of one."""
        if pixels == 1:
            return [TileRun(self.routine(1), mr=1, first=0, tiles=1)]
        twos = -pixels % 3  # The fewest that leave a multiple of three.
        threes = (pixels - 2 * twos) // 3
        runs = []
        if threes:
            runs.append(TileRun(self.routine(3), mr=3, first=0, tiles=threes))
        if twos:
            runs.append(TileRun(self.routine(2), mr=2, first=3 * threes, tiles=twos))
        return runs

    @property
    def _panel(self) -> Panel:
        return self.spec.weights.panel

    @property
    def _addend(self) -> int:
        """For copies. The origin is nothing or half of a lane's range, so to add it is to subtract it."""
        return self.origin


@lru_cache(maxsize=512)
def _gemm_routine(spec: GemmSpec, mr: int) -> Routine:
    if isinstance(spec.weights, UnrolledWeights):
        return UnrolledGemm(spec, spec.weights, mr).routine()
    return LoopedGemm(spec, spec.weights, mr).routine()


def _patch_load(panel: Panel, patches: PatchSource, is_predicated: bool) -> str:
    """A load of words takes the largest offsets, so it serves wherever it gives the same lanes."""
    element_bytes = patches.dtype.itemsize
    widens = 8 * element_bytes != panel.lane_bits
    last_offset = panel.first_tap(panel.steps - 1) * element_bytes
    is_aligned = math.gcd(patches.alignment, last_offset) == 4
    ends_within_word = is_predicated and panel.kc * element_bytes % 4 > 0
    if is_aligned and not widens and not ends_within_word:
        return "vldrw.u32"
    return vector_load(patches.dtype, panel.lane_bits)


def _layout_in_scratch(op: Conv, tap_order: Integers) -> Layout | None:
    """Such patches may be read up to a word boundary. With taps of no weight there, their last vector is aligned."""
    padded = np.pad(tap_order, (0, -len(tap_order) % 4), constant_values=-1)
    return _layout(op, padded, least_lane_bits=8)


def _layout(op: Conv, tap_order: Integers, least_lane_bits: int) -> Layout | None:
    x = op.inputs[0].encoding
    epilogue = RequantizeEpilogue.of(op.multipliers, result_bounds(op), op.output.encoding)
    if not epilogue or max(x.bits, op.weight_bits) > 16:
        return None
    panel = _panel_for(op, len(tap_order), max(least_lane_bits, x.bits))
    origin = panel.origin_for(x)

    channels = len(op.weights) // op.groups
    weight_vectors = round_up(channels, 4) * panel.steps
    if panel.nr == 2 and panel.steps <= _MOST_UNROLLED_STEPS and weight_vectors <= _MOST_UNROLLED_WEIGHT_VECTORS:
        return Layout(UnrolledWeights(panel, channels), epilogue, None, origin, tap_order)
    multipliers = epilogue.constants(op.multipliers)
    shared = None if np.ptp(multipliers) else int(multipliers[0])
    weights = ChunkedWeights(panel, channels, has_multipliers=shared is None)
    return Layout(weights, epilogue, shared, origin, tap_order)


def _panel_for(op: Conv, kc: int, least_lane_bits: int) -> Panel:
    has_one_pixel = op.output.size == len(op.weights)
    nr = 4 if has_one_pixel else 2
    if op.weight_bits <= 4:
        return Int4Panel(nr=nr, kc=kc, lane_bits=least_lane_bits)
    weight_bits = round_up(op.weight_bits, 8)
    return Panel(nr=nr, kc=kc, lane_bits=max(least_lane_bits, weight_bits), weight_bits=weight_bits)
