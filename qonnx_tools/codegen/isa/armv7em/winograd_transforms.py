"""Winograd's transforms of the input and of the weights. Both work on the two halfwords of a step at once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R, writeback
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, byte_rotation, widen_mnemonic
from qonnx_tools.codegen.isa.armv7em.winograd_packing import (
    CONSTANT_WORDS,
    INPUT_STEP_BYTES,
    NR,
    POSITIONS,
    TILE_SIDE,
    WEIGHT_STEP_BYTES,
    WinogradLayout,
)
from qonnx_tools.targets.instructions import Reg, op

_ROW_1 = R[2:6]
_ROW_2 = R[6:10]
_OUTER_ROW = R[10:14]


@lru_cache(maxsize=64)
def transform_input(layout: WinogradLayout, dtype: np.dtype[Any], row_step: int, alignment: int) -> Routine:
    """From 4x4 pixels, whose rows are `row_step` bytes apart, to one tile's words in the rows of a batch."""
    return _InputTransformWriter(layout, dtype, row_step).write(alignment)


class _InputTransformWriter:
    """Makes `d0 - d2`, `d1 + d2`, `d2 - d1` and `d1 - d3` of the four rows, and then likewise of the four columns.

    Registers:

        r0, r1       the input and the tile
        r2-r5        row 1
        r6-r9        row 2
        r10-r12, lr  row 0 or row 3, and each combination of two rows
        stack        the counter, and the input's next advance
    """

    def __init__(self, layout: WinogradLayout, dtype: np.dtype[Any], row_step: int) -> None:
        self._layout = layout
        self._widen = widen_mnemonic(dtype)
        self._row_step = row_step
        self._asm = asm = Armv7em()
        asm.reserve(R[0], R[1])
        self._x = Cursor(asm, R[0])
        self._tile = Cursor(asm, R[1])

    def write(self, alignment: int) -> Routine:
        asm = self._asm
        spare = _ROW_1[0]
        # If a pixel is not whole words, the first iteration advances by the odd bytes, and the others by four.
        advance = None
        if odd_bytes := self._layout.kc % 4:
            asm.set(spare, odd_bytes)
            advance = asm.local(spare)

        with asm.repeat(self._layout.steps // 2, asm.local(), spare):
            asm.charge_unaligned(2 * POSITIONS, alignment)
            self._step(parity=0)
            self._step(parity=1)
            self._x.restart(0 if advance else 4)
            self._tile.restart(2 * INPUT_STEP_BYTES)
            if advance:
                asm.emit("ldr", spare, advance)
                asm.emit("add", self._x.register, self._x.register, spare)
                asm.emit("mov", spare, 4)
                asm.emit("str", spare, advance)
        return asm.finish("winograd_input", ("const void *x", "void *tile"))

    def _step(self, parity: int) -> None:
        """For the even or the odd bytes of a word. No register could keep the others, so each step loads the words."""
        self._load_rows({0: _OUTER_ROW, 1: _ROW_1, 2: _ROW_2}, parity)
        self._transformed_row(0, parity, "ssub16", _OUTER_ROW, _ROW_2)
        self._transformed_row(1, parity, "sadd16", _ROW_1, _ROW_2)
        self._transformed_row(2, parity, "ssub16", _ROW_2, _ROW_1)
        self._load_rows({3: _OUTER_ROW}, parity)
        self._transformed_row(3, parity, "ssub16", _ROW_1, _OUTER_ROW)

    def _load_rows(self, rows: dict[int, Sequence[Reg]], parity: int) -> None:
        for row, registers in rows.items():
            for column, register in enumerate(registers):
                self._x.load(register, row * self._row_step + column * self._layout.kc)
        for registers in rows.values():
            self._asm.extend(op(self._widen, register, register, byte_rotation(parity)) for register in registers)

    def _transformed_row(self, row: int, parity: int, combine: str, left: Sequence[Reg], right: Sequence[Reg]) -> None:
        self._asm.extend(op(combine, *operands) for operands in zip(_OUTER_ROW, left, right, strict=True))
        d0, d1, d2, d3 = _OUTER_ROW
        result = d0  # Only the first column reads it.
        by_column = (
            op("ssub16", result, d0, d2),
            op("sadd16", result, d1, d2),
            op("ssub16", result, d2, d1),
            op("ssub16", result, d1, d3),
        )
        for column, instruction in enumerate(by_column):
            self._asm.extend([instruction])
            self._tile.store(result, (TILE_SIDE * row + column) * self._layout.row_bytes + parity * INPUT_STEP_BYTES)


@lru_cache(maxsize=64)
def transform_weights(layout: WinogradLayout) -> Routine:
    """From a panel of plain weights to one of transformed weights.

    It makes `g0`, `g0 + g1 + g2`, `g0 - g1 + g2` and `g2` of the three rows, and then likewise of the three columns.
    """
    asm = Armv7em()
    plain, transformed, steps_left, outer_sum = R[:4]
    taps = R[4:13]
    result = R[13]
    asm.reserve(plain, transformed, steps_left, outer_sum, *taps, result)
    top, middle, bottom = taps[:3], taps[3:6], taps[6:]
    cursor = Cursor(asm, transformed)

    def store_row(row: int, channel: int, columns: Sequence[Reg]) -> None:
        g0, g1, g2 = columns
        offsets = [(TILE_SIDE * row + n) * layout.position_weight_bytes + 4 * channel for n in range(TILE_SIDE)]
        cursor.store(g0, offsets[0])
        asm.emit("sadd16", outer_sum, g0, g2)
        asm.emit("sadd16", result, outer_sum, g1)
        cursor.store(result, offsets[1])
        asm.emit("ssub16", result, outer_sum, g1)
        cursor.store(result, offsets[2])
        cursor.store(g2, offsets[3])

    with asm.repeat(layout.steps, steps_left):
        for channel in range(NR):
            # Both channels are in the same words, so only the last moves the pointer on.
            asm.emit("ldm", writeback(plain) if channel == NR - 1 else plain.name, list(taps))
            asm.extend(op("sxtb16", tap, tap, byte_rotation(channel)) for tap in taps)
            store_row(0, channel, top)
            store_row(3, channel, bottom)
            for g0, g1, g2 in zip(top, middle, bottom, strict=True):  # Row 1 replaces the top, and row 2 the bottom.
                asm.emit("sadd16", g0, g0, g2)
                asm.emit("ssub16", g2, g0, g1)
                asm.emit("sadd16", g0, g0, g1)
            store_row(1, channel, top)
            store_row(2, channel, bottom)
        cursor.restart(WEIGHT_STEP_BYTES)

    # The loop has passed the first position. The constants follow the last.
    cursor.restart((POSITIONS - 1) * layout.position_weight_bytes)
    asm.emit("ldm", plain, list(taps[:CONSTANT_WORDS]))
    asm.emit("stm", transformed, list(taps[:CONSTANT_WORDS]))
    return asm.finish("winograd_weights", ("const void *weights", "void *transformed"))
