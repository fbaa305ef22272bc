"""The routines of the Winograd kernel. They work on four tiles and two output channels at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.gemm import split_steps
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op

POSITIONS, TILES = 16, 4
_UNROLLED = 18
"""Steps."""
_CONSTANTS = 5
"""After the weights of two channels: the bias and the multiplier of each, and the output's addend."""
_TWICE = Shift("lsl", 1)


@dataclass(frozen=True)
class Layout:
    """A batch in scratch: a null-terminated list of the tiles' outputs, then a row for each position.

    A row holds a word of each tile for each step, and then its eight sums. A step is two input channels.
    """

    depth: int
    widening: str
    output: RequantizeEpilogue
    out_step: int
    out_row_step: int

    inputs_at = 4 * TILES + 4

    @property
    def steps(self) -> int:
        return -(-self.depth // 4) * 2

    @property
    def order(self) -> Integers:
        """The input channel of each halfword. If words do not divide a pixel, its second overlaps its first."""
        spare = -self.depth % 4
        channels = np.insert(np.arange(self.depth), 4, [-1] * spare)
        return channels.reshape(-1, 2, 2).swapaxes(1, 2).ravel()

    @property
    def sums_at(self) -> int:
        return 4 * TILES * self.steps

    @property
    def row_bytes(self) -> int:
        return self.sums_at + 8 * TILES

    @property
    def batch_bytes(self) -> int:
        return self.inputs_at + POSITIONS * self.row_bytes

    @property
    def pair_bytes(self) -> int:
        """Of two channels' transformed weights and constants."""
        return POSITIONS * 8 * self.steps + 4 * _CONSTANTS


@lru_cache(maxsize=64)
def transform_input(layout: Layout, row_step: int, alignment: int) -> Routine:
    asm = Armv7em()
    x, tile = Cursor(asm, R[0]), Cursor(asm, R[1])
    upper, lower, outer = R[2:6], R[6:10], R[10:14]

    def load(row: int, held: Sequence[Reg]) -> None:
        for column, register in enumerate(held):
            x.load(register, row * row_step + column * layout.depth)

    def widen(held: Sequence[Reg], odd: int) -> None:
        asm.extend(op(layout.widening, register, register, Shift("ror", 8 * odd)) for register in held)

    def spread(row: int, odd: int, name: str, first: Sequence[Reg], second: Sequence[Reg]) -> None:
        asm.extend(op(name, *operands) for operands in zip(outer, first, second, strict=True))
        a, b, c, d = outer
        for column, (across, *pair) in enumerate(
            (("ssub16", a, c), ("sadd16", b, c), ("ssub16", c, b), ("ssub16", b, d))
        ):
            asm.emit(across, a, *pair)
            tile.store(a, (4 * row + column) * layout.row_bytes + 4 * TILES * odd)

    advance = asm.local() if layout.depth % 4 else None
    if advance:
        asm.set(R[2], layout.depth % 4)
        asm.emit("str", R[2], advance)
    with asm.repeat(layout.steps // 2, asm.local(), R[2]):
        asm.charge_unaligned(2 * POSITIONS, alignment)
        for odd in (0, 1):
            for row, held in enumerate((outer, upper, lower)):
                load(row, held)
            widen((*outer, *upper, *lower), odd)
            spread(0, odd, "ssub16", outer, lower)
            spread(1, odd, "sadd16", upper, lower)
            spread(2, odd, "ssub16", lower, upper)
            load(3, outer)
            widen(outer, odd)
            spread(3, odd, "ssub16", upper, outer)
        x.restart(0 if advance else 4)
        tile.restart(8 * TILES)
        if advance:
            asm.extend([op("ldr", R[2], advance), op("add", R[0], R[0], R[2]), op("mov", R[2], 4)])
            asm.emit("str", R[2], advance)
    return asm.finish("transform", ("const void *x", "void *tile"))


@lru_cache(maxsize=64)
def transform_weights(layout: Layout) -> Routine:
    """From a word for each step and tap, which holds bytes of both channels, to what `products` reads."""
    asm = Armv7em()
    source, result, counter, spare, taps = R[0], Cursor(asm, R[1]), R[2], R[3], R[4:13]
    top, middle, bottom = taps[:3], taps[3:6], taps[6:]

    def spread(row: int, channel: int, held: Sequence[Reg]) -> None:
        def store(register: Reg, column: int) -> None:
            result.store(register, (4 * row + column) * 8 * layout.steps + 4 * channel)

        store(held[0], 0)
        asm.emit("sadd16", spare, held[0], held[2])
        for column, name in ((1, "sadd16"), (2, "ssub16")):
            asm.emit(name, R[13], spare, held[1])
            store(R[13], column)
        store(held[2], 3)

    with asm.repeat(layout.steps, counter):
        for channel in (0, 1):
            asm.emit("ldm", f"{source.name}{'!' * channel}", list(taps))
            asm.extend(op("sxtb16", tap, tap, Shift("ror", 8 * channel)) for tap in taps)
            spread(0, channel, top)
            spread(3, channel, bottom)
            for a, b, c in zip(top, middle, bottom, strict=True):
                asm.extend([op("sadd16", a, a, c), op("ssub16", c, a, b), op("sadd16", a, a, b)])
            spread(1, channel, top)
            spread(2, channel, bottom)
        result.restart(8)
    result.restart((POSITIONS - 1) * 8 * layout.steps)
    asm.extend([op("ldm", source, list(taps[:_CONSTANTS])), op("stm", R[1], list(taps[:_CONSTANTS]))])
    return asm.finish("transform_weights", ("const void *weights", "void *transformed"))


@lru_cache(maxsize=64)
def products(layout: Layout) -> Routine:
    parameters = "void *batch", "const void *weights", "int32_t offset", "int32_t pairs"
    return _Products(layout).finish("products", parameters)


_ROW, _W = R[4:6]
_SUMS = R[6:]


class _Products(Armv7em):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout, self._size = layout, layout.output.clamp.bits // 8
        batch, self._offset, pairs = (self.local(register) for register in (R[0], R[2], R[3]))
        self.add(R[0], layout.batch_bytes)
        end, self._row_end = self.local(R[0]), self.local()
        self.emit("mov", _W, R[1])
        together = 2 if 2 * layout.steps <= _UNROLLED else 1
        with self.count_down(pairs, R[0]):
            self.emit("ldr", _ROW, batch)
            self.add(_ROW, layout.inputs_at)
            with self.loop(POSITIONS // together) as top:
                row, weights = Cursor(self, _ROW), Cursor(self, _W)
                for _ in range(together):
                    self._position(row, weights)
                self.emit("ldr", R[0], end)
                row.restart(0)
                weights.restart(0)
                self.extend([op("cmp", _ROW, R[0]), op("bne", top)])
            self.emit("ldr", _ROW, batch)
            self._outputs()

    def _position(self, row: Cursor, weights: Cursor) -> None:
        layout = self._layout
        head, trips, body = split_steps(layout.steps, _UNROLLED)
        self.extend_allocated(self._steps(row, weights, range(head), True), R[:4])
        if trips:
            self.extend(op("mov", total, 0) for total in _SUMS if not head)
            self.add(R[0], 4 * TILES * trips * body, _ROW)
            self.emit("str", R[0], self._row_end)
            with self.loop(trips) as top:
                self.extend_allocated(self._steps(row, weights, range(head, head + body), False), R[:4])
                self.emit("ldr", R[0], self._row_end)
                self.add(_ROW, 4 * TILES * body)
                self.add(_W, 8 * body)
                self.extend([op("cmp", _ROW, R[0]), op("bne", top)])
        for number, total in enumerate(_SUMS):
            row.store(total, 4 * TILES * head + 4 * number)
        row.skip(4 * TILES * head + 8 * TILES)
        weights.skip(8 * head)

    def _steps(self, row: Cursor, weights: Cursor, steps: range, is_first: bool) -> Iterator[Instruction]:
        for step in steps:
            for number, total in enumerate(_SUMS):
                tile, channel = divmod(number, 2)
                pair = (
                    word(_W, 8 * step + 4 * channel - weights.offset),
                    word(_ROW, 4 * (TILES * step + tile) - row.offset),
                )
                yield op("smuad", total, *pair) if is_first and not step else op("smlad", total, *pair, total)

    def _outputs(self) -> None:
        """`_ROW` walks the list of outputs, and `sums` the tiles' sums."""
        layout, output = self._layout, self._layout.output
        y, addend, sums = R[0], R[1], Cursor(self, R[2])
        self.add(R[2], layout.inputs_at + layout.sums_at, _ROW)
        self.extend([op("ldr", y, Mem(_ROW, 4, "after")), op("ldr", R[3], self._offset)])
        self.emit("ldr", addend, Mem(_W, 4 * _CONSTANTS - 4))
        with self.loop(TILES) as top:
            self.emit("add", y, y, R[3])
            places = Cursor(self, y)
            for channel in (0, 1):
                results, multiplier = self._combine(sums, channel)
                for (row, column), total in zip(np.ndindex(2, 2), results, strict=True):
                    self.extend(output.code(total, multiplier, addend, 2))
                    offset = row * layout.out_row_step + column * layout.out_step + channel * self._size
                    self.emit(output.clamp.store, total, places.address(offset))
            self.emit("ldr", y, Mem(_ROW, 4, "after"))
            sums.restart(8)
            self.extend([op("cmp", y, 0), op("bne", top)])
        self.add(R[3], 2 * self._size)
        self.emit("str", R[3], self._offset)
        self.add(_W, 4 * _CONSTANTS)

    def _combine(self, sums: Cursor, channel: int) -> tuple[Sequence[Reg], Reg]:
        """The outputs of one tile and channel in row-major order, and their multiplier."""

        def load(row: int, held: Sequence[Reg]) -> None:
            for column, register in enumerate(held):
                sums.load(register, (4 * row + column) * self._layout.row_bytes + 4 * channel)

        def across(a: Reg, b: Reg, c: Reg, d: Reg) -> None:
            """Leaves the two results in `a` and `b`."""
            self.extend(
                [op("add", a, b, a, _TWICE), op("add", a, a, c), op("sub", b, b, c), op("sub", b, b, d, _TWICE)]
            )

        results, spare = _SUMS[:4], _SUMS[4:]
        upper, lower = (*results[:2], *spare[:2]), (*results[2:], *spare[2:])
        load(1, upper)
        load(2, lower)
        across(*upper)
        across(*lower)
        self.emit("ldr", spare[0], Mem(_W, 8 * channel))
        for a, b in zip(upper[:2], lower[:2], strict=True):
            self.extend([op("add", a, a, spare[0]), op("add", a, a, b), op("sub", b, a, b, _TWICE)])
        for row, name, totals in ((0, "add", upper[:2]), (3, "sub", lower[:2])):
            load(row, spare)
            across(*spare)
            self.extend(op(name, total, total, part, _TWICE) for total, part in zip(totals, spare, strict=False))
        self.emit("ldr", spare[0], Mem(_W, 8 * channel + 4))
        return results, spare[0]
