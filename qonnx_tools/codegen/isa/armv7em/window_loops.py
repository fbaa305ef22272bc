"""The loops of the microkernels that reduce each window in place, a word of channels at a time.

They go over output rows, then pixels, then words of channels, then taps.

Registers:

    r0, r1   the window and the outputs
    r2       the counter of a pixel's words
    r3, lr   counters of the window's rows and of the chunks of a row; r3 also counts down those on the stack
    r12      the table, if there is one
    r4-r11   the reducer's own, as is r12 if there is no table
    stack    the counters of output rows and of pixels, and the table's start
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R
from qonnx_tools.codegen.drivers.pool import PoolKernel, PoolType
from qonnx_tools.codegen.drivers.rows import ROWS, OutputRun, first_input
from qonnx_tools.codegen.drivers.taps import TapGrid
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.fixedpoint import divide_up
from qonnx_tools.targets.instructions import Value

X, Y, _WORDS, _WINDOW_ROWS = R[:4]
_SPARE = _WINDOW_ROWS
TABLE = R[12]
"""It goes back to the table's start at each pixel."""
_CHUNKS = R[13]

_MOST_UNROLLED_TAPS = 16
_CHUNK_TAPS = 8
"""In an iteration of the loop over a row that has more."""

Tap: TypeAlias = Value
"""A word of channels, at one position of the window."""


@dataclass(frozen=True, eq=False)
class WindowReducer(PoolKernel[PoolType]):
    """If a pixel's channels do not fill whole words, its last word overlaps the one before it."""

    def applies(self) -> bool:
        return self.image.pixel_bytes >= 4 and self.op.inputs[0].encoding.bits <= 16

    @property
    def lanes(self) -> int:
        """The channels in a word."""
        return 4 // self.op.inputs[0].dtype.itemsize

    @abstractmethod
    def reduce_word(self, asm: Armv7em, rows: range, columns: OutputRun) -> None:
        """Reduces the window at `X` to the outputs at `Y`, and moves neither.

        `rows` and `columns.taps` are those of the window that lie inside the image.
        """

    def loop_over_taps(self, asm: Armv7em, window_rows: range, window_columns: range) -> Iterator[list[Tap]]:
        """Yields lists of taps. What the caller emits meanwhile is inside the loops that repeat each list."""
        grid = TapGrid.of(self.image, len(window_rows), len(window_columns))
        rows, columns, row_step, column_step = grid
        if rows * columns <= _MOST_UNROLLED_TAPS and grid.offsets[-1] <= MOST_OFFSET:
            yield [word(X, offset) for offset in grid.offsets]
            return

        wanted = columns if columns <= _MOST_UNROLLED_TAPS else _CHUNK_TAPS
        chunk = min(wanted, MOST_OFFSET // column_step + 1)
        chunks, rest = divmod(columns, chunk)
        chunk_step = chunk * column_step if chunks > 1 or rest else 0
        if rows == 1:  # The loop over rows then comes straight back to the start.
            row_step = 0
        with asm.repeat(rows, _WINDOW_ROWS):
            with asm.repeat(chunks, _CHUNKS):
                yield [word(X, number * column_step) for number in range(chunk)]
                asm.add(X, chunk_step)
            if rest:
                yield [word(X, number * column_step) for number in range(rest)]
            asm.add(X, row_step - chunks * chunk_step)
        asm.add(X, -rows * row_step)

    def routine(self, taps: range) -> Routine:
        image = self.image
        asm = Armv7em()
        asm.reserve(X, Y, _WORDS, _WINDOW_ROWS, _CHUNKS)
        pixels_left = asm.local()
        table_start = None
        if self.tables:
            asm.reserve(TABLE)
            table_start = asm.local(R[2])
        out_rows_left = asm.local(R[3])

        with asm.count_down(out_rows_left, _SPARE):
            position = 0  # Of `X` in its row.
            for columns in self.columns:
                start = first_input(image, 1, columns) * image.pixel_bytes
                asm.add(X, start - position)
                with asm.repeat(columns.length, pixels_left, _SPARE):
                    if table_start:
                        asm.emit("ldr", TABLE, table_start)
                    self._pixel(asm, taps, columns)
                position = start + columns.length * self._window_step
            asm.add(X, image.window.stride[0] * image.row_bytes - position)
        return asm.finish(self.hint, ROWS)

    @property
    def _window_step(self) -> int:
        return self.image.window.stride[1] * self.image.pixel_bytes

    def _pixel(self, asm: Armv7em, rows: range, columns: OutputRun) -> None:
        """Moves both pointers on to the next pixel."""
        image = self.image
        words, tail_bytes = divmod(image.pixel_bytes, 4)
        out_word_bytes = self.lanes * self.op.output.dtype.itemsize
        loads = divide_up(image.pixel_bytes, 4) * len(rows) * len(columns.taps)
        asm.charge_unaligned(loads, math.gcd(image.alignment, tail_bytes))

        with asm.repeat(words, _WORDS):
            self.reduce_word(asm, rows, columns)
            asm.add(X, 4)
            asm.add(Y, out_word_bytes)
        moved = 4 * words
        if tail_bytes:
            overlap = 4 - tail_bytes
            asm.add(X, -overlap)
            asm.add(Y, -overlap * out_word_bytes // 4)
            moved -= overlap
            self.reduce_word(asm, rows, columns)
            asm.add(Y, out_word_bytes)
        asm.add(X, self._window_step - moved)
