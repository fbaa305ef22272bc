"""The geometry of the report's pictures, in a box of WIDTH by HEIGHT. The template draws it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen import Build
from qonnx_tools.fixedpoint import Array
from qonnx_tools.memory.liveness import ProgramPoint, program_points
from qonnx_tools.program import Buffer

WIDTH = 300
HEIGHT = 200
_BINS = 60
_MAX_STEPS = 300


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
        max_abs = float(np.abs(values).max()) or 1
        counts, _ = np.histogram(values.astype(np.float64), _BINS, (-max_abs, max_abs))
        heights = np.log1p(counts)
        tops = np.rint(HEIGHT * (1 - heights / heights.max()))  # SVG's y axis points down.
        bars = "".join(f"V{top:g}h{WIDTH // _BINS}" for top in tops)
        return cls(f"M0 {HEIGHT}{bars}V{HEIGHT}z", low=-max_abs, high=max_abs)

    @classmethod
    def scatter(cls, wanted: Array, got: Array) -> Self:
        """Both axes have the same range, so equal values lie on the diagonal."""
        both = np.nan_to_num(np.stack([wanted, got]), posinf=0, neginf=0).astype(np.float64)
        low = float(both.min())
        high = float(both.max())
        across, up = (both - low) / (high - low or 1)
        pixels = np.rint([across * WIDTH, (1 - up) * HEIGHT]).astype(int)
        # A line of no length is drawn as a dot, by its round caps.
        dots = "".join(f"M{x} {y}h0" for x, y in np.unique(pixels, axis=1).T)
        return cls(dots, low, high)


@dataclass(frozen=True)
class Block:
    """Bytes of the arena that are in use from one step of the run to another."""

    name: str
    kind: str
    """A CSS class: `port` for an input or output, `tensor` or `scratch`."""
    first: int
    last: int
    offset: int
    size: int


class _Region(NamedTuple):
    """Bytes of the arena that are in use at one step."""

    name: str
    kind: str
    offset: int
    size: int


def arena_blocks(build: Build) -> list[Block]:
    """A step is one call of a kernel. Of a long run, only some evenly spaced steps are drawn."""
    points = program_points(build.program)
    stride = len(points) // _MAX_STEPS + 1
    ports = {port.tensor.buffer for port in (*build.program.inputs, *build.program.outputs)}
    blocks: list[Block] = []
    latest_block: dict[_Region, int] = {}
    for step in range(0, len(points), stride):
        last = min(step + stride, len(points)) - 1
        for region in _regions_in_use(build, points[step], ports):
            index = latest_block.get(region)
            if index is not None and blocks[index].last == step - 1:
                blocks[index] = replace(blocks[index], last=last)
            else:
                latest_block[region] = len(blocks)
                blocks.append(
                    Block(region.name, region.kind, first=step, last=last, offset=region.offset, size=region.size)
                )
    return blocks


def _regions_in_use(build: Build, point: ProgramPoint, ports: set[Buffer]) -> Iterator[_Region]:
    for buffer, (start, stop) in point.in_use.items():
        kind = "port" if buffer in ports else "tensor"
        yield _Region(buffer.name, kind, offset=build.arena.offsets[buffer] + start, size=stop - start)
    op = point.op
    if size := build.kernels[op].cost.scratch:
        yield _Region(op.name, "scratch", offset=build.arena.scratch[op], size=size)
