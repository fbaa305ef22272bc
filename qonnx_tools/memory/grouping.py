"""Finding the groups of ops that are worth fusing, from rough estimates. The caller plans the best ones exactly."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from qonnx_tools.memory.fusion import Group
from qonnx_tools.memory.liveness import Extent, Moment, hull
from qonnx_tools.program import Buffer, MemorySpace, Op, Program, RowTiling, Step, all_ops
from qonnx_tools.program.optimize.uses import Uses

_LONGEST = 12  # Ops in a group.
_CEILING_STEP = 0.9
_SCRATCH_SHARE = 1 / 4  # Of its larger tensor. A kernel with more scratch would undo what fusion saves.
_CYCLES_A_BAND = 150  # For the call, and for setting up.
_ROWS_A_BAND = 0.15  # What a kernel loses by starting again, in rows of its work.


class Load(NamedTuple):
    """One way to run an op by itself."""

    cycles: float
    extra: float
    """What it costs, in cycles, beyond the op's best way."""
    scratch: int
    pressure: int


class _Option(NamedTuple):
    """The steps from `start` up to `stop`, in bands of `height` rows. One step with no height stays as it is."""

    start: int
    stop: int
    height: int
    peak: int
    cycles: float


@dataclass(frozen=True)
class Fusion:
    """Some groups, with estimates of the peak of memory that they leave and the cycles that they add."""

    groups: tuple[tuple[int, int, int], ...]
    peak: int
    cycles: float

    @property
    def ops(self) -> int:
        return sum(stop - start for start, stop, _ in self.groups)


class Grouping:
    def __init__(self, program: Program, moments: Sequence[Moment], loads: Mapping[Op, Sequence[Load]]) -> None:
        """Each op's loads go from the best to the one that needs the least memory."""
        self._program, self._loads, self._uses = program, loads, Uses(program)
        self._after = {moment.op: moment.after for moment in moments}
        self._bands, self._banded_load = cache(lambda op: op.row_tiling()), cache(self._modest_load)
        self._group_steps = cache(self._steps_of)
        self._options = [[*self._alone(last), *self._ending_with(last)] for last in range(len(program.steps))]

    def fusions(self, cycles_an_op: float) -> Iterator[Fusion]:
        """The cheapest way to stay below ever lower ceilings. `cycles_an_op` prices the code that banding adds."""
        ceiling = max((options[0].peak for options in self._options), default=0)
        while ceiling and (fusion := self._cheapest(ceiling * _CEILING_STEP, cycles_an_op)):
            yield from [fusion] * bool(fusion.groups)
            ceiling = fusion.peak

    def fused(self, fusion: Fusion) -> Program:
        steps = list(self._program.steps)
        for start, stop, height in reversed(fusion.groups):
            steps[start:stop] = self._group_steps(start, stop, height)
        return replace(self._program, steps=tuple(steps))

    def _steps_of(self, start: int, stop: int, height: int) -> list[Step]:
        members = [bands for step in self._program.steps[start:stop] if (bands := self._bands(step))]
        end, read = self._uses.results[members[-1].op].position, (x.buffer for m in members for x in m.op.inputs)
        spent = (x for x in read if x.space is MemorySpace.ARENA and self._uses.of[x][-1].position <= end)
        return Group(members, frozenset(spent), height).steps()

    def _cheapest(self, ceiling: float, cycles_an_op: float) -> Fusion | None:
        costs, chosen = [0.0], list[_Option]()
        for options in self._options:
            totals = [
                costs[option.start] + option.cycles + cycles_an_op * (option.stop - option.start) * bool(option.height)
                if option.peak <= ceiling
                else math.inf
                for option in options
            ]
            costs.append(min(totals))
            chosen.append(options[totals.index(costs[-1])])
        if costs[-1] == math.inf:
            return None
        path = [chosen[-1]]
        while path[-1].start:
            path.append(chosen[path[-1].start - 1])
        groups = tuple(option[:3] for option in reversed(path) if option.height)
        return Fusion(groups, max(option.peak for option in path), sum(option.cycles for option in path))

    def _alone(self, number: int) -> list[_Option]:
        step = self._program.steps[number]
        if isinstance(step, Op):
            return [_Option(number, number + 1, 0, load.pressure, load.extra) for load in self._loads[step]]
        peak = max((self._loads[op][-1].pressure for op, _ in all_ops(step.body)), default=0)
        return [_Option(number, number + 1, 0, peak, 0)]

    def _modest_load(self, op: Op) -> Load:
        loads, largest = self._loads[op], max(op.inputs[0].nbytes, op.output.nbytes)
        return next((load for load in loads if load.scratch <= _SCRATCH_SHARE * largest), loads[-1])

    def _members(self, last: int) -> list[RowTiling]:
        """The longest group that ends with this step, backwards."""
        members: list[RowTiling] = []
        for step in reversed(self._program.steps[max(last + 1 - _LONGEST, 0) : last + 1]):
            if not isinstance(step, Op) or not (bands := self._bands(step)):
                break
            if members and not (bands.row_bytes and self._uses.sole_writer(step.output.buffer)):
                break
            if any(x.buffer is (members[0].op if members else step).output.buffer for x in step.inputs):
                break
            members.append(bands)
        return members

    def _ending_with(self, last: int) -> Iterator[_Option]:
        members = self._members(last)
        rows = members[0].rows if len(members) > 1 else 0
        rows = rows if not members or members[0].row_bytes else min(member.rows for member in members[:2])
        for height in (1 << bits for bits in range(rows.bit_length()) if 1 << bits < rows):
            yield from self._estimates(last, members, height / rows)

    def _estimates(self, last: int, members: list[RowTiling], share: float) -> Iterator[_Option]:
        """For ever longer groups, from a band in the middle that is this share of the whole."""
        after = {buffer: stop - start for buffer, (start, stop) in self._after[members[0].op].items()}
        asked: dict[Buffer, Extent] = {}
        staying, made, lines, scratch, cycles, fewest = sum(after.values()), 0, 0, 0, 0.0, members[0].rows
        for count, member in enumerate(members, 1):
            op, load, rows = member.op, self._banded_load(member.op), math.ceil(share * member.rows)
            stop = (member.rows + rows) // 2
            if window := asked.pop(op.output.buffer, None):
                stop = min(max(-(-window[1] // member.row_bytes), rows), member.rows)
                lines += max(window[1] - window[0], rows * member.row_bytes)
            for x, (firsts, ends) in zip(op.inputs, member.bytes_read, strict=True):
                if x.buffer.space is MemorySpace.ARENA:
                    extent = firsts[stop - rows], ends[stop - 1]
                    asked[x.buffer] = hull(asked.get(x.buffer, extent), extent)
            made = max(made, min(op.output.nbytes, after.get(op.output.buffer, 0)))
            scratch, fewest = max(scratch, load.scratch), min(fewest, member.rows)
            cycles += load.extra + (_CYCLES_A_BAND + _ROWS_A_BAND * load.cycles / member.rows) / share
            # One result can take the place of the rows of one input that the group has finished reading.
            consumed = [(x.size, end - first) for x, (first, end) in asked.items() if x not in after]
            reused = min(made, max((size - unread for size, unread in consumed), default=0))
            peak = staying + sum(size for size, _ in consumed) - reused + lines + scratch
            if count > 1 and (height := round(share * fewest)) and height < fewest:
                yield _Option(last + 1 - count, last + 1, height, peak, cycles)
