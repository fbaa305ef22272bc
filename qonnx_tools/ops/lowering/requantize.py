"""Choosing the integer arithmetic that brings values to an encoding. The choice is the same for every target."""

import math

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.fixedpoint import COARSE_MULTIPLIER_BITS, SHORT_SHIFT, Array, Encoding, Multipliers, signed_bits
from qonnx_tools.ops.lowering.constant_tables import (
    LARGE_TABLE,
    Rounded,
    compress,
    rounded_to_lattice,
    split_at_repeats,
)
from qonnx_tools.program import Op, Tensor
from qonnx_tools.program.lattice import HIGH_WORD_UNIT
from qonnx_tools.program.ops import Affine

TOLERANCE = 0.125
"""The worst error, in output steps, that a cheaper form may add to the rounding."""

_WIDE_TOLERANCE = 0.9
"""The same for 16-bit tables before a wider result than a byte. Below a whole step, it moves a code by at most one."""

_LARGEST_GAIN = 2.0**30
_LONG_CODED_SHIFT = 28
"""For coded tables whose products pass 32 bits. Without a 64-bit product, a 16-bit input then needs two limbs."""
_FLOAT32_NOISE = 2.0**-22
_LEAST_COARSE_FACTORS = 4
"""Fewer could be that near to coarse ones by chance."""


def table_tolerance(output: Encoding) -> float:
    """The worst error, in output steps, that storing constants as codes may add."""
    return TOLERANCE if output.bits == 8 else _WIDE_TOLERANCE


def choose_multipliers(factors: ArrayLike, bound: int, unsaturated: ArrayLike) -> Multipliers:
    """Positive factors for accumulators within ±bound: the short form if it is precise enough, else a general one.

    `unsaturated` is the largest accumulator that still matters to the output, for each factor.
    """
    exact = np.asarray(factors, np.float64)
    if exact.max() < 0.5 and signed_bits(bound) <= 32:
        short = Multipliers.at_shift(exact, SHORT_SHIFT)
        if short.is_short and (np.abs(short.factors - exact) * unsaturated <= TOLERANCE).all():
            return short
    return Multipliers.fitting(_without_float_noise(exact), min(31, 62 - signed_bits(bound)))


def _without_float_noise(factors: Array) -> Array:
    """If a quantizer chose multipliers of few bits, float32 scales blur them. Exact ones pack into less flash."""
    coarse = Multipliers.fitting(factors, COARSE_MULTIPLIER_BITS).factors
    is_meant = factors.size >= _LEAST_COARSE_FACTORS and np.allclose(coarse, factors, rtol=_FLOAT32_NOISE, atol=0)
    return coarse if is_meant else factors


def multipliers_into(output: Encoding, factors: ArrayLike, bound: int) -> Multipliers:
    """For an accumulator with no bias, whose unit has the real value `factors`."""
    steps = np.asarray(factors, np.float64) / output.scale
    return choose_multipliers(steps, bound, np.minimum(bound, output.reach / steps))


def _less_steep(gains: Array, offsets: Array, x: Encoding, output: Encoding) -> tuple[Array, Array]:
    """Lines that give the same codes, in place of those that cross the whole output in one step, as a mask's do."""
    steepest = min(4.0 * output.reach, _LARGEST_GAIN / 2)
    is_steep = np.abs(gains) > _LARGEST_GAIN / 2
    if not is_steep.any():
        return gains, offsets
    crossing = np.rint(-offsets / np.where(is_steep, gains, 1)).clip(*x.span)
    gentle = np.where(is_steep, np.sign(gains) * steepest, gains)
    return gentle, np.where(is_steep, gains * crossing + offsets - gentle * crossing, offsets)


def affine_op(name: str, x: Tensor, output: Tensor, gain: ArrayLike, offset: ArrayLike, slope: ArrayLike = 1) -> Op:
    """`gain * x + offset` on real values, with the gain times `slope` below zero. It uses 32 bits where it can."""
    steps = np.asarray(gain, np.float64) * x.encoding.scale / output.encoding.scale
    offsets = np.asarray(offset, np.float64) / output.encoding.scale
    if np.all(np.equal(slope, 1)):
        steps, offsets = _less_steep(steps, offsets, x.encoding, output.encoding)
    gains = np.clip(np.broadcast_arrays(steps, steps * np.asarray(slope)), -_LARGEST_GAIN, _LARGEST_GAIN)
    swing = float(np.abs(gains).max()) * x.encoding.reach
    saturating = swing + output.encoding.reach + 1  # A larger offset changes nothing.
    offsets = np.clip(offsets, -saturating, saturating)
    shape, (positive, negative, offsets) = split_at_repeats(x.shape, [*gains, offsets])
    if shape != x.shape:
        x = x.part(0, shape)
        output = output.part(0, shape)
    if coded := _coded_affine(name, x, output, positive, negative, offsets):
        return coded
    integer_bits = math.log2(swing + float(np.abs(offsets).max()) + 2)
    shift = math.floor(30 - integer_bits)
    worst_error = x.encoding.reach * 2.0 ** -(shift + 1)  # From rounding a gain at that shift.
    if worst_error > TOLERANCE / 4:
        shift = min(Multipliers.fitting(gains).shift, math.floor(61 - integer_bits))
    tables = (compress(Multipliers.at_shift(array, shift).values) for array in (positive, negative, offsets))
    above_zero, below_zero, added = tables
    return Affine(name, (x,), output, above_zero, below_zero, added, shift)


def _coded_affine(name: str, x: Tensor, y: Tensor, positive: Array, negative: Array, offsets: Array) -> Affine | None:
    """With large tables as codes of 8 or 16 bits, if that is precise enough. The arrays count the output's steps."""
    is_prelu = bool((positive != negative).any())
    if max(negative.size, offsets.size) < LARGE_TABLE or (is_prelu and (positive.size > 1 or negative.size == 1)):
        return None
    steepest = float(max(np.abs(positive).max(), np.abs(negative).max()))
    # Kernels may add the output's zero point, and count from its lowest code, before they shift.
    integer_bits = math.log2(steepest * x.encoding.reach + np.abs(offsets).max() + 2 * y.encoding.reach + 2)
    long_shift = min(Multipliers.fitting(steepest, 30).shift, math.floor(61 - integer_bits))
    if x.encoding.bits <= 16:
        long_shift = min(long_shift, _LONG_CODED_SHIFT)
    forms = [(math.floor(30 - integer_bits), 1), (long_shift, HIGH_WORD_UNIT)]
    # A gain's error counts only as far as the output does not saturate.
    unsaturated = (y.encoding.reach + np.abs(offsets) + 1) / np.maximum(np.abs(negative), 1 / _LARGEST_GAIN)
    gain_weights = np.minimum(x.encoding.reach, unsaturated)

    found = []
    for shift, granule in forms:
        if shift <= 0 or x.encoding.reach * 2.0 ** -(shift + 1) > TOLERANCE / 4:
            continue
        gains, gain_errors = _narrowest(negative, gain_weights, shift)
        added, offset_errors = _narrowest(offsets, np.ones(()), shift, granule)
        if (gain_errors + offset_errors).max() <= table_tolerance(y.encoding):
            above_zero = Multipliers.at_shift(positive, shift).values if is_prelu else gains.values
            op = Affine(name, (x,), y, above_zero, gains.values, added.values, shift, gains.lattice, added.lattice)
            found.append((gains.bits + added.bits, op))
    return min(found, key=lambda each: each[0])[1] if found else None


def _narrowest(table: Array, weights: Array, shift: int, granule: int = 1) -> tuple[Rounded, Array]:
    """In bytes where their errors are slight, and else in halfwords. An error times its weight is in output steps."""
    for bits in (8, 16):
        rounded = rounded_to_lattice(np.ldexp(table, shift), bits, granule)
        errors = np.abs(np.ldexp(rounded.values, -shift) - table) * weights
        if errors.max() <= TOLERANCE * 3 / 4:  # That leaves room for the other table's.
            break
    return rounded, errors
