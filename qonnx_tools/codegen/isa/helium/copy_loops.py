"""Copying runs of elements under nested loops, which is what gathering patches and rearranging tensors come to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.copy import COPY, Stride
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES, Helium, Q, load_of, predicated, splat, store_of
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, op, temporary

_UNROLLED = 12
"""Vectors in one loop body."""
_BURST = 4
"""Those in the body of a loop along one run."""


@dataclass(frozen=True)
class Run:
    """Adjacent elements, which may be widened to 16 bits and have a number added on the way."""

    length: int
    source: np.dtype[np.generic]
    lane_bits: int
    alignment: int
    """Of every run's start, on both sides."""
    addend: int = 0

    @property
    def lanes(self) -> int:
        return 128 // self.lane_bits

    @property
    def vectors(self) -> int:
        return -(-self.length // self.lanes)

    @property
    def accesses(self) -> tuple[str, str]:
        """Those of words reach four times as far."""
        is_widened = 8 * self.source.itemsize < self.lane_bits
        if self.alignment == 4 and self.length * self.source.itemsize % 4 == 0 and not is_widened:
            return "vldrw.u32", "vstrw.32"
        return load_of(self.source, self.lane_bits), store_of(self.lane_bits, self.lane_bits)


@lru_cache(maxsize=512)
def move(hint: str, run: Run, steps: tuple[int, int], inner: tuple[Stride, ...] = ()) -> Routine:
    """Takes COPY. Each unit of its count is the inner loops, outermost first, and then a move by `steps`."""
    asm = _Mover(run, R[3])
    source, result, count = R[:3]
    if asm.is_straight(inner):
        with asm.tight_count(count, 1, is_counted=True):
            asm.copy(source, result, inner, steps)
    else:
        with asm.count_down(count):
            asm.copy(source, result, inner, steps, R[4:])
    return asm.finish(hint, COPY)


@lru_cache(maxsize=256)
def filling(code: int, bits: int, size: int) -> Routine:
    """Takes a word-aligned place, and sets `size` bytes there, which are whole vectors."""
    asm = Helium()
    asm.extend(splat(Q[0], code, bits))
    with asm.tight_loop(size // VECTOR_BYTES):
        asm.emit("vstrw.32", Q[0], Mem(R[0], VECTOR_BYTES, "after"))
        asm.charge(Work(operations=1))  # Each store waits for the one before it.
    return asm.finish("fill", ["void *to"])


class _Mover(Helium):
    """It keeps the predicate, and the addend in `spare`."""

    def __init__(self, run: Run, spare: Reg) -> None:
        super().__init__()
        self._run, self._addend = run, spare
        if run.length % run.lanes:
            self.choose_lanes(run.length % run.lanes, run.lane_bits, spare)
        if run.addend:
            self.set(spare, run.addend)

    def is_straight(self, loops: Sequence[Stride]) -> bool:
        """Whether `copy` needs no loop of its own."""
        return int(np.prod([loop.trips for loop in loops])) * self._run.vectors <= _UNROLLED

    def copy(
        self, source: Reg, result: Reg, loops: Sequence[Stride], steps: tuple[int, int], counters: Sequence[Reg] = ()
    ) -> None:
        """Leaves the pointers `steps` after where they were."""
        run, whole = self._run, range(self._run.vectors)
        if self.is_straight(loops):
            starts = np.zeros((1, 2), np.int64)
            for loop in loops:
                starts = (starts[:, None] + np.outer(range(loop.trips), loop[1:])).reshape(-1, 2)
            self._vectors(source, result, starts.tolist(), whole, steps)
        elif loops:
            (trips, *moved), *inner = loops
            with self.tight_loop(trips) if self.is_straight(inner) else self.repeat(trips, counters[0]):
                self.copy(source, result, inner, (moved[0], moved[1]), counters[1:])
            self.add(source, steps[0] - trips * moved[0])
            self.add(result, steps[1] - trips * moved[1])
        else:
            trips, burst = (
                run.length // run.lanes // _BURST,
                (_BURST * run.lanes * run.source.itemsize, _BURST * VECTOR_BYTES),
            )
            with self.tight_loop(trips):
                self._vectors(source, result, [[0, 0]], range(_BURST), burst)
            back = [-trips * moved for moved in burst]
            self._vectors(source, result, [back], whole[trips * _BURST :], (steps[0] + back[0], steps[1] + back[1]))

    def _vectors(self, source: Reg, result: Reg, starts: list[list[int]], part: range, steps: tuple[int, int]) -> None:
        run, (load, store) = self._run, self._run.accesses
        code: list[Instruction] = []
        for first, to in starts:
            for number in part:
                vector = temporary(len(code))
                accesses = [
                    op(load, vector, Mem(source, first + number * run.lanes * run.source.itemsize)),
                    op(store, vector, Mem(result, to + number * VECTOR_BYTES)),
                ]
                loaded, stored = map(predicated, accesses) if (number + 1) * run.lanes > run.length else accesses
                code += [
                    loaded,
                    *[op(f"vadd.i{run.lane_bits}", vector, vector, self._addend)] * bool(run.addend),
                    stored,
                ]
        self.block(code, Q[:4], {source: steps[0], result: steps[1]})
        if run.alignment < 4:  # An unaligned vector takes further beats.
            self.charge(Work(unaligned=2 * len(starts) * len(part)))
