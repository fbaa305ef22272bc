"""Interpolating the channels of one pixel of a Resize."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.resize import INTERPOLATE, TAP_BYTES, ResizeKernel
from qonnx_tools.codegen.isa.scalar.assembler import ISA, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import RequantizeEpilogue, scaling_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import Resize
from qonnx_tools.targets import Core

_CHANNELS = 4


@implements(Resize, ISA)
@dataclass(frozen=True, eq=False)
class ScalarResize(ResizeKernel):
    scaling: RequantizeEpilogue

    @classmethod
    def candidates(cls, op: Resize, core: Core) -> Iterator[Self]:
        if scaling := scaling_for(assembler_for(core), op.multipliers, op.bound, op.output.encoding):
            yield cls(op, core, scaling)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        asm, source, result = assembler_for(self.core)(), self.op.inputs[0].encoding, self.op.output.dtype
        taps, y, start, channel_offset = asm.arguments
        value, *rest = *asm.take(4), taps
        sums, (pixel, weight, *_) = asm.accumulators(_CHANNELS), rest
        asm.combine("mul", start, start, -source.zero_point, value)
        asm.add(start, start, -int(self.scaling.origins(self.op.multipliers)[0]), value)
        asm.move(channel_offset, 0)
        end, first, tiles, out = asm.keep(), asm.keep(taps), asm.keep(), Cursor(asm, y)
        whole, left = divmod(self.op.output.shape[2], _CHANNELS)
        for times, totals in ((whole, sums), (1, sums[:left])):
            if times and totals:
                with asm.repeat(times, tiles, value):
                    for total in totals:
                        asm.move(total, start)
                    asm.move(taps, first)
                    with asm.sweep(taps, TAP_BYTES, self.tap_count, end, value):
                        asm.load_words([pixel, weight], listed := Cursor(asm, taps), 0)
                        listed.restart(TAP_BYTES)
                        asm.add(pixel, pixel, channel_offset)
                        for channel, total in enumerate(totals):
                            Cursor(asm, pixel).load(value, channel * source.dtype.itemsize, source.dtype)
                            asm.combine("mul", value, value, weight)
                            asm.add(total, total, value)
                    constants = self.scaling.fetch(asm, self.op.multipliers, rest)
                    for channel, total in enumerate(totals):
                        self.scaling.form.emit(asm, code := asm.fetch(total, value), constants, rest[len(constants) :])
                        out.store(code, channel * result.itemsize, result)
                    out.restart(len(totals) * result.itemsize)
                    asm.add(channel_offset, channel_offset, len(totals) * source.dtype.itemsize)
        return [asm.finish("interpolate", INTERPOLATE)]
