"""Keeping a deep history of which few rows are read as a ring, so that no call copies all of it."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from qonnx_tools.fixedpoint import Array, Encoding, Integers
from qonnx_tools.program import Buffer, Gather, MemorySpace, Op, Program, Tensor, all_ops, map_ops
from qonnx_tools.program.constants import with_fields
from qonnx_tools.program.ops import Advance, RingRead, RingWrite, Shift

_READ_OVERHEAD_BYTES = 64
"""The bytes that could be copied in the time that keeping a position takes."""


def use_rings(program: Program) -> Program:
    ops = [op for op, _ in all_ops(program.steps)]
    users: defaultdict[Buffer, list[Op]] = defaultdict(list)
    for op in ops:
        for buffer in {tensor.buffer for tensor in op.operands}:
            users[buffer].append(op)
    rings = {}
    for op in ops:
        if isinstance(op, Shift):
            ring = _Ring(op)
            if ring.pays([user for user in users[op.output.buffer] if user is not op]):
                rings[op.output.buffer] = ring

    def rewrite(op: Op) -> list[Op]:
        steps = [op]
        for buffer in dict.fromkeys(tensor.buffer for tensor in op.inputs):
            if buffer in rings:
                steps[-1:] = rings[buffer].instead_of(steps[-1])
        return steps

    return replace(program, steps=map_ops(program.steps, rewrite))


class _Ring:
    """Its position is that of the oldest row."""

    def __init__(self, shift: Shift) -> None:
        self._rows = shift.output
        self._depth, self._row_size = shift.output.shape
        self._position = Tensor.holding(
            f"{shift.name} position", np.zeros(1), Encoding.of(1.0, 0, np.int32), MemorySpace.STATE
        )

    def pays(self, other_users: list[Op]) -> bool:
        """Whether copying out the rows that they read is cheaper than shifting all rows."""
        reads = copied_rows = 0
        for op in other_users:
            for number in self._inputs_of(op):
                if op.output.buffer is self._rows.buffer or op.inputs[number].step:
                    return False
                reads += 1
                copied_rows += len(np.unique(_elements_read(op, number) // self._row_size))
        saved_rows = self._depth - 1 - copied_rows
        return saved_rows * (self._rows.nbytes // self._depth) > _READ_OVERHEAD_BYTES * reads

    def instead_of(self, op: Op) -> list[Op]:
        rows, position = self._rows, self._position
        if isinstance(op, Shift) and op.output.buffer is rows.buffer:
            write = RingWrite(op.name, (rows, position, op.inputs[1]), rows)
            return [write, Advance(op.name, (position,), position, self._depth)]
        reads: list[Op] = []
        for number in self._inputs_of(op):
            x = op.inputs[number]
            row, column = np.divmod(_elements_read(op, number), self._row_size)
            copied_rows, row_in_copy = np.unique(row, return_inverse=True)
            copy = Tensor.new(op.name, (len(copied_rows), self._row_size), x.type)
            reads.append(RingRead(op.name, (replace(rows, type=x.type), position), copy, copied_rows))
            op = _reading_copy(op, number, copy, row_in_copy * self._row_size + column)
        return [*reads, op]

    def _inputs_of(self, op: Op) -> list[int]:
        return [number for number, x in enumerate(op.inputs) if x.buffer is self._rows.buffer]


def _elements_read(op: Op, number: int) -> Integers:
    """The positions in its buffer of what an op reads through one input, in the order in which it reads them."""
    x = op.inputs[number]
    access = op.checked_access
    if isinstance(access, Gather):
        start = _first_position(op, number)
        own = access.index[(access.index >= start) & (access.index < start + x.size)] - start
    else:
        own = np.arange(x.size)
    return np.asarray(own + x.offset // x.dtype.itemsize, np.int64)


def _reading_copy(op: Op, number: int, copy: Tensor, positions: Array) -> Op:
    """The op with a copy in the place of one input. `positions` says where each of its `_elements_read` lies there."""
    x = op.inputs[number]
    access = op.checked_access
    if isinstance(access, Gather):
        start = _first_position(op, number)
        stop = start + x.size
        index = np.where(access.index >= stop, access.index + copy.size - x.size, access.index)
        index[(access.index >= start) & (access.index < stop)] = start + positions
        op = with_fields(op, index=index)
    else:
        copy = copy.part(int(positions[0]), x.shape)
    return replace(op, inputs=(*op.inputs[:number], copy, *op.inputs[number + 1 :]))


def _first_position(op: Op, number: int) -> int:
    """Where an input starts, when all are laid end to end."""
    return sum(x.size for x in op.inputs[:number])
