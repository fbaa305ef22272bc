"""Interval analysis: the values that each channel can take, whatever the model's input."""

import itertools

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers, sum_range
from qonnx_tools.program import Buffer, MemorySpace, Op, Tensor, Window
from qonnx_tools.program.ops import Add, Affine, Conv, Lookup, Maximum, MaxPool, Multiply, Rearrange, SumPool
from qonnx_tools.program.optimize.uses import Uses


def channels_of(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.shape else 1


def padded_taps(op: Op, window: Window) -> Array:
    """For each (row, column) of the window, whether it ever falls outside the input."""
    outside = []
    for axis in (0, 1):
        positions = window.positions(axis, op.output.shape[axis])
        outside.append(np.asarray((positions.min(axis=0) < 0) | (positions.max(axis=0) >= op.inputs[0].shape[axis])))
    return np.asarray(outside[0][:, None] | outside[1])


class Intervals:
    """An interval array is shaped (2, channels): the least and the greatest value along a tensor's last axis."""

    def __init__(self, uses: Uses) -> None:
        self.accumulators: dict[Conv, Integers] = {}
        """The bias included."""
        self._codes: dict[Buffer, Integers] = {}
        for op in uses.results:
            values, encoding = self._result(op), op.output.encoding
            if values is not None and uses.sole_writer(op.output.buffer):
                self._codes[op.output.buffer] = values.clip(*encoding.span) + encoding.zero_point

    def of(self, tensor: Tensor) -> Integers:
        """Centred values."""
        channels, encoding = channels_of(tensor), tensor.encoding
        codes = self._codes.get(tensor.buffer, np.array([[encoding.low], [encoding.high]]))
        if tensor.buffer.space is MemorySpace.FLASH and tensor.buffer.data is not None:
            codes = _hull(tensor.buffer.data.astype(np.int64)[:, None])
        period = codes.shape[1]
        if channels % period or any(size % (period * encoding.dtype.itemsize) for size in (tensor.offset, tensor.step)):
            codes, period = _hull(codes.reshape(-1, 1)), 1
        return np.tile(codes, channels // period) - encoding.zero_point

    def _result(self, op: Op) -> Integers | None:
        """Before it saturates."""
        given = [self.of(x) for x in op.inputs]
        if isinstance(op, Conv):
            self.accumulators[op] = _sums(op, given[0]) + op.bias
            return op.multipliers.apply(self.accumulators[op])
        if isinstance(op, MaxPool) and not op.window.is_padded(op.inputs[0].shape, op.output.shape):
            return given[0]
        if isinstance(op, SumPool):
            return _pooled(op, given[0])
        if isinstance(op, Lookup):
            return _looked_up(op, given[0])
        if isinstance(op, Rearrange):
            return _moved(op, given)
        if isinstance(op, Affine):
            given = [np.vstack([given[0], np.clip(0, *given[0])])]  # It is straight on each side of zero.
        elif not isinstance(op, Add | Maximum | Multiply):
            return None
        corners = np.array([np.broadcast_arrays(*corner) for corner in itertools.product(*given)]).swapaxes(0, 1)
        values = op.evaluate(*corners.reshape(*corners.shape[:2], *(1,) * (len(op.output.shape) - 1), -1))
        return _hull(values.reshape(-1, channels_of(op.output)))


def _hull(values: Integers) -> Integers:
    return np.stack([values.min(axis=0), values.max(axis=0)])


def _sums(op: Conv, given: Integers) -> Integers:
    with_fill = _hull(np.vstack([given, op.fill]))
    seen = np.where(padded_taps(op, op.window).reshape(-1, 1, 1), with_fill, given)
    low, high = seen.reshape(len(seen), 2, op.groups, -1).transpose(1, 2, 0, 3)
    by_group = op.weights.reshape(op.groups, len(op.weights) // op.groups, len(seen), -1)
    return np.hstack([sum_range(*group) for group in zip(by_group, low, high, strict=True)])


def _pooled(op: SumPool, given: Integers) -> Integers:
    padded = padded_taps(op, op.window)
    sums = given * np.count_nonzero(~padded) + _hull(np.vstack([given, 0 * given])) * np.count_nonzero(padded)
    return _hull(op.multipliers.apply(sums[:, None, None]).reshape(-1, given.shape[1]))


def _looked_up(op: Lookup, given: Integers) -> Integers:
    values = np.arange(len(op.table))[:, None] + op.inputs[0].encoding.span[0]
    results = np.where((given[0] <= values) & (values <= given[1]), op.table[:, None], op.evaluate(given[0]))
    return _hull(results)


def _moved(op: Rearrange, given: list[Integers]) -> Integers:
    each = np.hstack([np.tile(ends, x.size // ends.shape[1]) for x, ends in zip(op.inputs, given, strict=True)])
    index = op.index.reshape(-1, channels_of(op.output))
    return np.stack([each[0][index].min(axis=0), each[1][index].max(axis=0)])
