"""Functions of one value: tables, and scaling and shifting."""

from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers, round_shift
from qonnx_tools.program.access import Elementwise
from qonnx_tools.program.interval import Interval
from qonnx_tools.program.lattice import HIGH_WORD_UNIT, CodedTable, Lattice
from qonnx_tools.program.op import Op, bounds_at_corners


@dataclass(frozen=True, eq=False)
class Lookup(Op):
    """Any function of one 8-bit value."""

    table: Integers
    """The result for each input code from `low` to `high`."""

    access = Elementwise(shared=("table",))

    def evaluate(self, *inputs: Integers) -> Integers:
        return self.table[inputs[0] - self.inputs[0].encoding.span[0]]

    def bounds(self, *inputs: Interval) -> Interval:
        low, high = inputs[0]
        arguments = np.arange(len(self.table))[:, None] + self.inputs[0].encoding.span[0]
        can_occur = (low <= arguments) & (arguments <= high)
        return Interval.spanning(np.where(can_occur, self.table[:, None], self.evaluate(low)))


def between_knots(knots: Integers, places: Integers, spacing: int) -> Integers:
    """Straight lines through a knot at every 2**spacing-th place, with `spacing` more fractional bits than they."""
    segment = places >> spacing
    left = knots.take(segment, axis=-1)
    right = knots.take(segment + 1, axis=-1)
    return np.asarray((left << spacing) + (right - left) * (places - (segment << spacing)))


@dataclass(frozen=True, eq=False)
class Interpolate(Op):
    """Any function of one 16-bit value, as straight lines between knots.

    The input's codes, from `low` on, are cut into blocks of 2**spacing. With no index, each block is one segment. With
    one, each has its own number of even segments, from none where the function is flat to one a code where it jumps.
    Interpolating the index then gives a code's place among the knots, so the same arithmetic is done twice.
    """

    knots: Integers
    """Unsigned 16-bit results above the output's lowest code."""
    spacing: int
    fraction: int
    """The fractional bits of a knot."""
    index: Integers | None = None
    """The number of the knot at the start of each block, and at the end of the last."""

    access = Elementwise(shared=("knots", "index"))

    @property
    def stages(self) -> int:
        """How often a value is interpolated in `table`."""
        return 1 if self.index is None else 2

    @property
    def table(self) -> Array:
        """As kernels hold it: any index and then the knots, which the index counts from the start of the whole."""
        if self.index is None:
            return self.knots.astype(np.uint16)
        return np.append(self.index + len(self.index), self.knots).astype(np.uint16)

    def places(self, above_low: Integers) -> Integers:
        """Where codes, less the lowest, lie among the knots. There are 2**spacing places to a segment."""
        return above_low if self.index is None else between_knots(self.index, above_low, self.spacing)

    def evaluate(self, *inputs: Integers) -> Integers:
        places = self.places(inputs[0] - self.inputs[0].encoding.span[0])
        level = between_knots(self.knots, places, self.spacing)
        return self.output.encoding.span[0] + round_shift(level, self.spacing + self.fraction)


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """`gain * x + offset`, with another gain below zero for PRelu. The arrays broadcast to the input's shape."""

    gains: Integers
    negative_gains: Integers
    offsets: Integers
    shift: int
    gain_lattice: Lattice | None = None
    """That of `negative_gains`. With one, `gains` are either the same or uniform."""
    offset_lattice: Lattice | None = None
    """If either table has a lattice, one that has none is uniform. A PRelu has one only if its gains do."""

    access = Elementwise(per_position=("gains", "negative_gains", "offsets"))

    @property
    def coded_tables(self) -> dict[str, CodedTable]:
        """Those of "gains" and "offsets" that kernels may store as codes. A PRelu's are its gains below zero."""
        tables = {"gains": (self.gain_lattice, self.negative_gains), "offsets": (self.offset_lattice, self.offsets)}
        return {name: lattice.coded(values) for name, (lattice, values) in tables.items() if lattice}

    @property
    def has_high_word_offsets(self) -> bool:
        """Whether its offsets and their lattice are multiples of `HIGH_WORD_UNIT`, and so is the rounding term."""
        unit = self.offset_lattice.unit if self.offset_lattice else 0
        return not (unit % HIGH_WORD_UNIT or (self.offsets % HIGH_WORD_UNIT).any()) and 1 << self.shift > HIGH_WORD_UNIT

    @property
    def bound(self) -> int:
        """The largest magnitude before the shift."""
        gain = max(int(np.abs(self.gains).max()), int(np.abs(self.negative_gains).max()))
        return gain * self.inputs[0].encoding.reach + int(np.abs(self.offsets).max()) + (1 << self.shift)

    @property
    def is_prelu(self) -> bool:
        """Whether negative values have gains of their own."""
        return bool((self.gains != self.negative_gains).any())

    @property
    def is_uniform(self) -> bool:
        """Whether it is the same function at every position."""
        return self.access.is_uniform(self)

    def evaluate(self, *inputs: Integers) -> Integers:
        (x,) = inputs
        return round_shift(x * np.where(x < 0, self.negative_gains, self.gains) + self.offsets, self.shift)

    def bounds(self, *inputs: Interval) -> Interval:
        low, high = inputs[0]
        nearest_zero = np.clip(0, low, high)  # The function is straight on each side of zero.
        return bounds_at_corners(self, np.stack([low, high, nearest_zero]))
