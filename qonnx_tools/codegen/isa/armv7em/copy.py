"""Copying runs of bytes by words."""

from dataclasses import dataclass
from functools import lru_cache

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.copy import COPY, CopyKernel, Runs
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import Rearrange
from qonnx_tools.targets.instructions import op

_X, _Y, _RUNS, _CHUNKS = R[:4]
_DATA = R[12], *R[4:7]
_CHUNK = 64
_SHORT_RUNS = 12
"""The accesses in a trip."""


@implements(Rearrange, ISA)
@dataclass(frozen=True, eq=False)
class WordCopy(CopyKernel):
    def routine(self, runs: Runs) -> Routine:
        return _copy(runs)


@lru_cache(maxsize=256)
def _copy(runs: Runs) -> Routine:
    asm = Armv7em()
    chunks, rest = divmod(runs.length, _CHUNK) if runs.length >= 2 * _CHUNK else (0, runs.length)
    with asm.weighted(1, is_counted=True):
        for alignment in (runs.x_alignment, runs.y_alignment):
            asm.charge_unaligned(runs.length // 4, alignment)
    together = _SHORT_RUNS // len(_pieces(runs.length))
    if together > 2 and runs.y_step:
        _short_runs(asm, runs, together)
        return asm.finish("copy", COPY)
    with asm.count_down(_RUNS):
        if chunks:
            with asm.repeat(chunks, _CHUNKS):
                if runs.x_alignment == runs.y_alignment == 4:
                    asm.extend([op("ldm", "r0!", list(R[4:12])), op("stm", "r1!", list(R[4:12]))] * (_CHUNK // 32))
                else:
                    _straight(asm, Runs(_CHUNK, _CHUNK, _CHUNK, 1, 1), 1)
        x_step, y_step = (step - chunks * _CHUNK if runs.y_step else 0 for step in (runs.x_step, runs.y_step))
        _straight(asm, runs._replace(length=rest, x_step=x_step, y_step=y_step), 1)
    return asm.finish("copy", COPY)


def _short_runs(asm: Armv7em, runs: Runs, together: int) -> None:
    """Copies several runs in each trip, then those that remain one by one."""
    remainder, end = asm.label(), asm.label()
    asm.extend([op("subs", _RUNS, together), op("blt", f"{remainder}f")])
    with asm.loop(1 / together, is_counted=True) as top:
        _straight(asm, runs, together)
        asm.extend([op("subs", _RUNS, together), op("bge", top)])
    asm.place(remainder)
    asm.extend([op("adds", _RUNS, together), op("beq", f"{end}f")])
    with asm.count_down(_RUNS, trips=2):
        _straight(asm, runs, 1)
    asm.place(end)


def _pieces(length: int) -> list[tuple[int, str]]:
    """The offset of each access, and the suffix of its instruction."""
    whole = length // 4 * 4
    return (
        [(at, "") for at in range(0, whole, 4)] + [(whole, "h")] * (length % 4 > 1) + [(length - 1, "b")] * (length % 2)
    )


def _straight(asm: Armv7em, runs: Runs, count: int) -> None:
    x, y = Cursor(asm, _X), Cursor(asm, _Y)
    accesses = [(run, *piece) for run in range(count) for piece in _pieces(runs.length)]
    for first in range(0, len(accesses), len(_DATA)):
        for name, cursor, step in (("ldr", x, runs.x_step), ("str", y, runs.y_step)):
            for (run, at, suffix), register in zip(accesses[first:], _DATA, strict=False):
                asm.emit(name + suffix, register, cursor.address(run * step + at))
    x.restart(count * runs.x_step)
    y.restart(count * runs.y_step)
