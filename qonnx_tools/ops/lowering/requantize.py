"""Choosing the integer arithmetic that brings values to an encoding. The choice is the same for every target."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.fixedpoint import SHORT_SHIFT, Array, Encoding, Multipliers, signed_bits
from qonnx_tools.program import Op, Tensor
from qonnx_tools.program.ops import Affine, Interpolate, Lookup

TOLERANCE = 0.125
"""The worst error, in output steps, that a cheaper form may add to the rounding."""

_USUAL_SEGMENTS = 512
"""About how many straight pieces the table of a wide input has."""

_MOST_DOUBLINGS = 4
"""How often the distance between a table's knots may be doubled, or halved, from the usual one."""

_KNOT_BITS = 16
_LARGEST_GAIN = 2.0**30


def compress(array: ArrayLike) -> Array:
    """The smallest array of the same rank that broadcasts to this one."""
    result = np.asarray(array)
    for axis in range(result.ndim):
        if result.shape[axis] and (result == result.take([0], axis)).all():
            result = result.take([0], axis)
    return result


def choose_multipliers(factors: ArrayLike, bound: int, unsaturated: ArrayLike) -> Multipliers:
    """Positive factors for accumulators within ±bound: the short form if it is precise enough, else a general one.

    `unsaturated` is the largest accumulator that still matters to the output, for each factor.
    """
    exact = np.asarray(factors, np.float64)
    if exact.max() < 0.5 and signed_bits(bound) <= 32:
        short = Multipliers.at_shift(exact, SHORT_SHIFT)
        if short.is_short and (np.abs(short.factors - exact) * unsaturated <= TOLERANCE).all():
            return short
    return Multipliers.fitting(exact, min(31, 62 - signed_bits(bound)))


def multipliers_into(output: Encoding, factors: ArrayLike, bound: int) -> Multipliers:
    """For an accumulator with no bias, whose unit has the real value `factors`."""
    steps = np.asarray(factors, np.float64) / output.scale
    return choose_multipliers(steps, bound, np.minimum(bound, output.reach / steps))


def affine_op(name: str, x: Tensor, output: Tensor, gain: ArrayLike, offset: ArrayLike, slope: ArrayLike = 1) -> Op:
    """`gain * x + offset` on real values, with the gain times `slope` below zero. It uses 32 bits where it can."""
    steps = np.asarray(gain, np.float64) * x.encoding.scale / output.encoding.scale
    gains = np.clip(np.broadcast_arrays(steps, steps * np.asarray(slope)), -_LARGEST_GAIN, _LARGEST_GAIN)
    swing = float(np.abs(gains).max()) * x.encoding.reach
    saturating = swing + output.encoding.reach + 1  # A larger offset changes nothing.
    offsets = np.clip(np.asarray(offset, np.float64) / output.encoding.scale, -saturating, saturating)
    integer_bits = math.log2(swing + float(np.abs(offsets).max()) + 2)
    shift = math.floor(30 - integer_bits)
    worst_error = x.encoding.reach * 2.0 ** -(shift + 1)  # From rounding a gain at that shift.
    if worst_error > TOLERANCE / 4:
        shift = min(Multipliers.fitting(gains).shift, math.floor(61 - integer_bits))
    positive, negative, added = (compress(Multipliers.at_shift(array, shift).values) for array in (*gains, offsets))
    return Affine(name, (x,), output, positive, negative, added, shift)


def table_ops(name: str, x: Tensor, output: Tensor, values: Array) -> list[Op]:
    """Like `table_op`. If the function is flat over most of a wide input, the knots are spent on the rest alone."""
    codes = output.encoding.centre(output.encoding.quantize(values))
    # The last code of the flat start, and the first of the flat end.
    first = max(int(np.argmax(codes != codes[0])) - 1, 0)
    last = min(len(codes) - int(np.argmax(codes[::-1] != codes[-1])), len(codes) - 1)
    if x.encoding.bits == 8 or last - first > len(codes) // 4:
        return [table_op(name, x, output, values)]
    inner = Tensor.new(name, x.shape, replace(x.encoding, low=x.encoding.low + first, high=x.encoding.low + last))
    clamp = affine_op(name, x, inner, gain=1, offset=0)
    return [clamp, table_op(name, inner, output, values[first : last + 1])]


def table_op(name: str, x: Tensor, output: Tensor, values: Array) -> Op:
    """The function that gives `values` for the codes of `x`, from `low` to `high`."""
    encoding = output.encoding
    exact = encoding.centre(encoding.quantize(values))
    if x.encoding.bits == 8:
        return Lookup(name, (x,), output, exact)
    low, high = encoding.span
    fraction = _KNOT_BITS - (high - low).bit_length()
    with np.errstate(over="ignore"):
        in_steps = np.nan_to_num(values.astype(np.float64) / encoding.scale)
    levels = (np.clip(in_steps, low, high) - low) * 2**fraction
    codes = np.arange(x.encoding.span[0], x.encoding.span[1] + 1)

    def with_spacing(spacing: int) -> Interpolate:
        return Interpolate(name, (x,), output, _knots(levels, spacing), spacing, fraction)

    @cache
    def error(spacing: int) -> int:
        return int(np.abs(with_spacing(spacing).evaluate(codes) - exact).max())

    usual = ((len(levels) - 1) // _USUAL_SEGMENTS).bit_length()
    coarsest = usual + _MOST_DOUBLINGS
    finest = max(usual - _MOST_DOUBLINGS, 0)
    tolerated = max((high - low) // _USUAL_SEGMENTS, 1)
    spacing = usual
    while spacing < coarsest and error(spacing + 1) <= 1:
        spacing += 1
    # A sharp bend in a wide range needs more knots. A jump gains nothing from them, and is left as it is.
    while spacing > finest and error(spacing) > tolerated and error(finest) <= error(spacing) / 2:
        spacing -= 1
    return with_spacing(spacing)


def _knots(levels: Array, spacing: int) -> Array:
    """Every 2**spacing-th level, and one more that carries the last segment through the last level."""
    knots = levels[:: 1 << spacing]
    rest = (len(levels) - 1) % (1 << spacing)
    beyond = knots[-1] + (levels[-1] - knots[-1]) * (1 << spacing) / max(rest, 1)
    return np.asarray(np.rint(np.clip(np.append(knots, beyond), 0, 2**_KNOT_BITS - 1)), np.int64)
