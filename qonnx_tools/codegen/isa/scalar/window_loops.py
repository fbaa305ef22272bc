"""Walking the windows of an image in place, four channels at a time.

A call loops over rows of the output, in each over the pixels, and in each of those over the channels. Every run of
columns that padding cuts alike has code of its own. There is no table. Registers:

    x               the window's first tap in the image, at the present channel
    y               the next output
    temporaries     six; the first takes each tap
    accumulators    one for each of the four channels; high registers on Armv6-M

The loops' counters take the registers that are left, innermost first, and then the stack.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.loops import split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.pool import PoolKernel, PoolType
from qonnx_tools.codegen.drivers.rows import ROWS, OutputRun, first_input
from qonnx_tools.codegen.drivers.taps import TapGrid
from qonnx_tools.codegen.isa.scalar.assembler import Scalar, assembler_for
from qonnx_tools.targets.instructions import Reg

_CHANNEL_TILE = 4
_MOST_UNROLLED_TAPS = 9
"""A larger window gets loops."""
_LOOP_TAPS = 8
"""The most in an iteration of the loop along a row of such a window."""


class Tap(NamedTuple):
    """One channel of one position of the window, just loaded."""

    code: Reg
    accumulator: Reg
    is_first: bool
    """Whether it is known to be the window's first. In a loop, none is."""


class WindowReducer(ABC):
    """The arithmetic of a pool, for one region of the output. Its temporaries hold nothing from step to step."""

    @abstractmethod
    def start(self, asm: Scalar, accumulators: Sequence[Reg], temporaries: Sequence[Reg], is_looped: bool) -> None:
        """Comes before the first tap. With `is_looped`, no tap will say that it is the first."""

    @abstractmethod
    def reduce(self, asm: Scalar, tap: Tap) -> None: ...

    @abstractmethod
    def outputs(self, asm: Scalar, accumulators: Sequence[Reg], temporaries: Sequence[Reg]) -> Iterator[Reg]:
        """Yields a general register with each channel's code, which is stored before the next is asked for."""


@dataclass(frozen=True, eq=False)
class WindowKernel(PoolKernel[PoolType]):
    @abstractmethod
    def reducer(self, rows: range, columns: OutputRun) -> WindowReducer:
        """For the outputs whose windows have these rows and `columns.taps` in the image."""

    def routine(self, taps: range) -> Routine:
        return _WindowWriter(self, taps).write()


class _WindowWriter:
    def __init__(self, kernel: WindowKernel[Any], window_rows: range) -> None:
        asm = assembler_for(kernel.core)()
        self._asm = asm
        self._kernel = kernel
        self._image = kernel.image
        self._window_rows = window_rows
        self._x_dtype = kernel.op.inputs[0].dtype

        self._x, self._y, unused_table, count = asm.arguments
        self._temporaries = [unused_table, count, *asm.reserve_general(4)]
        self._accumulators = asm.reserve_accumulators(_CHANNEL_TILE)
        self._window_columns_left = asm.variable()
        self._window_rows_left = asm.variable()
        self._channels_end = asm.variable()
        self._pixels_left = asm.variable()
        self._rows_left = asm.variable(count)

    def write(self) -> Routine:
        asm = self._asm
        image = self._image
        spare = self._temporaries[0]
        pixel_step = image.window.stride[1] * image.pixel_bytes
        with asm.count_down(self._rows_left, spare):
            position = 0  # Of `x`, in bytes from the start of the row.
            for run in self._kernel.columns:
                start = first_input(image, 1, run) * image.pixel_bytes
                asm.add(self._x, self._x, start - position, spare)
                with asm.repeat(run.length, self._pixels_left, spare):
                    self._pixel(run)
                    asm.add(self._x, self._x, pixel_step - image.pixel_bytes, spare)
                position = start + run.length * pixel_step
            asm.add(self._x, self._x, image.window.stride[0] * image.row_bytes - position, spare)
        return asm.finish("pool", ROWS)

    def _pixel(self, run: OutputRun) -> None:
        """Moves `x` and `y` past the channels of one pixel."""
        reducer = self._kernel.reducer(self._window_rows, run)
        grid = TapGrid.of(self._image, len(self._window_rows), len(run.taps))
        for tiles in split_loop(self._kernel.op.output.shape[2], _CHANNEL_TILE):
            step = tiles.size * self._x_dtype.itemsize
            accumulators = self._accumulators[: tiles.size]
            with self._asm.pointer_loop(self._x, step, tiles.iterations, self._channels_end, self._temporaries[0]):
                self._reduce_window(reducer, accumulators, grid)
                self._store(reducer.outputs(self._asm, accumulators, self._temporaries))

    def _reduce_window(self, reducer: WindowReducer, accumulators: Sequence[Reg], grid: TapGrid) -> None:
        """Moves `x` past the accumulators' channels."""
        asm = self._asm
        code, spare = self._temporaries[:2]
        x = Cursor(asm, self._x, spare)
        size = self._x_dtype.itemsize
        rows, columns, row_step, column_step = grid
        is_looped = rows * columns > _MOST_UNROLLED_TAPS

        def reduce_taps(offsets: Iterable[int]) -> None:
            for offset in offsets:
                for channel, accumulator in enumerate(accumulators):
                    x.load(code, offset + channel * size, self._x_dtype)
                    reducer.reduce(asm, Tap(code, accumulator, is_first=offset == 0 and not is_looped))

        reducer.start(asm, accumulators, self._temporaries, is_looped)
        if not is_looped:
            reduce_taps(grid.offsets)
            x.restart(len(accumulators) * size)
            return

        unroll = min(columns, _LOOP_TAPS)
        iterations, remainder = divmod(columns, unroll)
        with asm.repeat(rows, self._window_rows_left, spare):
            with asm.repeat(iterations, self._window_columns_left, spare):
                reduce_taps(column * column_step for column in range(unroll))
                x.restart(unroll * column_step)
            reduce_taps(column * column_step for column in range(remainder))
            x.restart(row_step - iterations * unroll * column_step)
        x.restart(len(accumulators) * size - rows * row_step)

    def _store(self, codes: Iterator[Reg]) -> None:
        y = Cursor(self._asm, self._y)
        dtype = self._kernel.op.output.dtype
        stored_bytes = 0
        for code in codes:
            y.store(code, stored_bytes, dtype)
            stored_bytes += dtype.itemsize
        y.restart(stored_bytes)
