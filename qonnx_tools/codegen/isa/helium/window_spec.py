"""How `window_loops` cuts a layer into tiles and loops, and the variants of that which compete."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self, TypeAlias

from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.isa.helium.assembler import lanes_of
from qonnx_tools.codegen.isa.helium.window_reducer import WindowReducer
from qonnx_tools.program import Window

_MR_AND_UNROLL = (2, 25), (2, 9), (1, 6)
"""From the longest code to the shortest."""
_MOST_LOOPED_TAPS = 12
"""In the body of a loop over the window's rows, unless one row has more."""
_MOST_COLUMNS = 32
"""Of a window, since each of its rows is straight code."""
_MOST_TAPS_IN_CODE = 300
"""Of all the tiles together that have code of their own."""

Tile: TypeAlias = tuple[tuple[bool, ...], ...]
"""For each pixel, whether each column of its window is inside the image."""


class TileLoop(NamedTuple):
    """Over adjacent tiles whose windows meet the padding alike."""

    tile: Tile
    trips: int


class RowLoop(NamedTuple):
    """Over the rows of a window, so many at a time. With one trip, it is straight code."""

    rows: int
    trips: int


@dataclass(frozen=True, kw_only=True)
class WindowSpec:
    """All that a routine's code depends on. That leaves out the heights, so the row tiles of a layer share it."""

    reducer: WindowReducer
    window: Window
    input_width: int
    output_width: int
    channels: int
    """Of the input."""
    out_bytes: int
    """Of an output pixel."""
    mr: int
    unroll: int
    """A window with no more taps than this is straight code."""

    @classmethod
    def variants(cls, image: Image, reducer: WindowReducer) -> Iterator[tuple[Image, Self]]:
        """Each with its view of the image. A signal may also be taken as one column, whose padding needs no code."""
        views = [image, image.transposed()] if image.is_flat(0) else [image]
        for view in views:
            specs = (
                cls(
                    reducer=reducer,
                    window=replace(view.window, padding=(0, view.window.padding[1])),
                    input_width=view.source[1],
                    output_width=view.result[1],
                    channels=view.pixel_bytes // reducer.dtype.itemsize,
                    out_bytes=view.out_bytes,
                    mr=mr,
                    unroll=unroll,
                )
                for mr, unroll in _MR_AND_UNROLL
            )
            distinct = {(spec.tile_loops, spec.row_loops): spec for spec in specs}
            for spec in distinct.values():
                if spec.is_short_enough:
                    yield view, spec

    @property
    def is_short_enough(self) -> bool:
        columns = self.window.size[1]
        taps_in_tile = columns * sum(loop.rows for loop in self.row_loops)
        return columns <= _MOST_COLUMNS and taps_in_tile * len(self.tile_loops) <= _MOST_TAPS_IN_CODE

    @property
    def lanes(self) -> int:
        return lanes_of(self.reducer.lane_bits)

    @property
    def channel_tiles(self) -> list[int]:
        """The first channel of each vector. If they do not come out even, the second overlaps the first."""
        second = self.channels % self.lanes or self.lanes
        return [0, *range(second, self.channels - self.lanes + 1, self.lanes)]

    @cached_property
    def row_loops(self) -> tuple[RowLoop, ...]:
        rows, columns = self.window.size
        body = max(min(self.unroll, _MOST_LOOPED_TAPS) // columns, 1)
        trips, rest = divmod(rows, body)
        if rows * columns <= self.unroll or trips < 2:
            return (RowLoop(rows, trips=1),)
        if rest:
            return RowLoop(body, trips), RowLoop(rest, trips=1)
        return (RowLoop(body, trips),)

    @cached_property
    def tile_loops(self) -> tuple[TileLoop, ...]:
        """Along a row of the output."""
        positions = self.window.positions(1, self.output_width)
        is_inside = (positions >= 0) & (positions < self.input_width)
        pixels = [tuple(columns) for columns in is_inside.tolist()]
        tiles = (tuple(pixels[first : first + self.mr]) for first in range(0, self.output_width, self.mr))
        return tuple(TileLoop(tile, len(list(same))) for tile, same in groupby(tiles))
