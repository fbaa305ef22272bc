"""Depthwise convolution with windows of three columns: a channel's weights stay in registers while the window slides.

Each input column is loaded once, and adds to the three outputs whose windows it is in. Its last two rows are multiplied
as a *pair* of halfwords, by SMLAD. An odd first row is multiplied as a *single*.

Registers:

    r0, r1      the input and the output
    r2-r4       the column: its pair, a spare that also takes the addend, and its single
    r5, r6      the accumulators of the two outputs that are under way
    r7, r8      the bias and the multiplier
    r9-r11      the weights of the pair, for each column of the window
    r12, lr     the weights of the singles: columns 0 and 1, and column 2
    stack       the ends of the loops, the next record, and the distances back to the next channel

In flash, each channel has a record that one LDM loads into r7-lr. For a 3x3 window, in halfwords by row and column:

    | bias | multiplier | w20 w10 | w21 w11 | w22 w12 | w00 w01 | w02 0 |

One column, with a stride of 1:

    ldrb    r2, [r0, #960]
    ldrb    r3, [r0, #480]
    ldrb    r4, [r0], #8
    pkhbt   r2, r2, r3, lsl #16
    smlad   r5, r2, r11, r5         @ as column 2, it finishes an output
    smlabb  r5, r4, lr, r5
    smmulr  r5, r5, r8
    usat    r5, #8, r5
    strb    r5, [r1], #8
    smlad   r5, r2, r10, r6         @ as column 1, it continues the next
    smlabt  r5, r4, r12, r5
    smlad   r6, r2, r9, r7          @ as column 0, it starts the one after that from the bias
    smlabb  r6, r4, r12, r6
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_UPDATE, R, far_address, load_mnemonic, writeback
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import filters, folded_bias, packed, uniform_fill_code, words
from qonnx_tools.codegen.drivers.rows import ROWS, RowKernel, sees_image
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em, in_both_halves
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op

_X, _Y = R[:2]
_PAIR, _SPARE, _SINGLE = R[2:5]
_RECORD, _X_REWIND, _Y_REWIND = R[2:5]
"""The same registers, between channels."""
_ACCUMULATORS = R[5:7]
_BIAS, _MULTIPLIER = R[7:9]
_PAIR_WEIGHTS = R[9:12]
_SINGLE_WEIGHTS = R[12:14]

_WINDOW_COLUMNS = 3
_WEIGHTS_OFFSET = 8
"""In a record."""
_FAST_BODY = 16
"""The most input columns in a loop's body."""
_COMPACT_BODY = 3
"""Likewise, for builds that are short of flash."""
_EDGE_BODY = 4
"""Likewise, for the few rows whose windows overhang the image."""
_ITERATION_COST = 6
"""What one more iteration weighs against one more column of code."""


@dataclass(frozen=True, kw_only=True)
class _SlidingSpec:
    """What the code of all microkernels of a layer depends on. Steps are in bytes."""

    dtype: np.dtype[Any]
    fill: int
    epilogue: RequantizeEpilogue
    channels: int
    window_rows: int
    in_columns: int
    out_columns: int
    stride: int
    left_padding: int
    pixel_step: int
    out_step: int
    window_row_step: int
    """From one row of a window to the next."""
    row_step: int
    """From the windows of one output row to those of the next."""

    @property
    def tap_order(self) -> list[int]:
        """The tap in each halfword of a record's weights."""
        order = []
        if self.window_rows > 1:
            last_row = _WINDOW_COLUMNS * (self.window_rows - 1)
            for tap in range(last_row, last_row + _WINDOW_COLUMNS):
                order += [tap, tap - _WINDOW_COLUMNS]
        if self.window_rows % 2:
            order += [0, 1, 2, -1]
        return order

    @property
    def record_bytes(self) -> int:
        return _WEIGHTS_OFFSET + 2 * len(self.tap_order)


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class SlidingDepthwise(RowKernel[Conv]):
    spec: _SlidingSpec
    body_columns: int

    algorithm = "depthwise convolution"
    variant = "weights in registers"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        spec = _spec_of(op, image)
        if not spec:
            return
        out_rows = image.result[0]
        has_compact_loop = spec.in_columns > _COMPACT_BODY + _WINDOW_COLUMNS
        for rows_per_call in dict.fromkeys(min(most, out_rows) for most in (out_rows, 8, 4, 2, 1)):
            yield cls(op, core, image, rows_per_call, spec, _FAST_BODY)
            if has_compact_loop and rows_per_call <= 2:
                yield cls(op, core, image, rows_per_call, spec, _COMPACT_BODY)

    def routine(self, taps: range) -> Routine:
        is_edge = len(taps) < self.spec.window_rows and self.image.source[0] > 2
        return _dwconv(self.spec, taps, min(self.body_columns, _EDGE_BODY) if is_edge else self.body_columns)

    @cached_property
    def tables(self) -> Sequence[Array]:
        op = self.op
        weight_words = packed(filters(op, self.spec.tap_order).reshape(len(op.weights), -1, 2), 16)
        records = np.column_stack([folded_bias(op), self.spec.epilogue.constants(op.multipliers), weight_words])
        return [words([records])]


def _spec_of(op: Conv, image: Image) -> _SlidingSpec | None:
    """None if the kernel does not suit the layer."""
    x = op.inputs[0]
    window = image.window
    is_depthwise = op.groups == len(op.weights) == x.shape[2]
    fits_registers = window.size[0] <= 3 and window.size[1] == _WINDOW_COLUMNS
    slides = window.stride[1] <= 2 and window.dilation[1] == 1
    fits_halfwords = op.weight_bits <= 16 and x.dtype in (np.int8, np.uint8, np.int16)
    if not (is_depthwise and fits_registers and slides and fits_halfwords and sees_image(image)):
        return None
    fill = uniform_fill_code(op)
    epilogue = RequantizeEpilogue.of_layer(op)
    if fill is None or not epilogue:
        return None
    return _SlidingSpec(
        dtype=x.dtype,
        fill=fill,
        epilogue=epilogue,
        channels=len(op.weights),
        window_rows=window.size[0],
        in_columns=image.source[1],
        out_columns=image.result[1],
        stride=window.stride[1],
        left_padding=window.padding[1],
        pixel_step=image.pixel_bytes,
        out_step=image.out_bytes,
        window_row_step=window.dilation[0] * image.row_bytes,
        row_step=window.stride[0] * image.row_bytes,
    )


@lru_cache(maxsize=256)
def _dwconv(spec: _SlidingSpec, rows: range, body_columns: int) -> Routine:
    return _SlidingWriter(spec, rows, body_columns).write()


class _SlidingWriter:
    """Loops over channels, then output rows, then input columns. Columns count from the left edge of the padding."""

    def __init__(self, spec: _SlidingSpec, rows: range, body_columns: int) -> None:
        """`rows` are those of the window that lie inside the image."""
        self._spec = spec
        self._rows = rows
        self._body_columns = body_columns
        self._has_pair = len(rows) > 1
        self._has_single = len(rows) % 2 == 1
        self._started: set[int] = set()
        """The outputs of the row that have taken their bias."""

        self._asm = asm = Armv7em()
        asm.reserve(_X, _Y, *_ACCUMULATORS, _BIAS, _MULTIPLIER, *_PAIR_WEIGHTS, *_SINGLE_WEIGHTS)
        self._records_end = asm.local()
        self._next_record = asm.local()
        self._x_rewind = asm.local()
        self._y_rewind = asm.local()
        self._columns_end = asm.local()
        self._rows_end = asm.local()

    def write(self) -> Routine:
        asm = self._asm
        self._prologue()
        with asm.loop(self._spec.channels) as next_channel:
            self._start_channel()
            with asm.loop(1, is_counted=True) as next_row:
                self._row()
                self._branch_until(_Y, self._rows_end, next_row)
            self._rewind()
            asm.emit("bne", next_channel)
        return asm.finish("dwconv", ROWS)

    def _prologue(self) -> None:
        """A rewind leads from the end of one channel's rows to the start of the next channel's."""
        asm = self._asm
        spec = self._spec
        out_rows = R[3]
        spare = _BIAS  # Which is not loaded yet.

        def compute_rewind(result: Reg, row_step: int, itemsize: int) -> None:
            asm.set(spare, row_step)
            asm.emit("mul", result, out_rows, spare)
            asm.add(result, -itemsize)

        asm.add(spare, spec.channels * spec.record_bytes, source=_RECORD)
        asm.emit("str", spare, self._records_end)
        compute_rewind(_Y_REWIND, spec.out_columns * spec.out_step, spec.epilogue.itemsize)
        compute_rewind(_X_REWIND, spec.row_step, spec.dtype.itemsize)  # Last, since it overwrites `out_rows`.
        asm.emit("str", _X_REWIND, self._x_rewind)
        asm.emit("str", _Y_REWIND, self._y_rewind)

    def _start_channel(self) -> None:
        asm = self._asm
        rows_end = _Y_REWIND
        asm.emit("add", rows_end, _Y_REWIND, _Y)
        asm.add(rows_end, self._spec.epilogue.itemsize)
        asm.emit("str", rows_end, self._rows_end)
        if len(self._rows) == self._spec.window_rows:
            self._load_whole_record()
        else:
            self._load_cut_record()
        asm.emit("str", _RECORD, self._next_record)

    def _rewind(self) -> None:
        """Sets the zero flag after the last channel."""
        asm = self._asm
        records_end = _BIAS
        asm.emit("ldr", _X_REWIND, self._x_rewind)
        asm.emit("ldr", _Y_REWIND, self._y_rewind)
        asm.emit("ldr", _RECORD, self._next_record)
        asm.emit("ldr", records_end, self._records_end)
        asm.emit("sub", _X, _X, _X_REWIND)
        asm.emit("sub", _Y, _Y, _Y_REWIND)
        asm.emit("cmp", _RECORD, records_end)

    def _load_whole_record(self) -> None:
        registers = [_BIAS, _MULTIPLIER]
        if self._has_pair:
            registers += _PAIR_WEIGHTS
        if self._has_single:
            registers += _SINGLE_WEIGHTS
        self._asm.emit("ldm", writeback(_RECORD), registers)

    def _load_cut_record(self) -> None:
        """Where padding cuts the window, the rows that are left are paired anew, and the others join the bias."""
        asm = self._asm
        spec = self._spec
        rows = self._rows
        column_spares = _SPARE, _SINGLE, _ACCUMULATORS[0]
        spare = _ACCUMULATORS[1]

        # All loads come first, so that they pipeline.
        loads = [op("ldr", _BIAS, Mem(_RECORD)), op("ldr", _MULTIPLIER, Mem(_RECORD, 4))]
        joins = []
        if self._has_pair:
            for column, (pair, upper) in enumerate(zip(_PAIR_WEIGHTS, column_spares, strict=True)):
                if rows.stop == spec.window_rows:  # It is the pair that the record holds.
                    loads.append(op("ldr", pair, Mem(_RECORD, _WEIGHTS_OFFSET + 4 * column)))
                else:
                    loads += [self._load_weight(pair, rows[-1], column), self._load_weight(upper, rows[-2], column)]
                    joins.append(op("pkhbt", pair, pair, upper, Shift("lsl", 16)))
        if self._has_single:
            first_two, third = _SINGLE_WEIGHTS
            for column, register in enumerate((first_two, spare, third)):
                loads.append(self._load_weight(register, rows[0], column))
            joins.append(op("pkhbt", first_two, first_two, spare, Shift("lsl", 16)))
        asm.extend(loads + joins)

        for row in range(spec.window_rows):
            if row not in rows and spec.fill:
                asm.extend(self._load_weight(weight, row, column) for column, weight in enumerate(column_spares))
                asm.set(spare, spec.fill)
                asm.extend(op("mla", _BIAS, weight, spare, _BIAS) for weight in column_spares)
        asm.add(_RECORD, spec.record_bytes)

    def _load_weight(self, register: Reg, row: int, column: int) -> Instruction:
        halfword = self._spec.tap_order.index(_WINDOW_COLUMNS * row + column)
        return op("ldrsh", register, Mem(_RECORD, _WEIGHTS_OFFSET + 2 * halfword))

    def _row(self) -> None:
        """Straight code for the columns at both ends, and a loop for those between them if they are many."""
        spec = self._spec
        end = (spec.out_columns - 1) * spec.stride + _WINDOW_COLUMNS
        image_end = spec.left_padding + spec.in_columns

        # Steady columns all have the same code, a stride apart: each is in the image and follows two that added to the
        # accumulators. Padding adds nothing if its code is zero.
        first_added = 0 if spec.fill else spec.left_padding
        steady = range(max(first_added + 2, spec.left_padding), min(image_end, end - 2))
        body = self._body_for(len(steady))
        done = 0
        if len(steady) > self._body_columns and len(steady) >= 2 * body:
            self._columns(range(steady.start))
            done = self._column_loop(steady.start, body, iterations=len(steady) // body)
        self._columns(range(done, end))

        loaded = min(image_end, end) - spec.left_padding
        self._asm.add(_X, spec.row_step - loaded * spec.pixel_step)

    def _body_for(self, columns: int) -> int:
        """The columns in the body of a loop over so many: whole strides, for few iterations and little code."""
        stride = self._spec.stride
        bodies = range(stride, max(self._body_columns, stride) + 1, stride)
        return min(bodies, key=lambda body: _ITERATION_COST * (columns // body) + body + columns % body)

    def _column_loop(self, first: int, body: int, iterations: int) -> int:
        """Returns the column that follows."""
        asm = self._asm
        asm.add(_PAIR, iterations * body * self._spec.pixel_step, source=_X)
        asm.emit("str", _PAIR, self._columns_end)
        with asm.loop(iterations) as next_columns:
            self._columns(range(first, first + body))
            self._branch_until(_X, self._columns_end, next_columns)
        following = first + iterations * body
        self._started = set(range((following - 1) // self._spec.stride + 1))
        return following

    def _branch_until(self, pointer: Reg, end: Mem, label: str) -> None:
        """Between columns, the pair's register is free."""
        self._asm.emit("ldr", _PAIR, end)
        self._asm.emit("cmp", pointer, _PAIR)
        self._asm.emit("bne", label)

    def _columns(self, columns: range) -> None:
        spec = self._spec
        for column in columns:
            is_padding = not 0 <= column - spec.left_padding < spec.in_columns
            if not is_padding:
                self._load_column()
            elif spec.fill:
                self._asm.set(_PAIR, in_both_halves(spec.fill))

            # The oldest output goes first, which frees its accumulator for the next.
            for window_column in reversed(range(_WINDOW_COLUMNS)):
                output, misalignment = divmod(column - window_column, spec.stride)
                if not misalignment and 0 <= output < spec.out_columns:
                    self._accumulate(output, window_column, is_padding)
                    if window_column == _WINDOW_COLUMNS - 1:
                        self._store(self._accumulator_after(window_column))

    def _load_column(self) -> None:
        """The top row is loaded last, since that moves the pointer on."""
        asm = self._asm
        load = load_mnemonic(self._spec.dtype)
        bottom_up = []
        if self._has_pair:
            bottom_up += [_PAIR, _SPARE]
        if self._has_single:
            bottom_up.append(_SINGLE)
        *below_top, top = bottom_up

        loads = []
        for number, register in enumerate(below_top):
            row = len(below_top) - number
            setup, address = far_address(register, _X, row * self._spec.window_row_step)
            asm.extend(setup)
            loads.append(op(load, register, address))
        asm.extend(loads)
        self._access_and_advance(load, top, _X, self._spec.pixel_step)
        if self._has_pair:
            asm.emit("pkhbt", _PAIR, _PAIR, _SPARE, Shift("lsl", 16))

    def _accumulator_after(self, window_column: int) -> Reg:
        """With a stride of 1, a sum changes registers as it takes its second column. So all columns are alike."""
        return _ACCUMULATORS[1] if self._spec.stride == 1 and window_column == 0 else _ACCUMULATORS[0]

    def _accumulate(self, output: int, window_column: int, is_padding: bool) -> None:
        asm = self._asm
        total = self._accumulator_after(window_column)
        so_far = self._accumulator_after(window_column - 1) if output in self._started else _BIAS
        if is_padding and not self._spec.fill:
            if so_far not in (_BIAS, total):
                asm.emit("mov", total, so_far)
            return

        self._started.add(output)
        if self._has_pair:
            asm.emit("smlad", total, _PAIR, _PAIR_WEIGHTS[window_column], so_far)
            so_far = total
        if self._has_single:
            register, is_top_half = divmod(window_column, 2)
            value = _PAIR if is_padding else _SINGLE
            asm.emit("smlabt" if is_top_half else "smlabb", total, value, _SINGLE_WEIGHTS[register], so_far)

    def _store(self, total: Reg) -> None:
        epilogue = self._spec.epilogue
        self._asm.extend(epilogue.set_addend(_SPARE))
        self._asm.extend(epilogue.requantize(total, _MULTIPLIER, _SPARE))
        self._access_and_advance(epilogue.store_mnemonic, total, _Y, self._spec.out_step)

    def _access_and_advance(self, mnemonic: str, register: Reg, pointer: Reg, step: int) -> None:
        if step <= MOST_UPDATE:
            self._asm.emit(mnemonic, register, Mem(pointer, step, "after"))
        else:
            self._asm.emit(mnemonic, register, Mem(pointer))
            self._asm.add(pointer, step)
