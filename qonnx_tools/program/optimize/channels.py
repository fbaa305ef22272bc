"""Removing the channels that are constant or that nothing needs. Training leaves many of both."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Buffer, MemorySpace, Op, Program, Tensor, map_ops
from qonnx_tools.program.ops import Affine, Binary, Conv, Interpolate, Lookup, MaxPool, Rearrange, Resize, SumPool
from qonnx_tools.program.optimize.intervals import Intervals, channels_of, padded_taps
from qonnx_tools.program.optimize.uses import Uses, connected, is_whole

Mask = NDArray[np.bool_]


def prune_channels(program: Program, multiple: int = 1) -> Program:
    """Some dead channels stay, to make a `multiple` of which kernels are faster."""
    pruning = _Pruning(Uses(program), multiple)
    return replace(program, steps=map_ops(program.steps, lambda op: [pruning.rewritten(op)]))


class _Pruning:
    """Buffers that channel-wise ops join form a group, which loses a channel only if none of them needs it."""

    def __init__(self, uses: Uses, multiple: int) -> None:
        self._intervals = Intervals(uses)
        self._joined = {op: _joined_inputs(op) for op in uses.results}
        links = [[x.buffer for x in (*joined, op.output)] for op, joined in self._joined.items()]
        groups = {id(group): group for group in connected(links).values()}.values()
        free = [group for group in groups if self._can_shrink(group, uses)]
        self._live = {buffer: np.zeros(channels_of(uses.of[buffer][0].tensor), bool) for g in free for buffer in g}
        self._folded: dict[Op, Conv] = {}
        for op in reversed(uses.results):
            self._note_needs(op)
        self._kept: dict[Buffer, Mask] = {}
        for group in free:
            kept = _filled_up(np.any([self._live[buffer] for buffer in group], axis=0), multiple)
            self._kept |= {} if kept.all() else dict.fromkeys(group, kept)
        self._smaller = {
            buffer: replace(buffer, size=buffer.size // len(kept) * int(kept.sum()))
            for buffer, kept in self._kept.items()
        }

    def _can_shrink(self, group: list[Buffer], uses: Uses) -> bool:
        if not all(uses.sole_writer(buffer) for buffer in group):
            return False
        channels = channels_of(uses.of[group[0]][0].tensor)
        for use in (use for buffer in group for use in uses.of[buffer]):
            if use.op is None or not is_whole(use.tensor) or not use.tensor.shape:
                return False
            if _is_dense(use.op):
                fits = channels_of(use.tensor) == channels or not (use.writes or channels_of(use.tensor) % channels)
            else:
                joined = self._joined[use.op]
                fits = channels_of(use.tensor) == channels and bool(joined) and (use.writes or use.tensor in joined)
            if not fits:
                return False
        return True

    def _note_needs(self, op: Op) -> None:
        live = _along(op.output, self._live)
        if isinstance(op, Conv) and (_is_dense(op) or self._joined[op]):
            self._folded[op] = _folded(op, live, self._intervals)
            needed = {op.inputs[0]: self._folded[op].weights.any(axis=(0, 1, 2) if _is_dense(op) else (1, 2, 3))}
        else:
            needed = dict.fromkeys(self._joined[op], live)
        for x, mask in needed.items():
            if x.buffer in self._live:
                self._live[x.buffer] |= mask.reshape(-1, len(self._live[x.buffer])).any(axis=0)

    def rewritten(self, op: Op) -> Op:
        if not any(x.buffer in self._kept or x.buffer in self._live for x in (*op.inputs, op.output)):
            return op
        op, kept = self._folded.get(op, op), _along(op.output, self._kept)
        if isinstance(op, Conv):
            read = _along(op.inputs[0], self._kept)
            op = replace(
                op,
                groups=1 if _is_dense(op) else int(kept.sum()),
                weights=op.weights[kept].compress(read, axis=3) if _is_dense(op) else op.weights[kept],
                bias=op.bias[kept],
                fill=op.fill[read],
                multipliers=op.multipliers[kept],
            )
        elif isinstance(op, Affine):
            gains, negative_gains, offsets = (_cut(array, kept) for array in (op.gains, op.negative_gains, op.offsets))
            op = replace(op, gains=gains, negative_gains=negative_gains, offsets=offsets)
        elif isinstance(op, Rearrange):
            staying = np.concatenate([np.resize(_along(x, self._kept), x.size) for x in op.inputs])
            op = replace(op, index=(np.cumsum(staying, dtype=np.int32) - 1)[op.index.compress(kept, axis=-1)])
        return replace(op, inputs=tuple(map(self._shrunk, op.inputs)), output=self._shrunk(op.output))

    def _shrunk(self, tensor: Tensor) -> Tensor:
        if tensor.buffer not in self._kept:
            return tensor
        shape = (*tensor.shape[:-1], int(_along(tensor, self._kept).sum()))
        return replace(tensor, buffer=self._smaller[tensor.buffer], shape=shape)


def _is_dense(op: Op) -> bool:
    return isinstance(op, Conv) and op.groups == 1


def _joined_inputs(op: Op) -> list[Tensor]:
    """The inputs whose channel n gives channel n of the output. Empty, unless the others serve all channels alike."""
    channels = channels_of(op.output)
    if isinstance(op, Conv):
        return list(op.inputs) if op.is_depthwise and op.groups == channels else []
    if isinstance(op, Binary):
        return [x for x in op.inputs if channels_of(x) == channels]
    if isinstance(op, Rearrange):
        return [x for x in op.inputs if x.buffer.space is not MemorySpace.FLASH] if _keeps_channels(op) else []
    return list(op.inputs) if isinstance(op, Affine | Interpolate | Lookup | MaxPool | Resize | SumPool) else []


def _keeps_channels(op: Rearrange) -> bool:
    channels = channels_of(op.output)
    if any(channels_of(x) != channels for x in op.inputs if x.buffer.space is not MemorySpace.FLASH):
        return False
    numbers = np.arange(channels, dtype=np.int32)
    origins = [np.resize(np.int32(-1) if x.buffer.space is MemorySpace.FLASH else numbers, x.size) for x in op.inputs]
    found = np.concatenate(origins)[op.index]
    return bool(((found == numbers) | (found < 0)).all())


def _along(tensor: Tensor, masks: dict[Buffer, Mask]) -> Mask:
    """A buffer's mask for the last axis of a tensor, which after a Flatten holds the channels many times over."""
    mask = masks.get(tensor.buffer, np.ones(1, bool))
    return np.tile(mask, channels_of(tensor) // len(mask))


def _folded(op: Conv, live: Mask, intervals: Intervals) -> Conv:
    """With zeros for all weights that do not matter. What constant inputs add goes into the bias."""
    low, high = intervals.of(op.inputs[0])
    constant = (low == high) & (~padded_taps(op, op.window)[..., None] | (op.fill == low))
    if not _is_dense(op):
        constant, low = np.moveaxis(constant, 2, 0)[..., None], low[:, None, None, None]
    weights, bias = op.weights, op.bias
    if constant.any():
        weights, bias = np.where(constant, 0, weights), bias + (weights * constant * low).sum(axis=(1, 2, 3))
    accumulators = intervals.accumulators[op]
    least, greatest = op.multipliers.apply(accumulators).clip(*op.output.encoding.span)
    idle = ~live | (least == greatest)
    if not idle.any():
        return replace(op, weights=weights, bias=bias)
    # Any accumulator in the interval gives the constant. The one nearest to zero asks the least of a kernel.
    bias = np.where(idle, np.clip(0, *accumulators) * live, bias)
    return replace(op, weights=np.where(idle[:, None, None, None], 0, weights), bias=bias)


def _filled_up(live: Mask, multiple: int) -> Mask:
    count = int(live.sum())
    missing = -count % multiple if count else multiple
    return live | (np.cumsum(~live) <= missing)


def _cut(array: Array, kept: Mask) -> Array:
    return array.compress(kept, axis=-1) if array.ndim and array.shape[-1] > 1 else array
