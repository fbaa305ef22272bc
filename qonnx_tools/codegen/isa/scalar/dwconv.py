"""Depthwise convolution of any size, straight from the image: adjacent outputs of a channel share loads and weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import result_bounds
from qonnx_tools.codegen.drivers.rows import ROWS, OutputRun, RowKernel, sees_image
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Place, Scalar, Type, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import Form, RequantizeEpilogue, scaling_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Reg

_MOST_OUTPUTS, _FEW_OUTPUTS = 12, 3
_MOST_PRODUCTS = 200
"""Of one row of the window, which is not looped."""
_SHORT_ROW = 12
"""Taps. With more, the loop over the window's rows may be very long in the sense of `Scalar.upper`."""

Tile = tuple[tuple[int | None, ...], ...]
"""For each output and tap, the column that it reads, counted from the tile's own first. None is padding."""


@dataclass(frozen=True)
class _Shape:
    """All that the code depends on. Steps are in bytes."""

    assembler: type[Scalar]
    tiles: tuple[tuple[Tile, int], ...]
    """Each with the number of times that it repeats along a row."""
    rows: int
    row_step: int
    stride: int
    padding: int
    inputs: int
    multiplier: int
    x_type: Type
    zero_point: int
    weight_type: Type
    form: Form
    y_type: Type

    @property
    def tap_row_bytes(self) -> int:
        return len(self.tiles[0][0][0]) * self.weight_type.itemsize

    @property
    def filter_bytes(self) -> int:
        return round_up(self.rows * self.tap_row_bytes, 4)


def suits_depthwise(op: Conv, image: Image) -> bool:
    """Padding is left out of the sums, so it has to be zero."""
    return op.is_depthwise and sees_image(image) and not (image.is_padded and op.fill.any())


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class Depthwise(RowKernel[Conv]):
    """One routine serves all rows. Its last argument has the window's first row above, and its number of rows below."""

    algorithm = "depthwise convolution"
    outputs: int
    """The most that are computed together."""
    weight_type: Type
    scaling: RequantizeEpilogue

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        if not suits_depthwise(op, image) or op.inputs[0].encoding.bits > 16:
            return
        scaling = scaling_for(assembler_for(core), op.multipliers, int(result_bounds(op).max()), op.output.encoding)
        if not scaling:
            return
        narrow = np.min_scalar_type(-(1 << op.weight_bits - 1))
        rows, columns = image.window.size
        room = (
            len(assembler_for(core).upper) - (rows > 1 and columns > _SHORT_ROW)
            if assembler_for(core).has_few_registers
            else _MOST_OUTPUTS
        )
        most = min(room, max(_MOST_PRODUCTS // columns, 1))
        variants = [(most, narrow), (min(most, _FEW_OUTPUTS), narrow), (min(most, 2 * _FEW_OUTPUTS), narrow)]
        variants += [(most, np.dtype(np.int32))] * assembler_for(
            core
        ).has_few_registers  # Where words are quicker to load.
        sizes = ((_evened(image.result[1], outputs), dtype) for outputs, dtype in variants)
        yield from (cls(op, core, image, 1, outputs, dtype, scaling) for outputs, dtype in dict.fromkeys(sizes))

    @cached_property
    def _shape(self) -> _Shape:
        op, image, window, x = self.op, self.image, self.image.window, self.op.inputs[0].encoding
        positions = window.positions(1, image.result[1])
        tiles = (
            tuple(
                tuple(column - int(positions[first, 0]) if 0 <= column < image.source[1] else None for column in taps)
                for taps in positions[first : first + self.outputs].tolist()
            )
            for first in range(0, image.result[1], self.outputs)
        )
        return _Shape(
            assembler_for(self.core), tuple((tile, len(list(same))) for tile, same in groupby(tiles)),
            window.size[0], window.dilation[0] * image.row_bytes * (window.size[0] > 1),
            window.stride[1], window.padding[1], op.groups, len(op.weights) // op.groups,
            x.dtype, x.zero_point, self.weight_type, self.scaling.form, op.output.dtype,
        )  # fmt: skip

    def routine(self, taps: range) -> Routine:
        return _row(self._shape)

    def last_argument(self, run: OutputRun) -> int:
        return run.taps.start << 16 | len(run.taps)

    @property
    def work(self) -> Work:
        return Work.total(
            self.routines[0].work(len(run.taps) * run.calls, run.calls) + Work(operations=6) * run.calls
            for run in self.runs
        )

    @cached_property
    def tables(self) -> Sequence[Array]:
        """For each output channel: its bias, its weights, and its constants."""
        op, scaling = self.op, self.scaling
        weights = op.weights.reshape(len(op.weights), -1).astype(self.weight_type).view(np.uint8)
        weights = np.pad(weights, ((0, 0), (0, self._shape.filter_bytes - weights.shape[1]))).view(np.uint32)
        return [
            np.column_stack(
                [op.bias - scaling.origins(op.multipliers), weights, scaling.constants(op.multipliers)]
            ).astype(np.uint32)
        ]


def _evened(count: int, most: int) -> int:
    """The smallest size that needs no more tiles than `most` does."""
    return -(-count // -(-count // most))


@lru_cache(maxsize=256)
def _row(shape: _Shape) -> Routine:
    return _Writer(shape).asm.finish("depthwise", ROWS)


class _Writer:
    """The estimate counts the window's rows."""

    def __init__(self, shape: _Shape) -> None:
        self._shape, self.asm = shape, (asm := shape.assembler())
        self._x, y, self._table, taps = asm.arguments
        self._data = [y, taps, *asm.take(4 if asm.has_few_registers else 7)]
        self._sums = asm.accumulators(len(shape.tiles[0][0]))
        self._y, table, spare = asm.keep(y), asm.keep(self._table), self._data[-1]
        self._rows, self._above, self._below, self._rewind = self._measure(taps)
        self._end, repeats, self._outputs = asm.keep(), asm.keep(), asm.keep()
        pixel, outputs = shape.inputs * shape.x_type.itemsize, shape.inputs * shape.multiplier
        asm.add(self._x, self._x, -shape.padding * pixel, spare)
        for tile, count in shape.tiles:
            with asm.repeat(count, repeats, spare):
                asm.move(self._table, table)
                with asm.sweep(self._x, shape.x_type.itemsize, shape.inputs, self._end, spare):
                    with asm.repeat(shape.multiplier, self._outputs, spare):
                        self._tile(tile)
                    asm.add(self._x, self._x, shape.x_type.itemsize)
                asm.add(self._x, self._x, (len(tile) * shape.stride - 1) * pixel, spare)
                asm.bump(self._y, (len(tile) - 1) * outputs * shape.y_type.itemsize, *self._data)

    def _measure(self, taps: Reg) -> Sequence[Place | int]:
        """The rows to apply, the bytes of weights before and after them, and what brings `x` back to the first."""
        asm, shape, (value, spare) = self.asm, self._shape, self._data[-2:]
        if shape.rows == 1:
            return 1, 0, shape.filter_bytes - shape.tap_row_bytes, 0
        asm.shift("right", value, taps, 16)
        asm.combine("mul", value, value, asm.fetch(shape.tap_row_bytes, spare))
        above = asm.keep(value)
        asm.shift("left", taps, taps, 16)
        asm.shift("right", taps, taps, 16)
        asm.combine("mul", spare, taps, asm.fetch(shape.tap_row_bytes, spare))
        asm.add(value, value, spare)
        asm.subtract(value, asm.fetch(shape.filter_bytes, spare), value)
        below = asm.keep(value)
        asm.combine("mul", value, taps, asm.fetch(-shape.row_step, value))
        return asm.keep(taps), above, below, asm.keep(value)

    def _tile(self, tile: Tile) -> None:
        asm, shape, (*data, counter) = self.asm, self._shape, self._data
        sums, x, table = self._sums[: len(tile)], Cursor(asm, self._x), Cursor(asm, self._table)
        bias = sums[0] if sums[0] in asm.working else counter
        table.load(bias, 0)
        for total in sums:
            asm.move(total, bias)
        if shape.rows == 1:
            table.offset = -4
            self._window_row(tile, x, table, self._data)
            table.offset -= shape.filter_bytes
            x.restart(0, counter)
        else:
            table.restart(4)
            asm.add(self._table, self._table, self._above, counter)
            asm.move(counter, self._rows)
            with asm.count_down(counter, counter):
                self._window_row(tile, x, table, data)
                table.restart(shape.tap_row_bytes, data[0])
                x.restart(shape.row_step, data[0])
            asm.add(self._table, self._table, self._below, counter)
            asm.add(self._x, self._x, self._rewind, counter)
        self._store(sums, table)

    def _window_row(self, tile: Tile, x: Cursor, table: Cursor, registers: Sequence[Reg]) -> None:
        asm, shape, count = self.asm, self._shape, len(tile[0])
        first_weight = 2 if asm.has_few_registers else 3
        (seen, *products), holders = registers[:first_weight], registers[first_weight:]
        size = _evened(count, len(holders))
        for first in range(0, count, size):
            weights, uses = holders[: min(size, count - first)], dict[int, list[tuple[Reg, Reg]]]()
            for columns, total in zip(tile, self._sums, strict=False):
                for column, weight in zip(columns[first:], weights, strict=False):
                    if column is not None:
                        uses.setdefault(column, []).append((total, weight))
            if uses:
                self._load_weights(weights, table, first)
            for column in sorted(uses):
                x.load(seen, column * shape.inputs * shape.x_type.itemsize, shape.x_type)
                asm.add(seen, seen, -shape.zero_point, products[0])
                self._accumulate(seen, uses[column], products)

    def _load_weights(self, weights: Sequence[Reg], table: Cursor, first: int) -> None:
        dtype = self._shape.weight_type
        if dtype.itemsize == 4:
            self.asm.load_words(weights, table, 4 * first)
        else:
            for number, weight in enumerate(weights, first):
                table.load(weight, number * dtype.itemsize, dtype)

    def _accumulate(self, seen: Reg, uses: list[tuple[Reg, Reg]], products: Sequence[Reg]) -> None:
        """Multiplications go in runs, since many multipliers take a second cycle. The last overwrites the value."""
        while uses:
            results = [*products[: len(uses) - 1], seen] if len(uses) <= len(products) + 1 else products
            batch, uses = list(zip(results, uses, strict=False)), uses[len(results) :]
            for result, (_, weight) in batch:
                self.asm.combine("mul", result, seen, weight)
            for result, (total, _) in batch:
                self.asm.add(total, total, result)

    def _store(self, sums: Sequence[Reg], table: Cursor) -> None:
        asm, shape, (pointer, spare, *rest) = self.asm, self._shape, self._data
        constants, spares = rest[: shape.form.words], rest[shape.form.words :]
        asm.load_words(constants, table, 0)
        table.restart(4 * len(constants), spare)
        y = Cursor(asm, asm.fetch(self._y, pointer), spares[-1])
        for number, total in enumerate(sums):
            shape.form.emit(asm, value := asm.fetch(total, spare), constants, spares)
            y.store(value, number * shape.inputs * shape.multiplier * shape.y_type.itemsize, shape.y_type)
        if y.register == self._y:
            y.restart(shape.y_type.itemsize)
        else:
            asm.bump(self._y, shape.y_type.itemsize, spare)
