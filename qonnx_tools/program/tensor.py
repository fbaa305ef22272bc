"""Buffers, and the tensors that lie in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import numpy as np

from qonnx_tools.fixedpoint import Array, Encoding


class MemorySpace(Enum):
    ARENA = "arena"
    FLASH = "flash"
    STATE = "state"


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of bytes that starts on a word boundary. Several ops may each write a part of it."""

    name: str
    size: int
    space: MemorySpace = MemorySpace.ARENA
    data: Array | None = None
    """The flat codes of a constant, or of state after a reset."""


@dataclass(frozen=True)
class Tensor:
    """Codes in row-major order with no gaps. Images are (height, width, channels)."""

    buffer: Buffer
    shape: tuple[int, ...]
    encoding: Encoding
    offset: int = 0
    """In bytes, from the start of the buffer."""
    step: int = 0
    """The bytes by which the offset moves with each turn of the enclosing loop."""

    @classmethod
    def new(cls, name: str, shape: Sequence[int], encoding: Encoding) -> Self:
        return cls(Buffer(name, math.prod(shape) * encoding.dtype.itemsize), tuple(shape), encoding)

    @classmethod
    def holding(cls, name: str, codes: Array, encoding: Encoding, space: MemorySpace = MemorySpace.FLASH) -> Self:
        data = np.asarray(codes, encoding.dtype).ravel()
        return cls(Buffer(name, data.nbytes, space, data), np.shape(codes), encoding)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.encoding.dtype.itemsize

    @property
    def is_word_aligned(self) -> bool:
        return self.offset % 4 == 0 and self.step % 4 == 0

    def part(self, start: int, shape: Sequence[int]) -> Self:
        """The elements from number `start` on, in another shape."""
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.encoding.dtype.itemsize)

    def extent(self, turn: int = 0) -> slice:
        """Its bytes within the buffer, in a given turn of the enclosing loop."""
        start = self.offset + turn * self.step
        return slice(start, start + self.nbytes)
