"""Large tables of element-wise constants, at the width that they need."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qonnx_tools.fixedpoint import Array, Encoding, Integers, divide_up, round_up
from qonnx_tools.program.lattice import Lattice

LARGE_TABLE = 256
"""From so many constants on, narrow codes save more flash than is worth the instruction that widens each."""

_BYTE_STEPS = 255
_HALFWORD_STEPS = 65535
_EXACT = 1e-3
"""In steps: how far float32 rounding may have moved a constant that was quantized to 8 bits."""


class Rounded(NamedTuple):
    values: Integers
    lattice: Lattice | None
    """None if they are all equal."""

    @property
    def bits(self) -> int:
        return self.lattice.bits if self.lattice else 0


def _exact_steps(values: Array) -> int | None:
    """Into how few equal steps the range can be cut, with every value on one. At most as many as a byte counts."""
    distinct = np.unique(values)
    if not 1 < len(distinct) <= _BYTE_STEPS + 1:
        return None
    counts = np.arange(1, _BYTE_STEPS + 1)
    places = counts[:, None] * (distinct - distinct[0]) / np.ptp(distinct)
    errors = np.abs(places - np.rint(places)).max(axis=1)
    exact = counts[errors <= _EXACT]
    return int(exact[0]) if exact.size else None


def rounded_to_lattice(values: Array, bits: int, granule: int = 1) -> Rounded:
    """The nearest integers that codes of 8 or 16 bits can stand for. All are multiples of `granule`."""
    low = float(values.min())
    extent = float(values.max()) - low
    origin = granule * round(low / granule)
    if not extent:
        return Rounded(np.full(values.shape, origin), None)
    steps = _BYTE_STEPS if bits == 8 else _HALFWORD_STEPS
    unit = round_up(divide_up(math.ceil(extent), steps), granule)
    if bits == 8 and (exact := _exact_steps(values)):
        unit = granule * max(round(extent / exact / granule), 1)
        # What rounding the unit adds up to is shared between the two ends.
        origin = granule * round((low + (extent - exact * unit) / 2) / granule)
    codes = np.rint((values - origin) / unit).clip(0, steps).astype(np.int64)
    return Rounded(origin + unit * codes, Lattice(origin, unit, bits))


def byte_encoding(values: Array) -> Encoding | None:
    """The int8 encoding that holds the values, if there is one, as there is for those that a file has in 8 bits."""
    steps = _exact_steps(np.append(values, 0.0)) if np.isfinite(values).all() else None
    return None if steps is None else _spanning(values, steps, np.int8)


def halfword_encoding(values: Array) -> Encoding:
    """The finest in 16 bits, for finite values that are not all zero."""
    return _spanning(values, _HALFWORD_STEPS, np.int16)


def _spanning(values: Array, steps: int, dtype: type[np.signedinteger]) -> Encoding:
    """It takes so many steps over the values and zero."""
    low = min(float(values.min()), 0)
    scale = (max(float(values.max()), 0) - low) / steps
    return Encoding.of(scale, int(np.iinfo(dtype).min) - round(low / scale), dtype)


def exact_byte_encoding(values: Array) -> Encoding | None:
    """Likewise, where dequantizing must give the very same float32, down to the sign of a zero."""
    encoding = byte_encoding(values)
    if encoding is None:
        return None
    nearest = np.float32(encoding.scale)
    for scale in (nearest, np.nextafter(nearest, np.float32(0)), np.nextafter(nearest, np.float32(np.inf))):
        exact = replace(encoding, scale=float(scale))
        if exact.dequantize(exact.quantize(values)).tobytes() == values.astype(np.float32).tobytes():
            return exact
    return None


def compress(array: ArrayLike) -> Array:
    """The smallest array of the same rank that broadcasts to this one."""
    result = np.asarray(array)
    for axis in range(result.ndim):
        if result.shape[axis] and (result == result.take([0], axis)).all():
            result = result.take([0], axis)
    return result


def split_at_repeats(shape: tuple[int, ...], tables: Sequence[Array]) -> tuple[tuple[int, ...], list[Array]]:
    """Cuts axes in two where large tables repeat along them, as a row of anchors does, so that they broadcast instead.

    It gives the new shape, and the tables for that.
    """
    tables = [compress(table) for table in tables]
    while (size := sum(table.size for table in tables)) >= LARGE_TABLE:
        cuts = [
            _split_axis(shape, tables, axis, inner)
            for axis, length in enumerate(shape)
            for inner in range(length // 2, 1, -1)
            if length % inner == 0
        ]
        sizes = [sum(table.size for table in parts) for _, parts in cuts]
        if not cuts or size - min(sizes) < LARGE_TABLE:
            break
        shape, tables = cuts[int(np.argmin(sizes))]
    return shape, tables


def _split_axis(
    shape: tuple[int, ...], tables: Sequence[Array], axis: int, inner: int
) -> tuple[tuple[int, ...], list[Array]]:
    def split(sizes: tuple[int, ...]) -> tuple[int, ...]:
        sizes = (1,) * (len(shape) - len(sizes)) + sizes
        halves = (1, 1) if sizes[axis] == 1 else (sizes[axis] // inner, inner)
        return (*sizes[:axis], *halves, *sizes[axis + 1 :])

    return split(shape), [compress(table.reshape(split(table.shape))) for table in tables]
