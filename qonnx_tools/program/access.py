"""Which elements of its inputs each element of an op's output depends on, and what follows from that.

Row tiling and channel pruning rebuild an op on parts of its tensors, so they must know which of its constants to cut
with them. An access names the op's fields that hold tables, as `per_position` or as `shared`. An op with a table that
is named in neither is left whole.
"""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.constants import (
    OpType,
    broadcast_to_output,
    broadcasts,
    has_other_tables,
    is_scalar,
    take_constants,
    with_fields,
)
from qonnx_tools.program.interval import Interval
from qonnx_tools.program.tensor import ChannelMask, MemorySpace, Tensor
from qonnx_tools.program.tiling import AlignedTiling, FrameTiling, GatherTiling, RowTiling, WindowTiling, outermost_axis
from qonnx_tools.program.window import Window

if TYPE_CHECKING:
    from qonnx_tools.program.op import Op


@dataclass(frozen=True, eq=False)
class Access:
    """The base of the patterns. Its methods are the defaults of those of `Op`, and promise nothing."""

    _: KW_ONLY
    per_position: tuple[str, ...] = ()
    """The fields with arrays or `Multipliers` that broadcast to the output's shape. They are cut as the output is."""
    shared: tuple[str, ...] = ()
    """The fields with tables that every part of the output uses whole and alike."""

    def describes(self, op: "Op") -> bool:
        """Whether the op's operands fit the pattern, and all its tables are accounted for."""
        return self._accounts_for_tables(op)

    def bounds(self, op: "Op", *inputs: Interval) -> Interval | None:
        return None

    def row_tiling(self, op: "Op") -> RowTiling | None:
        return None

    def tied_inputs(self, op: "Op") -> tuple[Tensor, ...]:
        return ()

    def keep_channels(self, op: OpType, kept: ChannelMask, *kept_inputs: ChannelMask) -> OpType:
        return take_constants(op, self.per_position, len(op.output.shape) - 1, np.flatnonzero(kept))

    def _accounts_for_tables(self, op: "Op", *geometry: str) -> bool:
        named = (*self.per_position, *self.shared, *geometry)
        return broadcast_to_output(op, self.per_position) and not has_other_tables(op, named)


@dataclass(frozen=True, eq=False)
class Opaque(Access):
    """Any element may depend on any other."""


@dataclass(frozen=True, eq=False)
class Elementwise(Access):
    """Each element depends on the same element of each input. Inputs have the output's rank, and broadcast to it."""

    def describes(self, op: "Op") -> bool:
        shape = op.output.shape
        fits = all(len(x.shape) == len(shape) and broadcasts(x.shape, shape) for x in op.inputs)
        return fits and self._accounts_for_tables(op)

    def is_uniform(self, op: "Op") -> bool:
        """Whether the op is the same function at every position."""
        return all(is_scalar(getattr(op, name)) for name in self.per_position)

    def bounds(self, op: "Op", *inputs: Interval) -> Interval | None:
        """Nothing is known of the function, but it can be evaluated where every input channel is constant."""
        is_constant = np.ones(op.output.channels, bool)
        for given in inputs:
            is_constant &= given.low == given.high
        if not is_constant.any():
            return None
        sample = [np.full((1, *x.shape), given.low) for x, given in zip(op.inputs, inputs, strict=True)]
        seen = Interval.spanning(op.evaluate(*sample).reshape(-1, op.output.channels))
        low, high = op.output.encoding.span
        return Interval(np.where(is_constant, seen.low, low), np.where(is_constant, seen.high, high))

    def row_tiling(self, op: "Op") -> RowTiling | None:
        return AlignedTiling(op, outermost_axis(op.output), self.per_position)

    def tied_inputs(self, op: "Op") -> tuple[Tensor, ...]:
        return tuple(x for x in op.inputs if x.channels == op.output.channels)


@dataclass(frozen=True, eq=False)
class Rowwise(Access):
    """Each row, along the first axis, depends on the same row of each input. An input with one row serves all."""

    def describes(self, op: "Op") -> bool:
        has_rows = all(len(x.shape) > 1 for x in op.operands)
        fits = has_rows and all(x.shape[0] in (1, op.output.shape[0]) for x in op.inputs)
        return fits and self._accounts_for_tables(op)

    def row_tiling(self, op: "Op") -> RowTiling | None:
        return AlignedTiling(op, 0, self.per_position)


@dataclass(frozen=True, eq=False)
class Windowed(Access):
    """Each pixel depends on a window of one (rows, columns, channels) image. Padding, if it counts, is constant."""

    window: Window
    """The op's own field `window`, which each tile replaces."""
    _: KW_ONLY
    per_channel: bool = False
    """Whether each channel of the output depends on the same channel of the input alone."""

    def describes(self, op: "Op") -> bool:
        fits = len(op.inputs) == 1 and len(op.inputs[0].shape) == len(op.output.shape) == 3
        return fits and _holds(op, "window", self.window) and self._accounts_for_tables(op, "window")

    def row_tiling(self, op: "Op") -> RowTiling | None:
        overhang = self.window.overhang(0, op.inputs[0].shape[0], op.output.shape[0])
        if max(overhang) >= self.window.span(0):  # A tile could lie wholly in the padding, and so have no input.
            return None
        return WindowTiling(op, self.window, self.per_position)

    def tied_inputs(self, op: "Op") -> tuple[Tensor, ...]:
        return op.inputs if self.per_channel else ()


@dataclass(frozen=True, eq=False)
class Framed(Access):
    """Frame `n` of each row of (rows, frames, ...) depends on `length` samples of (rows, samples), from `n * hop`."""

    hop: int
    length: int

    def row_tiling(self, op: "Op") -> RowTiling | None:
        if op.output.shape[0] > 1:
            return AlignedTiling(op, 0, self.per_position)
        return FrameTiling(op, self.hop, self.length, self.per_position) if op.output.shape[1] > 1 else None


@dataclass(frozen=True, eq=False)
class Gather(Access):
    """Each element is one element of the inputs, with its value unchanged."""

    index: Array
    """The op's own field `index`, shaped like the output: positions in the inputs, flattened and laid end to end."""

    def describes(self, op: "Op") -> bool:
        fits = self.index.shape == op.output.shape
        return fits and _holds(op, "index", self.index) and self._accounts_for_tables(op, "index")

    def is_copy(self, op: "Op") -> bool:
        """Whether the op moves its one input, whole and in order."""
        return len(op.inputs) == 1 and np.array_equal(self.index.ravel(), np.arange(op.inputs[0].size))

    def bounds(self, op: "Op", *inputs: Interval) -> Interval | None:
        by_element = [given.tiled(x.size // x.channels) for x, given in zip(op.inputs, inputs, strict=True)]
        lows = np.concatenate([given.low for given in by_element])
        highs = np.concatenate([given.high for given in by_element])
        index = self.index.reshape(-1, op.output.channels)
        return Interval(lows[index].min(axis=0), highs[index].max(axis=0))

    def row_tiling(self, op: "Op") -> RowTiling | None:
        return GatherTiling(op, self.index, outermost_axis(op.output))

    def tied_inputs(self, op: "Op") -> tuple[Tensor, ...]:
        """The computed inputs, if their elements all stay in their channels. Those of constants may go anywhere."""
        channels = np.arange(op.output.channels, dtype=np.int32)
        anywhere = np.int32(-1)
        computed = tuple(x for x in op.inputs if x.buffer.space is not MemorySpace.FLASH)
        if any(x.channels != len(channels) for x in computed):
            return ()
        origins = np.concatenate([np.resize(channels if x in computed else anywhere, x.size) for x in op.inputs])
        found = origins[self.index]
        return computed if ((found == channels) | (found == anywhere)).all() else ()

    def keep_channels(self, op: OpType, kept: ChannelMask, *kept_inputs: ChannelMask) -> OpType:
        stays = np.concatenate([np.resize(mask, x.size) for x, mask in zip(op.inputs, kept_inputs, strict=True)])
        new_positions = np.cumsum(stays, dtype=np.int32) - 1
        return with_fields(op, index=new_positions[self.index.compress(kept, axis=-1)])


def _holds(op: "Op", name: str, value: object) -> bool:
    return name in op.__dataclass_fields__ and getattr(op, name) is value
