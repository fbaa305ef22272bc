"""The GEMM microkernel with 64-bit accumulators, for long patches of 16-bit values: VMLALDAV on 2 by 2, or 1 by 4.

Helium has no 64-bit lanes to requantize in, so the epilogue is that of Armv7E-M. Beside such patches it costs little.

Registers:

    r0, r3   the patch of each pixel; in the epilogue, the multiplier and the addend
    r1       the outputs
    r2       the table
    r4-r11   four accumulators, pixel by pixel, each with its lower word first
    r12      spare
    lr       the counter of the loop over steps
    stack    the first patch, the table and the other counters

In flash (`packing.LongWeights`), for each panel:

    | 64-bit biases | weights of step 0 | weights of step 1 | ... | multipliers |

One step of two pixels:

    vldrb.s16      q0, [r2]             the weights of channel 0
    vldrb.s16      q1, [r2, #8]
    vldrh.u16      q2, [r0]             eight taps of pixel 0
    vmlaldava.s16  r4, r5, q2, q0
    vmlaldava.s16  r6, r7, q2, q1
    vldrh.u16      q3, [r3]
    vmlaldava.s16  r8, r9, q3, q0
    vmlaldava.s16  r10, r11, q3, q1
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.loops import split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R
from qonnx_tools.codegen.drivers.gemm import GEMM, GemmMicrokernel, offers_gemm
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import result_bounds
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, ISA, Helium, Q
from qonnx_tools.codegen.isa.helium.gemm_spec import WeightPair
from qonnx_tools.codegen.isa.helium.im2col import im2col_patches, im2col_routine
from qonnx_tools.codegen.isa.helium.packing import LongWeights, Panel
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, op, temporary

_PATCHES = R[0], R[3]
_OUTPUTS, _TABLE = R[1:3]
_ACCUMULATORS = list(zip(R[4:12:2], R[5:12:2], strict=True))
_SPARE = R[12]
_VECTORS = Q[:6]

_BODY_STEPS = 4
_TAP_BYTES = 2


class _Spec(NamedTuple):
    weights: LongWeights
    epilogue: RequantizeEpilogue
    patch_bytes: int
    out_bytes: int


@offers_gemm(ISA)
@dataclass(frozen=True, eq=False, kw_only=True)
class VmlaldavMicrokernel(GemmMicrokernel):
    """For the layers whose sums 32 bits cannot hold."""

    weights: LongWeights
    epilogue: RequantizeEpilogue

    @classmethod
    def after_im2col(cls, op: Conv, core: Core) -> Iterator[Self]:
        yield from cls._variants(op, patch_bytes=None)

    @classmethod
    def in_place(cls, op: Conv, patches: PatchSource, core: Core) -> Iterator[Self]:
        if patches.dtype == np.int16 and patches.size >= HALFWORD_LANES:
            yield from cls._variants(op, patches.pixel_step)

    @classmethod
    def _variants(cls, op: Conv, patch_bytes: int | None) -> Iterator[Self]:
        """With no `patch_bytes`, the patches are as im2col leaves them."""
        x = op.inputs[0].encoding
        bound = int(result_bounds(op).max())
        if bound < 1 << 31 or max(x.bits, op.weight_bits) > 16:
            return
        epilogue = RequantizeEpilogue.of_long(op.multipliers, bound, op.output.encoding)
        if not epilogue:
            return
        image = Image.of(op, op.window)
        # The second pixel's outputs have no pointer of their own.
        takes_two_pixels = image.pixels > 1 and image.out_bytes + epilogue.itemsize <= MOST_OFFSET
        nr = 2 if takes_two_pixels else 4
        panel = Panel(nr=nr, kc=op.weights[0].size, lane_bits=16, weight_bits=round_up(op.weight_bits, 8))
        yield cls(
            mr=(2, 1) if takes_two_pixels else (1,),
            nr=nr,
            weights=LongWeights(panel, channels=len(op.weights) // op.groups),
            epilogue=epilogue,
            patch_bytes=im2col_patches(panel).pixel_step if patch_bytes is None else patch_bytes,
            out_bytes=image.out_bytes,
            origin=panel.origin_for(x),
            variant="64-bit accumulators",
        )

    def im2col(self, source: PatchSource) -> Routine:
        return im2col_routine(source, self.weights.panel, addend=self.origin)

    def routine(self, mr: int) -> Routine:
        return _gemm_long(_Spec(self.weights, self.epilogue, self.patch_bytes, self.out_bytes), mr)


@lru_cache(maxsize=64)
def _gemm_long(spec: _Spec, mr: int) -> Routine:
    return _LongGemm(spec, mr).routine()


class _LongGemm(Helium):
    def __init__(self, spec: _Spec, mr: int) -> None:
        super().__init__()
        self._spec = spec
        self._panel = spec.weights.panel
        self._patches = _PATCHES[:mr]
        self._first_patch = self.local(R[0])
        self._table = self.local(R[2])
        self._tiles = self.local(R[3])

    def routine(self) -> Routine:
        spec = self._spec
        mr = len(self._patches)
        channels = spec.weights.channels
        with self.count_down(self._tiles, _SPARE):
            self.emit("ldr", _TABLE, self._table)
            for panels in split_loop(channels, self._panel.nr):
                with self.repeat(panels.iterations, self.local(), _SPARE):
                    self._start()
                    self._accumulate()
                    self._store(panels.size)
            self.add_to_local(self._first_patch, mr * spec.patch_bytes, _SPARE)
            self.add(_OUTPUTS, mr * spec.out_bytes - channels * spec.epilogue.itemsize)
        return self.finish("gemm_long", GEMM)

    def _accumulator(self, pixel: int, channel: int) -> tuple[Reg, Reg]:
        return _ACCUMULATORS[pixel * self._panel.nr + channel]

    def _start(self) -> None:
        nr = self._panel.nr
        for pixel, channel in np.ndindex(len(self._patches), nr):
            self.emit("ldrd", *self._accumulator(pixel, channel), Mem(_TABLE, 8 * channel))
        self.add(_TABLE, 8 * nr)
        first, *others = self._patches
        self.emit("ldr", first, self._first_patch)
        for second in others:
            self.add(second, self._spec.patch_bytes, source=first)

    def _accumulate(self) -> None:
        """Leaves the table at the multipliers. The last step stays out of the loop, as it overlaps the one before."""
        panel = self._panel
        iterations = (panel.steps - 1) // _BODY_STEPS
        if iterations:
            moves = dict.fromkeys(self._patches, _BODY_STEPS * panel.kr * _TAP_BYTES)
            moves[_TABLE] = _BODY_STEPS * panel.step_bytes
            with self.low_overhead_repeat(iterations):
                self.extend_scheduled(self._steps(range(_BODY_STEPS)), _VECTORS, moves)
        rest = range(iterations * _BODY_STEPS, panel.steps)
        self.extend_scheduled(self._steps(rest), _VECTORS, {_TABLE: len(rest) * panel.step_bytes})

    def _steps(self, steps: range) -> Iterator[Instruction]:
        """The pointers are at the first of them."""
        panel = self._panel
        pairs = panel.nr // 2
        for number, step in enumerate(steps):
            tap = panel.first_tap(step) - steps.start * panel.kr
            patches = [temporary((pointer, step)) for pointer in self._patches]
            for pointer, patch in zip(self._patches, patches, strict=True):
                yield op("vldrh.u16", patch, Mem(pointer, tap * _TAP_BYTES))
            for pair in range(pairs):
                weights = WeightPair.temporary((step, pair))
                yield from weights.load(panel, Mem(_TABLE, (number * pairs + pair) * panel.step_bytes // pairs))
                for pixel, patch in enumerate(patches):
                    for channel, vector in enumerate(weights, 2 * pair):
                        yield op("vmlaldava.s16", *self._accumulator(pixel, channel), patch, vector)

    def _store(self, channels: int) -> None:
        """Those of the panel that are real."""
        epilogue = self._spec.epilogue
        multiplier, addend = _PATCHES
        self.set(addend, epilogue.addend)
        for channel in range(channels):
            self.emit("ldr", multiplier, Mem(_TABLE, 4 * channel))
            for pixel in range(len(self._patches)):
                low, high = self._accumulator(pixel, channel)
                self.extend(epilogue.requantize_long(low, high, multiplier=multiplier, addend=addend, spare=_SPARE))
                offset = pixel * self._spec.out_bytes + channel * epilogue.itemsize
                self.emit(epilogue.store_mnemonic, low, Mem(_OUTPUTS, offset))
        self.add(_OUTPUTS, channels * epilogue.itemsize)
        self.add(_TABLE, 4 * self._panel.nr)
