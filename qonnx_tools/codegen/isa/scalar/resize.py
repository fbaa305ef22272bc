"""Interpolating one pixel of a Resize, four channels at a time.

The driver lists the pixel's taps, each an address and a weight. The microkernel has no table. Registers:

    taps            the next tap
    y               the next output
    initial         what the accumulators start from; the taps' total weight arrives in it
    channel_offset  the bytes of a pixel before the present channels
    temporaries     four: `value`, `pixel`, `weight` and one more for the epilogue, which also takes `taps`
    accumulators    one for each of the four channels; high registers on Armv6-M

The end of the taps, their start, and the count of tiles take the registers that are left, and then the stack. One tap:

    ldm   taps!, {pixel, weight}
    adds  pixel, pixel, channel_offset
    ldrb  value, [pixel]                and so on for each channel
    muls  value, weight, value
    add   accumulator, value
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.loops import split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.resize import INTERPOLATE, TAP_BYTES, ResizeKernel
from qonnx_tools.codegen.isa.scalar.assembler import ISA, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import RequantizeEpilogue, epilogue_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import Resize
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Reg

_CHANNEL_TILE = 4


@implements(Resize, ISA)
@dataclass(frozen=True, eq=False)
class ScalarResize(ResizeKernel):
    epilogue: RequantizeEpilogue

    @classmethod
    def candidates(cls, op: Resize, core: Core) -> Iterator[Self]:
        if epilogue := epilogue_for(assembler_for(core), op.multipliers, op.bound, op.output.encoding):
            yield cls(op, core, epilogue)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_ResizeWriter(self).write()]


class _ResizeWriter:
    def __init__(self, kernel: ScalarResize) -> None:
        asm = assembler_for(kernel.core)()
        self._asm = asm
        self._kernel = kernel
        self._op = kernel.op
        self._taps, y, self._initial, self._channel_offset = asm.arguments
        self._y = Cursor(asm, y)
        self._value, *self._spares = asm.reserve_general(4)
        self._accumulators = asm.reserve_accumulators(_CHANNEL_TILE)

    def write(self) -> Routine:
        asm = self._asm
        x = self._op.inputs[0].encoding
        value = self._value

        # Codes are multiplied as they are, so the sums start without the zero point times the total weight.
        asm.multiply(self._initial, self._initial, -x.zero_point, value)
        asm.add(self._initial, self._initial, -self._kernel.epilogue.per_tensor_origin(self._op.multipliers), value)
        asm.move(self._channel_offset, 0)

        taps_end = asm.variable()
        first_tap = asm.variable(self._taps)
        tiles_left = asm.variable()
        for tiles in split_loop(self._op.output.shape[2], _CHANNEL_TILE):
            accumulators = self._accumulators[: tiles.size]
            with asm.repeat(tiles.iterations, tiles_left, value):
                for accumulator in accumulators:
                    asm.move(accumulator, self._initial)
                asm.move(self._taps, first_tap)
                with asm.pointer_loop(self._taps, TAP_BYTES, self._kernel.tap_count, taps_end, value):
                    self._add_tap(accumulators)
                self._requantize_and_store(accumulators)
                asm.add(self._channel_offset, self._channel_offset, tiles.size * x.dtype.itemsize)
        return asm.finish("interpolate", INTERPOLATE)

    def _add_tap(self, accumulators: Sequence[Reg]) -> None:
        asm = self._asm
        dtype = self._op.inputs[0].dtype
        pixel, weight = self._spares[:2]
        taps = Cursor(asm, self._taps)
        asm.load_words([pixel, weight], taps, 0)
        taps.restart(TAP_BYTES)
        asm.add(pixel, pixel, self._channel_offset)
        x = Cursor(asm, pixel)
        for channel, accumulator in enumerate(accumulators):
            x.load(self._value, channel * dtype.itemsize, dtype)
            asm.multiply(self._value, self._value, weight)
            asm.add(accumulator, accumulator, self._value)

    def _requantize_and_store(self, accumulators: Sequence[Reg]) -> None:
        asm = self._asm
        epilogue = self._kernel.epilogue
        dtype = self._op.output.dtype
        free = [*self._spares, self._taps]  # The next tile sets `taps` anew.
        constants = epilogue.load_per_tensor_constants(asm, self._op.multipliers, free)
        for channel, accumulator in enumerate(accumulators):
            code = asm.in_register(accumulator, self._value)
            epilogue.emit(asm, code, constants, spares=free[len(constants) :])
            self._y.store(code, channel * dtype.itemsize, dtype)
        self._y.restart(len(accumulators) * dtype.itemsize)
