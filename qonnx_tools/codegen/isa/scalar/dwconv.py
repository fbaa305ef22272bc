"""Depthwise convolution of any size, straight from the image. Adjacent outputs of a channel share loads and weights.

A call does one row of the output. It loops over tiles of adjacent outputs, in each over the channels, and in each of
those over the rows of the window. Taps in the padding are left out: rows at run time, and columns by giving the tiles
at the borders code of their own.

In flash, each output channel has a word of bias, its weights row by row and padded to a word, and its epilogue's
constants. Registers:

    x               the tile's first column, at the present channel and row of the window
    w               the weights of that row
    temporaries     the activation, one or two for products, the weights of a row or of a part of one, and last the
                    count of the window's rows; six where registers are few, and otherwise nine
    accumulators    one for each output of the tile; high registers on Armv6-M

These take the registers that are left, and then the stack: the output, the start of the table, the `_VisibleRows`, and
the counters of the outer loops.

The start of a row of a 3x3 window, for the outputs a0, a1 and a2, with 8 channels and a zero point of 0. On RV32:

    lb   w0, 0(w)
    lb   w1, 1(w)
    lb   w2, 2(w)
    lbu  activation, 0(x)
    mul  activation, activation, w0
    add  a0, a0, activation
    lbu  activation, 8(x)
    mul  product, activation, w1
    mul  activation, activation, w0
    add  a0, a0, product
    add  a1, a1, activation
    ...                                 three more columns
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import filters, result_bounds
from qonnx_tools.codegen.drivers.rows import ROWS, OutputRun, RowKernel, sees_image
from qonnx_tools.codegen.isa.scalar.assembler import ISA, DType, Location, Scalar, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import RequantizeEpilogue, epilogue_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, divide_up, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Reg

_WIDEST_TILE = 12
"""Outputs, on a core with many registers."""
_NARROW_TILES = (3, 6)
"""These are offered too, since they need less code."""
_MOST_ROW_PRODUCTS = 200
"""Of a tile, for one row of the window, which is straight code."""
_SHORT_ROW_TAPS = 12
"""With more, the loop over the window's rows may be so long that it overwrites the last of the high registers."""
_EACH_CALL = Work(operations=6)

Tile = tuple[tuple[int | None, ...], ...]
"""For each output and each tap of a row, the column that it reads, counted from the tile's first. None is padding."""


class _TileRun(NamedTuple):
    """Adjacent tiles that padding cuts alike, and that therefore share code."""

    tile: Tile
    repeats: int


@dataclass(frozen=True, kw_only=True)
class _DwconvSpec:
    """All that the code depends on."""

    assembler: type[Scalar]
    epilogue: RequantizeEpilogue
    tile_runs: tuple[_TileRun, ...]
    window_rows: int
    window_columns: int
    row_step: int
    """The bytes from one row of the window to the next."""
    stride: int
    """Along a row."""
    left_padding: int
    input_channels: int
    depth_multiplier: int
    x_dtype: DType
    zero_point: int
    weight_dtype: DType
    y_dtype: DType

    @property
    def pixel_bytes(self) -> int:
        return self.input_channels * self.x_dtype.itemsize

    @property
    def out_bytes(self) -> int:
        return self.input_channels * self.depth_multiplier * self.y_dtype.itemsize

    @property
    def weight_row_bytes(self) -> int:
        return self.window_columns * self.weight_dtype.itemsize

    @property
    def filter_bytes(self) -> int:
        return round_up(self.window_rows * self.weight_row_bytes, 4)


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class ScalarDwconv(RowKernel[Conv]):
    """One routine serves all rows, since its last argument says which rows of the window are in the image."""

    tile_width: int
    weight_dtype: DType
    epilogue: RequantizeEpilogue

    algorithm = "depthwise convolution"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        if not op.is_depthwise or not sees_image(image) or op.inputs[0].encoding.bits > 16:
            return
        if image.is_padded and op.fill.any():
            return  # Padding is left out of the sums, so it has to be zero.
        assembler = assembler_for(core)
        epilogue = epilogue_for(assembler, op.multipliers, int(result_bounds(op).max()), op.output.encoding)
        if not epilogue:
            return

        columns = image.result[1]
        widest = _widest_tile(assembler, image)
        narrowest_dtype = np.min_scalar_type(-(1 << (op.weight_bits - 1)))
        variants = [(_even_size(columns, min(width, widest)), narrowest_dtype) for width in (widest, *_NARROW_TILES)]
        if assembler.has_few_registers:  # There, words load several at once, and need no extension of their sign.
            variants.append((_even_size(columns, widest), np.dtype(np.int32)))
        for width, dtype in dict.fromkeys(variants):
            yield cls(op, core, image, rows_per_call=1, tile_width=width, weight_dtype=dtype, epilogue=epilogue)

    def routine(self, taps: range) -> Routine:
        return _dwconv_routine(self._spec)

    def last_argument(self, run: OutputRun) -> int:
        """The window's first row in the image is in the high halfword, and the number of such rows in the low one."""
        return (run.taps.start << 16) | len(run.taps)

    @property
    def work(self) -> Work:
        """The routine's count is of the window's rows."""
        return Work.total(
            self.routines[0].work(count=len(run.taps) * run.calls, calls=run.calls) + _EACH_CALL * run.calls
            for run in self.runs
        )

    @cached_property
    def tables(self) -> Sequence[Array]:
        op = self.op
        bias = op.bias - self.epilogue.origins(op.multipliers)
        weight_bytes = filters(op).astype(self.weight_dtype).view(np.uint8)
        padding = self._spec.filter_bytes - weight_bytes.shape[1]
        weight_words = np.pad(weight_bytes, ((0, 0), (0, padding))).view(np.uint32)
        return [np.column_stack([bias, weight_words, self.epilogue.constants(op.multipliers)]).astype(np.uint32)]

    @cached_property
    def _spec(self) -> _DwconvSpec:
        op = self.op
        window = self.image.window
        rows, columns = window.size
        return _DwconvSpec(
            assembler=assembler_for(self.core),
            epilogue=self.epilogue,
            tile_runs=tuple(_TileRun(tile, len(list(same))) for tile, same in groupby(self._tiles())),
            window_rows=rows,
            window_columns=columns,
            row_step=window.dilation[0] * self.image.row_bytes if rows > 1 else 0,
            stride=window.stride[1],
            left_padding=window.padding[1],
            input_channels=op.groups,
            depth_multiplier=len(op.weights) // op.groups,
            x_dtype=op.inputs[0].dtype,
            zero_point=op.inputs[0].encoding.zero_point,
            weight_dtype=self.weight_dtype,
            y_dtype=op.output.dtype,
        )

    def _tiles(self) -> Iterator[Tile]:
        """Along a row of the output."""
        image = self.image
        inside = range(image.source[1])
        windows = image.window.positions(1, image.result[1]).tolist()
        for first in range(0, len(windows), self.tile_width):
            origin = windows[first][0]
            yield tuple(
                tuple(column - origin if column in inside else None for column in window)
                for window in windows[first : first + self.tile_width]
            )


def _widest_tile(assembler: type[Scalar], image: Image) -> int:
    rows, columns = image.window.size
    accumulators = _WIDEST_TILE
    if assembler.has_few_registers:
        accumulators = len(assembler.high_registers)
        if rows > 1 and columns > _SHORT_ROW_TAPS:
            accumulators -= 1
    return min(accumulators, max(_MOST_ROW_PRODUCTS // columns, 1))


def _even_size(items: int, most: int) -> int:
    """The smallest size of part that cuts the items into no more parts than `most` does."""
    return divide_up(items, divide_up(items, most))


@lru_cache(maxsize=256)
def _dwconv_routine(spec: _DwconvSpec) -> Routine:
    return _DwconvWriter(spec).write()


class _VisibleRows(NamedTuple):
    """Variables that describe the rows of the window that are in the image."""

    number: Location
    bytes_above: Location
    """Of a filter, before the weights of those rows."""
    bytes_below: Location
    """And after them."""
    rewind: Location
    """Added to `x` after the last of the rows, it brings it back to the first."""


class _Mac(NamedTuple):
    """A multiply-accumulate that an activation takes part in."""

    accumulator: Reg
    weight: Reg


class _DwconvWriter:
    def __init__(self, spec: _DwconvSpec) -> None:
        asm = spec.assembler()
        self._asm = asm
        self._spec = spec
        self._x, y, self._w, rows_argument = asm.arguments
        self._temporaries = [y, rows_argument, *asm.reserve_general(4 if asm.has_few_registers else 7)]
        self._accumulators = asm.reserve_accumulators(len(spec.tile_runs[0].tile))
        self._y = asm.variable(y)
        self._table = asm.variable(self._w)
        self._visible_rows = self._decode_rows(rows_argument) if spec.window_rows > 1 else None

    def write(self) -> Routine:
        asm = self._asm
        spec = self._spec
        spare = self._temporaries[-1]
        channels_end = asm.variable()
        tiles_left = asm.variable()
        filters_left = asm.variable()
        channel_step = spec.x_dtype.itemsize

        asm.add(self._x, self._x, -spec.left_padding * spec.pixel_bytes, spare)
        for tile, repeats in spec.tile_runs:
            with asm.repeat(repeats, tiles_left, spare):
                asm.move(self._w, self._table)
                with asm.pointer_loop(self._x, channel_step, spec.input_channels, channels_end, spare):
                    with asm.repeat(spec.depth_multiplier, filters_left, spare):
                        self._output_channel(tile)
                    asm.add(self._x, self._x, channel_step)
                # Going through the channels has moved each pointer by one pixel already.
                asm.add(self._x, self._x, (len(tile) * spec.stride - 1) * spec.pixel_bytes, spare)
                asm.increment(self._y, (len(tile) - 1) * spec.out_bytes, *self._temporaries)
        return asm.finish("dwconv", ROWS)

    def _decode_rows(self, argument: Reg) -> _VisibleRows:
        """Takes `ScalarDwconv.last_argument` apart, once for the call."""
        asm = self._asm
        spec = self._spec
        value, spare = self._temporaries[-2:]

        asm.shift("lsr", value, argument, 16)
        asm.multiply(value, value, asm.in_register(spec.weight_row_bytes, spare))
        bytes_above = asm.variable(value)

        rows = argument
        asm.shift("lsl", rows, rows, 16)
        asm.shift("lsr", rows, rows, 16)
        asm.multiply(spare, rows, asm.in_register(spec.weight_row_bytes, spare))
        asm.add(value, value, spare)
        asm.subtract(value, asm.in_register(spec.filter_bytes, spare), value)
        bytes_below = asm.variable(value)

        asm.multiply(value, rows, asm.in_register(-spec.row_step, value))
        number = asm.variable(rows)
        rewind = asm.variable(value)
        return _VisibleRows(number, bytes_above, bytes_below, rewind)

    def _output_channel(self, tile: Tile) -> None:
        """Computes and stores one channel of a tile. Moves `w` and the output to the next, and leaves `x` as it was."""
        asm = self._asm
        accumulators = self._accumulators[: len(tile)]
        x = Cursor(asm, self._x)
        w = Cursor(asm, self._w)
        spare = self._temporaries[-1]

        bias = accumulators[0] if accumulators[0] in asm.general_registers else spare
        w.load(bias, 0)
        for accumulator in accumulators:
            asm.move(accumulator, bias)

        # Either way, the cursor's origin passes the bias and the weights.
        if self._visible_rows:
            w.restart(4)
            self._loop_over_rows(tile, x, w, self._visible_rows)
        else:
            w.skip(4)
            self._window_row(tile, x, w, self._temporaries)
            w.skip(self._spec.filter_bytes)
            x.restart(0, spare)
        self._requantize_and_store(accumulators, w)

    def _loop_over_rows(self, tile: Tile, x: Cursor, w: Cursor, rows: _VisibleRows) -> None:
        asm = self._asm
        *temporaries, counter = self._temporaries
        asm.add(self._w, self._w, rows.bytes_above, spare=counter)
        asm.move(counter, rows.number)
        with asm.count_down(counter, spare=counter):
            self._window_row(tile, x, w, temporaries)
            w.restart(self._spec.weight_row_bytes, temporaries[0])
            x.restart(self._spec.row_step, temporaries[0])
        asm.add(self._w, self._w, rows.bytes_below, spare=counter)
        asm.add(self._x, self._x, rows.rewind, spare=counter)

    def _window_row(self, tile: Tile, x: Cursor, w: Cursor, temporaries: Sequence[Reg]) -> None:
        """Holds as many of the row's weights as fit, and loads each column that they apply to once."""
        asm = self._asm
        spec = self._spec
        first_weight = 2 if asm.has_few_registers else 3
        activation, *products = temporaries[:first_weight]
        weight_registers = temporaries[first_weight:]
        batch = _even_size(spec.window_columns, len(weight_registers))
        for first_tap in range(0, spec.window_columns, batch):
            weights = weight_registers[: min(batch, spec.window_columns - first_tap)]
            macs = self._macs_by_column(tile, first_tap, weights)
            if macs:
                self._load_weights(weights, w, first_tap)
            for column in sorted(macs):
                x.load(activation, column * spec.pixel_bytes, spec.x_dtype)
                asm.add(activation, activation, -spec.zero_point, products[0])
                self._multiply_accumulate(activation, macs[column], products)

    def _macs_by_column(self, tile: Tile, first_tap: int, weights: Sequence[Reg]) -> dict[int, list[_Mac]]:
        macs = defaultdict(list)
        for columns, accumulator in zip(tile, self._accumulators, strict=False):
            for column, weight in zip(columns[first_tap:], weights, strict=False):
                if column is not None:
                    macs[column].append(_Mac(accumulator, weight))
        return macs

    def _load_weights(self, weights: Sequence[Reg], w: Cursor, first_tap: int) -> None:
        dtype = self._spec.weight_dtype
        if dtype.itemsize == 4:
            self._asm.load_words(weights, w, 4 * first_tap)
        else:
            for tap, weight in enumerate(weights, first_tap):
                w.load(weight, tap * dtype.itemsize, dtype)

    def _multiply_accumulate(self, activation: Reg, macs: Sequence[_Mac], products: Sequence[Reg]) -> None:
        """Multiplications go in batches before their additions, since many multipliers take a second cycle."""
        while macs:
            results = products
            if len(macs) <= len(products) + 1:  # The very last product may overwrite the activation.
                results = [*products[: len(macs) - 1], activation]
            batch = list(zip(results, macs, strict=False))
            for result, mac in batch:
                self._asm.multiply(result, activation, mac.weight)
            for result, mac in batch:
                self._asm.add(mac.accumulator, mac.accumulator, result)
            macs = macs[len(batch) :]

    def _requantize_and_store(self, accumulators: Sequence[Reg], w: Cursor) -> None:
        asm = self._asm
        spec = self._spec
        pointer, spare, *others = self._temporaries
        constants = others[: spec.epilogue.words]
        spares = others[spec.epilogue.words :]
        asm.load_words(constants, w, 0)
        w.restart(4 * len(constants), spare)

        y = Cursor(asm, asm.in_register(self._y, pointer), spares[-1])
        for pixel, accumulator in enumerate(accumulators):
            value = asm.in_register(accumulator, spare)
            spec.epilogue.emit(asm, value, constants, spares)
            y.store(value, pixel * spec.out_bytes, spec.y_dtype)
        if y.register == self._y:
            y.restart(spec.y_dtype.itemsize)
        else:  # The cursor had a copy, so the variable has not moved.
            asm.increment(self._y, spec.y_dtype.itemsize, spare)
