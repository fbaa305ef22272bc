"""Keeping a deep history of which few rows are read as a ring, so that no call copies all of it."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from qonnx_tools.fixedpoint import Encoding, Integers
from qonnx_tools.program import Buffer, MemorySpace, Op, Program, Step, Tensor, all_ops, map_ops
from qonnx_tools.program.ops import Advance, Rearrange, RingRead, RingWrite, Shift

_OVERHEAD = 64
"""The bytes that could be copied in the time that keeping a position takes."""


def use_rings(program: Program) -> Program:
    readers: defaultdict[Buffer, list[Op]] = defaultdict(list)
    for op, _ in all_ops(program.steps):
        for buffer in dict.fromkeys(tensor.buffer for tensor in (*op.inputs, op.output)):
            readers[buffer].append(op)
    rings = {}
    for shift in (op for op, _ in all_ops(program.steps) if isinstance(op, Shift)):
        ring = _Ring(shift)
        if ring.pays([op for op in readers[shift.output.buffer] if op is not shift]):
            rings[shift.output.buffer] = ring

    def rewrite(op: Op) -> list[Step]:
        steps: list[Step] = [op]
        for buffer in dict.fromkeys(tensor.buffer for tensor in op.inputs if tensor.buffer in rings):
            last = steps.pop()
            assert isinstance(last, Op)
            steps += rings[buffer].instead_of(last)
        return steps

    return replace(program, steps=map_ops(program.steps, rewrite))


class _Ring:
    """Its position is that of the oldest row."""

    def __init__(self, shift: Shift) -> None:
        self._rows = shift.output
        self._position = Tensor.holding(
            f"{shift.name} position", np.zeros(1), Encoding.of(1.0, 0, np.int32), MemorySpace.STATE
        )

    def pays(self, others: list[Op]) -> bool:
        reads = [(op, index) for op in others for index, x in enumerate(op.inputs) if x.buffer is self._rows.buffer]
        if any(op.output.buffer is self._rows.buffer or op.inputs[index].step for op, index in reads):
            return False
        depth, size = self._rows.shape
        copied = sum(len(np.unique(self._elements(*read) // size)) for read in reads)
        return (depth - 1 - copied) * (self._rows.nbytes // depth) > _OVERHEAD * len(reads)

    def _elements(self, op: Op, index: int) -> Integers:
        """The positions in the history that an op reads through one of its inputs."""
        x, start = op.inputs[index], sum(other.size for other in op.inputs[:index])
        own = np.arange(x.size)
        if isinstance(op, Rearrange):
            own = op.index[(op.index >= start) & (op.index < start + x.size)] - start
        return np.asarray(own + x.offset // x.dtype.itemsize, np.int64)

    def instead_of(self, op: Op) -> list[Step]:
        rows, position = self._rows, self._position
        if isinstance(op, Shift) and op.output.buffer is rows.buffer:
            write = RingWrite(op.name, (rows, position, op.inputs[1]), rows)
            return [write, Advance(op.name, (position,), position, rows.shape[0])]
        steps: list[Step] = []
        for index in (index for index, x in enumerate(op.inputs) if x.buffer is rows.buffer):
            x, size = op.inputs[index], rows.shape[1]
            row, column = np.divmod(self._elements(op, index), size)
            taken, rank = np.unique(row, return_inverse=True)
            copy = Tensor.new(op.name, (len(taken), size), x.encoding)
            steps.append(RingRead(op.name, (replace(rows, type=x.encoding), position), copy, taken))
            if isinstance(op, Rearrange):
                start = sum(other.size for other in op.inputs[:index])
                moved = np.where(op.index >= start + x.size, op.index + copy.size - x.size, op.index)
                moved[(op.index >= start) & (op.index < start + x.size)] = start + rank * size + column
                op = replace(op, index=moved)
            else:
                copy = copy.part(int(column[0]), x.shape)
            op = replace(op, inputs=(*op.inputs[:index], copy, *op.inputs[index + 1 :]))
        return [*steps, op]
