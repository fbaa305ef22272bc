"""Cutting one op into pieces that each take a short time: by rows, then by columns, and by output channels.

A piece is an ordinary smaller op. Where its operands are no single run of bytes, a copy makes them one.
"""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from qonnx_tools.fixedpoint import Array, divide_up
from qonnx_tools.program.access import Elementwise, Gather, Windowed
from qonnx_tools.program.constants import take_constants, with_fields
from qonnx_tools.program.op import Op
from qonnx_tools.program.ops import Conv, FloatConv, FloatMatMul, MatMul, Rearrange
from qonnx_tools.program.tensor import Tensor
from qonnx_tools.program.tiling import AlignedTiling, GatherTiling, Tiling

Bands: TypeAlias = list[list[Op]]
"""Pieces in the order in which they must run. Most bands differ only in where their tensors lie."""

_LEAST_FILL = 0.6
"""Tiles of one size share their code, which is worth making them this much shorter than they could be."""


def has_channel_groups(op: Op) -> bool:
    """Whether it can be cut by output channels."""
    return is_per_channel(op) or (isinstance(op, Conv | FloatConv) and op.groups == 1)


def is_per_channel(op: Op) -> bool:
    """Whether it is a window over each channel alone. A group of those needs a copy of its input channels."""
    if isinstance(op, Conv | FloatConv):
        return 1 < op.groups == op.output.channels == op.inputs[0].channels
    return isinstance(access := op.checked_access, Windowed) and access.per_channel


class Cutter:
    """For the ops of one layer. Their pieces share temporary buffers, and the weights of each group of channels."""

    def __init__(self, channels: int | None = None, is_reversed: bool = False) -> None:
        """`channels` is the most output channels of a piece, for ops that have channel groups.

        If the layer's row tiles run from the last to the first, so must their pieces, or no input is freed early.
        """
        self._channels = channels
        self._order = -1 if is_reversed else 1
        self._temporaries: dict[tuple[str, int], Tensor] = {}
        self._groups: dict[int, Array] = {}

    @property
    def temporary_bytes(self) -> int:
        """The most that is in use at once."""
        largest: dict[str, int] = {}
        for role, nbytes in self._temporaries:
            largest[role] = max(largest.get(role, 0), nbytes)
        return sum(largest.values())

    def bands(self, op: Op, tiles: int) -> Bands:
        """In at least so many tiles, or in as many as it has."""
        if tiles <= 1 and not self._channels:
            return [[op]]
        if _spoils_its_input(op):
            result = self.temporary("result", op.output)
            copy = Rearrange.copy(op.name, result, op.output)
            return self.bands(replace(op, output=result), tiles) + self._tiled(copy, tiles)
        return [[piece for tile in band for piece in self._grouped(tile)] for band in self._tiled(op, tiles)]

    def rows(self, op: Op) -> int:
        """The most bands that it can have."""
        tiling = self._tiling(op)
        return tiling.rows if tiling else 1

    def temporary(self, role: str, like: Tensor) -> Tensor:
        known = self._temporaries.setdefault((role, like.nbytes), Tensor.new(role, like.shape, like.type))
        return Tensor(known.buffer, like.shape, like.type)

    def cropping(self, role: str, op: Op, axis: int, kept: range) -> Op:
        """The copy of some columns or channels of the op's input to a temporary buffer."""
        (x,) = op.inputs
        index = np.arange(x.size, dtype=np.int32).reshape(x.shape).take(kept, axis)
        first = int(index.min())  # With the index counted from there, copies from different places share their code.
        source = x.part(first, (int(index.max()) + 1 - first,))
        return Rearrange(op.name, (source,), self.temporary(role, x.part(0, index.shape)), index - first)

    def _tiled(self, op: Op, tiles: int) -> Bands:
        tiling = self._tiling(op) if tiles > 1 else None
        if tiling is None:
            return [[op]]
        height = _height(tiling.rows, tiles)
        tiles_in_row = divide_up(tiles, tiling.rows)
        bands = []
        for start in range(0, tiling.rows, height)[:: self._order]:
            band = []
            for tile in tiling.slice_rows(start, min(start + height, tiling.rows)):
                is_helper = type(tile) is not type(op)
                band += [piece for each in self._tiled(tile, 1 if is_helper else tiles_in_row) for piece in each]
            bands.append(band)
        return bands

    def _tiling(self, op: Op) -> Tiling | None:
        """Along the outermost axis that can still be cut."""
        tiling = op.row_tiling() or self._inner_tiling(op)
        return tiling if tiling and tiling.rows > 1 else None

    def _inner_tiling(self, op: Op) -> Tiling | None:
        shape = op.output.shape
        access = op.checked_access
        if isinstance(op, MatMul | FloatMatMul):
            return _ProductTiling(op, axis=next((axis for axis in (0, 1) if shape[axis] > 1), 2))
        if isinstance(access, Windowed) and shape[0] == 1:
            overhang = access.window.overhang(1, op.inputs[0].shape[1], shape[1])
            return _ColumnTiling(op, access, self) if max(overhang) < access.window.span(1) else None
        if not shape or op.output.size > op.output.channels:
            return None
        if isinstance(access, Elementwise):
            return AlignedTiling(op, len(shape) - 1, access.per_position)
        return GatherTiling(op, access.index, len(shape) - 1) if isinstance(access, Gather) else None

    def _grouped(self, op: Op) -> list[Op]:
        """The groups of one pixel lie side by side in the output. Those of several are interleaved afterwards."""
        y = op.output
        if not self._channels or not has_channel_groups(op):
            return [op]
        pixels = y.size // y.channels
        planes = y if pixels == 1 else self.temporary("channel groups", y)
        pieces: list[Op] = []
        positions = []
        for start in range(0, y.channels, self._channels)[:: self._order]:
            group = range(start, min(start + self._channels, y.channels))
            output = planes.part(pixels * start, (*y.shape[:2], len(group)))
            pieces += self._group(op, group, output)
            positions.append(pixels * start + np.arange(output.size, dtype=np.int32).reshape(output.shape))
        if pixels == 1:
            return pieces
        # A narrower last group is an input of its own, so that each input is copied by regular loops.
        regular = pixels * (y.channels - y.channels % self._channels)
        sources = planes.part(0, (regular,)), planes.part(regular, (y.size - regular,))
        index = np.concatenate(positions[:: self._order], axis=2)
        return [*pieces, Rearrange(op.name, tuple(x for x in sources if x.size), y, index)]

    def _group(self, op: Op, group: range, output: Tensor) -> list[Op]:
        (x,) = op.inputs
        copies = []
        own: dict[str, Any] = {}
        if is_per_channel(op):
            copies.append(self.cropping("channels", op, 2, group))
            x = copies[0].output
        if isinstance(op, Conv | FloatConv):
            own["weights"] = self._groups.setdefault(group.start, op.weights[group])
            own["bias"] = op.bias[group]
            own["groups"] = len(group) if copies else 1
        else:
            op = take_constants(op, op.access.per_position, 2, np.array(group))
        if isinstance(op, Conv):
            own["multipliers"] = op.multipliers[group]
            own["fill"] = op.fill[group] if copies else op.fill
        return [*copies, with_fields(op, inputs=(x,), output=output, **own)]


def _height(rows: int, tiles: int) -> int:
    """Kernels are fastest on multiples of four, or else of two."""
    most = max(rows // tiles, 1)
    multiple = 4 if most >= 8 else min(most, 2)
    heights = range(most - most % multiple, 0, -multiple)
    return next((height for height in heights if rows % height == 0 and height >= _LEAST_FILL * most), heights[0])


def _spoils_its_input(op: Op) -> bool:
    """Whether it updates a buffer in such a way that one piece could overwrite what a later one reads."""
    y = op.output
    for x in op.inputs:
        if x.buffer is not y.buffer:
            continue
        if x.step != y.step:
            return True
        are_apart = x.extent().stop <= y.offset or y.extent().stop <= x.offset
        is_in_place = isinstance(op.checked_access, Elementwise) and x.extent() == y.extent() and x.shape == y.shape
        moves_down = isinstance(op, Rearrange) and op.is_copy and y.offset <= x.offset
        if not (are_apart or is_in_place or moves_down):
            return True
    return False


class _ColumnTiling(Tiling):
    """For one row of windows. If they span several rows of the input, a tile first copies out its columns of those."""

    def __init__(self, op: Op, access: Windowed, cutter: Cutter) -> None:
        super().__init__(op, axis=1)
        self._access = access
        self._cutter = cutter

    def slice_rows(self, start: int, stop: int) -> list[Op]:
        op = take_constants(self.op, self._access.per_position, 1, np.arange(start, stop))
        (x,) = op.inputs
        read, window = self._access.window.cropped(1, start, stop, x.shape[1])
        copies = [self._cutter.cropping("columns", op, 1, read)] if x.shape[0] > 1 else []
        strip = copies[0].output if copies else x.rows(read.start, read.stop, axis=1)
        return [*copies, with_fields(op, inputs=(strip,), output=op.output.rows(start, stop, 1), window=window)]


class _ProductTiling(Tiling):
    """By matrices, by the rows of one, or by the columns of one row."""

    def slice_rows(self, start: int, stop: int) -> list[Op]:
        left, right = self.op.inputs
        if self.axis == 0:
            left, right = (x.rows(start, stop) if x.shape[0] > 1 else x for x in (left, right))
        elif self.axis == 1:
            left = left.rows(start, stop, axis=1)
        else:
            right = right.rows(start, stop, axis=1)
        return [replace(self.op, inputs=(left, right), output=self.op.output.rows(start, stop, self.axis))]
