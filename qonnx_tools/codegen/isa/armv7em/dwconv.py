"""Depthwise windows three columns wide: a channel's weights stay in registers while the window slides along rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_UPDATE, R, added, constant, far_address
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import fill_codes, filters, folded_bias, packed, result_bounds, words
from qonnx_tools.codegen.drivers.rows import ROWS, RowKernel, sees_image
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em, load_of
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, Shift, op

_X, _Y = R[:2]
_TEMPORARIES = R[2:5]
_SUMS = R[5:7]
_BIAS, _MULTIPLIER = R[7:9]
_PAIRS, _SINGLES = R[9:12], R[12:14]
_UNROLLED, _COMPACT = 16, 3
"""Input columns in a loop's body."""


@dataclass(frozen=True)
class _Line:
    """All that the code depends on. Steps are in bytes."""

    load: str
    fill: int
    output: RequantizeEpilogue
    channels: int
    window_rows: int
    width: int
    outputs: int
    stride: int
    left: int
    pixel_step: int
    out_step: int
    tap_step: int
    row_step: int

    @property
    def order(self) -> list[int]:
        """A record has the bias, the multiplier, and these taps as halfwords: all as the registers hold them."""
        last = 3 * (self.window_rows - 1)
        pairs = [tap for column in range(3) for tap in (last + column, last + column - 3)]
        return pairs * (self.window_rows > 1) + [0, 1, 2, -1] * (self.window_rows != 2)

    @property
    def record_bytes(self) -> int:
        return 8 + 2 * len(self.order)


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class SlidingDepthwise(RowKernel[Conv]):
    line: _Line
    unrolled: int

    algorithm = "depthwise convolution"
    variant = "weights in registers"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image, x, channels = Image.of(op, op.window), op.inputs[0].encoding, len(op.weights)
        window = image.window
        is_small = window.size[0] <= 3 == window.size[1] and window.stride[1] <= 2 and window.dilation[1] == 1
        is_narrow = op.weight_bits <= 16 and x.dtype in (np.int8, np.uint8, np.int16)
        if not (op.groups == channels == op.inputs[0].shape[2] and is_small and is_narrow and sees_image(image)):
            return
        fill, output = (
            fill_codes(op),
            RequantizeEpilogue.of(op.multipliers, int(result_bounds(op).max()), op.output.encoding),
        )
        if fill is None or (fill != fill[0]).any() or not output:
            return
        columns = image.source[1], image.result[1], window.stride[1], window.padding[1]
        rows = window.dilation[0] * image.row_bytes, window.stride[0] * image.row_bytes
        steps = image.pixel_bytes, image.out_bytes, *rows
        line = _Line(load_of(x), int(fill[0]), output, channels, window.size[0], *columns, *steps)
        for band in dict.fromkeys(min(most, image.result[0]) for most in (image.result[0], 8, 4, 2, 1)):
            yield cls(op, core, image, band, line, _UNROLLED)
            if image.source[1] > _COMPACT + 3 and band <= 2:
                yield cls(op, core, image, band, line, _COMPACT)

    def routine(self, taps: range) -> Routine:
        is_edge = len(taps) < self.line.window_rows and self.image.source[0] > 2
        return _slide(self.line, taps, min(self.unrolled, 4) if is_edge else self.unrolled)

    @cached_property
    def tables(self) -> Sequence[Array]:
        op, weights = self.op, filters(self.op, self.line.order)
        fields = folded_bias(op), self.line.output.constants(op.multipliers)
        return [words([np.column_stack([*fields, packed(weights.reshape(len(weights), -1, 2), 16)])])]


@lru_cache(maxsize=256)
def _slide(line: _Line, taps: range, unrolled: int) -> Routine:
    return _Slide(line, taps, unrolled).finish("depthwise", ROWS)


class _Slide(Armv7em):
    """Of each column, the last two rows are multiplied as a pair. An odd first row is multiplied alone."""

    def __init__(self, line: _Line, taps: range, unrolled: int) -> None:
        super().__init__()
        self._line, self._taps, self._unrolled = line, taps, unrolled
        self._has_pair, self._has_single = len(taps) > 1, len(taps) != 2
        record, x_back, y_back = _TEMPORARIES
        size, out_size = line.pixel_step // line.channels, line.out_step // line.channels
        self.add(_BIAS, line.channels * line.record_bytes, record)
        records_end, next_record = self.local(_BIAS), self.local()
        for register, row, element in ((y_back, line.outputs * line.out_step, out_size), (x_back, line.row_step, size)):
            self.set(_BIAS, row)
            self.extend([op("mul", register, R[3], _BIAS), *added(register, register, -element)])
        rewinds = [(register, self.local(register)) for register in (x_back, y_back)]
        self._line_end, rows_end = self.local(), self.local()
        with self.loop(line.channels) as next_channel:
            self.extend([op("add", y_back, y_back, _Y), *added(y_back, y_back, out_size), op("str", y_back, rows_end)])
            self._load_record(record)
            self.emit("str", record, next_record)
            with self.loop(1, is_counted=True) as top:
                self._row()
                self.extend([op("ldr", record, rows_end), op("cmp", _Y, record), op("bne", top)])
            self.extend(op("ldr", *pair) for pair in (*rewinds, (record, next_record), (_BIAS, records_end)))
            self.extend([op("sub", _X, _X, x_back), op("sub", _Y, _Y, y_back), op("cmp", record, _BIAS)])
            self.emit("bne", next_channel)

    def _load_record(self, record: Reg) -> None:
        """Moves on to the next one. Rows of padding join the bias."""

        def weight(register: Reg, row: int, column: int) -> Instruction:
            return op("ldrsh", register, Mem(record, 8 + 2 * line.order.index(3 * row + column)))

        line, taps, spares = self._line, self._taps, (*_TEMPORARIES[1:], *_SUMS)
        if len(taps) == line.window_rows:
            held = [_BIAS, _MULTIPLIER, *_PAIRS * self._has_pair, *_SINGLES * self._has_single]
            self.emit("ldm", f"{record.name}!", held)
            return
        loads, joins = [op("ldr", _BIAS, Mem(record)), op("ldr", _MULTIPLIER, Mem(record, 4))], []
        for column, pair in enumerate(_PAIRS if self._has_pair else ()):
            if taps.stop == line.window_rows:
                loads.append(op("ldr", pair, Mem(record, 8 + 4 * column)))
            else:
                loads += [weight(pair, taps[-1], column), weight(spares[column], taps[-2], column)]
                joins.append(op("pkhbt", pair, pair, spares[column], Shift("lsl", 16)))
        if self._has_single:
            singles = _SINGLES[0], spares[3], _SINGLES[1]
            loads += [weight(register, taps[0], column) for column, register in enumerate(singles)]
            joins.append(op("pkhbt", _SINGLES[0], _SINGLES[0], spares[3], Shift("lsl", 16)))
        self.extend(loads + joins)
        for row in (row for row in range(line.window_rows) if row not in taps and line.fill):
            self.extend(weight(spares[column], row, column) for column in range(3))
            self.set(spares[3], line.fill)
            self.extend(op("mla", _BIAS, spare, spares[3], _BIAS) for spare in spares[:3])
        self.add(record, line.record_bytes)

    def _row(self) -> None:
        """Columns count from the left edge of the padding. Those in `steady` all do the same, a stride apart."""
        line = self._line
        end = (line.outputs - 1) * line.stride + 3
        steady = range(max(2, line.left + 2 * (not line.fill)), min(line.left + line.width, end - 2))
        bodies = range(line.stride, max(self._unrolled, line.stride) + 1, line.stride)
        body = min(bodies, key=lambda size: 6 * (len(steady) // size) + len(steady) % size + size)
        trips = len(steady) // body if len(steady) > max(self._unrolled, 2 * body - 1) else 0
        self._started: set[int] = set()
        for column in range(steady.start if trips else 0):
            self._column(column)
        if trips:
            spare = _TEMPORARIES[0]
            self.extend([*added(spare, _X, trips * body * line.pixel_step), op("str", spare, self._line_end)])
            with self.loop(trips) as top:
                for column in steady[:body]:
                    self._column(column)
                self.extend([op("ldr", spare, self._line_end), op("cmp", _X, spare), op("bne", top)])
            self._started = set(range((steady.start + trips * body - 1) // line.stride + 1))
        for column in range(steady.start + trips * body if trips else 0, end):
            self._column(column)
        self.add(_X, line.row_step - (min(line.left + line.width, end) - line.left) * line.pixel_step)

    def _column(self, column: int) -> None:
        line, (pair, spare, single) = self._line, _TEMPORARIES
        is_real = 0 <= column - line.left < line.width
        if is_real:
            self._load_column()
        elif line.fill:
            self.set(pair, (line.fill & 0xFFFF) * 0x10001)
        for tap in (2, 1, 0):
            output, phase = divmod(column - tap, line.stride)
            if phase or not 0 <= output < line.outputs:
                continue
            # A sum moves to the other register as it takes its second column, so that every column's code is the same.
            total, before = (_SUMS[line.stride == 1 and age == 0] for age in (tap, tap - 1))
            start: Operand = before if output in self._started else _BIAS
            if is_real or line.fill:
                if self._has_pair:
                    self.emit("smlad", total, pair, _PAIRS[tap], start)
                if self._has_single:
                    operands = single if is_real else pair, _SINGLES[tap // 2], total if self._has_pair else start
                    self.emit("smlabt" if tap == 1 else "smlabb", total, *operands)
                self._started.add(output)
            elif start not in (_BIAS, total):
                self.emit("mov", total, start)
            if tap == 2:
                self.extend(constant(spare, line.output.addend) if line.output.addend else [])
                self.extend(line.output.code(total, _MULTIPLIER, spare))
                self._access(line.output.clamp.store, total, _Y, line.out_step)

    def _load_column(self) -> None:
        line, (pair, spare, single) = self._line, _TEMPORARIES
        *lower, top = [pair, spare] * self._has_pair + [single] * self._has_single
        places = [far_address(held, _X, (len(lower) - number) * line.tap_step) for number, held in enumerate(lower)]
        self.extend(step for code, _ in places for step in code)
        self.extend(op(line.load, held, place) for held, (_, place) in zip(lower, places, strict=True))
        self._access(line.load, top, _X, line.pixel_step)
        if self._has_pair:
            self.emit("pkhbt", pair, pair, spare, Shift("lsl", 16))

    def _access(self, name: str, register: Reg, pointer: Reg, step: int) -> None:
        self.emit(name, register, Mem(pointer, step, "after") if step <= MOST_UPDATE else Mem(pointer))
        self.add(pointer, step * (step > MOST_UPDATE))
