"""Running a group of ops band by band, so that the tensors between them never exist as a whole.

Nothing is computed twice. A tensor between two ops either keeps its buffer, of which only a few rows are in use at a
time, so that the planner lets it slide through the arena beside its neighbours; or it gets a line buffer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from qonnx_tools.program import Buffer, Loop, Op, RowTiling, Step, Tensor
from qonnx_tools.program.ops import Rearrange

_USUAL_HALO = 2  # The rows beyond a band that a line buffer holds anyway, for a 3x3 window.


@dataclass(frozen=True, eq=False)
class Group:
    members: Sequence[RowTiling]
    """In an order in which they can run. One whose output another reads is the only writer of that buffer."""
    spent: frozenset[Buffer]
    """The buffers of the arena that nothing needs once the group is done."""
    height: int
    """The rows of a band, in the member with the fewest rows."""

    @cached_property
    def _fewest_rows(self) -> int:
        return min(member.rows for member in self.members)

    @cached_property
    def _line_buffered(self) -> set[Buffer]:
        """Sliding copies nothing, and costs no room beside a tensor of the same size that is filling or emptying."""
        sizes = [member.op.output.nbytes for member in self.members if self._is_result(member)]
        for member in self.members:
            for x, (firsts, ends) in zip(member.op.inputs, member.bytes_read, strict=True):
                is_emptying = (
                    x.buffer in self.spent - self._made and ends[0] - firsts[0] + ends[-1] - firsts[-1] < x.nbytes
                )
                sizes += [x.nbytes] * is_emptying
        return {buffer for buffer in self.spent & self._made if buffer.size != max(sizes)}

    @cached_property
    def _made(self) -> set[Buffer]:
        return {member.op.output.buffer for member in self.members}

    def steps(self) -> list[Step]:
        turns = []
        for done, wanted in pairwise([[0] * len(self.members), *self._progress()]):
            ranges = zip(self.members, done, wanted, strict=True)
            turns.append(
                [op for member, start, stop in ranges if start < stop for op in member.slice_rows(start, stop)]
            )
        return list(rolled(_with_line_buffers([ops for ops in turns if ops], self._line_buffered)))

    def _progress(self) -> list[list[int]]:
        """The rows that each member has done after each turn."""
        progress = [
            self._supplied([self._pace(member, turns) * self._is_result(member) for member in self.members])
            for turns in range(1, -(-self._fewest_rows // self.height) + 1)
        ]
        # The first results reach far into the early members. Those get a head start, or line buffers would hold it all.
        while any(map(self._is_crowded, self.members, progress[0])):
            fewer = [max(rows - self._pace(member), 0) for member, rows in zip(self.members, progress[0], strict=True)]
            if (earlier := self._supplied(fewer)) == progress[0]:
                break
            progress.insert(0, earlier)
        return progress

    def _pace(self, member: RowTiling, turns: int = 1) -> int:
        return -(-turns * self.height * member.rows // self._fewest_rows)

    def _is_result(self, member: RowTiling) -> bool:
        return member.op.output.buffer not in self.spent

    def _is_crowded(self, member: RowTiling, rows: int) -> bool:
        return member.op.output.buffer in self._line_buffered and rows > self._pace(member) + _USUAL_HALO

    def _supplied(self, least: list[int]) -> list[int]:
        """Each member also gives what its readers ask for, in even numbers of rows, which kernels are fastest on."""
        asked: dict[Buffer, int] = {}
        result = []
        for member, rows in zip(reversed(self.members), reversed(least), strict=True):
            if member.op.output.buffer in asked:
                rows = max(rows, -(-asked[member.op.output.buffer] // member.row_bytes))
            rows = min(rows + (rows % 2 if self.height % 2 == 0 else 0), member.rows)
            result.append(rows)
            for x, (_, ends) in zip(member.op.inputs, member.bytes_read, strict=True):
                asked[x.buffer] = max(asked.get(x.buffer, 0), ends[rows - 1] if rows else 0)
        return result[::-1]


def _with_line_buffers(turns: list[list[Op]], buffers: set[Buffer]) -> list[list[Op]]:
    """After its last reader of a turn, the rows of a line buffer that are still needed move to its front."""
    written = {op.output.buffer: op.output for ops in turns for op in ops}
    lines = {buffer: _Line(tensor, turns) for buffer, tensor in written.items() if buffer in buffers}
    result = []
    for turn, ops in enumerate(turns):
        last = {x.buffer: op for op in ops for x in (*op.inputs, op.output)}
        result.append(steps := list[Op]())
        for op in ops:
            operands = *op.inputs, op.output
            *inputs, output = (lines[x.buffer].located(x, turn) if x.buffer in lines else x for x in operands)
            steps.append(replace(op, inputs=tuple(inputs), output=output))
            steps += [
                move for buffer, line in lines.items() if last.get(buffer, ops[-1]) is op for move in line.moves(turn)
            ]
    return result


class _Line:
    """A buffer for some rows of a tensor."""

    def __init__(self, whole: Tensor, turns: list[list[Op]]) -> None:
        self._whole = whole
        self._ends, self._bases = [0], [whole.buffer.size]
        for ops in turns:
            written = (op.output.extent().stop for op in ops if op.output.buffer is whole.buffer)
            self._ends.append(max(written, default=self._ends[-1]))
        for ops in reversed(turns):
            touched = (x.offset for op in ops for x in (*op.inputs, op.output) if x.buffer is whole.buffer)
            self._bases.append(min([self._bases[-1], *touched]))
        self._bases = [base // 4 * 4 for base in reversed(self._bases)]
        size = max(end - base for end, base in zip(self._ends[1:], self._bases, strict=False))
        self._buffer = replace(whole.buffer, size=size)

    def located(self, tensor: Tensor, turn: int) -> Tensor:
        return replace(tensor, buffer=self._buffer, offset=tensor.offset - self._bases[turn])

    def moves(self, turn: int) -> list[Op]:
        base, end = self._bases[turn + 1], self._ends[turn + 1]
        if base >= end or base == self._bases[turn] or turn + 2 == len(self._bases):
            return []
        kept = replace(self._whole, offset=base, shape=((end - base) // self._whole.dtype.itemsize,))
        return [Rearrange.copy(kept.buffer.name, self.located(kept, turn), self.located(kept, turn + 1))]


def rolled(turns: list[list[Op]]) -> Iterator[Step]:
    """Turns that differ only by even moves of their tensors become a loop."""
    start = 0
    while start < len(turns):
        stop = start + 1
        moves = _moves(*turns[start : start + 2]) if stop < len(turns) else None
        while moves and stop < len(turns) and _moves(turns[stop - 1], turns[stop]) == moves:
            stop += 1
        if moves:
            body = tuple(map(_moving, turns[start], moves))
            yield Loop(f"{body[0].name} to {body[-1].name}, in bands of rows", stop - start, body)
        else:
            yield from turns[start]
        start = stop


def _moves(before: list[Op], after: list[Op]) -> list[list[int]] | None:
    """How far each tensor of each op has moved, if nothing else differs."""
    if len(before) != len(after) or not all(map(_alike, before, after)):
        return None
    return [
        [y.offset - x.offset for x, y in zip((*old.inputs, old.output), (*new.inputs, new.output), strict=True)]
        for old, new in zip(before, after, strict=True)
    ]


def _alike(first: object, second: object) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return (first.buffer, first.shape, first.encoding) == (second.buffer, second.shape, second.encoding)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_alike, first, second))
    if is_dataclass(first):
        return all(_alike(getattr(first, field.name), getattr(second, field.name)) for field in fields(first))
    return np.array_equal(np.asarray(first), np.asarray(second))


def _moving(op: Op, moves: list[int]) -> Op:
    *inputs, output = (replace(x, step=move) for x, move in zip((*op.inputs, op.output), moves, strict=True))
    return replace(op, inputs=tuple(inputs), output=output)
