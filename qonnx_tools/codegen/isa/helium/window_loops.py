"""The microkernel that slides a window over an image whose channels do not mix: each lane of a vector is a channel.

It finds the rows through the indirection buffer, in which the padding above and below is one blank row. The tiles at
the sides have code of their own. A `WindowReducer` writes the arithmetic, so `dwconv` and `pool` have the listings.

    for each row of the output:
        for each tile of one or two pixels:
            for each channel tile, which is one vector of channels:
                start; accumulate each row of the window; finish

Registers:

    r0      the indirection buffer, at the window's first row
    r1      the output
    r2      the table, at this channel tile's record
    r3-r5   the rows under the window, if it has at most three and no loop over them. Otherwise:
              r3, r4   take the rows in turn, from the indirection buffer
              r5       the offset within every row
    r6      the channels up to the next channel tile, if the second overlaps the first
    r7      spare; the indirection buffer within a loop over the window's rows
    r8-r11  the reducer's constants
    r12     the counter of the loop round the innermost
    lr      the counter of the innermost loop, whichever that is
    p0      the lanes of a layer with fewer channels than a vector
    q0-q3   the accumulators of two pixels
    q4-q7   temporaries
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.indirection import INDIRECT, IndirectionKernel
from qonnx_tools.codegen.drivers.pool import PoolType
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES, Helium, predicated, splat, vector_load
from qonnx_tools.codegen.isa.helium.assembler_offsets import max_offset
from qonnx_tools.codegen.isa.helium.copy_loops import fill_routine
from qonnx_tools.codegen.isa.helium.window_reducer import ACCUMULATORS, SPARE, TABLE, TEMPORARIES, Tap
from qonnx_tools.codegen.isa.helium.window_spec import Tile, TileLoop, WindowSpec
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op, temporary

_INDIRECTION = R[0]
_Y = R[1]
_ROWS = R[3:6]
_ROW_OFFSET = R[5]
_CHANNEL_STEP = R[6]
_COUNTER = R[12]
_POINTER_BYTES = 4


@dataclass(frozen=True, eq=False)
class WindowKernel(IndirectionKernel[PoolType]):
    """Each part of its table, if it has one, has a record for each channel tile."""

    spec: WindowSpec

    fill_bytes = VECTOR_BYTES

    @property
    def microkernel(self) -> Routine:
        return _window_routine(self.spec)

    @property
    def mr(self) -> int:
        return self.spec.mr

    def fill(self, size: int) -> Routine:
        return fill_routine(self.spec.reducer.fill, self.op.inputs[0].encoding.bits, size)


@lru_cache(maxsize=256)
def _window_routine(spec: WindowSpec) -> Routine:
    return _WindowLoops(spec).routine()


class _Step(NamedTuple):
    """The bytes by which the input and the output move."""

    x: int
    y: int


class _WindowLoops(Helium):
    def __init__(self, spec: WindowSpec) -> None:
        super().__init__()
        window = spec.window
        self._spec = spec
        self._reducer = spec.reducer
        self._load = vector_load(spec.reducer.dtype, spec.reducer.lane_bits)
        self._pixel_bytes = spec.channels * spec.reducer.dtype.itemsize
        self._channel = _Step(x=spec.reducer.dtype.itemsize, y=spec.out_bytes // spec.channels)
        self._row_step = _POINTER_BYTES * window.dilation[0]
        """In the indirection buffer, from one row of the window to the next."""
        self._has_row_loop = any(loop.trips > 1 for loop in spec.row_loops)
        self._holds_rows = window.size[0] <= len(_ROWS) and not self._has_row_loop
        self._x_registers = _ROWS[: window.size[0]] if self._holds_rows else (_ROW_OFFSET,)
        """Those that move along the input."""
        extent = ((spec.mr - 1) * window.stride[1] + window.span(1) - 1) * self._pixel_bytes
        self._ahead = min(extent, max_offset(self._load)) // 4 * 4
        """By how much they are ahead of a tile's first tap, so that loads can use the negative offsets too."""
        self._table_start = self.local()

    def routine(self) -> Routine:
        spec = self._spec
        self.reserve(_INDIRECTION, _Y, TABLE, *_ROWS, _CHANNEL_STEP, _COUNTER, *self._reducer.constants)
        for accumulators in ACCUMULATORS:
            self.reserve(*accumulators)
        self.emit("str", TABLE, self._table_start)
        rows_left = self.local(R[3])
        for register, value in self._reducer.constants.items():
            self.set(register, value)
        if spec.channels < spec.lanes:
            self.set_tail_predicate(spec.channels, self._reducer.lane_bits, SPARE)

        with self.count_down(rows_left, SPARE):
            self._start_output_row()
            for loop in spec.tile_loops:
                self._tile_loop(loop)
            self.add(_INDIRECTION, _POINTER_BYTES * spec.window.stride[0])
        return self.finish(self._reducer.hint, INDIRECT)

    def _start_output_row(self) -> None:
        offset = self._ahead - self._spec.window.padding[1] * self._pixel_bytes
        if not self._holds_rows:
            self.set(_ROW_OFFSET, offset)
            return
        pointers = self._x_registers
        loads = [op("ldr", pointer, Mem(_INDIRECTION, row * self._row_step)) for row, pointer in enumerate(pointers)]
        self.extend_scheduled(loads, moves={_INDIRECTION: 0} | dict.fromkeys(pointers, offset))

    def _tile_loop(self, loop: TileLoop) -> None:
        spec = self._spec
        pixels = len(loop.tile)
        tile_step = _Step(x=pixels * spec.window.stride[1] * self._pixel_bytes, y=pixels * spec.out_bytes)
        if len(spec.channel_tiles) == 1:
            with self._repeat_channel_tile(loop.trips):
                self._channel_tile(loop.tile, tile_step, rewinds_table=True)
            return
        # A loop over the window's rows takes lr, and that over the channels then takes _COUNTER.
        counter = self.local() if self._has_row_loop else _COUNTER
        with self.repeat(loop.trips, counter, SPARE):
            self._all_channels(loop.tile)
            rest = _Step(x=tile_step.x - self._pixel_bytes, y=tile_step.y - spec.channels * self._channel.y)
            for register, amount in self._moves(rest).items():
                self.add(register, amount)

    def _repeat_channel_tile(self, trips: int) -> AbstractContextManager[None]:
        """The free branch goes to the innermost loop."""
        return self.repeat(trips, _COUNTER) if self._has_row_loop else self.low_overhead_repeat(trips)

    def _all_channels(self, tile: Tile) -> None:
        """Moves the input and the output on by all the channels of one pixel."""
        spec = self._spec
        channel_tiles = spec.channel_tiles
        self.emit("ldr", TABLE, self._table_start)
        if spec.channels % spec.lanes == 0:
            with self._repeat_channel_tile(len(channel_tiles)):
                self._channel_tile(tile, _Step(x=spec.lanes * self._channel.x, y=spec.lanes * self._channel.y))
            return
        # The first step is shorter than the others, so it has to be in a register.
        self.set(_CHANNEL_STEP, channel_tiles[1])
        with self._repeat_channel_tile(len(channel_tiles)):
            self._channel_tile(tile, _Step(0, 0))
            self._move_by_channel_step()
            self.set(_CHANNEL_STEP, spec.lanes)

    def _move_by_channel_step(self) -> None:
        channel = self._channel
        for register in self._x_registers:
            self.emit("add", register, register, _CHANNEL_STEP, Shift("lsl", channel.x.bit_length() - 1))
        if channel.y.bit_count() == 1:
            self.emit("add", _Y, _Y, _CHANNEL_STEP, Shift("lsl", channel.y.bit_length() - 1))
        else:
            self.set(SPARE, channel.y)
            self.emit("mla", _Y, _CHANNEL_STEP, SPARE, _Y)

    def _channel_tile(self, tile: Tile, step: _Step, rewinds_table: bool = False) -> None:
        """One vector of channels for each pixel. It leaves the table at the next record, or back at this one."""
        reducer = self._reducer
        # `code` has not been emitted yet, and reads `pending` bytes of the table. TABLE has passed those before them.
        code, pending = reducer.start(len(tile), Mem(TABLE))
        passed = 0
        indirection = _INDIRECTION
        for rows, trips in self._spec.row_loops:
            if trips == 1:
                straight = reducer.accumulate(self._taps(tile, rows, indirection), Mem(TABLE, pending))
                code += straight.code
                pending += straight.table_bytes
                continue
            indirection = SPARE
            self._straight([*code, op("mov", indirection, _INDIRECTION)], {TABLE: pending})
            body = reducer.accumulate(self._taps(tile, rows, indirection), Mem(TABLE))
            with self.low_overhead_repeat(trips):
                self._straight(body.code, {TABLE: body.table_bytes, indirection: rows * self._row_step})
            passed = pending + trips * body.table_bytes
            code = []
            pending = 0

        outputs = [Mem(_Y, pixel * self._spec.out_bytes) for pixel in range(len(tile))]
        finish = reducer.finish(outputs, Mem(TABLE, pending))
        table_move = -passed if rewinds_table else pending + finish.table_bytes
        self._straight(code + finish.code, {TABLE: table_move, _INDIRECTION: 0} | self._moves(step))

    def _moves(self, step: _Step) -> dict[Reg, int]:
        return dict.fromkeys(self._x_registers, step.x) | {_Y: step.y}

    def _straight(self, code: list[Instruction], moves: Mapping[Reg, int]) -> None:
        if self._spec.channels < self._spec.lanes:
            code = [predicated(line) if _is_tensor_access(line) else line for line in code]
        self.extend_scheduled(code, TEMPORARIES, moves)

    def _taps(self, tile: Tile, rows: int, indirection: Reg) -> list[list[Tap]]:
        """Of so many rows of the window, the first of whose pointers is at `indirection`."""
        taps: list[list[Tap]] = []
        for row in range(rows):
            if self._holds_rows:
                taps += self._row_taps(tile, row, _ROWS[row], setup=[])
            else:  # With two in turn, a row's pointer can be loaded while the row before it is being read.
                pointer = _ROWS[row % 2]
                setup = [op("ldr", pointer, Mem(indirection, row * self._row_step)), op("add", pointer, _ROW_OFFSET)]
                taps += self._row_taps(tile, row, pointer, setup)
        return taps

    def _row_taps(self, tile: Tile, row: int, pointer: Reg, setup: list[Instruction]) -> Iterator[list[Tap]]:
        """For each column of the window. `setup` has to come before the first load, if there is any."""
        window = self._spec.window
        columns = window.size[1]
        # Then each tap of the second pixel is the next tap of the first.
        shares_taps = len(tile) == 2 and window.stride[1] == window.dilation[1]
        for column in range(columns):
            taps = []
            for pixel, is_inside in enumerate(tile):
                position = pixel * window.stride[1] + column * window.dilation[1]
                vector = temporary(("input", row, position, None if shares_taps else pixel))
                if shares_taps and pixel == 0 and column > 0:
                    fetch = []
                elif is_inside[column]:
                    fetch = [*setup, op(self._load, vector, Mem(pointer, position * self._pixel_bytes - self._ahead))]
                    setup = []
                else:
                    fetch = splat(vector, self._reducer.fill, self._reducer.lane_bits)
                is_reused = shares_taps and pixel == 1 and column < columns - 1
                taps.append(Tap(vector, fetch, is_padding=not is_inside[column], is_reused=is_reused))
            yield taps


def _is_tensor_access(line: Instruction) -> bool:
    """Whether it loads from the input or stores to the output. The table's records are whole vectors."""
    loads_input = line.name.startswith("vld") and any(register in _ROWS for register in line.registers)
    return loads_input or line.name.startswith("vst")
