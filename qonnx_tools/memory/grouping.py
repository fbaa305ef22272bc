"""Finding the groups of ops that are worth fusing, from rough estimates. The caller plans the best ones exactly."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from qonnx_tools.fixedpoint import divide_up
from qonnx_tools.memory.fusion import Group
from qonnx_tools.memory.liveness import Extent, Extents, ProgramPoint, include
from qonnx_tools.program import MemorySpace, Op, Program, RowTiling, Step, all_ops
from qonnx_tools.program.optimize.uses import Uses

_MOST_OPS_IN_A_GROUP = 12
_CEILING_STEP = 0.9  # Each fusion's peak is at most this share of the one before.
_SCRATCH_SHARE = 1 / 4  # Of its larger tensor. A kernel with more scratch would undo what fusion saves.
_CYCLES_A_TILE = 150  # For the call, and for setting up.
_ROWS_LOST_A_TILE = 0.15  # What a kernel loses by starting again, in rows of its work.


class Load(NamedTuple):
    """One way to run an op by itself."""

    cycles: float
    extra: float
    """What it costs, in cycles, beyond the op's best way."""
    scratch: int
    pressure: int


class Segment(NamedTuple):
    """The steps from `start` up to `stop`, fused in tiles of `height` rows. One step with no height stays as it is."""

    start: int
    stop: int
    height: int | None


class _Option(NamedTuple):
    segment: Segment
    peak: int
    cycles: float
    """Beyond those of the ops' best ways."""


@dataclass(frozen=True)
class Fusion:
    """Some groups, with estimates of the peak of memory that they leave and the cycles that they add."""

    groups: tuple[Segment, ...]
    peak: int
    cycles: float

    @property
    def ops(self) -> int:
        return sum(group.stop - group.start for group in self.groups)


class Grouping:
    def __init__(self, program: Program, points: Sequence[ProgramPoint], loads: Mapping[Op, Sequence[Load]]) -> None:
        """Each op's loads go from the best to the one that needs the least memory."""
        self._program = program
        self._loads = loads
        self._uses = Uses(program)
        self._live_out = {point.op: point.live_out for point in points}
        self._tilings = [step.row_tiling() if isinstance(step, Op) else None for step in program.steps]
        self._fused_steps = cache(self._fuse)
        self._options = [[*self._alone(last), *self._ending_with(last)] for last in range(len(program.steps))]
        """For each step, the segments that end with it."""

    def fusions(self, cycles_an_op: float) -> Iterator[Fusion]:
        """The cheapest way to stay below ever lower ceilings. `cycles_an_op` prices the code that tiling adds."""
        peak = max((options[0].peak for options in self._options), default=0)
        while peak:
            fusion = self._cheapest(peak * _CEILING_STEP, cycles_an_op)
            if fusion is None:
                return
            if fusion.groups:
                yield fusion
            peak = fusion.peak

    def fused(self, fusion: Fusion) -> Program:
        steps = list(self._program.steps)
        for segment in reversed(fusion.groups):
            steps[segment.start : segment.stop] = self._fused_steps(segment)
        return replace(self._program, steps=tuple(steps))

    def _fuse(self, segment: Segment) -> list[Step]:
        assert segment.height is not None
        members = [tiling for tiling in self._tilings[segment.start : segment.stop] if tiling]
        end = self._uses.results[members[-1].op].position
        read = {x.buffer for member in members for x in member.op.inputs if x.buffer.space is MemorySpace.ARENA}
        dead_after = frozenset(buffer for buffer in read if self._uses.of[buffer][-1].position <= end)
        return Group(members, dead_after, segment.height).steps()

    def _cheapest(self, ceiling: float, cycles_an_op: float) -> Fusion | None:
        """Dynamic programming over the prefixes of the program."""
        prefix_costs = [0.0]

        def total_cost(option: _Option) -> float:
            if option.peak > ceiling:
                return math.inf
            start, stop, height = option.segment
            code = cycles_an_op * (stop - start) if height else 0
            return prefix_costs[start] + option.cycles + code

        best_endings = []
        for options in self._options:
            best_endings.append(min(options, key=total_cost))
            prefix_costs.append(total_cost(best_endings[-1]))
        if prefix_costs[-1] == math.inf:
            return None
        backwards = [best_endings[-1]]
        while backwards[-1].segment.start:
            backwards.append(best_endings[backwards[-1].segment.start - 1])
        return Fusion(
            groups=tuple(option.segment for option in reversed(backwards) if option.segment.height),
            peak=max(option.peak for option in backwards),
            cycles=sum(option.cycles for option in backwards),
        )

    def _alone(self, number: int) -> list[_Option]:
        step = self._program.steps[number]
        segment = Segment(number, number + 1, height=None)
        if isinstance(step, Op):
            return [_Option(segment, load.pressure, load.extra) for load in self._loads[step]]
        peak = max((self._loads[op][-1].pressure for op, _ in all_ops(step.body)), default=0)
        return [_Option(segment, peak, cycles=0)]

    def _ending_with(self, last: int) -> Iterator[_Option]:
        """Groups of each length, with tiles of 1, 2, 4 and so on rows."""
        members = self._longest_group(last)
        if len(members) < 2:
            return
        rows = members[0].rows
        if not members[0].row_bytes:  # A global pool may see a whole flattened image as its rows.
            rows = min(rows, members[1].rows)
        loads = [self._load_in_tiles(member.op) for member in members]
        last_height = 1
        while last_height < rows:
            share = last_height / rows
            estimate = _Estimate(self._live_out[members[0].op], share)
            fewest_rows = members[0].rows
            for count, (member, load) in enumerate(zip(members, loads, strict=True), 1):
                estimate.prepend(member, load)
                fewest_rows = min(fewest_rows, member.rows)
                height = round(share * fewest_rows)
                if count > 1 and 0 < height < fewest_rows:
                    yield _Option(Segment(last + 1 - count, last + 1, height), estimate.peak, estimate.cycles)
            last_height *= 2

    def _longest_group(self, last: int) -> list[RowTiling]:
        """Of those that end with this step. Its members come last first."""
        members: list[RowTiling] = []
        for tiling in reversed(self._tilings[max(last + 1 - _MOST_OPS_IN_A_GROUP, 0) : last + 1]):
            if tiling is None:
                break
            op = tiling.op
            if members and not (tiling.row_bytes and self._uses.sole_writer(op.output.buffer)):
                break
            # Tiles of the result would overwrite rows that later tiles still read.
            result = members[0].op.output if members else op.output
            if any(x.buffer is result.buffer for x in op.inputs):
                break
            members.append(tiling)
        return members

    def _load_in_tiles(self, op: Op) -> Load:
        """The best with little scratch, or else the one that needs the least memory."""
        most_scratch = _SCRATCH_SHARE * max(op.inputs[0].nbytes, op.output.nbytes)
        for load in self._loads[op]:
            if load.scratch <= most_scratch:
                return load
        return self._loads[op][-1]


class _Estimate:
    """The memory and the extra cycles of a group that grows from its end, judged by a tile in the middle."""

    def __init__(self, live_out: Extents, share: float) -> None:
        """`live_out` is that of the group's last op. A tile is this `share` of each member's rows."""
        self._outliving = {buffer: extent.size for buffer, extent in live_out.items()}
        self._share = share
        self._demand: Extents = {}
        """What the tile reads of the buffers that no member so far writes."""
        self._largest_result = 0
        self._line_buffers = 0
        self._scratch = 0
        self.cycles = 0.0

    def prepend(self, member: RowTiling, load: Load) -> None:
        y = member.op.output
        rows = math.ceil(self._share * member.rows)
        stop = (member.rows + rows) // 2
        if demand := self._demand.pop(y.buffer, None):
            stop = min(max(divide_up(demand.stop, member.row_bytes), rows), member.rows)
            self._line_buffers += max(demand.size, rows * member.row_bytes)
        for x, read in zip(member.op.inputs, member.bytes_read, strict=True):
            if x.buffer.space is MemorySpace.ARENA:
                include(self._demand, x.buffer, Extent(read.starts[stop - rows], read.stops[stop - 1]))
        self._largest_result = max(self._largest_result, min(y.nbytes, self._outliving.get(y.buffer, 0)))
        self._scratch = max(self._scratch, load.scratch)
        cycles_a_tile = _CYCLES_A_TILE + _ROWS_LOST_A_TILE * load.cycles / member.rows
        self.cycles += load.extra + cycles_a_tile / self._share

    @property
    def peak(self) -> int:
        consumed = {buffer: demand for buffer, demand in self._demand.items() if buffer not in self._outliving}
        # One result can take the place of the rows of one input that the group has finished reading.
        freed = max((buffer.size - demand.size for buffer, demand in consumed.items()), default=0)
        reused = min(self._largest_result, freed)
        tensors = sum(self._outliving.values()) + sum(buffer.size for buffer in consumed) - reused
        return tensors + self._line_buffers + self._scratch
