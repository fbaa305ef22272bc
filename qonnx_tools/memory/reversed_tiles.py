"""Moving data back up the arena, by running a layer's row tiles from the last to the first.

An output that overlaps its input lies below it, so the overlap offsets of a long chain add up. In reversed tile order
the output lies above the input instead, and the chain starts its way down afresh.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from qonnx_tools.fixedpoint import divide_up, round_up
from qonnx_tools.memory.arena import Needs
from qonnx_tools.memory.liveness import ProgramPoint
from qonnx_tools.memory.loops import roll_loops
from qonnx_tools.program import Buffer, MemorySpace, Op, Program, Step, all_ops

_MOST_TILES = 16


def with_reversed_tiles(
    program: Program, points: Iterable[ProgramPoint], needs: Mapping[Op, Needs], capacity: int
) -> Program:
    """Reverses a layer wherever a chain would otherwise fall out of an arena of this size."""
    point_of = {point.op: point for point in points}
    steps: list[Step] = []
    highest = capacity  # The highest offset that the chain's latest tensor can have.
    for step in program.steps:
        overlap_offset = _overlap_offset_in_chain(point_of[step], needs[step]) if isinstance(step, Op) else None
        if not isinstance(step, Op) or overlap_offset is None:
            steps.append(step)
            highest = capacity
            continue
        input_bytes = step.inputs[0].nbytes
        output_bytes = step.output.nbytes
        room = capacity - point_of[step].bytes_in_use + input_bytes + output_bytes
        top = room - output_bytes
        highest = min(min(highest, room - input_bytes) - max(overlap_offset, 0), top)
        if input_bytes + output_bytes <= room:  # The output can stand clear of the input.
            steps.append(step)
            highest = top
        elif highest < 0:
            steps += _reversed(step, room) or [step]
            highest = top
        else:
            steps.append(step)
            scratch = needs[step].scratch
            if highest < scratch:  # The scratch has no room below the tensors, so they must leave it room above.
                extent = max(output_bytes, input_bytes + max(overlap_offset, 0))
                highest = min(highest, max(room - scratch - extent, 0))
    return replace(program, steps=tuple(steps))


def reversed_tiles_of(program: Program) -> set[Op]:
    """The row tiles of the layers that fill their output from its end."""
    layers: dict[tuple[Buffer, str], list[Op]] = {}
    for op, _ in all_ops(program.steps):
        layers.setdefault((op.output.buffer, op.name), []).append(op)
    return {op for tiles in layers.values() if _are_reversed(tiles) for op in tiles}


def _are_reversed(tiles: list[Op]) -> bool:
    first, last = tiles[0].output, tiles[-1].output
    is_update = any(x.buffer is first.buffer for op in tiles for x in op.inputs)
    accumulates = not all(tiling.row_bytes for op in tiles if (tiling := op.row_tiling()))
    return (first.step < 0 or last.offset < first.offset) and not is_update and not accumulates


def _overlap_offset_in_chain(point: ProgramPoint, need: Needs) -> int | None:
    """That of the first input, if the op turns this whole buffer, which nothing needs afterwards, into another."""
    op = point.op
    x, y = op.inputs[0], op.output
    are_whole = all(side.buffer.space is MemorySpace.ARENA and side.is_whole for side in (x, y))
    is_update = any(operand.buffer is y.buffer for operand in op.inputs)
    if not are_whole or is_update or x.buffer in point.live_out:
        return None
    return need.overlap_offsets[0]


def _reversed(op: Op, room: int) -> list[Step] | None:
    """In the fewest tiles with which its input and output fit the room together."""
    tiling = op.row_tiling()
    if tiling is None or not tiling.row_bytes:
        return None
    input_stops = tiling.bytes_read[0].stops
    for count in range(2, min(tiling.rows, _MOST_TILES) + 1):
        height = divide_up(tiling.rows, count)
        if height > 1:  # Kernels are fastest on even numbers of rows.
            height = round_up(height, 2)
        tiles = [range(start, min(start + height, tiling.rows)) for start in range(0, tiling.rows, height)]
        # Each tile of the output must lie above all that it, and the tiles yet to run, read.
        rise = max(input_stops[tile.stop - 1] - tile.start * tiling.row_bytes for tile in tiles)
        if rise + op.output.nbytes <= room:
            return list(roll_loops([tiling.slice_rows(tile.start, tile.stop) for tile in reversed(tiles)]))
    return None
