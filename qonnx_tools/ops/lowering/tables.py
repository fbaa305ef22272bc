"""Choosing the table for a function of one value. The choice is the same for every target.

An 8-bit input is looked up. For a 16-bit one the function is interpolated, and the table is checked at every code: the
result is within one step of the exact one if it has 8 bits, and within two if it has 16.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from qonnx_tools.fixedpoint import Array, Encoding, Integers, divide_up
from qonnx_tools.ops.lowering.requantize import TOLERANCE
from qonnx_tools.program import Op, Tensor
from qonnx_tools.program.ops import Interpolate, Lookup
from qonnx_tools.program.ops.elementwise import between_knots

_KNOT_BITS = 16
_WIDEST_SPACING = 11
"""Even segments are no longer than 2**this codes. Longer ones would save a few bytes at most."""
_BLOCK_SPACINGS = range(9, 2, -1)
"""Blocks of 512 codes down to 8. Long ones suit smooth functions, and short ones those with many jumps."""
_EVEN_ALLOWANCE = 513
"""The entries that even segments may take beyond an indexed table, as they are nearly twice as fast.

The gates of recurrent cells need this many.
"""
_FITTING_SWEEPS = 3
"""Each moves every knot once. The first removes most of the bias."""


def table_op(name: str, x: Tensor, output: Tensor, values: Array) -> Op:
    """The function that gives `values` for the codes of `x`, from `low` to `high`."""
    encoding = output.encoding
    if x.encoding.bits == 8:
        return Lookup(name, (x,), output, encoding.centre(encoding.quantize(values)))
    op = _interpolation(x.encoding, encoding, values.astype(np.float32).tobytes())
    return replace(op, name=name, inputs=(x,), output=output)


@lru_cache(maxsize=128)
def _interpolation(given: Encoding, result: Encoding, values: bytes) -> Interpolate:
    """On one element. It is cached, since choosing widths lowers a model many times."""
    curve = _Curve.of(np.frombuffer(values, np.float32), result)
    spacing, knots = _even_knots(curve)
    best = Interpolate("", (Tensor.new("", (), given),), Tensor.new("", (), result), knots, spacing, curve.fraction)
    to_beat = len(knots) - _EVEN_ALLOWANCE
    for spacing in _BLOCK_SPACINGS:
        if curve.blocks(spacing) >= to_beat:
            break
        index, knots = _indexed_knots(curve, spacing)
        if len(index) + len(knots) < to_beat:
            best = replace(best, knots=knots, spacing=spacing, index=index)
            to_beat = len(index) + len(knots)
    return replace(best, knots=_fitted_knots(best, curve))


@dataclass(frozen=True, eq=False)
class _Curve:
    """A function in the unit of the knots, by place: the input's code less the lowest.

    Both arrays go on past the last code, so that the last segment has an end. Any error is tolerated there.
    """

    codes: int
    levels: Array
    tolerances: Array
    fraction: int
    worst_error: int
    """No tolerance is above this."""

    @classmethod
    def of(cls, values: Array, output: Encoding) -> Self:
        low, high = output.span
        fraction = _KNOT_BITS - (high - low).bit_length()
        with np.errstate(over="ignore"):
            in_steps = np.nan_to_num(values / np.float32(output.scale))
        steps = np.clip(in_steps.astype(np.float64), low, high) - low

        # Rounding the input has already moved the result by up to half a code's rise, so an error of that size adds
        # little. The smaller rise of the two sides counts, which gives the foot of a jump no such slack.
        rises = np.abs(np.diff(steps, prepend=steps[0], append=steps[-1]))
        input_rounding = np.minimum(rises[:-1], rises[1:]) / 2
        knot_rounding = 0.5 / 2**fraction
        most = 1 if output.bits == 8 else 2
        tolerances = np.minimum(TOLERANCE + knot_rounding + input_rounding, most)

        beyond = np.arange(1, (1 << _WIDEST_SPACING) + 1)
        last_rise = steps[-1] - steps[-2] if len(steps) > 1 else 0
        levels = np.append(steps, steps[-1] + last_rise * beyond) * 2**fraction
        tolerances = np.append(tolerances, np.full(len(beyond), np.inf)) * 2**fraction
        return cls(len(steps), levels, tolerances, fraction, most << fraction)

    def blocks(self, spacing: int) -> int:
        """How many runs of 2**spacing codes cover the input."""
        return divide_up(self.codes, 1 << spacing)

    def knots_at(self, places: Array) -> Integers:
        """A place may lie between two codes."""
        return _as_knots(np.interp(places, self._places, self.levels))

    @cached_property
    def _places(self) -> Array:
        return np.arange(len(self.levels), dtype=np.float64)

    def is_met(self, places: Integers, lines: Integers, spacing: int) -> Array:
        """For each place, whether what `between_knots` gave for it is near enough."""
        return np.asarray(np.abs(lines / 2**spacing - self.levels[places]) < self.tolerances[places])


def _even_knots(curve: _Curve) -> tuple[int, Integers]:
    """The widest spacing that is accurate, and its knots. A knot at every code always is."""
    places = np.arange(curve.codes)
    spread = places[::61]  # These few rule out most spacings. A prime step avoids the knots.
    for spacing in range(_WIDEST_SPACING, -1, -1):
        knots = curve.knots_at(np.arange(curve.blocks(spacing) + 1) << spacing)
        if all(curve.is_met(some, between_knots(knots, some, spacing), spacing).all() for some in (spread, places)):
            break
    return spacing, knots


def _indexed_knots(curve: _Curve, spacing: int) -> tuple[Integers, Integers]:
    """The index and the knots, with about as few segments in each block of 2**spacing codes as it needs."""
    length = 1 << spacing
    starts = np.arange(curve.blocks(spacing)) << spacing
    counts = np.full(len(starts), length)  # A segment for each code, unless fewer will do.
    pending = np.arange(len(starts))
    count = 0
    while len(pending) and count < length:
        suffices = _segments_suffice(curve, starts[pending], spacing, count)
        counts[pending[suffices]] = count
        pending = pending[~suffices]
        count += 1 + count // 4
    index = np.append(0, np.cumsum(counts))
    owners = np.repeat(np.arange(len(starts)), counts)
    places = starts[owners] + (np.arange(index[-1]) - index[owners]) * length / counts[owners]
    # The end comes twice, since a last block with no segments reads the knot after its own.
    end = starts[-1] + length
    return index, curve.knots_at(np.append(places, [end, end]))


def _segments_suffice(curve: _Curve, starts: Integers, spacing: int, count: int) -> Array:
    """For each block, whether so many even segments follow the curve. With none, it has one level throughout."""
    within = np.arange(1 << spacing)
    segments = max(count, 1)
    knots = curve.knots_at(starts[:, None] + np.arange(segments + 1) * len(within) / segments)
    lines = between_knots(knots, within * count, spacing)
    suffices = curve.is_met(starts[:, None] + within, lines, spacing).all(axis=1)
    if count == 0:  # Its one knot is also the first of the next block.
        suffices &= knots[:, 0] == knots[:, 1]
    return np.asarray(suffices)


def _fitted_knots(op: Interpolate, curve: _Curve) -> Integers:
    """The knots, moved towards the least squared error.

    Chords all lie on one side of a bend, and a sum or a mean of the results would keep that bias while it averages
    their rounding away. Every other knot moves at once, since those share no segment.
    """
    places = op.places(np.arange(curve.codes))
    segments, within = np.divmod(places, 1 << op.spacing)
    along = within / 2**op.spacing
    knots = op.knots

    def errors(of: Integers) -> Array:
        return np.asarray(between_knots(of, places, op.spacing) / 2**op.spacing - curve.levels[: curve.codes])

    for parity in (0, 1) * _FITTING_SWEEPS:
        moves_left = segments % 2 == parity
        owners = np.where(moves_left, segments, segments + 1)
        weights = np.where(moves_left, 1 - along, along)
        pull = np.bincount(owners, weights * errors(knots), len(knots))
        stiffness = np.bincount(owners, weights**2, len(knots))
        moved = _as_knots(knots - pull / np.maximum(stiffness, 1))
        too_far = owners[np.abs(errors(moved)) >= curve.worst_error]
        moved[too_far] = knots[too_far]
        knots = moved
    return knots


def _as_knots(levels: Array) -> Integers:
    return np.asarray(np.rint(levels).clip(0, 2**_KNOT_BITS - 1), np.int64)
