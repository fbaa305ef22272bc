"""Rearranging tensors: by runs of bytes, or by gathers and scatters where the runs are single elements."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.copy import COPY, CopyKernel, Runs
from qonnx_tools.codegen.isa.helium.assembler import ISA, Helium, Q, load_of, store_of
from qonnx_tools.codegen.isa.helium.copy_loops import Run, move
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import Rearrange
from qonnx_tools.targets.instructions import Mem, op


@implements(Rearrange, ISA)
@dataclass(frozen=True, eq=False)
class Copy(CopyKernel):
    def routine(self, runs: Runs) -> Routine:
        alignment = math.gcd(runs.x_alignment, runs.y_alignment)
        if alignment % runs.length == 0 and runs.x_step >= 0 < runs.y_step:
            return _strided(runs)
        return move("copy", Run(runs.length, np.dtype(np.uint8), 8, alignment), (runs.x_step, runs.y_step))


@lru_cache(maxsize=256)
def _strided(runs: Runs) -> Routine:
    """Each run is one lane, which is wide enough for the offsets of all lanes."""
    asm, (x, y, count, spare), first = Helium(), R[:4], R[12]
    lane_bits = 16 if runs.length < 4 and 8 * max(runs.x_step, runs.y_step) < 1 << 16 else 32
    load, store = load_of(np.dtype(f"u{runs.length}"), lane_bits), store_of(8 * runs.length, lane_bits)
    code, moves = [], {}
    for name, pointer, step, offsets in ((load, x, runs.x_step, Q[1]), (store, y, runs.y_step, Q[2])):
        if step != runs.length:
            asm.set(first, 0)
            asm.set(spare, step)
            asm.extend(
                [op(f"vidup.u{lane_bits}", offsets, first, 1), op(f"vmul.i{lane_bits}", offsets, offsets, spare)]
            )
        code.append(op(name, Q[0], Mem(pointer), *([offsets] if step != runs.length else [])))
        moves[pointer] = step * 128 // lane_bits
    with asm.over_lanes(count, 1, lane_bits, is_counted=True):
        asm.block(code, moves=moves)
    return asm.finish("copy", COPY)
