"""Giving each buffer, and each op's scratch, its place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from qonnx_tools.fixedpoint import round_up
from qonnx_tools.memory.liveness import Extent, Moment, extent_of, hull, moments_of
from qonnx_tools.memory.placement import Item, place
from qonnx_tools.program import Buffer, MemorySpace, Op, Program
from qonnx_tools.program.optimize.ports import may_feed_back


@dataclass(frozen=True)
class Needs:
    """What the kernel of one op asks of memory."""

    scratch: int
    overlap_offsets: tuple[int | None, ...]
    """For each input: the output may overlap it if `output address + lead <= input address`. None forbids that."""


@dataclass(frozen=True)
class Arena:
    """Every offset is a multiple of four."""

    size: int
    offsets: Mapping[Buffer, int]
    scratch: Mapping[Op, int]


def plan_arena(program: Program, needs: Mapping[Op, Needs], moments: Sequence[Moment] | None = None) -> Arena:
    """`moments` are the program's, if the caller has them already."""
    moments = moments_of(program) if moments is None else moments
    buffers = {buffer: Item(buffer.size) for buffer in program.buffers(MemorySpace.ARENA)}
    scratch = {op: Item(need.scratch, is_scratch=True) for op, need in needs.items() if need.scratch}
    for port in program.inputs:
        buffers[port.tensor.buffer].used_at(-1)
    inputs, outputs = ([port.tensor for port in side] for side in (program.inputs, program.outputs))
    for first, second in (*combinations(inputs, 2), *product(inputs, outputs * may_feed_back(program))):
        if first.buffer is not second.buffer:
            buffers[first.buffer].avoid(buffers[second.buffer], *_meeting(extent_of(first), extent_of(second)))
    for time, moment in enumerate(moments):
        op, need = moment.op, needs[moment.op]
        present = _present(moment)
        for buffer in present:
            buffers[buffer].used_at(time)
        if op.output.buffer.space is MemorySpace.ARENA:
            for buffer, forbidden in _clashes(moment, need):
                if buffer is not op.output.buffer:
                    buffers[op.output.buffer].avoid(buffers[buffer], *forbidden)
        if need.scratch:
            scratch[op].used_at(time)
            for buffer, extent in present.items():
                scratch[op].avoid(buffers[buffer], *_meeting((0, need.scratch), extent))
    least = max((pressure(moment, needs[moment.op]) for moment in moments), default=0)
    offsets = place([*buffers.values(), *scratch.values()], least)
    end = max((offset + item.size for item, offset in offsets.items()), default=0)
    return Arena(
        round_up(end, 16),
        {buffer: offsets[item] for buffer, item in buffers.items()},
        {op: offsets[item] for op, item in scratch.items()},
    )


def pressure(moment: Moment, need: Needs) -> int:
    """The bytes in use while an op runs, if its output overlaps an input as far as it may."""
    op, written = moment.op, moment.write[1] - moment.write[0]
    saved = 0
    for x, read, lead in zip(op.inputs, moment.reads, need.overlap_offsets, strict=True):
        if lead is not None and moment.is_exact and x.buffer.space is op.output.buffer.space is MemorySpace.ARENA:
            freed = min(read[1], moment.after.get(x.buffer, read[::-1])[0]) - read[0]
            saved = max(saved, min(written - max(lead, 0), freed) * (x.buffer is not op.output.buffer))
    return sum(stop - start for start, stop in _present(moment).values()) + need.scratch - saved


def allows_own_overlap(op: Op, need: Needs) -> bool:
    """An op that updates a buffer fixes the distance between its operands, and not every kernel can work at it."""
    y = op.output
    for x, lead in zip(op.inputs, need.overlap_offsets, strict=True):
        overlaps = x.buffer is y.buffer and x.offset < y.offset + y.nbytes and y.offset < x.offset + x.nbytes
        if overlaps and (lead is None or y.offset + lead > x.offset):
            return False
    return True


def _present(moment: Moment) -> dict[Buffer, Extent]:
    present = dict(moment.after)
    for x, extent in zip((*moment.op.inputs, moment.op.output), (*moment.reads, moment.write), strict=True):
        if x.buffer.space is MemorySpace.ARENA:
            present[x.buffer] = hull(present.get(x.buffer, extent), extent)
    return present


def _meeting(mine: Extent, other: Extent) -> tuple[int, int]:
    """The extents share a byte if my buffer's offset, less the other's, lies strictly between these two."""
    return other[0] - mine[1], other[1] - mine[0]


def _clashes(moment: Moment, need: Needs) -> Iterator[tuple[Buffer, tuple[int, int]]]:
    """Where the op's output would destroy what is still needed."""
    for buffer, extent in moment.after.items():
        yield buffer, _meeting(moment.write, extent)
    for x, read, lead in zip(moment.op.inputs, moment.reads, need.overlap_offsets, strict=True):
        if x.buffer.space is MemorySpace.ARENA:
            low, high = _meeting(moment.write, read)
            if lead is not None and moment.is_exact:
                low = max(low, read[0] - moment.write[0] - max(lead, 0))
            yield x.buffer, (low, high)
