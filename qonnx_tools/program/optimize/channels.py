"""Removing the channels that are constant or that nothing needs. Training leaves many of both."""

from dataclasses import replace

import numpy as np

from qonnx_tools.partition import Partition
from qonnx_tools.program import Buffer, Op, Program, Tensor, map_ops
from qonnx_tools.program.optimize.intervals import Intervals
from qonnx_tools.program.optimize.uses import Use, Uses
from qonnx_tools.program.tensor import ChannelMask


def prune_channels(program: Program, multiple: int = 1) -> Program:
    """Some dead channels stay, to make a `multiple` of which kernels are faster."""
    pruning = _Pruning(Uses(program), multiple)
    return replace(program, steps=map_ops(program.steps, lambda op: [pruning.rewritten(op)]))


class _Pruning:
    """Buffers whose channels are tied form a group, which loses a channel only if none of them needs it."""

    def __init__(self, uses: Uses, multiple: int) -> None:
        self._uses = uses
        self._tied = {op: op.tied_inputs for op in uses.results}
        groups = [group for group in self._groups() if self._can_shrink(group)]

        self._live = {buffer: np.zeros(self._channels(buffer), bool) for group in groups for buffer in group}
        """The channels that something reads, of each buffer that can shrink."""
        self._narrowed: dict[Op, Op] = {}
        intervals = Intervals(uses)
        for op in reversed(uses.results):
            if any(x.buffer in self._live for x in op.operands):
                self._narrow(op, intervals)

        self._kept: dict[Buffer, ChannelMask] = {}
        self._smaller: dict[Buffer, Buffer] = {}
        for group in groups:
            kept = _filled_up(np.any([self._live[buffer] for buffer in group], axis=0), multiple)
            if kept.all():
                continue
            for buffer in group:
                self._kept[buffer] = kept
                self._smaller[buffer] = replace(buffer, size=buffer.size // len(kept) * int(kept.sum()))

    def rewritten(self, op: Op) -> Op:
        op = self._narrowed.get(op, op)
        if not any(x.buffer in self._kept for x in op.operands):
            return op
        kept_inputs = [_along(x, self._kept) for x in op.inputs]
        op = op.keep_channels(_along(op.output, self._kept), *kept_inputs)
        return op.with_tensors(self._shrunk)

    def _groups(self) -> list[list[Buffer]]:
        partition = Partition[Buffer]()
        for op, tied in self._tied.items():
            partition.join(op.output.buffer, *(x.buffer for x in tied))
        return partition.sets(self._uses.of)

    def _channels(self, buffer: Buffer) -> int:
        return self._uses.of[buffer][0].tensor.channels

    def _can_shrink(self, group: list[Buffer]) -> bool:
        if not all(self._uses.sole_writer(buffer) for buffer in group):
            return False
        channels = self._channels(group[0])
        return all(self._can_lose_channels(use, channels) for buffer in group for use in self._uses.of[buffer])

    def _can_lose_channels(self, use: Use, channels: int) -> bool:
        op, tensor = use.op, use.tensor
        if op is None or not tensor.is_whole or not tensor.shape:
            return False
        if op.mixes_channels and not use.writes:
            return tensor.channels % channels == 0  # After a Flatten, it reads the channels many times over.
        if tensor.channels != channels:
            return False
        if use.writes:
            return op.mixes_channels or bool(self._tied[op])
        return tensor in self._tied[op]

    def _narrow(self, op: Op, intervals: Intervals) -> None:
        """All readers of its output have been narrowed before it."""
        given = [None if x.is_float else intervals.of(x) for x in op.inputs]
        narrowed = op.narrowed(_along(op.output, self._live), *given)
        self._narrowed[op] = narrowed.op
        for x, needed in narrowed.needed.items():
            if x.buffer in self._live:
                live = self._live[x.buffer]
                live |= needed.reshape(-1, len(live)).any(axis=0)

    def _shrunk(self, tensor: Tensor) -> Tensor:
        if tensor.buffer not in self._kept:
            return tensor
        shape = (*tensor.shape[:-1], int(_along(tensor, self._kept).sum()))
        return replace(tensor, buffer=self._smaller[tensor.buffer], shape=shape)


def _along(tensor: Tensor, masks: dict[Buffer, ChannelMask]) -> ChannelMask:
    """A buffer's mask, repeated to fill the last axis of a tensor. A buffer without one has all its channels."""
    mask = masks.get(tensor.buffer, np.ones(1, bool))
    return np.tile(mask, tensor.channels // len(mask))


def _filled_up(live: ChannelMask, multiple: int) -> ChannelMask:
    """With the first dead channels too, up to a multiple that is not zero."""
    count = int(live.sum())
    missing = -count % multiple if count else multiple
    return live | (np.cumsum(~live) <= missing)
