"""Copying bytes, by words where both sides are aligned."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.copy import COPY, CopyKernel, Runs
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Scalar, assembler_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import Rearrange

UNROLLED_LOADS = 32
"""Loads."""


class Copier:
    """Takes a source, a destination and a count."""

    def __init__(self, assembler: type[Scalar]) -> None:
        self.asm = asm = assembler()
        x, y, self.count, self.spare = asm.arguments
        self._data = [self.spare, *asm.take(3)]
        self.x, self.y = Cursor(asm, x, self.spare), Cursor(asm, y, self._data[-1])
        self._end = asm.keep()

    def copy(self, source: int, destination: int, length: int, unit: int) -> None:
        """Offsets are those of the cursors. Both sides start on a multiple of `unit` bytes."""
        step = UNROLLED_LOADS // 2 * unit
        trips, rest = divmod(length, step) if length > 2 * step else (0, length)
        if trips:
            self.advance(source, destination)
            with self.asm.sweep(self.x.register, step, trips, self._end, self.spare):
                self._straight(0, 0, step, unit)
                self.advance(step, step)
            self.x.offset, self.y.offset = source + trips * step, destination + trips * step
        self._straight(source + length - rest, destination + length - rest, rest, unit)

    def advance(self, source: int, destination: int) -> None:
        self.x.restart(source)
        self.y.restart(destination)

    def _straight(self, source: int, destination: int, length: int, unit: int) -> None:
        done = 0
        while unit == 4 and (data := self._data[: (length - done) // 4]):
            self.y.cover(destination + done, destination + done + 4 * len(data), self.spare)
            self.asm.load_words(data, self.x, source + done)
            self.asm.store_words(data, self.y, destination + done)
            done += 4 * len(data)
        for size in (2, 1)[unit < 2 :]:
            while length - done >= size:
                self.x.load(self.spare, source + done, np.dtype(f"u{size}"))
                self.y.store(self.spare, destination + done, np.dtype(f"u{size}"))
                done += size


@implements(Rearrange, ISA)
@dataclass(frozen=True, eq=False)
class Copy(CopyKernel):
    def routine(self, runs: Runs) -> Routine:
        return _copy(assembler_for(self.core), runs)


@lru_cache(maxsize=256)
def _copy(assembler: type[Scalar], runs: Runs) -> Routine:
    copier = Copier(assembler)
    with copier.asm.count_down(copier.count, copier.spare):
        copier.copy(0, 0, runs.length, min(runs.x_alignment, runs.y_alignment))
        copier.advance(runs.x_step, runs.y_step)
    return copier.asm.finish("copy", COPY)
