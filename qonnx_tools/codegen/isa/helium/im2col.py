"""im2col: copying windows into scratch as patches, whose elements are as wide as the GEMM's lanes.

It is the copy of `copy_loops`, with loops over the rows and the columns of a window.
"""

import math

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.copy import Stride
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.copy_loops import CopyRun, Offsets, copy_routine
from qonnx_tools.codegen.isa.helium.packing import Panel
from qonnx_tools.fixedpoint import round_up


def im2col_patches(panel: Panel) -> PatchSource:
    """Patches as `im2col_routine` leaves them. Each takes at least a whole vector."""
    element_bytes = panel.lane_bits // 8
    patch_bytes = max(round_up(panel.kc * element_bytes, 4), VECTOR_BYTES)
    return PatchSource(dtype=np.dtype(f"i{element_bytes}"), length=panel.kc, pixel_step=patch_bytes, alignment=4)


def im2col_routine(source: PatchSource, panel: Panel, addend: int) -> Routine:
    patches = im2col_patches(panel)
    piece_bytes = source.length * patches.dtype.itemsize
    piece = CopyRun(
        length=source.length,
        dtype=source.dtype,
        lane_bits=panel.lane_bits,
        alignment=math.gcd(source.alignment, piece_bytes),
        addend=addend,
    )
    rows = Stride(source.rows, source.row_step, piece_bytes * source.columns)
    columns = Stride(source.columns, source.column_step, piece_bytes)
    return copy_routine("im2col", piece, Offsets(source.pixel_step, patches.pixel_step), (rows, columns))
