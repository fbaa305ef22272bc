"""Giving each buffer, and each op's scratch, its place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

from qonnx_tools.fixedpoint import round_up
from qonnx_tools.memory.liveness import Extent, ProgramPoint, extent_of, program_points
from qonnx_tools.memory.placement import Distances, Item, place
from qonnx_tools.program import Buffer, MemorySpace, Op, Program
from qonnx_tools.program.optimize.ports import may_feed_back

ARENA_ALIGNMENT = 16


@dataclass(frozen=True)
class Needs:
    """What the kernel of one op asks of memory."""

    scratch: int
    overlap_offsets: tuple[int | None, ...]
    """For each input: how many bytes below its start the output must start, if they overlap. None forbids overlap."""


@dataclass(frozen=True)
class Arena:
    """Every offset is a multiple of four."""

    size: int
    offsets: Mapping[Buffer, int]
    scratch: Mapping[Op, int]
    spare_for_inputs: int = 0
    """Its last bytes, if the inputs stay the caller's: a place for them, for callers that have none of their own."""

    @property
    def working_size(self) -> int:
        """The first bytes, to which all writes are confined."""
        return self.size - self.spare_for_inputs


def plan_arena(program: Program, needs: Mapping[Op, Needs], points: Sequence[ProgramPoint] | None = None) -> Arena:
    """`points` are the program's, if the caller has them already."""
    if points is None:
        points = program_points(program)
    buffers = {buffer: Item(buffer.size) for buffer in program.buffers(MemorySpace.ARENA)}
    scratch = {op: Item(need.scratch, is_scratch=True) for op, need in needs.items() if need.scratch}
    if not program.keeps_inputs:
        _separate_ports(program, buffers)
    for time, point in enumerate(points):
        op = point.op
        for buffer in point.in_use:
            buffers[buffer].used_at(time)
        if op.output.buffer.space is MemorySpace.ARENA:
            for buffer, distances in _clashes(point, needs[op]):
                if buffer is not op.output.buffer:
                    buffers[op.output.buffer].avoid(buffers[buffer], distances)
        if op in scratch:
            scratch[op].used_at(time)
            for buffer, extent in point.in_use.items():
                scratch[op].avoid(buffers[buffer], _overlapping(Extent(0, scratch[op].size), extent))
    offsets = place([*buffers.values(), *scratch.values()], least=peak_pressure(points, needs))
    end = max((offset + item.size for item, offset in offsets.items()), default=0)
    arena = Arena(
        size=round_up(end, ARENA_ALIGNMENT),
        offsets={buffer: offsets[item] for buffer, item in buffers.items()},
        scratch={op: offsets[item] for op, item in scratch.items()},
    )
    return _with_room_for(program.buffers(MemorySpace.INPUT), arena)


def _with_room_for(inputs: Sequence[Buffer], arena: Arena) -> Arena:
    offsets = dict(arena.offsets)
    end = arena.size
    for buffer in inputs:
        offsets[buffer] = end
        end += round_up(buffer.size, 4)
    size = round_up(end, ARENA_ALIGNMENT)
    return replace(arena, size=size, offsets=offsets, spare_for_inputs=size - arena.size)


def pressure(point: ProgramPoint, need: Needs) -> int:
    """The bytes in use while an op runs, if its output overlaps an input as far as it may."""
    y = point.op.output
    saved = 0
    if point.is_exact and y.buffer.space is MemorySpace.ARENA:
        for x, read, overlap_offset in zip(point.op.inputs, point.reads, need.overlap_offsets, strict=True):
            if overlap_offset is None or x.buffer.space is not MemorySpace.ARENA or x.buffer is y.buffer:
                continue
            still_needed = point.live_out.get(x.buffer)
            free_until = min(read.stop, still_needed.start) if still_needed else read.stop
            saved = max(saved, min(point.write.size - max(overlap_offset, 0), free_until - read.start))
    return point.bytes_in_use + need.scratch - saved


def peak_pressure(points: Sequence[ProgramPoint], needs: Mapping[Op, Needs]) -> int:
    return max((pressure(point, needs[point.op]) for point in points), default=0)


def allows_own_overlap(op: Op, need: Needs) -> bool:
    """An op that updates a buffer fixes the distance between its operands, and not every kernel can work at it."""
    y = op.output
    for x, overlap_offset in zip(op.inputs, need.overlap_offsets, strict=True):
        overlaps = x.buffer is y.buffer and extent_of(x).overlaps(extent_of(y))
        if overlaps and (overlap_offset is None or y.offset + overlap_offset > x.offset):
            return False
    return True


def _separate_ports(program: Program, buffers: Mapping[Buffer, Item]) -> None:
    """The caller writes all inputs before the first op, and may do so from the outputs."""
    inputs = [port.tensor for port in program.inputs]
    for x in inputs:
        buffers[x.buffer].used_at(-1)
    pairs = list(combinations(inputs, 2))
    if may_feed_back(program):
        pairs += product(inputs, [port.tensor for port in program.outputs])
    for first, second in pairs:
        if first.buffer is not second.buffer:
            buffers[first.buffer].avoid(buffers[second.buffer], _overlapping(extent_of(first), extent_of(second)))


def _overlapping(mine: Extent, other: Extent) -> Distances:
    """The distances between their buffers at which two extents share a byte."""
    return Distances(other.start - mine.stop, other.stop - mine.start)


def _clashes(point: ProgramPoint, need: Needs) -> Iterator[tuple[Buffer, Distances]]:
    """Where the op's output would destroy what is still needed."""
    for buffer, extent in point.live_out.items():
        yield buffer, _overlapping(point.write, extent)
    for x, read, overlap_offset in zip(point.op.inputs, point.reads, need.overlap_offsets, strict=True):
        if x.buffer.space is MemorySpace.ARENA:
            low, high = _overlapping(point.write, read)
            if overlap_offset is not None and point.is_exact:
                low = max(low, read.start - point.write.start - max(overlap_offset, 0))
            yield x.buffer, Distances(low, high)
