"""Depthwise windows of any size, on a plane of halfwords: SMLAD takes two neighbours at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.allocation import most_live
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import fill_codes, filters, folded_bias, result_bounds
from qonnx_tools.codegen.drivers.planes import EXTRACT, FILTER, PREPARE, PlaneKernel, plane_heights, rows_seen
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em, load_of, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.im2col import origin_of
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, Integers, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Timing
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Value, op

_MOST_COLUMNS = 96
"""Of a window, whose rows are unrolled."""
_PLANE_BYTES = 2048
_UNROLLED = 300
_BIAS, _MULTIPLIER, _ORIGIN, _WEIGHTS = 0, 4, 8, 10
"""Where a record holds them."""


@dataclass(frozen=True)
class _Taps:
    """One row of the window. Each word of unpacked taps holds two of its weights."""

    count: int
    stride: int
    dilation: int

    @cached_property
    def words(self) -> list[tuple[int, int]]:
        phases = (0, 1) if self.stride % 2 else (0,)
        pairs = [(tap, tap + 1) for tap in range(self.count - 1) if tap % 2 in phases and self.dilation == 1]
        alone = [tap for tap in range(self.count) if not any(tap in pair for pair in pairs)]
        return pairs + list(zip(alone[::2], [*alone[1::2], alone[-1]] if alone else [], strict=False))

    def products(self, outputs: int) -> list[tuple[int, int, int, str]]:
        """(word of taps, output, word of the plane, instruction), in an order that keeps few words in registers."""
        found = []
        for output in range(outputs):
            cells = [(output * self.stride + tap * self.dilation, tap) for tap in range(self.count)]
            for place, same in groupby(cells, key=lambda cell: cell[0] // 2):
                (cell, tap), *other = same
                if other:
                    found.append((self.words.index((tap, tap + 1)), output, place, "smlad"))
                else:
                    number = next(number for number, pair in enumerate(self.words) if tap in pair)
                    found.append((number, output, place, f"smla{'bt'[cell % 2]}{'bt'[self.words[number].index(tap)]}"))
        return sorted(found)


@dataclass(frozen=True)
class _Filter:
    taps: _Taps
    rows: int
    row_step: int
    outputs: int
    out_step: int
    output: RequantizeEpilogue


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class PlanarDepthwise(PlaneKernel):
    output: RequantizeEpilogue
    origins: Integers
    """The plane holds each channel's codes less this."""
    padding: int

    algorithm = "depthwise convolution"
    variant = "on planes"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image, x = Image.of(op, op.window), op.inputs[0].encoding
        if op.weights.shape[3] > 1 or (op.groups == 1 and len(op.weights) > 3) or image.window.span(1) > _MOST_COLUMNS:
            return
        fill, output = (
            fill_codes(op),
            RequantizeEpilogue.of(op.multipliers, int(result_bounds(op).max()), op.output.encoding),
        )
        if fill is None or not output or op.weight_bits > 16 or x.bits > 16:
            return
        codes, plain = fill.astype(np.int64), np.full(op.groups, origin_of(x.dtype))
        is_uniform, can_centre = (codes == codes[0]).all(), max(x.high - codes.min(), codes.max() - x.low - 1) < 1 << 15
        centres = can_centre and (not is_uniform or rows_seen(image) < image.window.size[0])
        if centres or is_uniform:
            origins = codes if centres else plain
            for band in plane_heights(image, round_up(2 * image.padded_width, 4), _PLANE_BYTES):
                yield cls(op, core, image, band, output, origins, int(codes[0] - origins[0]))

    @property
    def pitch(self) -> int:
        return round_up(2 * self.image.padded_width, 4)

    @property
    def padding_word(self) -> int:
        return (self.padding & 0xFFFF) * 0x10001

    @property
    def filter_rows(self) -> int:
        return self.image.window.size[0] if self.padding else rows_seen(self.image)

    @cached_property
    def _taps(self) -> _Taps:
        window = self.image.window
        return _Taps(window.size[1], window.stride[1], window.dilation[1])

    @property
    def _weight_type(self) -> np.dtype[np.generic]:
        return np.dtype(np.int8 if self.op.weight_bits <= 8 else np.int16)

    @property
    def tap_row_bytes(self) -> int:
        return 4 * len(self._taps.words)

    @property
    def extract(self) -> Routine:
        image, left = self.image, self.image.window.padding[1]
        columns = range(left, min(left + image.source[1], image.padded_width))
        steps = image.pixel_bytes, image.row_bytes, self.pitch
        return _extract(load_of(self.op.inputs[0].encoding), columns, *steps, bool(self.origins.any()))

    @property
    def prepare(self) -> Routine:
        return _prepare(self._taps, self.image.window.size[0], self._weight_type.itemsize)

    @property
    def filter(self) -> Routine:
        image, row_step = self.image, self.pitch * self.image.window.dilation[0]
        return _filter(
            _Filter(self._taps, self.filter_rows, row_step, image.result[1], image.out_bytes, self.output),
            self.core.timing,
        )

    @cached_property
    def records(self) -> Array:
        op = self.op
        origins = np.repeat(self.origins, len(op.weights) // op.groups)
        numbers = folded_bias(op, origins), self.output.constants(op.multipliers), origins, filters(op)
        fields = zip(numbers, ("u4", "u4", "u2", self._weight_type.str), strict=True)
        table = np.hstack([values.astype(kind).reshape(len(values), -1).view(np.uint8) for values, kind in fields])
        return np.ascontiguousarray(np.pad(table, ((0, 0), (0, -table.shape[1] % 4)))).view(np.uint32)


@lru_cache(maxsize=256)
def _extract(load: str, columns: range, pixel_step: int, row_step: int, pitch: int, centres: bool) -> Routine:
    asm, (x, plane, origin, rows), counter = Armv7em(), R[:4], R[13]
    chunk = min(len(columns) if len(columns) <= 16 else 12, MOST_OFFSET // pixel_step + 1) or 1
    trips, rest = divmod(len(columns), chunk)

    def copy(count: int) -> None:
        code = []
        for number in range(count):
            value = Value(load, Mem(x, number * pixel_step))
            code += [op("sub", value, value, origin)] * centres
            code.append(op("strh", value, Mem(plane, 2 * (columns.start + number))))
        asm.extend_allocated(code, (R[12], *R[4:9]))

    if centres:
        asm.emit("ldrh", origin, Mem(origin, _ORIGIN))
    with asm.count_down(rows):
        moved = trips * chunk if trips > 1 or rest else 0
        if trips:
            with asm.repeat(trips, counter):
                copy(chunk)
                asm.add(x, chunk * pixel_step * bool(moved))
                asm.add(plane, 2 * chunk * bool(moved))
        copy(rest)
        asm.add(x, row_step - moved * pixel_step)
        asm.add(plane, pitch - 2 * moved)
    return asm.finish("extract", EXTRACT)


@lru_cache(maxsize=64)
def _prepare(taps: _Taps, rows: int, size: int) -> Routine:
    asm, (record, unpacked) = Armv7em(), R[:2]
    together = rows if rows * taps.count <= 25 else 1
    with asm.repeat(rows // together, R[13]):
        halves = [
            (row * taps.count + tap, 4 * row * len(taps.words) + 2 * number)
            for row in range(together)
            for number, tap in enumerate(np.ravel(taps.words).tolist())
        ]
        load = "ldrsb" if size == 1 else "ldrsh"
        code = [
            op("strh", Value(load, Mem(record, _WEIGHTS + size * tap)), Mem(unpacked, at)) for tap, at in sorted(halves)
        ]
        asm.extend_allocated(code, (R[2], R[3], R[12]))
        if together < rows:
            asm.add(record, size * taps.count)
            asm.add(unpacked, 4 * len(taps.words))
    return asm.finish("unpack", PREPARE)


@lru_cache(maxsize=256)
def _filter(shape: _Filter, timing: Timing) -> Routine:
    sizes = [size for size in (8, 6, 4, 2) if size == 2 or (size - 1) * shape.out_step <= MOST_OFFSET]
    fitting = [size for size in sizes if size == 2 or size + most_live(_products(shape, R[:size], 1)) <= 12]
    routines = [_Row(shape, size).finish("filter", FILTER) for size in fitting]
    return min(routines, key=lambda routine: timing.cycles(routine.work()) + routine.size / 100)


_PLANE, _TAPS = R[0], R[3]


def _products(shape: _Filter, sums: Sequence[Reg], rows: int, start: Value | None = None) -> list[Instruction]:
    code, started = [], set()
    for row in range(rows):
        for number, output, place, name in shape.taps.products(len(sums)):
            operands = (
                word(_PLANE, row * shape.row_step + 4 * place),
                word(_TAPS, 4 * (row * len(shape.taps.words) + number)),
            )
            code.append(op(name, sums[output], *operands, start if start and output not in started else sums[output]))
            started.add(output)
    return code


class _Row(Armv7em):
    def __init__(self, shape: _Filter, tile: int) -> None:
        super().__init__()
        self._shape, self._y, self._counter = shape, self.local(R[1]), self.local()
        self.extend([op("ldr", R[1], Mem(R[2], _BIAS)), op("ldr", R[2], Mem(R[2], _MULTIPLIER))])
        self._bias, self._multiplier = Value("ldr", self.local(R[1])), self.local(R[2])
        tiles, rest = divmod(shape.outputs, tile)
        if tiles:
            with self.repeat(tiles, self.local(), R[1]):
                self._tile(tile)
                if shape.outputs > tile:
                    self.add(_PLANE, 2 * tile * shape.taps.stride)
                    self.add(R[1], tile * shape.out_step - self._moved)
                    self.emit("str", R[1], self._y)
        if rest:
            self._tile(rest)

    def _tile(self, outputs: int) -> None:
        shape, output = self._shape, self._shape.output
        sums, free = R[14 - outputs :], (R[1], R[2], *R[4 : 14 - outputs])
        length = len(one_row := _products(shape, sums, 1)) * 3 // 2
        if shape.rows == 1 or (shape.rows * length <= _UNROLLED and shape.rows * shape.row_step <= MOST_OFFSET):
            code = _products(shape, sums, shape.rows, self._bias)
            if most_live(code) > len(free):
                code = [*(op("mov", total, self._bias) for total in sums), *_products(shape, sums, shape.rows)]
            self.extend_allocated(code, free)
        else:
            self.extend_allocated([op("mov", total, self._bias) for total in sums], free)
            with self.repeat(shape.rows, self._counter, R[1]):
                self.extend_allocated(one_row, free)
                self.add(_PLANE, shape.row_step)
                self.add(_TAPS, 4 * len(shape.taps.words))
            self.add(_PLANE, -shape.rows * shape.row_step)
            self.add(_TAPS, -shape.rows * 4 * len(shape.taps.words))
        y, multiplier, addend = free[:3]
        self.extend([op("ldr", y, self._y), op("ldr", multiplier, self._multiplier)])
        if output.addend:
            self.set(addend, output.addend)
        self._moved = 0
        for number, total in enumerate(sums):
            if number * shape.out_step - self._moved > MOST_OFFSET:
                self.add(y, number * shape.out_step - self._moved)
                self._moved = number * shape.out_step
            self.extend(output.code(total, multiplier, addend))
            self.emit(output.clamp.store, total, Mem(y, number * shape.out_step - self._moved))
