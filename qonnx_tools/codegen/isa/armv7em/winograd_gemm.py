"""Winograd's microkernel: for each panel, a GEMM of 4 tiles by 2 channels at each position, then the output transform.

`winograd_packing` has the layouts of the batch and of the weights.

Registers:

    r0-r3       words of the tiles and of the weights
    r4          the batch
    r5          the weights
    r6-r12, lr  the accumulators, with those of the two channels in turn
    stack       the arguments, and the ends of the loops

In the output transform:

    r0, r1      a tile's outputs, and the addend
    r2, r3      a tile's stored accumulators, and the panel's offset in an output pixel
    r4, r5      the list of the tiles' outputs, and the panel's constants
    r6-r9       one channel's four outputs
    r10-r12, lr the row that is added to them, the bias and the multiplier

One step:

    ldr     r0, [r5, #16]       @ channel 0
    ldr     r1, [r4, #32]       @ tile 0
    ldr     r2, [r5, #20]       @ channel 1
    ldr     r3, [r4, #36]       @ tile 1
    smlad   r6, r0, r1, r6
    smlad   r7, r2, r1, r7
    smlad   r8, r0, r3, r8
    smlad   r9, r2, r3, r9
    ldr     r1, [r4, #40]       @ tile 2
    ldr     r3, [r4, #44]       @ tile 3
    smlad   r10, r0, r1, r10
    smlad   r11, r2, r1, r11
    smlad   r12, r0, r3, r12
    smlad   lr, r2, r3, lr
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.gemm import split_steps
from qonnx_tools.codegen.isa.armv7em.winograd_packing import (
    CONSTANT_WORDS,
    EXCESS_BITS,
    INPUT_STEP_BYTES,
    MR,
    NR,
    POSITIONS,
    TILE_SIDE,
    WEIGHT_STEP_BYTES,
    WinogradLayout,
)
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op

_PARAMETERS = ("void *batch", "const void *weights", "int32_t offset", "int32_t panels")

_TEMPORARIES = R[:4]
_SPARE = R[0]
_BATCH, _WEIGHTS = R[4:6]
_ACCUMULATORS = R[6:]

_Y, _ADDEND, _STORED, _CHANNEL_OFFSET = _TEMPORARIES
_RESULTS = R[6:10]
_ROW = R[10:]

_BODY_STEPS = 18
_TWICE = Shift("lsl", 1)


@lru_cache(maxsize=64)
def winograd_gemm(layout: WinogradLayout, epilogue: RequantizeEpilogue, out_step: int, out_row_step: int) -> Routine:
    """Its argument `offset` is that of the first panel's channels in an output pixel. Steps are in bytes."""
    return _WinogradGemmWriter(layout, epilogue, out_step, out_row_step).write()


class _WinogradGemmWriter:
    def __init__(self, layout: WinogradLayout, epilogue: RequantizeEpilogue, out_step: int, out_row_step: int) -> None:
        self._layout = layout
        self._epilogue = epilogue
        self._out_step = out_step
        self._out_row_step = out_row_step

        self._asm = asm = Armv7em()
        asm.reserve(_BATCH, _WEIGHTS, *_ACCUMULATORS)
        batch, weights, offset, panels = R[:4]
        self._batch = asm.local(batch)
        self._channel_offset = asm.local(offset)
        self._panels = asm.local(panels)
        asm.add(batch, layout.batch_bytes)
        self._batch_end = asm.local(batch)
        self._steps_end = asm.local()
        asm.emit("mov", _WEIGHTS, weights)

    def write(self) -> Routine:
        with self._asm.count_down(self._panels, _SPARE):
            self._positions()
            self._outputs()
        return self._asm.finish("winograd_gemm", _PARAMETERS)

    def _positions(self) -> None:
        """Leaves the weights' pointer at the panel's constants."""
        asm = self._asm
        body_positions = 2 if 2 * self._layout.steps <= _BODY_STEPS else 1
        asm.emit("ldr", _BATCH, self._batch)
        asm.add(_BATCH, self._layout.rows_offset)
        with asm.loop(POSITIONS // body_positions) as next_positions:
            row = Cursor(asm, _BATCH)
            weights = Cursor(asm, _WEIGHTS)
            for _ in range(body_positions):
                self._position(row, weights)
            asm.emit("ldr", _SPARE, self._batch_end)
            row.restart(0)
            weights.restart(0)
            asm.emit("cmp", _BATCH, _SPARE)
            asm.emit("bne", next_positions)

    def _position(self, row: Cursor, weights: Cursor) -> None:
        """Stores the accumulators at the end of the row, and moves the origins of both cursors to the next position."""
        asm = self._asm
        head, iterations, body = split_steps(self._layout.steps, _BODY_STEPS)
        asm.extend_allocated(self._steps(row, weights, range(head), starts_sums=True), _TEMPORARIES)
        if iterations:
            if not head:
                asm.extend(op("mov", accumulator, 0) for accumulator in _ACCUMULATORS)
            asm.add(_SPARE, iterations * body * INPUT_STEP_BYTES, source=_BATCH)
            asm.emit("str", _SPARE, self._steps_end)
            with asm.loop(iterations) as next_steps:
                asm.extend_allocated(self._steps(row, weights, range(head, head + body)), _TEMPORARIES)
                asm.emit("ldr", _SPARE, self._steps_end)
                asm.add(_BATCH, body * INPUT_STEP_BYTES)
                asm.add(_WEIGHTS, body * WEIGHT_STEP_BYTES)
                asm.emit("cmp", _BATCH, _SPARE)
                asm.emit("bne", next_steps)

        # The loop has moved the registers, and with them the origins, past its steps. Only the head is left to skip.
        row.skip(head * INPUT_STEP_BYTES)
        weights.skip(head * WEIGHT_STEP_BYTES)
        for number, accumulator in enumerate(_ACCUMULATORS):
            row.store(accumulator, 4 * number)
        row.skip(4 * len(_ACCUMULATORS))

    def _steps(self, row: Cursor, weights: Cursor, steps: range, starts_sums: bool = False) -> Iterator[Instruction]:
        for step in steps:
            for tile, channel in np.ndindex(MR, NR):
                accumulator = _ACCUMULATORS[NR * tile + channel]
                weight_word = word(_WEIGHTS, step * WEIGHT_STEP_BYTES + 4 * channel - weights.offset)
                input_word = word(_BATCH, step * INPUT_STEP_BYTES + 4 * tile - row.offset)
                if starts_sums and step == 0:
                    yield op("smuad", accumulator, weight_word, input_word)
                else:
                    yield op("smlad", accumulator, weight_word, input_word, accumulator)

    def _outputs(self) -> None:
        """For each tile in the batch's list. Then it moves on to the next panel."""
        asm = self._asm
        layout = self._layout
        next_in_list = Mem(_BATCH, 4, "after")
        asm.emit("ldr", _BATCH, self._batch)
        asm.add(_STORED, layout.rows_offset + layout.accumulators_offset, source=_BATCH)
        asm.emit("ldr", _Y, next_in_list)
        asm.emit("ldr", _CHANNEL_OFFSET, self._channel_offset)
        asm.emit("ldr", _ADDEND, Mem(_WEIGHTS, 4 * (CONSTANT_WORDS - 1)))

        stored = Cursor(asm, _STORED)
        with asm.loop(MR) as next_tile:
            asm.emit("add", _Y, _Y, _CHANNEL_OFFSET)
            y = Cursor(asm, _Y)
            for channel in range(NR):
                self._transform_output(stored, channel)
                self._store(y, channel)
            asm.emit("ldr", _Y, next_in_list)
            stored.restart(4 * NR)
            asm.emit("cmp", _Y, 0)
            asm.emit("bne", next_tile)

        asm.add(_CHANNEL_OFFSET, NR * self._epilogue.itemsize)
        asm.emit("str", _CHANNEL_OFFSET, self._channel_offset)
        asm.add(_WEIGHTS, 4 * CONSTANT_WORDS)

    def _transform_output(self, stored: Cursor, channel: int) -> None:
        """Makes `2 m0 + m1 + m2` and `m1 - m2 - 2 m3` of the four columns, and then likewise of the four rows.

        The factors of two match the doubled rows of the weights' transform. The outputs end in `_RESULTS`, row by row.
        """
        asm = self._asm
        upper = _RESULTS[:2]
        lower = _RESULTS[2:]
        middle_rows = {1: (*upper, *_ROW[:2]), 2: (*lower, *_ROW[2:])}
        self._load_and_combine_columns(stored, channel, middle_rows)

        # Row 1 counts once in both outputs, so it takes the bias.
        bias = _ROW[0]
        asm.emit("ldr", bias, Mem(_WEIGHTS, 8 * channel))
        for m1, m2 in zip(upper, lower, strict=True):
            asm.emit("add", m1, m1, bias)
            asm.emit("add", m1, m1, m2)
            asm.emit("sub", m2, m1, m2, _TWICE)

        self._load_and_combine_columns(stored, channel, {0: _ROW})
        asm.extend(op("add", total, total, m0, _TWICE) for total, m0 in zip(upper, _ROW[:2], strict=True))
        self._load_and_combine_columns(stored, channel, {3: _ROW})
        asm.extend(op("sub", total, total, m3, _TWICE) for total, m3 in zip(lower, _ROW[:2], strict=True))

    def _load_and_combine_columns(self, stored: Cursor, channel: int, rows: dict[int, tuple[Reg, ...]]) -> None:
        """Leaves each row's two results in the first two of its registers."""
        asm = self._asm
        for row, registers in rows.items():
            for column, register in enumerate(registers):
                stored.load(register, (TILE_SIDE * row + column) * self._layout.row_bytes + 4 * channel)
        for m0, m1, m2, m3 in rows.values():
            asm.emit("add", m0, m1, m0, _TWICE)
            asm.emit("add", m0, m0, m2)
            asm.emit("sub", m1, m1, m2)
            asm.emit("sub", m1, m1, m3, _TWICE)

    def _store(self, y: Cursor, channel: int) -> None:
        epilogue = self._epilogue
        multiplier = _ROW[0]
        self._asm.emit("ldr", multiplier, Mem(_WEIGHTS, 8 * channel + 4))
        for (row, column), total in zip(np.ndindex(2, 2), _RESULTS, strict=True):
            self._asm.extend(epilogue.requantize(total, multiplier, _ADDEND, EXCESS_BITS))
            offset = row * self._out_row_step + column * self._out_step + channel * epilogue.itemsize
            y.store(total, offset, epilogue.clamp.dtype)
