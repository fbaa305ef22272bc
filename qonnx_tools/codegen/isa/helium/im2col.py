"""Gathering patches into scratch."""

import math

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.copy import Stride
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.copy_loops import Run, move
from qonnx_tools.codegen.isa.helium.packing import Filters
from qonnx_tools.fixedpoint import round_up


def gathered(filters: Filters) -> PatchSource:
    """Patches as `gather` leaves them. Each is at least a whole vector."""
    size = filters.lane_bits // 8
    step = max(round_up(filters.depth * size, 4), VECTOR_BYTES)
    return PatchSource(dtype=np.dtype(f"i{size}"), length=filters.depth, pixel_step=step, alignment=4)


def gather(source: PatchSource, filters: Filters, addend: int) -> Routine:
    piece = source.length * filters.lane_bits // 8
    run = Run(source.length, source.dtype, filters.lane_bits, math.gcd(source.alignment, piece), addend)
    rows = Stride(source.rows, source.row_step, piece * source.columns)
    columns = Stride(source.columns, source.column_step, piece)
    return move("gather", run, (source.pixel_step, gathered(filters).pixel_step), (rows, columns))
