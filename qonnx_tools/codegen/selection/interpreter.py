"""The RAM that an int8 interpreter would take for a program, by which its own budget is set."""

from collections.abc import Sequence

import numpy as np

from qonnx_tools.codegen.build import state_bytes
from qonnx_tools.memory.liveness import ProgramPoint
from qonnx_tools.program import MemorySpace, Program, all_ops
from qonnx_tools.program.ops import Conv

# What it keeps beside the tensors. These are fitted to TensorFlow Lite Micro: see docs/memory.md.
_FIXED_BYTES = 2 * 1024
_BYTES_AN_OP = 200
_BYTES_A_MULTIPLIER = 8
_MOST_BOOKKEEPING = 12 * 1024
"""A larger model has tensors enough to leave room for scratch, so it aims lower."""


def interpreter_ram(program: Program, points: Sequence[ProgramPoint]) -> int:
    ops = [op for op, _ in all_ops(program.steps)]
    per_channel = [op for op in ops if isinstance(op, Conv) and np.ptp(op.multipliers.values)]
    bookkeeping = _FIXED_BYTES + _BYTES_AN_OP * len(ops) + _BYTES_A_MULTIPLIER * sum(len(op.bias) for op in per_channel)
    return _peak_in_int8(program, points) + state_bytes(program) + min(bookkeeping, _MOST_BOOKKEEPING)


def _peak_in_int8(program: Program, points: Sequence[ProgramPoint]) -> int:
    """Of tensors that do not overlap, at a byte a value. A few wide ones do not raise the budget."""
    widths = {tensor.buffer: tensor.dtype.itemsize for op, _ in all_ops(program.steps) for tensor in op.operands}
    last_reads = {x.buffer: time for time, point in enumerate(points) for x in point.op.inputs}
    kept_inputs = program.buffers(MemorySpace.INPUT)  # An interpreter has them in its arena.
    peak = 0
    for time, point in enumerate(points):
        sizes = {buffer: extent.size for buffer, extent in point.in_use.items()}
        sizes |= {buffer: buffer.size for buffer in kept_inputs if time <= last_reads.get(buffer, -1)}
        peak = max(peak, sum(size // widths.get(buffer, 1) for buffer, size in sizes.items()))
    return peak
