"""im2col: a patch is the pieces of its window end to end, and starts on a word boundary.

The registers and the inner loop are those of `copy`. A large window adds counters for its rows and columns.
"""

import math
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.gemm import IM2COL
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.scalar.assembler import Scalar
from qonnx_tools.codegen.isa.scalar.copy import MOST_UNROLLED_LOADS, CopyWriter
from qonnx_tools.fixedpoint import round_up

_MOST_UNROLLED_PATCH_LOADS = 2 * MOST_UNROLLED_LOADS
"""A larger window gets loops over its pieces."""


@lru_cache(maxsize=256)
def im2col_routine(assembler: type[Scalar], source: PatchSource) -> Routine:
    """Takes IM2COL."""
    writer = CopyWriter(assembler)
    piece_bytes = source.length * source.dtype.itemsize
    window_bytes = source.size * source.dtype.itemsize
    patch_bytes = round_up(window_bytes, 4)
    alignment = source.alignment
    if window_bytes > piece_bytes:  # Each piece of the patch starts where the last ended.
        alignment = math.gcd(alignment, piece_bytes)

    with writer.asm.count_down(writer.count, writer.spare):
        if window_bytes <= _MOST_UNROLLED_PATCH_LOADS * alignment:
            for piece, (row, column) in enumerate(np.ndindex(source.rows, source.columns)):
                offset = row * source.row_step + column * source.column_step
                writer.copy(source=offset, destination=piece * piece_bytes, length=piece_bytes, alignment=alignment)
            writer.advance(source.pixel_step, patch_bytes)
        else:
            _loop_over_pieces(writer, source, piece_bytes, alignment)
            writer.advance(source.pixel_step - source.rows * source.row_step, patch_bytes - window_bytes)
    return writer.asm.finish("im2col", IM2COL)


def _loop_over_pieces(writer: CopyWriter, source: PatchSource, piece_bytes: int, alignment: int) -> None:
    """Leaves the source at the row below the window, and the destination after the last piece."""
    asm = writer.asm
    # With one piece in a row, a single addition takes the source to the next row.
    piece_step = source.column_step if source.columns > 1 else source.row_step
    with asm.repeat(source.rows, asm.variable(), writer.spare):
        with asm.repeat(source.columns, asm.variable(), writer.spare):
            writer.copy(source=0, destination=0, length=piece_bytes, alignment=alignment)
            writer.advance(piece_step, piece_bytes)
        writer.advance(source.row_step - source.columns * piece_step, 0)
