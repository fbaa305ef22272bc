"""Lifting data back up the arena, by running a layer from its last rows to its first.

An output that overlaps its input lies below it, so the leads of a long chain add up. In bands that run backwards, the
output lies above the input instead, and the chain starts its way down afresh.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from qonnx_tools.memory.arena import Needs, pressure
from qonnx_tools.memory.fusion import rolled
from qonnx_tools.memory.liveness import Moment
from qonnx_tools.program import MemorySpace, Op, Program, Step

_MOST_BANDS = 16


def lifted(program: Program, moments: Iterable[Moment], needs: Mapping[Op, Needs], capacity: int) -> Program:
    """With a lift wherever a chain would otherwise fall out of an arena of this size."""
    when = {moment.op: moment for moment in moments}
    steps, height = list[Step](), capacity
    for step in program.steps:
        if (
            not isinstance(step, Op)
            or not _is_link(step, when[step])
            or (lead := needs[step].overlap_offsets[0]) is None
        ):
            steps.append(step)
            height = capacity
            continue
        x, y = step.inputs[0].nbytes, step.output.nbytes
        room = capacity - pressure(when[step], Needs(0, (None,) * len(step.inputs))) + x + y
        height = min(min(height, room - x) - max(lead, 0), room - y)  # The highest place that the output can have.
        backwards = next(_backwards(step, room), None) if height < 0 and x + y > room else None
        steps += backwards or [step]
        if height < 0 or x + y <= room:
            height = room - y
    return replace(program, steps=tuple(steps))


def _is_link(op: Op, moment: Moment) -> bool:
    """Whether the op turns a whole buffer, which nothing needs afterwards, into another."""
    x, y = op.inputs[0], op.output
    is_whole = all(side.buffer.space is MemorySpace.ARENA and side.nbytes == side.buffer.size for side in (x, y))
    return is_whole and x.buffer not in moment.after and all(side.buffer is not y.buffer for side in op.inputs)


def _backwards(op: Op, room: int) -> Iterator[list[Step]]:
    """Cuts whose input and output fit the room together, those with the fewest bands first."""
    if not (bands := op.row_tiling()) or not bands.row_bytes:
        return
    (_, ends), *_ = bands.bytes_read
    for count in range(2, min(bands.rows, _MOST_BANDS) + 1):
        height = -(-bands.rows // count)
        height += height % 2 * (height > 1)
        cuts = [(start, min(start + height, bands.rows)) for start in range(0, bands.rows, height)]
        if max(ends[stop - 1] - start * bands.row_bytes for start, stop in cuts) + op.output.nbytes <= room:
            yield list(rolled([bands.slice_rows(*cut) for cut in reversed(cuts)]))
