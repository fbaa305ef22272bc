"""im2col: a patch is the pieces of its window, end to end."""

import math
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.gemm import IM2COL
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.scalar.assembler import Scalar
from qonnx_tools.codegen.isa.scalar.copy import UNROLLED_LOADS, Copier
from qonnx_tools.fixedpoint import round_up


@lru_cache(maxsize=256)
def gather(assembler: type[Scalar], source: PatchSource) -> Routine:
    """Takes IM2COL, and lays each window's pieces end to end."""
    copier, length = Copier(assembler), source.length * source.dtype.itemsize
    asm, pieces = copier.asm, source.rows * source.columns
    unit, patch_bytes = math.gcd(source.alignment, length * (pieces > 1)), round_up(pieces * length, 4)
    with asm.count_down(copier.count, copier.spare):
        if pieces * length <= 2 * UNROLLED_LOADS * unit:
            for number, (row, column) in enumerate(np.ndindex(source.rows, source.columns)):
                copier.copy(row * source.row_step + column * source.column_step, number * length, length, unit)
            copier.advance(source.pixel_step, patch_bytes)
        else:
            with asm.repeat(source.rows, asm.keep(), copier.spare):
                with asm.repeat(source.columns, asm.keep(), copier.spare):
                    copier.copy(0, 0, length, unit)
                    copier.advance(step := source.column_step if source.columns > 1 else source.row_step, length)
                copier.advance(source.row_step - source.columns * step, 0)
            copier.advance(source.pixel_step - source.rows * source.row_step, patch_bytes - pieces * length)
    return asm.finish("gather", IM2COL)
