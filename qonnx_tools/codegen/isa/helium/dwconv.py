"""Depthwise convolution of any size: the loops of `window_loops`, round the arithmetic of `dwconv_reducers`.

Those two have the registers, the layout of the table and the listings.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import (
    filters,
    folded_bias,
    packed,
    result_bounds,
    uniform_fill_code,
    words,
)
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, ISA
from qonnx_tools.codegen.isa.helium.dwconv_reducers import DepthwiseReducer, PairedTaps, WideningTaps
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue, even_then_odd
from qonnx_tools.codegen.isa.helium.window_loops import WindowKernel
from qonnx_tools.codegen.isa.helium.window_spec import WindowSpec
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core

_MOST_MULTIPLIER = 16
"""Outputs for each input channel. Each is a pass over the image."""


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class Depthwise(WindowKernel[Conv]):
    reducer: DepthwiseReducer

    algorithm = "depthwise convolution"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        if reducer := _reducer_for(op):
            for image, spec in WindowSpec.variants(Image.of(op, op.window), reducer):
                yield cls(op, core, image, spec, reducer)

    @property
    def variant(self) -> str:
        return self.reducer.variant

    @cached_property
    def tables(self) -> Sequence[Array]:
        op = self.op
        reducer = self.reducer
        channels = self._channel_of_lane()
        columns = self.spec.window.size[1]
        tap_counts = [loop.rows * columns for loop in self.spec.row_loops for _ in range(loop.trips)]

        # Each field has a row of words for each record.
        initial = even_then_odd(reducer.initial_accumulators(folded_bias(op)[channels], tap_counts))
        weights = self._pack_weights(reducer.stored_weights(filters(op)[channels], tap_counts))
        multipliers = even_then_odd(reducer.epilogue.constants(op.multipliers)[channels])
        fields = [initial, weights, multipliers]
        if reducer.scatters:
            offsets = np.arange(HALFWORD_LANES) * self.multiplier * op.output.dtype.itemsize
            fields.append(np.tile(packed(offsets.reshape(-1, 2), 16), (len(initial), 1)))
        return [words([np.hstack(fields)])]

    def _channel_of_lane(self) -> Integers:
        """The output channel of every lane of every record. Lanes beyond the last channel repeat it."""
        inputs = np.add.outer(self.spec.channel_tiles, np.arange(HALFWORD_LANES)).clip(0, self.spec.channels - 1)
        return np.ravel(np.add.outer(np.arange(self.multiplier), inputs * self.multiplier))

    def _pack_weights(self, weights: Integers) -> Integers:
        records = len(weights) // HALFWORD_LANES
        bits = 8 * self.reducer.weight_type.itemsize
        by_tap = weights.reshape(records, HALFWORD_LANES, -1).swapaxes(1, 2)
        return packed(by_tap.reshape(records, -1, 32 // bits), bits)


def _reducer_for(op: Conv) -> DepthwiseReducer | None:
    dtype = op.inputs[0].dtype
    multiplier = len(op.weights) // op.groups
    fits_int16 = dtype in (np.int8, np.uint8, np.int16) and op.weight_bits <= 16
    if not (op.is_depthwise and fits_int16 and multiplier <= _MOST_MULTIPLIER):
        return None
    fill = uniform_fill_code(op)
    if fill is None:  # The blank row and the taps at the sides have one code for all lanes.
        return None
    epilogue = RequantizeEpilogue.of(op.multipliers, result_bounds(op), op.output.encoding)
    if not epilogue:
        return None
    kind = PairedTaps if PairedTaps.is_exact_for(op) else WideningTaps
    # Not -128 either, since a weight may be stored negated.
    weight_type = np.dtype(np.int8 if np.abs(op.weights).max() < 128 else np.int16)
    return kind(dtype=dtype, fill=fill, epilogue=epilogue, weight_type=weight_type, scatters=multiplier > 1)
