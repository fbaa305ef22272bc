"""The GEMM microkernel for sums beyond 32 bits, one pixel at a time.

Its registers and inner loop are those of `gemm`, and its panels are `LongSwarWeights`. The inner loop does a chunk of
the taps, few enough that their sums fit 32 bits. Then each channel's sum joins the two words of stack that hold its
long sum (see `epilogue_long`):

    ldr   t, [sp, #low]
    add   t, sum
    str   t, [sp, #low]
    asrs  sum, sum, #12
    ldr   t, [sp, #coarse]
    add   t, sum
    str   t, [sp, #coarse]
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.loops import split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.isa.scalar.epilogue import HighWordEpilogue
from qonnx_tools.codegen.isa.scalar.epilogue_long import COARSE_SHIFT, requantize_long
from qonnx_tools.codegen.isa.scalar.gemm import GemmSpec, GemmWriter
from qonnx_tools.targets.instructions import Mem, Reg

_CHUNK_TAPS = 128
"""So many products of 16 and 8 bits fit a signed word."""


class _LongSum(NamedTuple):
    low: Mem
    coarse: Mem


@lru_cache(maxsize=64)
def long_gemm_routine(spec: GemmSpec, density: float) -> Routine:
    """Takes GEMM. Its estimate is for this share of taps that are not skipped."""
    return _LongGemmWriter(spec, mr=1, density=density).write("gemm_long")


class _LongGemmWriter(GemmWriter):
    def panel(self, channels: int) -> None:
        asm = self.asm
        w = Cursor(asm, self.w)
        sums = self._start_sums(w, channels)
        asm.move(self.x, self.first_patch)
        for chunks in split_loop(self.spec.weights.kc, _CHUNK_TAPS):
            with asm.repeat(chunks.iterations, asm.local(), self.spares[0]):
                self._add_chunk(w, chunks.size, sums)
        self._store_sums(w, sums)

    def _start_sums(self, w: Cursor, channels: int) -> list[_LongSum]:
        """Copies the panel's bias to the stack. It has one for each field, even beyond the last channel."""
        asm = self.asm
        fields = self.spec.weights.words_for(channels) * self.swar.fields
        sums = [_LongSum(low=asm.local(), coarse=asm.local()) for _ in range(fields)]
        slots = [slot for long_sum in sums for slot in long_sum]
        for number, slot in enumerate(slots):
            w.load(self.spares[0], 4 * number)
            asm.move(slot, self.spares[0])
        w.restart(4 * len(slots))
        return sums[:channels]

    def _add_chunk(self, w: Cursor, taps: int, sums: Sequence[_LongSum]) -> None:
        asm = self.asm
        pair, spares = self.epilogue_registers
        words = self.spec.weights.words_for(len(sums))
        (accumulators,) = self.accumulators

        zero = asm.in_register(0, spares[0])
        for of_word in accumulators[:words]:
            for accumulator in of_word:
                asm.move(accumulator, zero)
        self.accumulate(w, taps, words, moves_x_past=True)

        for first in range(0, len(sums), 2):
            word, field = divmod(first, self.swar.fields)
            self.swar.separate(asm, accumulators[word], field, pair, spares)
            for value, long_sum in zip(pair, sums[first:], strict=False):
                self._add_to_slot(long_sum.low, value, spares[0])
                asm.shift("asr", value, value, COARSE_SHIFT)
                self._add_to_slot(long_sum.coarse, value, spares[0])

    def _add_to_slot(self, slot: Mem, value: Reg, spare: Reg) -> None:
        self.asm.add(spare, slot, value)
        self.asm.move(slot, spare)

    def _store_sums(self, w: Cursor, sums: Sequence[_LongSum]) -> None:
        asm = self.asm
        epilogue = self.spec.epilogue
        assert isinstance(epilogue, HighWordEpilogue)
        dtype = self.spec.y_dtype
        # The accumulators are free by now. Where spares are short, the first of them is a general register.
        value, multiplier, *spares = *self.spares, self.accumulators[0][0][0]
        asm.move(self.x, self.y)
        y = Cursor(asm, self.x)
        for channel, long_sum in enumerate(sums):
            asm.move(value, long_sum.low)
            w.load(multiplier, 4 * channel)
            requantize_long(asm, epilogue, low=value, coarse=long_sum.coarse, multiplier=multiplier, spares=spares)
            y.store(value, channel * dtype.itemsize, dtype)
        w.restart(4 * len(sums))
        y.restart(len(sums) * dtype.itemsize)
        asm.move(self.y, self.x)
