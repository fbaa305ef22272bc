"""Running a group of ops tile by tile, so that the tensors between them never exist as a whole.

Nothing is computed twice. A tensor between two ops either keeps its buffer, of which only a few rows are in use at a
time, so that the planner lets it slide through the arena beside its neighbours; or it gets a line buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from qonnx_tools.fixedpoint import divide_up, round_up
from qonnx_tools.memory.line_buffers import with_line_buffers
from qonnx_tools.memory.loops import roll_loops
from qonnx_tools.program import Buffer, Op, RowTiling, Step

_USUAL_HALO = 2  # The rows beyond a tile that a line buffer holds anyway, for a 3x3 window.

Progress = list[int]
"""The rows that each member of a group has done."""


@dataclass(frozen=True, eq=False)
class Group:
    members: Sequence[RowTiling]
    """In an order in which they can run. One whose output another reads is the only writer of that buffer."""
    dead_after: frozenset[Buffer]
    """The buffers of the arena that the group reads, and that nothing needs once it is done."""
    height: int
    """The rows of a tile, in the member with the fewest rows."""

    def steps(self) -> list[Step]:
        iterations = []
        done = [0] * len(self.members)
        for wanted in self._schedule():
            ops: list[Op] = []
            for member, start, stop in zip(self.members, done, wanted, strict=True):
                if start < stop:
                    ops += member.slice_rows(start, stop)
            if ops:
                iterations.append(ops)
            done = wanted
        return list(roll_loops(with_line_buffers(iterations, self._line_buffered)))

    @cached_property
    def _fewest_rows(self) -> int:
        return min(member.rows for member in self.members)

    @cached_property
    def _line_buffered(self) -> set[Buffer]:
        """Sliding copies nothing, and costs no room beside a tensor of the same size that is filling or emptying."""
        written = {member.op.output.buffer for member in self.members}
        consumed = self.dead_after - written
        sizes = [member.op.output.nbytes for member in self.members if self._is_result(member)]
        for member in self.members:
            for x, (starts, stops) in zip(member.op.inputs, member.bytes_read, strict=True):
                first_row = stops[0] - starts[0]
                last_row = stops[-1] - starts[-1]
                if x.buffer in consumed and first_row + last_row < x.nbytes:  # It empties as the rows go by.
                    sizes.append(x.nbytes)
        return {buffer for buffer in self.dead_after & written if buffer.size != max(sizes)}

    def _schedule(self) -> list[Progress]:
        """The progress after each iteration. The members that give the group's results set the pace."""
        schedule = []
        for iterations in range(1, divide_up(self._fewest_rows, self.height) + 1):
            results = [self._pace(member, iterations) if self._is_result(member) else 0 for member in self.members]
            schedule.append(self._with_demand_met(results))
        # The first results reach far into the early members. Those get a head start, or line buffers would hold it all.
        while any(map(self._is_crowded, self.members, schedule[0])):
            fewer = [max(rows - self._pace(member), 0) for member, rows in zip(self.members, schedule[0], strict=True)]
            earlier = self._with_demand_met(fewer)
            if earlier == schedule[0]:
                break
            schedule.insert(0, earlier)
        return schedule

    def _pace(self, member: RowTiling, iterations: int = 1) -> int:
        """The rows that a member does in some iterations, if all are to finish together."""
        return divide_up(iterations * self.height * member.rows, self._fewest_rows)

    def _is_result(self, member: RowTiling) -> bool:
        return member.op.output.buffer not in self.dead_after

    def _is_crowded(self, member: RowTiling, rows: int) -> bool:
        return member.op.output.buffer in self._line_buffered and rows > self._pace(member) + _USUAL_HALO

    def _with_demand_met(self, least: Progress) -> Progress:
        """Each member also gives what its readers ask for."""
        demand: dict[Buffer, int] = {}  # In bytes.
        backwards = []
        for member, rows in zip(reversed(self.members), reversed(least), strict=True):
            if member.op.output.buffer in demand:
                rows = max(rows, divide_up(demand[member.op.output.buffer], member.row_bytes))
            if self.height % 2 == 0:  # Kernels are fastest on even numbers of rows.
                rows = round_up(rows, 2)
            rows = min(rows, member.rows)
            backwards.append(rows)
            for x, read in zip(member.op.inputs, member.bytes_read, strict=True):
                stop = read.stops[rows - 1] if rows else 0
                demand[x.buffer] = max(demand.get(x.buffer, 0), stop)
        return backwards[::-1]
