"""Sliding a window over an image whose channels do not mix: each lane of a vector is a channel.

The rows are reached through a list of pointers, in which the padding above and below is one blank row.
The columns at the edges have code of their own.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R, added, constant
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.indirection import INDIRECT, IndirectionKernel
from qonnx_tools.codegen.drivers.pool import PoolType
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES, Helium, Q, load_of, predicated, reach_of, splat
from qonnx_tools.codegen.isa.helium.copy_loops import filling
from qonnx_tools.program import Window
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, Shift, op, temporary

_LINES, _Y, RECORD = R[:3]
_HELD, _OFFSET, _STEP, _CURSOR, _COUNTER = R[3:6], R[5], R[6], R[7], R[12]
CONSTANTS = R[8:12]
TOTALS = (Q[0], Q[1]), (Q[2], Q[3])
"""For each pixel of a tile."""
_MOST_TAPS, _MOST_TILE_TAPS = 32, 300
"""In a row of the window, and in the code of all tiles together."""


class Tap(NamedTuple):
    """What one pixel sees at one tap."""

    vector: Operand
    fetch: list[Instruction]
    """Empty if an earlier pixel has fetched it."""
    is_padding: bool
    is_kept: bool
    """Whether the next tap needs it too. Only the last pixel of a tile ever has this."""


class Part(NamedTuple):
    """Code, and the bytes that it reads from RECORD on."""

    code: list[Instruction]
    used: int = 0


@dataclass(frozen=True)
class WindowReducer(ABC):
    """What is done with the vectors under a window. Its code takes `at`, where its constants lie after RECORD."""

    source: np.dtype[np.generic]
    fill: int
    """The code of the padding."""

    @property
    def lane_bits(self) -> int:
        return 16

    @property
    def constants(self) -> Mapping[Reg, int]:
        """Among CONSTANTS."""
        return {}

    @abstractmethod
    def start(self, pixels: int) -> Part: ...

    @abstractmethod
    def take(self, taps: Sequence[Sequence[Tap]], at: int) -> Part:
        """For some whole rows of the window. Temporaries get four registers."""

    @abstractmethod
    def finish(self, places: Sequence[Mem], at: int) -> Part:
        """Stores each pixel."""


@dataclass(frozen=True)
class Sweep:
    """All that the code depends on, which leaves out the heights."""

    reducer: WindowReducer
    window: Window
    width: int
    outputs: int
    channels: int
    out_step: int
    """The bytes of an output pixel."""
    tile: int
    unrolled: int
    """The most taps in a loop's body."""

    @classmethod
    def variants(cls, image: Image, reducer: WindowReducer) -> Iterator[tuple[Image, "Sweep"]]:
        """A signal may also be taken as one column, whose padding then needs no code."""
        views, window = [image], image.window
        if image.is_flat(0):
            views.append(image.transposed())
        for view in views:
            window = replace(view.window, padding=(0, view.window.padding[1]))
            sizes = view.source[1], view.result[1], view.pixel_bytes // reducer.source.itemsize, view.out_bytes
            found = (cls(reducer, window, *sizes, tile, taps) for tile, taps in ((2, 25), (2, 9), (1, 6)))
            for sweep in {(each.tiles, each.segments): each for each in found}.values():
                taps = window.size[1] * sum(rows for rows, _ in sweep.segments)
                if window.size[1] <= _MOST_TAPS and taps * len(sweep.tiles) <= _MOST_TILE_TAPS:
                    yield view, sweep

    @property
    def lanes(self) -> int:
        return 128 // self.reducer.lane_bits

    @property
    def groups(self) -> list[int]:
        """The first channel of each vector. If they do not come out even, the second overlaps the first."""
        return [0, *range(self.channels % self.lanes or self.lanes, self.channels - self.lanes + 1, self.lanes)]

    @cached_property
    def segments(self) -> tuple[tuple[int, int], ...]:
        """The window's rows as loops: the rows in the body, and the trips."""
        rows, columns = self.window.size
        body = max(min(self.unrolled, 12) // columns, 1)
        if rows * columns <= self.unrolled or rows < 2 * body:
            return ((rows, 1),)
        return ((body, rows // body), *([(rows % body, 1)] if rows % body else []))

    @cached_property
    def tiles(self) -> tuple[tuple[tuple[tuple[bool, ...], ...], int], ...]:
        """Along a row: which taps of each pixel of a tile are inside the image, and how many tiles are like that."""
        positions = self.window.positions(1, self.outputs)
        inside = list(map(tuple, ((positions >= 0) & (positions < self.width)).tolist()))
        tiles = (tuple(inside[first : first + self.tile]) for first in range(0, self.outputs, self.tile))
        return tuple((tile, len(list(same))) for tile, same in groupby(tiles))


@dataclass(frozen=True, eq=False)
class SweepKernel(IndirectionKernel[PoolType]):
    """Each part of its table has a record for each of the sweep's groups."""

    sweep: Sweep

    fill_bytes = VECTOR_BYTES

    @property
    def microkernel(self) -> Routine:
        return _sweep(self.sweep)

    @property
    def mr(self) -> int:
        return self.sweep.tile

    def fill(self, size: int) -> Routine:
        return filling(self.sweep.reducer.fill, self.op.inputs[0].encoding.bits, size)


@lru_cache(maxsize=256)
def _sweep(sweep: Sweep) -> Routine:
    return _Sweep(sweep).finish("windows", INDIRECT)


class _Sweep(Helium):
    def __init__(self, sweep: Sweep) -> None:
        super().__init__()
        self._sweep, self._reducer, window = sweep, sweep.reducer, sweep.window
        self._load = load_of(sweep.reducer.source, sweep.reducer.lane_bits)
        self._pixel_bytes = sweep.channels * sweep.reducer.source.itemsize
        self._has_row_loop = any(trips > 1 for _, trips in sweep.segments)
        span = ((sweep.tile - 1) * window.stride[1] + window.span(1) - 1) * self._pixel_bytes
        self._origin = min(span, reach_of(self._load)) // 4 * 4
        # Up to three rows keep their pointers in registers. More are looked up, and share one offset.
        self._is_held = window.size[0] <= len(_HELD) and not self._has_row_loop
        self._moving = _HELD[: window.size[0]] if self._is_held else (_OFFSET,)
        self._table, rows = self.local(RECORD), self.local(R[3])
        for register, value in sweep.reducer.constants.items():
            self.set(register, value)
        if sweep.channels < sweep.lanes:
            self.choose_lanes(sweep.channels, sweep.reducer.lane_bits, _CURSOR)
        with self.count_down(rows, _CURSOR):
            self._start_row(self._origin - window.padding[1] * self._pixel_bytes)
            for tile, count in sweep.tiles:
                self._tiles(tile, count)
            self.add(_LINES, 4 * window.stride[0])

    def _start_row(self, offset: int) -> None:
        if not self._is_held:
            self.set(_OFFSET, offset)
            return
        step = 4 * self._sweep.window.dilation[0]
        loads = [op("ldr", pointer, Mem(_LINES, row * step)) for row, pointer in enumerate(self._moving)]
        self.block(loads, moves={_LINES: 0, **dict.fromkeys(self._moving, offset)})

    def _moves(self, x_bytes: int, y_bytes: int) -> dict[Reg, int]:
        return {**dict.fromkeys(self._moving, x_bytes), _Y: y_bytes}

    def _tiles(self, tile: Sequence[Sequence[bool]], count: int) -> None:
        """The innermost loop, whichever that is, gets the free branch."""
        sweep, groups = self._sweep, self._sweep.groups
        steps = len(tile) * sweep.window.stride[1] * self._pixel_bytes, len(tile) * sweep.out_step
        if len(groups) == 1:
            with self.repeat(count, _COUNTER) if self._has_row_loop else self.tight_loop(count):
                self._group(tile, steps, rewinds=True)
            return
        sizes = self._reducer.source.itemsize, sweep.out_step // sweep.channels
        with self.repeat(count, self.local() if self._has_row_loop else _COUNTER, _CURSOR):
            self.emit("ldr", RECORD, self._table)
            if sweep.channels % sweep.lanes:
                self.set(_STEP, groups[1])
            with self.repeat(len(groups), _COUNTER) if self._has_row_loop else self.tight_loop(len(groups)):
                self._group(tile, None if sweep.channels % sweep.lanes else [sweep.lanes * size for size in sizes])
            rest = (step - sweep.channels * size for step, size in zip(steps, sizes, strict=True))
            for pointer, amount in self._moves(*rest).items():
                self.add(pointer, amount)

    def _group(self, tile: Sequence[Sequence[bool]], steps: Sequence[int] | None, rewinds: bool = False) -> None:
        """One vector of channels. Without `steps`, the pointers move on by _STEP channels."""
        sweep, reducer = self._sweep, self._reducer
        (code, at), done, lines = reducer.start(len(tile)), 0, _LINES
        for rows, trips in sweep.segments:
            if trips == 1:
                part = reducer.take(self._taps(tile, rows, lines), at)
                code, at = code + part.code, at + part.used
                continue
            self._straight([*code, op("mov", _CURSOR, _LINES)], {RECORD: at})
            lines, part = _CURSOR, reducer.take(self._taps(tile, rows, _CURSOR), 0)
            with self.tight_loop(trips):
                self._straight(part.code, {RECORD: part.used, _CURSOR: 4 * rows * sweep.window.dilation[0]})
            code, at, done = [], 0, at + trips * part.used
        part = reducer.finish([Mem(_Y, pixel * sweep.out_step) for pixel in range(len(tile))], at)
        moves = {RECORD: -done if rewinds else at + part.used, _LINES: 0}
        self._straight(code + part.code, moves | self._moves(*steps or (0, 0)))
        if not steps:
            self._step_unevenly()

    def _step_unevenly(self) -> None:
        sweep = self._sweep
        for pointer in self._moving:
            self.emit("add", pointer, pointer, _STEP, Shift("lsl", self._reducer.source.itemsize - 1))
        if (size := sweep.out_step // sweep.channels).bit_count() == 1:
            self.emit("add", _Y, _Y, _STEP, Shift("lsl", size.bit_length() - 1))
        else:
            self.extend([*constant(_CURSOR, size), op("mla", _Y, _STEP, _CURSOR, _Y)])
        self.set(_STEP, sweep.lanes)

    def _straight(self, code: list[Instruction], moves: Mapping[Reg, int]) -> None:
        def masked(line: Instruction) -> Instruction:
            is_partial = line.name.startswith("vst") or any(row in line.registers for row in _HELD)
            return predicated(line) if is_partial and line.name[0] == "v" else line

        self.block(map(masked, code) if self._sweep.channels < self._sweep.lanes else code, Q[4:], moves)

    def _taps(self, tile: Sequence[Sequence[bool]], rows: int, lines: Reg) -> list[list[Tap]]:
        window, taps = self._sweep.window, []
        slides = len(tile) == 2 and window.stride[1] == window.dilation[1]
        for row in range(rows):
            pointer = _HELD[row if self._is_held else row % 2]
            opening = [op("ldr", pointer, Mem(lines, 4 * row * window.dilation[0])), op("add", pointer, _OFFSET)]
            opening = [] if self._is_held else opening
            for column in range(window.size[1]):
                seen = []
                for pixel, inside in enumerate(tile):
                    position = pixel * window.stride[1] + column * window.dilation[1]
                    vector, fetch = temporary((row, position, 0 if slides else pixel)), list[Instruction]()
                    if not (slides and column and not pixel):
                        load = op(self._load, vector, Mem(pointer, position * self._pixel_bytes - self._origin))
                        padding = splat(vector, self._reducer.fill, self._reducer.lane_bits)
                        fetch, opening = ([*opening, load], []) if inside[column] else (padding, opening)
                    is_kept = slides and bool(pixel) and column + 1 < window.size[1]
                    seen.append(Tap(vector, fetch, not inside[column], is_kept))
                taps.append(seen)
        return taps


def scattered(store: str, vector: Operand, place: Mem, offsets: Operand) -> list[Instruction]:
    """A store of each lane at its own offset from a place."""
    assert isinstance(place.offset, int)
    return [*added(_CURSOR, place.base, place.offset), op(store, vector, Mem(_CURSOR), offsets)]


def paired_store(totals: Sequence[Operand], place: Mem) -> list[Instruction]:
    """A store of eight words, from the even lanes and the odd ones."""
    assert isinstance(place.offset, int)
    return [*added(_CURSOR, place.base, place.offset), *(op(f"vst2{n}.32", *totals, Mem(_CURSOR)) for n in (0, 1))]
