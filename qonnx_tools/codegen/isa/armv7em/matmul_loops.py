"""The loops over the tiles of a product of two tensors, round the code for one tile.

The right tensor is stored transposed, so both operands run along the depth `kc`. There is no table in flash.

Registers:

    r0, r1   the left and the right tensor
    r2       spare between tiles
    stack    the outputs and the counters
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from qonnx_tools.codegen.asm.loops import split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R, Thumb, load_mnemonic
from qonnx_tools.codegen.drivers.matmul import MATMUL
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.program import Tensor
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets.instructions import Mem, Reg, Value

LEFT, RIGHT = R[:2]
SPARE = R[2]


class MatMulWriter(ABC):
    tile: ClassVar[tuple[int, int]]
    """Its most rows and columns."""

    def __init__(self, asm: Thumb, matmul: MatMul, epilogue: RequantizeEpilogue) -> None:
        self.asm = asm
        self.epilogue = epilogue
        self.left, self.right = matmul.inputs
        self.kc = self.left.shape[2]
        self.row_bytes = self.kc * self.left.dtype.itemsize
        self.column_bytes = self.kc * self.right.dtype.itemsize
        self._multiplier = epilogue.constants(matmul.multipliers).item()
        _, self._rows, self._columns = matmul.output.shape
        self._outputs = asm.local(R[2])

    def start_rows(self) -> None:  # noqa: B027
        """Before the first tile of some rows."""

    @abstractmethod
    def compute_tile(self, mr: int, nr: int) -> None:
        """Calls `store`, and leaves the pointers at the next tile of the same rows."""

    @abstractmethod
    def requantize(self, row: int, column: int, multiplier: Reg, addend: Reg) -> Reg:
        """Turns an accumulator into a code, and returns its register."""

    def write(self) -> Routine:
        asm = self.asm
        for mr in self._loop_over_tiles(self._rows, self.tile[0]):
            self.start_rows()
            for nr in self._loop_over_tiles(self._columns, self.tile[1]):
                self.compute_tile(mr, nr)
            asm.add(LEFT, mr * self.row_bytes)
            asm.add(RIGHT, -self._columns * self.column_bytes)
            # The tiles have moved the output pointer along their first row.
            asm.add_to_local(self._outputs, (mr - 1) * self._columns * self.epilogue.itemsize, SPARE)
        return asm.finish("matmul", MATMUL)

    def store(self, mr: int, nr: int, outputs: Reg, multiplier: Reg, addend: Reg) -> None:
        """The three registers are free for it to use."""
        asm = self.asm
        epilogue = self.epilogue
        asm.emit("ldr", outputs, self._outputs)
        asm.set(multiplier, self._multiplier)
        asm.set(addend, epilogue.addend)
        for row, column in np.ndindex(mr, nr):
            code = self.requantize(row, column, multiplier, addend)
            asm.emit(epilogue.store_mnemonic, code, Mem(outputs, (row * self._columns + column) * epilogue.itemsize))
        asm.add(outputs, nr * epilogue.itemsize)
        asm.emit("str", outputs, self._outputs)

    def _loop_over_tiles(self, count: int, size: int) -> Iterator[int]:
        """Yields each size of tile. What the caller emits meanwhile is inside the loop that repeats that size."""
        for tiles in split_loop(count, size):
            with self.asm.repeat(tiles.iterations, self.asm.local(), SPARE):
                yield tiles.size


def element(x: Tensor, pointer: Reg, index: int) -> Value:
    """As an operand. The register allocator adds its load."""
    return Value(load_mnemonic(x.dtype), Mem(pointer, index * x.dtype.itemsize))
