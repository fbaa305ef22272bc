"""A layer's constants, as the matrix product reads them.

For each chunk of channels, the table has the biases and the weights of each pass, and then the multipliers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qonnx_tools.codegen.drivers.packing import Words, packed, words
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.epilogue import LANES, even_then_odd
from qonnx_tools.fixedpoint import Integers, round_up
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op

_CHUNK = 32
THIN = 32
"""The most vectors of weights for which a whole tile is straight code, which is then about 1 KB."""


@dataclass(frozen=True)
class Filters(WeightFormat):
    """How the constants are stored."""

    depth: int
    channels: int
    lane_bits: int
    weight_bits: int
    """With 4, the two halves of a byte belong to the two channels of a pair."""
    width: int
    """The channels of one pass over a patch."""
    is_thin: bool
    multiplier: int | None
    """The one that all channels share, if they do and the layer is not thin."""

    @property
    def lanes(self) -> int:
        return 128 // self.lane_bits

    @property
    def chunk(self) -> int:
        """The channels whose sums are on the stack together."""
        return _CHUNK * self.width // 2

    @property
    def starts(self) -> list[int]:
        """The first tap of each vector. The last one overlaps the one before, so as to end with the patch."""
        return [min(start, max(self.depth - self.lanes, 0)) for start in range(0, self.depth, self.lanes)]

    @property
    def step_bytes(self) -> int:
        """The weights of one pass for one vector of a patch."""
        return self.width * self.lanes * self.weight_bits // 8

    @property
    def interleaved(self) -> int:
        """The channels that are finished eight at a time. A thin layer's last four or fewer take one vector."""
        return self.channels - self.channels % LANES * (self.is_thin and self.channels % LANES <= LANES // 2)

    @property
    def order(self) -> Integers:
        """The channels, pass by pass. In a thin layer, the two of a pass are neighbours in their vector."""
        order = np.arange(round_up(self.channels, self.width))
        if not self.is_thin:
            return order
        pairs = np.arange(round_up(self.interleaved, 4)).reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 2)
        return np.concatenate([pairs[pairs[:, 0] < self.channels].ravel(), order[pairs.size :]])

    @property
    def title(self) -> str:
        return f"{self.weight_bits}-bit weights"

    @property
    def nbytes(self) -> int:
        passes = len(self.order) // self.width
        multipliers = 0 if self.multiplier else round_up(self.channels, LANES)
        return passes * (4 * self.width + len(self.starts) * self.step_bytes) + 4 * multipliers

    def pack(self, weights: Integers, bias: Integers, multipliers: Integers) -> Words:
        taps, order = np.add.outer(self.starts, np.arange(self.lanes)), self.order
        is_new = (taps >= np.arange(len(taps))[:, None] * self.lanes) & (taps < self.depth)
        spare = int(order.max()) + 1 - self.channels
        vectors = np.pad(weights[:, taps.clip(0, self.depth - 1)] * is_new, ((0, spare), (0, 0), (0, 0)))[order]
        passes = vectors.reshape(-1, self.width, *taps.shape).swapaxes(1, 2)
        if self.weight_bits == 4:
            passes = packed(passes.reshape(len(passes), -1, 2, self.lanes).swapaxes(2, 3), 4)
        fields = passes.astype(f"<i{max(self.weight_bits // 8, 1)}").reshape(len(passes), -1).view("<u4")
        records = np.hstack([np.pad(bias, (0, spare))[order].reshape(-1, self.width), fields])
        multipliers = np.concatenate([multipliers[: self.interleaved], multipliers[self.interleaved :].repeat(2)])
        parts = []
        for first in range(0, self.channels, self.chunk):
            parts.append(records[first // self.width : (first + self.chunk) // self.width])
            parts += [] if self.multiplier else [even_then_odd(multipliers[first : first + self.chunk])]
        return words(parts)

    def loads(self, first: Operand, second: Operand, table: Reg, offset: int) -> Iterator[Instruction]:
        """One vector of weights for each channel of a pair."""
        bits = self.lane_bits
        is_widened = max(self.weight_bits, 8) < bits
        load, size = ("vldrb.s16", LANES) if is_widened else ("vldrw.u32", VECTOR_BYTES)
        if self.weight_bits > 4:
            yield from (op(load, first, Mem(table, offset)), op(load, second, Mem(table, offset + size)))
            return
        yield from (op(load, second, Mem(table, offset)), op(f"vshl.i{bits}", first, second, bits - 4))
        yield from (op(f"vshr.s{bits}", first, first, bits - 4), op(f"vshr.s{bits}", second, second, 4))
