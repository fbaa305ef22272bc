"""Walking the windows of an image in place, a word of channels at a time."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R
from qonnx_tools.codegen.drivers.pool import PoolKernel, PoolType
from qonnx_tools.codegen.drivers.rows import ROWS, OutputRun, first_input
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.targets.instructions import Value, op

X, Y, _WORDS, _ROWS = R[:4]
TABLE = R[12]
"""The start of the first table at each pixel, if there is one."""
_UNROLLED = 16
"""Taps."""
_CHUNK = 8


@dataclass(frozen=True, eq=False)
class WordWindow(PoolKernel[PoolType]):
    """A pixel's last word overlaps the one before it, if its channels do not fill whole words."""

    def applies(self) -> bool:
        return self.image.pixel_bytes >= 4 and self.op.inputs[0].encoding.bits <= 16

    @abstractmethod
    def _word(self, asm: Armv7em, rows: range, columns: OutputRun) -> None:
        """Reduces the window at `X` to the outputs at `Y`, and moves neither."""

    def routine(self, taps: range) -> Routine:
        asm, image, window = Armv7em(), self.image, self.image.window
        pixels, step = asm.local(), window.stride[1] * image.pixel_bytes
        table = asm.local(R[2]) if self.tables else None
        with asm.count_down(asm.local(_ROWS), _ROWS):
            at = 0
            for run in self.columns:
                first = first_input(image, 1, run)
                asm.add(X, first * image.pixel_bytes - at)
                with asm.repeat(run.length, pixels, _ROWS):
                    asm.extend([op("ldr", TABLE, table)] if table else [])
                    self._pixel(asm, taps, run, step)
                at = first * image.pixel_bytes + run.length * step
            asm.add(X, window.stride[0] * image.row_bytes - at)
        return asm.finish(self.hint, ROWS)

    def _pixel(self, asm: Armv7em, rows: range, columns: OutputRun, step: int) -> None:
        image = self.image
        words, rest = divmod(image.pixel_bytes, 4)
        out_word = 4 * image.out_bytes // image.pixel_bytes
        asm.charge_unaligned((words + bool(rest)) * len(rows) * len(columns.taps), math.gcd(image.alignment, rest))
        with asm.repeat(words, _WORDS):
            self._word(asm, rows, columns)
            asm.add(X, 4)
            asm.add(Y, out_word)
        if rest:
            asm.add(X, rest - 4)
            asm.add(Y, (rest - 4) * out_word // 4)
            self._word(asm, rows, columns)
            asm.add(Y, out_word)
        asm.add(X, step - (image.pixel_bytes - 4 if rest else image.pixel_bytes))

    def _taps(self, asm: Armv7em, rows: int, columns: int) -> Iterator[list[Value]]:
        """Yields lists of taps, each inside the loops that repeat it. Those use `_ROWS` and the last register."""
        image, window = self.image, self.image.window
        row_step, step = window.dilation[0] * image.row_bytes, window.dilation[1] * image.pixel_bytes
        if row_step == columns * step:
            rows, columns = 1, rows * columns
        offsets = [row * row_step + column * step for row, column in np.ndindex(rows, columns)]
        if len(offsets) <= _UNROLLED and offsets[-1] <= MOST_OFFSET:
            yield [word(X, offset) for offset in offsets]
            return
        chunk = min(columns if columns <= _UNROLLED else _CHUNK, MOST_OFFSET // step + 1)
        trips, rest = divmod(columns, chunk)
        moved = trips * chunk * step * (trips > 1 or rest > 0)
        with asm.repeat(rows, _ROWS):
            with asm.repeat(trips, R[13]):
                yield [word(X, number * step) for number in range(chunk)]
                asm.add(X, chunk * step * bool(moved))
            if rest:
                yield [word(X, number * step) for number in range(rest)]
            asm.add(X, row_step * (rows > 1) - moved)
        asm.add(X, -rows * row_step * (rows > 1))
