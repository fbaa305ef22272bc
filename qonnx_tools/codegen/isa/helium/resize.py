"""Interpolating the channels of one pixel of a linear Resize of an 8-bit image.

Registers:

    r0       the driver's list of taps; then spare, and the count of channels
    r1       the output
    r2-r5    the input pixel of each tap
    r6-r9    the weight of each tap
    r10-r12  constants
    q0       what the accumulators start from, which takes off the input's zero point
    q1       the multiplier
    q2, q3   temporaries

The tail-predicated loop over the channels, four at a time:

    vldrb.u32  q2, [r2], #4
    vmov       q3, q0
    vmla.s32   q3, q2, r6
    vldrb.u32  q2, [r3], #4
    vmla.s32   q3, q2, r7
    ...                         the other taps, and the requantization
    vstrb.32   q3, [r1], #4
    letp       lr, 1b
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.epilogue import HighWord
from qonnx_tools.codegen.drivers.resize import INTERPOLATE, TAP_BYTES, ResizeKernel, common_total_weight
from qonnx_tools.codegen.isa.helium.assembler import ISA, WORD_LANES, Helium, vector_load, vector_store
from qonnx_tools.codegen.isa.helium.elementwise_builder import VectorBuilder
from qonnx_tools.codegen.isa.helium.epilogue import saturating_high_word
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import Resize
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Operand

_TAPS = _SPARE = R[0]
_Y = R[1]
_PIXELS = R[2:6]
_WEIGHTS = R[6:10]
_CONSTANTS = R[10:13]
_TEMPORARIES = 2
"""More would have to be saved on the stack."""


@implements(Resize, ISA)
@dataclass(frozen=True, eq=False)
class HeliumResize(ResizeKernel):
    high_word: HighWord
    total_weight: int
    """Of each pixel's taps. Since it is the same for all, the zero point is one constant."""

    @classmethod
    def candidates(cls, op: Resize, core: Core) -> Iterator[Self]:
        taps_fit = op.rows.weights.shape[1] * op.columns.weights.shape[1] <= len(_PIXELS)
        codes_fit = op.inputs[0].encoding.bits == 8 and op.output.encoding.bits <= 16
        total_weight = common_total_weight(op)
        high_word = saturating_high_word(op.multipliers, op.bound)
        if taps_fit and codes_fit and total_weight and high_word:
            yield cls(op, core, high_word, total_weight)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        channels = self.op.output.shape[2]
        builder = VectorBuilder(_CONSTANTS)
        body = self._four_channels(builder)

        asm = Helium()
        asm.reserve(_Y, *_PIXELS, *_WEIGHTS)
        for tap in range(self.tap_count):
            asm.emit("ldrd", _PIXELS[tap], _WEIGHTS[tap], Mem(_TAPS, tap * TAP_BYTES))
        builder.set_constants(asm, _SPARE)
        asm.set(_SPARE, channels)
        with asm.tail_predicated_loop(_SPARE, channels, lane_bits=32):
            asm.extend_scheduled(body, builder.free_vectors[:_TEMPORARIES])
        return [asm.finish("interpolate", INTERPOLATE)]

    def _four_channels(self, builder: VectorBuilder) -> list[Instruction]:
        x = self.op.inputs[0].encoding
        y = self.op.output.encoding
        sums: Operand = builder.broadcast(-x.zero_point * self.total_weight)
        for tap in range(self.tap_count):
            inputs = builder.new(vector_load(x.dtype, 32), Mem(_PIXELS[tap], WORD_LANES, "after"))
            sums = builder.update("vmla.s32", sums, inputs, _WEIGHTS[tap])
        codes = builder.requantize(sums, self.high_word, self.op.multipliers, y)
        builder.emit(vector_store(y.bits, 32), codes, Mem(_Y, WORD_LANES * y.dtype.itemsize, "after"))
        return builder.take_code()
