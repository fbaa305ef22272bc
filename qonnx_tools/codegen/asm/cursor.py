"""Addressing memory at any offset through a pointer whose instructions reach only so far."""

from typing import Any, Protocol

import numpy as np

from qonnx_tools.targets.instructions import Mem, Reg

WORD = np.dtype(np.uint32)


class Addressing(Protocol):
    """What a cursor asks of an assembler."""

    @property
    def pointer_granule(self) -> int:
        """A pointer that has to move for an access does so by a multiple of this, which is cheap to add."""

    def offset_range(self, dtype: np.dtype[Any]) -> range:
        """Of a load or a store."""

    def move_pointer(self, pointer: Reg, amount: int, spare: Reg | None) -> None: ...

    def load(self, result: Reg, address: Mem, dtype: np.dtype[Any]) -> None: ...

    def store(self, value: Reg, address: Mem, dtype: np.dtype[Any]) -> None: ...


class Cursor:
    """A pointer that moves only when an access is out of its reach. Offsets count from an origin, where it starts."""

    def __init__(self, asm: Addressing, register: Reg, spare: Reg | None = None) -> None:
        """`spare` is for instruction sets that need a register to add a large amount."""
        self.register = register
        self.offset = 0
        """Where the register points."""
        self._asm = asm
        self._spare = spare

    def load(self, result: Reg, offset: int, dtype: np.dtype[Any] = WORD) -> None:
        self._asm.load(result, self.address(offset, dtype, spare=result), dtype)

    def store(self, value: Reg, offset: int, dtype: np.dtype[Any] = WORD) -> None:
        self._asm.store(value, self.address(offset, dtype), dtype)

    def address(self, offset: int, dtype: np.dtype[Any] = WORD, spare: Reg | None = None) -> Mem:
        distance = offset - self.offset
        if distance not in self._asm.offset_range(dtype):
            self.move_to(offset - distance % self._asm.pointer_granule, spare)
        return Mem(self.register, offset - self.offset)

    def cover(self, first: int, last: int, spare: Reg) -> None:
        """Moves now, if the words from one offset to the other would otherwise make it move."""
        if last - self.offset not in self._asm.offset_range(WORD):
            self.move_to(first, spare)

    def move_to(self, offset: int, spare: Reg | None = None) -> None:
        self._asm.move_pointer(self.register, offset - self.offset, spare or self._spare)
        self.offset = offset

    def skip(self, amount: int) -> None:
        """Moves the origin, and leaves the register where it is."""
        self.offset -= amount

    def restart(self, offset: int, spare: Reg | None = None) -> None:
        """Moves both the origin and the register there, as the end of a loop's body must."""
        self.move_to(offset, spare)
        self.offset = 0
