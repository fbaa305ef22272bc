"""Buffers, and the tensors that lie in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qonnx_tools.fixedpoint import Array, Encoding

ChannelMask: TypeAlias = NDArray[np.bool_]
"""A flag for each position along the last axis of a tensor."""


class MemorySpace(Enum):
    ARENA = "arena"
    FLASH = "flash"
    STATE = "state"
    INPUT = "input"
    """An input that stays in the caller's memory. It is only ever read."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of bytes that starts on a word boundary. Several ops may each write a part of it."""

    name: str
    size: int
    space: MemorySpace = MemorySpace.ARENA
    data: Array | None = None
    """The flat codes of a constant, or of state after a reset."""


@dataclass(frozen=True)
class Float:
    """The type of a tensor of float32, which holds its real values as they are."""

    dtype: ClassVar[np.dtype[np.float32]] = np.dtype(np.float32)

    def quantize(self, values: ArrayLike) -> Array:
        """What is stored for real values, as `Encoding.quantize` gives it for codes."""
        with np.errstate(over="ignore"):
            return np.asarray(values, np.float32)


TensorType: TypeAlias = Encoding | Float
"""The type of a quantized tensor is its encoding."""


@dataclass(frozen=True)
class Tensor:
    """Elements in row-major order with no gaps. Images are (height, width, channels)."""

    buffer: Buffer
    shape: tuple[int, ...]
    type: TensorType
    offset: int = 0
    """In bytes, from the start of the buffer."""
    step: int = 0
    """The bytes by which the offset moves with each iteration of the enclosing loop."""

    @classmethod
    def new(cls, name: str, shape: Sequence[int], tensor_type: TensorType) -> Self:
        return cls(Buffer(name, math.prod(shape) * tensor_type.dtype.itemsize), tuple(shape), tensor_type)

    @classmethod
    def holding(
        cls, name: str, elements: Array, tensor_type: TensorType, space: MemorySpace = MemorySpace.FLASH
    ) -> Self:
        data = np.asarray(elements, tensor_type.dtype).ravel()
        return cls(Buffer(name, data.nbytes, space, data), np.shape(elements), tensor_type)

    @property
    def is_float(self) -> bool:
        return isinstance(self.type, Float)

    @property
    def encoding(self) -> Encoding:
        """For code that takes quantized tensors alone."""
        if not isinstance(self.type, Encoding):
            raise TypeError(f'"{self.buffer.name}" holds floats, which have no encoding')
        return self.type

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_word_aligned(self) -> bool:
        return self.offset % 4 == 0 and self.step % 4 == 0

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer."""
        return self.nbytes == self.buffer.size and not self.step

    def stores_like(self, other: Self) -> bool:
        """Whether a copy between the two leaves the bytes as they are. Both hold floats, or neither does."""
        return self.is_float or self.encoding.shares_codes(other.encoding)

    def holds_elements_of(self, other: Self) -> bool:
        """Whether every element of the other is stored here as the same bytes, with no clamp."""
        if self.is_float or other.is_float:
            return self.type == other.type
        return self.encoding.holds_codes_of(other.encoding)

    def part(self, start: int, shape: Sequence[int]) -> Self:
        """The elements from number `start` on, in another shape."""
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.dtype.itemsize)

    def rows(self, start: int, stop: int, axis: int = 0) -> Self:
        """A slice along an axis. The axes before that one have size one."""
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self.part(start * (self.size // self.shape[axis]), shape)

    def extent(self, iteration: int = 0) -> slice:
        """Its bytes within the buffer, in a given iteration of the enclosing loop."""
        start = self.offset + iteration * self.step
        return slice(start, start + self.nbytes)

    def as_operand(self, elements: Array) -> Array:
        """What `Op.evaluate` takes for these elements: centred values, or floats as they are."""
        return elements if self.is_float else self.encoding.centre(elements)

    def as_elements(self, result: Array) -> Array:
        """What is stored for a result of `Op.evaluate`: the nearest codes, or floats as they are."""
        return np.asarray(result, self.dtype) if self.is_float else self.encoding.saturate(result)
