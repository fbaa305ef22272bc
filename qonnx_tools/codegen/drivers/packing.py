"""An op's constants as microkernels store them. They multiply codes, so the inputs' zero points join the constants."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qonnx_tools.fixedpoint import Array, Integers, sum_range
from qonnx_tools.program import Op
from qonnx_tools.program.ops import Add, Affine, Conv, Lookup, Maximum

Words = NDArray[np.uint32]


def has_short_codes(op: Op) -> bool:
    """Whether those of all its tensors have at most 16 bits."""
    return all(tensor.encoding.bits <= 16 for tensor in op.operands)


def filters(op: Conv, order: ArrayLike | None = None) -> Integers:
    """(output channels, taps). `order` picks from each flat filter; where it is negative, the weight is zero."""
    flat = op.weights.reshape(len(op.weights), -1)
    if order is None:
        return flat
    taps = np.asarray(order)
    return np.where(taps < 0, 0, flat[:, taps])


def folded_bias(op: Conv, origin: ArrayLike = 0) -> Integers:
    """The bias for a kernel that multiplies `code - origin`, padding included. Sums may wrap on the way."""
    moved = np.asarray(origin) - op.inputs[0].encoding.zero_point
    return np.asarray(op.bias + op.weights.sum((1, 2, 3)) * moved)


def folded_zero_points(op: Add | Maximum) -> list[int]:
    """For each input: what to add to `code * multiplier`, so that it is the product of the centred value."""
    multipliers = op.multipliers.values.ravel().tolist()
    return [-x.encoding.zero_point * multiplier for x, multiplier in zip(op.inputs, multipliers, strict=True)]


def table_by_byte(op: Lookup | Affine, length: int = 256) -> Array:
    """The output's code for each byte of an 8-bit input, taken as unsigned. So negative codes come last."""
    x = op.inputs[0].encoding
    codes = np.arange(length).astype(x.dtype).clip(x.low, x.high)
    return op.output.encoding.saturate(op.evaluate(x.centre(codes)).ravel())


def code_records(op: Affine) -> Array:
    """Its coded tables in one shape and one type, side by side along a new last axis."""
    return np.stack(np.broadcast_arrays(*(table.codes for table in op.coded_tables.values())), axis=-1)


def result_bounds(op: Conv) -> Integers:
    """For each output channel, the largest magnitude of the finished accumulator.

    It counts the fill even where the op has no padding, so that all row tiles of a layer get the same code.
    """
    low, high = op.inputs[0].encoding.span
    least, greatest = sum_range(op.weights, min(low, int(op.fill.min())), max(high, int(op.fill.max())))
    return np.asarray(np.maximum(np.abs(least + op.bias), np.abs(greatest + op.bias)))


def fill_codes(op: Conv) -> Array | None:
    """The code of the padding for each input channel, or None if the input's type cannot hold one."""
    encoding = op.inputs[0].encoding
    wanted = op.fill + encoding.zero_point
    codes = wanted.astype(encoding.dtype)
    return codes if (codes == wanted).all() else None


def uniform_fill_code(op: Conv) -> int | None:
    """Likewise, if all channels have the same."""
    codes = fill_codes(op)
    return None if codes is None or (codes != codes[0]).any() else int(codes[0])


def packed(fields: Integers, bits: int) -> Integers:
    """Joins the last axis into one number, the first field lowest. Each keeps its low `bits` bits."""
    mask = (1 << bits) - 1
    places = bits * np.arange(fields.shape[-1])
    return np.asarray(((fields & mask) << places).sum(axis=-1))


def unpacked(numbers: ArrayLike, bits: int, count: int, signed: bool = True) -> Integers:
    """Undoes `packed`: a new last axis holds the `count` fields."""
    fields = (np.asarray(numbers, np.int64)[..., None] >> (bits * np.arange(count))) & ((1 << bits) - 1)
    sign = 1 << (bits - 1) if signed else 0
    return np.asarray((fields ^ sign) - sign)


def words(parts: Iterable[ArrayLike]) -> Words:
    """The low 32 bits of every number, end to end."""
    return np.concatenate([np.asarray(part, np.int64).ravel() for part in parts]).astype(np.uint32)
