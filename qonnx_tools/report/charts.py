"""The geometry of the report's pictures, in a box of WIDTH by HEIGHT. The template draws it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.codegen import Build
from qonnx_tools.fixedpoint import Array
from qonnx_tools.memory.liveness import ProgramPoint, program_points
from qonnx_tools.program import Buffer

WIDTH, HEIGHT = 300, 200
_BINS = 60
_MOST_STEPS = 300


@dataclass(frozen=True)
class Chart:
    path: str
    """SVG path data."""
    low: float
    high: float
    """The ends of the horizontal axis."""

    @classmethod
    def histogram(cls, values: Array) -> Self:
        """Heights are logarithmic, as the rare values at the ends are those that set the scale."""
        reach = float(np.abs(values).max()) or 1
        heights = np.log1p(np.histogram(values.astype(np.float64), _BINS, (-reach, reach))[0])
        tops = np.rint(HEIGHT * (1 - heights / heights.max()))
        return cls(f"M0 {HEIGHT}{''.join(f'V{top:g}h{WIDTH // _BINS}' for top in tops)}V{HEIGHT}z", -reach, reach)

    @classmethod
    def scatter(cls, wanted: Array, got: Array) -> Self:
        """Both axes have the same range, so equal values lie on the diagonal."""
        both = np.nan_to_num(np.stack([wanted, got]), posinf=0, neginf=0).astype(np.float64)
        low, high = float(both.min()), float(both.max())
        across, up = (both - low) / (high - low or 1)
        points = np.unique(np.rint([across * WIDTH, (1 - up) * HEIGHT]).astype(int), axis=1)
        return cls("".join(f"M{x} {y}h0" for x, y in points.T), low, high)


@dataclass(frozen=True)
class Block:
    """Bytes of the arena that are in use from one step of the run to another."""

    name: str
    kind: str
    first: int
    last: int
    offset: int
    size: int


def arena_blocks(build: Build) -> list[Block]:
    """A step is one call of a kernel. Of a long run, only some evenly spaced steps are drawn."""
    points = program_points(build.program)
    stride = len(points) // _MOST_STEPS + 1
    ports = {port.tensor.buffer for port in (*build.program.inputs, *build.program.outputs)}
    blocks: list[Block] = []
    latest: dict[tuple[str, str, int, int], int] = {}
    for step in range(0, len(points), stride):
        last = min(step + stride, len(points)) - 1
        for key in _in_use(build, points[step], ports):
            if key in latest and blocks[latest[key]].last == step - 1:
                blocks[latest[key]] = replace(blocks[latest[key]], last=last)
            else:
                latest[key] = len(blocks)
                blocks.append(Block(*key[:2], step, last, *key[2:]))
    return blocks


def _in_use(build: Build, point: ProgramPoint, ports: set[Buffer]) -> Iterator[tuple[str, str, int, int]]:
    op = point.op
    for buffer, (start, stop) in point.in_use.items():
        yield buffer.name, "port" if buffer in ports else "tensor", build.arena.offsets[buffer] + start, stop - start
    if size := build.kernels[op].cost.scratch:
        yield op.name, "scratch", build.arena.scratch[op], size
