"""The weight formats of the GEMM microkernels.

A panel is all that `nr` channels need in order to sum a patch. It has a step for each vector of the patch:

    int32 bias[nr]
    for each step:  weights[nr][kr]

A format says which channels share a panel, and where the multipliers lie among the panels.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qonnx_tools.codegen.drivers.bit_packing import Shape
from qonnx_tools.codegen.drivers.packing import Words, packed, unpacked, words
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.isa.helium.assembler import WORD_LANES, lanes_of
from qonnx_tools.codegen.isa.helium.epilogue import EPILOGUE_CHANNELS, even_then_odd
from qonnx_tools.fixedpoint import Encoding, Integers, divide_up, round_up

_PANELS_IN_CHUNK = 16


@dataclass(frozen=True, kw_only=True)
class Panel:
    """The layout of one, with weights of 8 or 16 bits."""

    nr: int
    kc: int
    """The taps of a patch."""
    lane_bits: int
    """Of the vectors that are multiplied. Narrower weights are widened as they are loaded."""
    weight_bits: int

    @property
    def kr(self) -> int:
        """The taps of a step, which are the lanes of a vector."""
        return lanes_of(self.lane_bits)

    @property
    def steps(self) -> int:
        return divide_up(self.kc, self.kr)

    def first_tap(self, step: int) -> int:
        """The last step overlaps the one before, so as to end with the patch. Taps that it repeats have no weight."""
        return min(step * self.kr, max(self.kc - self.kr, 0))

    def origin_for(self, x: Encoding) -> int:
        """Dot products take both vectors as signed, so unsigned codes that fill their lanes have to be moved down."""
        return 1 << (x.bits - 1) if x.bits == self.lane_bits and not x.signed else 0

    @property
    def bias_bytes(self) -> int:
        return 4 * self.nr

    @property
    def step_bytes(self) -> int:
        return self.nr * self.kr * self.weight_bits // 8

    @property
    def nbytes(self) -> int:
        return self.bias_bytes + self.steps * self.step_bytes

    def pack(self, weights: Integers, bias: Integers) -> Integers:
        """A row of words for every `nr` channels."""
        lanes = np.zeros((len(weights), self.steps * self.kr), np.int64)
        lanes[:, self._lane_of_tap] = weights
        by_step = lanes.reshape(-1, self.nr, self.steps, self.kr).swapaxes(1, 2)
        fields = self._to_fields(by_step).reshape(len(by_step), -1, 32 // self.weight_bits)
        return np.hstack([bias.reshape(-1, self.nr), packed(fields, self.weight_bits)])

    def unpack(self, panels: Words) -> Integers:
        """The weights of the channels of whole panels."""
        rows = panels.reshape(-1, self.nbytes // 4)
        fields = unpacked(rows[:, self.nr :], self.weight_bits, 32 // self.weight_bits)
        lanes = self._from_fields(fields).swapaxes(1, 2).reshape(-1, self.steps * self.kr)
        return lanes[:, self._lane_of_tap]

    @property
    def _lane_of_tap(self) -> Integers:
        """Counting on through the vectors of all steps."""
        last = self.steps - 1
        repeated = last * self.kr - self.first_tap(last)
        lanes = np.arange(self.kc)
        lanes[last * self.kr :] += repeated
        return lanes

    def _to_fields(self, by_step: Integers) -> Integers:
        """From (panels, steps, nr, kr) to the order in memory."""
        return by_step

    def _from_fields(self, fields: Integers) -> Integers:
        return fields.reshape(-1, self.steps, self.nr, self.kr)


@dataclass(frozen=True, kw_only=True)
class Int4Panel(Panel):
    """Two channels share each byte, the first in the low half. So a step is `weights[nr / 2][kr][2]`."""

    weight_bits: int = 4

    def _to_fields(self, by_step: Integers) -> Integers:
        return by_step.reshape(-1, 2, self.kr).swapaxes(1, 2)

    def _from_fields(self, fields: Integers) -> Integers:
        return super()._from_fields(fields.reshape(-1, self.kr, 2).swapaxes(1, 2))


@dataclass(frozen=True)
class _PanelWeights(WeightFormat):
    panel: Panel
    channels: int

    @property
    def title(self) -> str:
        return f"{self.panel.weight_bits}-bit weights"

    @property
    def _multiplier_bytes(self) -> int:
        return 4 * round_up(self.channels, EPILOGUE_CHANNELS)

    def _pack_panels(self, weights: Integers, bias: Integers, order: Integers) -> Integers:
        """`order` has the channels of each panel in turn. Those beyond the layer's are all zero."""
        missing = int(order.max()) + 1 - self.channels
        weights = np.pad(weights, ((0, missing), (0, 0)))
        bias = np.pad(bias, (0, missing))
        return self.panel.pack(weights[order], bias[order])


@dataclass(frozen=True)
class ChunkedWeights(_PanelWeights):
    """For `LoopedGemm`. Each chunk of channels has its panels, and then its int32 multipliers.

    The panels take the channels in plain order, and the multipliers are in the order `even_then_odd`.
    """

    has_multipliers: bool
    """If all channels share one, it is in the code instead."""

    @property
    def chunk(self) -> int:
        """The channels whose accumulators wait on the stack together. The last chunk may have fewer."""
        return _PANELS_IN_CHUNK * self.panel.nr

    @property
    def chunks(self) -> int:
        return divide_up(self.channels, self.chunk)

    @property
    def panel_shapes(self) -> list[Shape]:
        """Each multiplier is a record of its own."""
        shapes = []
        for first in range(0, self.channels, self.chunk):
            channels = min(self.chunk, self.channels - first)
            shapes.append((divide_up(channels, self.panel.nr), self.panel.nbytes // 4))
            if self.has_multipliers:
                shapes.append((round_up(channels, EPILOGUE_CHANNELS), 1))
        return shapes

    @property
    def nbytes(self) -> int:
        panel_bytes = divide_up(self.channels, self.panel.nr) * self.panel.nbytes
        return panel_bytes + self._multiplier_bytes if self.has_multipliers else panel_bytes

    def pack(self, weights: Integers, bias: Integers, constants: Integers) -> Words:
        panels = self._pack_panels(weights, bias, np.arange(round_up(self.channels, self.panel.nr)))
        parts = []
        for number in range(self.chunks):
            parts.append(panels[number * _PANELS_IN_CHUNK : (number + 1) * _PANELS_IN_CHUNK])
            if self.has_multipliers:
                parts.append(even_then_odd(constants[number * self.chunk : (number + 1) * self.chunk]))
        return words(parts)

    def unpack(self, table: Words) -> Integers:
        parts = []
        for first in range(0, self.channels, self.chunk):
            channels = min(self.chunk, self.channels - first)
            panels, table = np.split(table, [divide_up(channels, self.panel.nr) * self.panel.nbytes // 4])
            parts.append(self.panel.unpack(panels)[:channels])
            if self.has_multipliers:
                table = table[round_up(channels, EPILOGUE_CHANNELS) :]
        return np.concatenate(parts)


@dataclass(frozen=True)
class UnrolledWeights(_PanelWeights):
    """For `UnrolledGemm`: all the panels, which have two channels each, and then all the int32 multipliers.

    The two of a panel are neighbours in a vector of the epilogue, so that one STRD puts them in place. The panels are
    therefore channels (0, 2), (1, 3), (4, 6), (5, 7) and so on, and the multipliers are in the order `even_then_odd`.
    A short tail has both its panels and its multipliers in plain order.
    """

    @property
    def short_tail(self) -> int:
        """The channels after the last whole eight, if they are few enough for one vector of words. Otherwise 0."""
        tail = self.channels % EPILOGUE_CHANNELS
        return tail if tail <= WORD_LANES else 0

    @property
    def interleaved(self) -> int:
        """The channels before the short tail."""
        return self.channels - self.short_tail

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The channels of each panel. The second may be beyond the layer's."""
        interleaved = [(first, first + 2) for first in range(self.interleaved) if first % 4 < 2]
        plain = [(first, first + 1) for first in range(self.interleaved, self.channels, 2)]
        return interleaved + plain

    @property
    def multipliers_offset(self) -> int:
        return len(self.pairs) * self.panel.nbytes

    @property
    def nbytes(self) -> int:
        return self.multipliers_offset + self._multiplier_bytes

    def pack(self, weights: Integers, bias: Integers, constants: Integers) -> Words:
        interleaved, tail = np.split(constants, [self.interleaved])
        # Doubled, the tail comes out of `even_then_odd` in plain order. Its second vector is never read.
        multipliers = even_then_odd(np.concatenate([interleaved, tail.repeat(2)]))
        return words([self._pack_panels(weights, bias, np.ravel(self.pairs)), multipliers])

    def unpack(self, table: Words) -> Integers:
        by_panel = self.panel.unpack(table[: self.multipliers_offset // 4])
        return by_panel[np.argsort(np.ravel(self.pairs))][: self.channels]


@dataclass(frozen=True)
class LongWeights(_PanelWeights):
    """For `gemm_long`. A panel's biases are int64, and its int32 multipliers follow its steps."""

    @property
    def panels(self) -> int:
        return divide_up(self.channels, self.panel.nr)

    @property
    def nbytes(self) -> int:
        return self.panels * (self.panel.nbytes + 8 * self.panel.nr)

    def pack(self, weights: Integers, bias: Integers, constants: Integers) -> Words:
        nr = self.panel.nr
        order = np.arange(self.panels * nr)
        steps = self._pack_panels(weights, bias, order)[:, nr:]
        channels = order.clip(0, self.channels - 1)
        long_bias = np.stack([bias, bias >> 32], axis=-1)[channels]
        return words([np.hstack([long_bias.reshape(-1, 2 * nr), steps, constants[channels].reshape(-1, nr)])])

    def unpack(self, table: Words) -> Integers:
        nr = self.panel.nr
        # Less the first half of its biases and its multipliers, it is a plain panel.
        return self.panel.unpack(table.reshape(self.panels, -1)[:, nr:-nr])[: self.channels]
