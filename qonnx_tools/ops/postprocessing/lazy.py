"""Tensors that are not stored, and the ways into and out of memory."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Self, TypeAlias

import numpy as np

from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.ops.lowering.constant_tables import LARGE_TABLE, compress, exact_byte_encoding
from qonnx_tools.program import Float, Tensor, TensorType
from qonnx_tools.program.expressions import integers, reals
from qonnx_tools.program.expressions.integers import Whole, whole
from qonnx_tools.program.expressions.nodes import Expression, floating, integer, load

Position: TypeAlias = tuple[Expression, ...]
"""An index for each axis."""

_BINARY_PLACES = 8
"""A float constant whose values need no more than so many is stored as integers. Grids of anchors are."""


class Lazy:
    """A tensor as a function from a position to its element. The data may set its sizes."""

    def __init__(self, sizes: Sequence[Whole], is_float: bool, element: Callable[[Position], Expression]) -> None:
        self.sizes = tuple(map(whole, sizes))
        self.is_float = is_float
        self._element = cache(element)

    @property
    def capacity(self) -> tuple[int, ...]:
        """The greatest shape that it can have."""
        return tuple(size.high for size in self.sizes)

    @property
    def has_shape(self) -> bool:
        return all(size.is_constant for size in self.sizes)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def at(self, *position: Whole) -> Expression:
        """A position beyond the capacity gives the nearest element, so no data can make C read outside a tensor."""
        if 0 in self.capacity:
            return floating(0) if self.is_float else integer(0)
        inside = (integers.clamp(index, 0, size - 1) for index, size in zip(position, self.capacity, strict=True))
        return self._element(tuple(inside))

    def items(self) -> list[Expression]:
        """All elements, of a small tensor with a fixed shape."""
        return [self.at(*position) for position in np.ndindex(self.capacity)]

    def rearranged(self, sizes: Sequence[Whole], origin: Callable[[Position], Sequence[Whole]]) -> Self:
        """`origin` says where in this tensor each element of the new one is."""
        return type(self)(sizes, self.is_float, lambda position: self.at(*origin(position)))

    @classmethod
    def of_items(cls, items: Sequence[Expression]) -> Self:
        """A vector of integers."""
        parts = [cls([1], False, lambda _, item=item: item) for item in items]  # type: ignore[misc]
        return cls([len(items)], False, lambda position: joined(parts, 0, position))


def choose(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    return (reals.choose if if_true.is_float else integers.choose)(condition, if_true, if_false)


def with_index(position: Sequence[Whole], axis: int, *indices: Whole) -> tuple[Whole, ...]:
    """With these in the place of the index along one axis."""
    return (*position[:axis], *indices, *position[axis + 1 :])


def joined(parts: Sequence[Lazy], axis: int, position: Position) -> Expression:
    """An element of the parts, laid end to end along an axis. It is found by bisection."""
    if len(parts) == 1:
        return parts[0].at(*position)
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    lengths = [integers.add(*(part.sizes[axis] for part in half)) for half in halves]
    index = position[axis]
    is_first = integers.less(index, lengths[0])

    def element(half: int, inner: Expression) -> Expression:
        return joined(halves[half], axis, (*position[:axis], inner, *position[axis + 1 :]))

    if is_first.is_constant or not lengths[1].high:
        return element(0, index) if is_first.high else element(1, integers.subtract(index, lengths[0]))
    first = element(0, integers.within(index, 0, lengths[0].high - 1))
    second = element(1, integers.within(integers.subtract(index, lengths[0]), 0, index.high))
    return choose(is_first, first, second)


def flat_index(position: Sequence[Whole], sizes: Sequence[Whole]) -> Expression:
    """In row-major order."""
    flat = integer(0)
    for index, size in zip(position, sizes, strict=True):
        flat = integers.add(integers.multiply(flat, size), index)
    return flat


def position_at(flat: Expression, sizes: Sequence[Whole]) -> Position:
    """Undoes `flat_index`."""
    position = []
    for size in reversed(sizes[1:]):
        position.append(integers.remainder(flat, size))
        flat = integers.quotient(flat, size)
    return (flat, *reversed(position)) if sizes else ()


def as_strides(numbers: Array) -> Callable[[Position], Expression] | None:
    """The integers of an array as an expression of their position, if they change evenly along each axis."""
    first = int(numbers.flat[0])
    strides = []
    for axis in range(numbers.ndim):
        steps = np.diff(numbers, axis=axis)
        if steps.size and np.ptp(steps):
            return None
        strides.append(int(steps.flat[0]) if steps.size else 0)
    return lambda position: integers.linear([*zip(position, strides, strict=True), (first, 1)])


def stored(tensor: Tensor, is_float: bool, address: Callable[[Position], Expression], sizes: Sequence[Whole]) -> Lazy:
    def element(position: Position) -> Expression:
        value = load(tensor, address(position))
        if tensor.is_float:
            return value if is_float else reals.truncated(value)
        return reals.real(value, tensor.encoding.scale) if is_float else value

    return Lazy(sizes, is_float, element)


def constant(name: str, values: Array) -> Lazy:
    """It takes flash only if it is read at positions that are not constant, and then as little as is exact."""
    is_float = values.dtype.kind == "f"

    @cache
    def table() -> Lazy:
        return _table(name, compress(values if is_float else values.astype(np.int64)))

    def element(position: Position) -> Expression:
        fixed = tuple(index.low if index.is_constant else slice(None) for index in position)
        reachable = np.asarray(values[fixed])
        if (reachable == reachable.flat[0]).all():
            return floating(reachable.flat[0]) if is_float else integer(reachable.flat[0])
        return table().at(*(index if size > 1 else 0 for index, size in zip(position, table().capacity, strict=True)))

    return Lazy(values.shape, is_float, element)


def _table(name: str, values: Array) -> Lazy:
    is_float = values.dtype.kind == "f"
    codes, scale = _as_codes(values) if is_float else (values, 1.0)
    if codes is None and (indexed := _by_palette(name, values)):
        return indexed
    if codes is None:
        tensor = Tensor.holding(name, values, Float())
    elif strides := as_strides(codes):
        return Lazy(values.shape, is_float, lambda at: reals.real(strides(at), scale) if is_float else strides(at))
    else:
        encoding = encoding_for(int(codes.min()), int(codes.max()), scale)
        tensor = Tensor.holding(name, encoding.saturate(codes), encoding)
    return stored(tensor, is_float, lambda position: flat_index(position, values.shape), values.shape)


def _as_codes(values: Array) -> tuple[Array | None, float]:
    for places in range(_BINARY_PLACES + 1):
        codes = values.astype(np.float64) * 2**places
        if np.abs(codes).max() < 1 << 15 and not (codes % 1).any():
            return codes.astype(np.int64), 2.0**-places
    if values.size >= LARGE_TABLE and (encoding := exact_byte_encoding(values)):
        return encoding.centre(encoding.quantize(values)), encoding.scale
    return None, 1.0


def _by_palette(name: str, values: Array) -> Lazy | None:
    """Each distinct float once, and an index for each element, if that is smaller. Anchors share centres and sizes."""
    patterns, indices = np.unique(values.astype(np.float32).view(np.uint32), return_inverse=True)
    index_bytes = encoding_for(0, len(patterns) - 1, 1.0).dtype.itemsize
    if index_bytes * values.size + patterns.nbytes + LARGE_TABLE > patterns.itemsize * values.size:
        return None
    palette = Tensor.holding(name, patterns.view(np.float32), Float())
    places = _table(name, indices.reshape(values.shape))
    return stored(palette, True, lambda position: places.at(*position), values.shape)


def encoding_for(low: int, high: int, scale: float) -> Encoding:
    """The narrowest that holds zero and these centred values, as far as 32 bits do."""
    low, high = min(low, 0), max(high, 0)
    for dtype in (np.dtype(np.int8), np.dtype(np.int16)):
        limits = np.iinfo(dtype)
        if high - low <= limits.max - limits.min:
            zero_point = 0 if limits.min <= low and high <= limits.max else limits.min - low
            return Encoding(scale, zero_point, dtype, low + zero_point, high + zero_point)
    limits = np.iinfo(np.int32)
    return Encoding(scale, 0, np.dtype(np.int32), max(low, limits.min), min(high, limits.max))


def storable(values: Sequence[Expression]) -> tuple[TensorType, list[Expression]]:
    """A type that holds all of these exactly, and what to store in it for each."""
    scale = 1.0
    if values[0].is_float:
        shared = reals.shared_codes(values)
        if shared is None:
            return Float(), list(values)
        values, scale = shared
    encoding = encoding_for(min(value.low for value in values), max(value.high for value in values), scale)
    return encoding, [integers.clamp(value, *encoding.span) for value in values]


def element_count(lazy: Lazy) -> int:
    return math.prod(lazy.capacity)
