"""Keeping only the rows of a tensor that fused ops are working on."""

from dataclasses import replace

from qonnx_tools.program import Buffer, Op, Tensor
from qonnx_tools.program.ops import Rearrange

_WORD = 4


def with_line_buffers(iterations: list[list[Op]], buffers: set[Buffer]) -> list[list[Op]]:
    """Gives each of these buffers a line buffer in its place."""
    written = {op.output.buffer: op.output for ops in iterations for op in ops}
    lines = {buffer: _LineBuffer(tensor, iterations) for buffer, tensor in written.items() if buffer in buffers}
    return [_in_line_buffers(ops, iteration, lines) for iteration, ops in enumerate(iterations)]


class _LineBuffer:
    """A window on a tensor's buffer, which moves up between iterations."""

    def __init__(self, tile: Tensor, iterations: list[list[Op]]) -> None:
        """`tile` is any part of the tensor."""
        whole = tile.buffer
        self._tile = tile
        self._stops: list[int] = []
        """For each iteration, the end of what has been written when it is over."""
        stop = 0
        for ops in iterations:
            stop = max((op.output.extent().stop for op in ops if op.output.buffer is whole), default=stop)
            self._stops.append(stop)
        self._starts: list[int] = []
        """For each iteration, the lowest byte that it or a later one touches. Whole words keep tiles aligned."""
        start = whole.size
        for ops in reversed(iterations):
            start = min([start, *(x.offset for op in ops for x in op.operands if x.buffer is whole)])
            self._starts.append(start // _WORD * _WORD)
        self._starts.reverse()
        size = max(stop - start for start, stop in zip(self._starts, self._stops, strict=True))
        self._buffer = replace(whole, size=size)

    def located(self, tensor: Tensor, iteration: int) -> Tensor:
        return replace(tensor, buffer=self._buffer, offset=tensor.offset - self._starts[iteration])

    def shift_after(self, iteration: int) -> Op | None:
        """The copy that takes the rows that are still needed to the front, if any have to move."""
        if iteration + 1 == len(self._starts):
            return None
        start = self._starts[iteration + 1]
        stop = self._stops[iteration]
        if start >= stop or start == self._starts[iteration]:
            return None
        kept = replace(self._tile, offset=start, shape=((stop - start) // self._tile.dtype.itemsize,))
        return Rearrange.copy(kept.buffer.name, self.located(kept, iteration), self.located(kept, iteration + 1))


def _in_line_buffers(ops: list[Op], iteration: int, lines: dict[Buffer, _LineBuffer]) -> list[Op]:
    """Each line buffer shifts right after its last user of the iteration, so that its other rows are free early."""

    def located(tensor: Tensor) -> Tensor:
        return lines[tensor.buffer].located(tensor, iteration) if tensor.buffer in lines else tensor

    last_users = {x.buffer: op for op in ops for x in op.operands}
    result = []
    for op in ops:
        result.append(op.with_tensors(located))
        for buffer, line in lines.items():
            if last_users.get(buffer, ops[-1]) is op and (shift := line.shift_after(iteration)):
                result.append(shift)
    return result
