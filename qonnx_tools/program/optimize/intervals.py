"""Interval analysis: the values that each channel can take, whatever the model's input. Floats are not followed."""

import numpy as np

from qonnx_tools.program import Buffer, Interval, MemorySpace, Tensor
from qonnx_tools.program.optimize.uses import Uses


class Intervals:
    def __init__(self, uses: Uses) -> None:
        self._codes: dict[Buffer, Interval] = {}
        """In codes, since a reader may give the same bytes another zero point."""
        for op in uses.results:
            if op.has_floats or not uses.sole_writer(op.output.buffer):
                continue
            bounds = op.bounds(*map(self.of, op.inputs))
            if bounds is not None:
                encoding = op.output.encoding
                self._codes[op.output.buffer] = bounds.clipped(*encoding.span).shifted(encoding.zero_point)

    def of(self, tensor: Tensor) -> Interval:
        """Centred values, so the tensor must be quantized."""
        codes = self._of_buffer(tensor)
        period = len(codes.low)
        period_bytes = period * tensor.dtype.itemsize
        if tensor.channels % period or tensor.offset % period_bytes or tensor.step % period_bytes:
            # Its channels do not line up with those that were written.
            codes = Interval.spanning(codes.ends.reshape(-1, 1))
        return codes.tiled(tensor.channels // len(codes.low)).shifted(-tensor.encoding.zero_point)

    def _of_buffer(self, tensor: Tensor) -> Interval:
        buffer = tensor.buffer
        if buffer.space is MemorySpace.FLASH and buffer.data is not None:
            return Interval.spanning(buffer.data.astype(np.int64)[:, None])
        if buffer in self._codes:
            return self._codes[buffer]
        return Interval(np.array([tensor.encoding.low]), np.array([tensor.encoding.high]))
