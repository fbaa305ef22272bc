"""The arithmetic of depthwise convolution, on eight channels at a time.

Helium cannot multiply two vectors and accumulate by lanes, so each product is also added. A channel tile's record is

    int32 initial accumulators[8]     in the order `even_then_odd`
    int8 or int16 weights[taps][8]
    int32 multipliers[8]              in the order `even_then_odd`
    uint16 offsets[8]                 only if the outputs are scattered

Registers, besides those of `window_loops`:

    r8       the output's zero point
    r9-r11   for `PairedTaps`: 0x3FFF, 0x8000 and -0x10000
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from qonnx_tools.codegen.drivers.packing import filters
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, VECTOR_BYTES, vector_load
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.window_reducer import (
    ACCUMULATORS,
    CONSTANTS,
    SPARE,
    Accumulators,
    Fragment,
    Tap,
    WindowReducer,
    point_spare_at,
)
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op, temporary

_ZERO_POINT, _SINGLE_OFFSET, _HALF, _MINUS_UNIT = CONSTANTS
_SINGLE_OFFSET_VALUE = 0x3FFF
"""Added to any product of two bytes, this gives a positive int16."""


@dataclass(frozen=True, kw_only=True)
class DepthwiseReducer(WindowReducer):
    epilogue: RequantizeEpilogue
    weight_type: np.dtype[Any]
    scatters: bool
    """With several outputs for each input channel, those of one vector are not adjacent."""

    hint = "dwconv"
    variant: ClassVar[str]

    @property
    def constants(self) -> Mapping[Reg, int]:
        return {_ZERO_POINT: self.epilogue.encoding.zero_point}

    def stored_weights(self, weights: Integers, tap_counts: Sequence[int]) -> Integers:
        """What the table holds for (channels, taps). `tap_counts` has the taps of each run of `accumulate`."""
        return weights

    def initial_accumulators(self, bias: Integers, tap_counts: Sequence[int]) -> Integers:
        """Likewise for each channel's bias."""
        return bias

    def start(self, pixels: int, table: Mem) -> Fragment:
        code = []
        for even, odd in ACCUMULATORS[:pixels]:
            code.append(op("vldrw.u32", even, table))
            code.append(op("vldrw.u32", odd, table.moved(VECTOR_BYTES)))
        return Fragment(code, 2 * VECTOR_BYTES)

    def finish(self, outputs: Sequence[Mem], table: Mem) -> Fragment:
        multipliers = [temporary("even multipliers"), temporary("odd multipliers")]
        offsets = temporary("offsets")
        loaded = [*multipliers, offsets] if self.scatters else multipliers
        code = [op("vldrw.u32", vector, table.moved(number * VECTOR_BYTES)) for number, vector in enumerate(loaded)]
        for accumulators, output in zip(ACCUMULATORS, outputs, strict=False):
            code += self._separate(accumulators)
            code += self.epilogue.requantize(accumulators, multipliers, _ZERO_POINT)
            if self.scatters:
                code += point_spare_at(output)
                code.append(op(self.epilogue.store, accumulators.even, Mem(SPARE), offsets))
            else:
                code.append(op(self.epilogue.store, accumulators.even, output))
        return Fragment(code, len(loaded) * VECTOR_BYTES)

    def _separate(self, accumulators: Accumulators) -> list[Instruction]:
        """Makes them the plain sums of the even and of the odd channels, if they are not."""
        return []

    @property
    def _tap_bytes(self) -> int:
        return HALFWORD_LANES * self.weight_type.itemsize

    def _load_weights(self, vector: Operand, table: Mem, tap: int) -> Instruction:
        return op(vector_load(self.weight_type, 16), vector, table.moved(tap * self._tap_bytes))


@dataclass(frozen=True, kw_only=True)
class WideningTaps(DepthwiseReducer):
    """Products of 32 bits, for any codes and weights that fit an int16.

    One tap of one pixel, for uint8 codes:

        vldrb.s16   w, [r2, #32]
        vldrb.u16   x, [r3, #-32]
        vmullb.s16  p, x, w
        vadd.i32    q0, q0, p
        vmullt.s16  p, x, w
        vadd.i32    q1, q1, p
    """

    variant = "32-bit products"

    def accumulate(self, taps: Sequence[Sequence[Tap]], table: Mem) -> Fragment:
        code = []
        for number, pixels in enumerate(taps):
            weights = temporary(("weights", number))
            code.append(self._load_weights(weights, table, number))
            for tap, accumulators in zip(pixels, ACCUMULATORS, strict=False):
                code += tap.fetch
                for half, accumulator in zip("bt", accumulators, strict=True):
                    product = temporary(("product", number, accumulator))
                    code.append(op(f"vmull{half}.s16", product, tap.vector, weights))
                    code.append(op("vadd.i32", accumulator, accumulator, product))
        return Fragment(code, len(taps) * self._tap_bytes)


@dataclass(frozen=True, kw_only=True)
class PairedTaps(DepthwiseReducer):
    """Products of 16 bits, for int8 codes and weights, which take half the multiplications. Two taps of one pixel:

        vldrb.s16     w0, [r2, #32]
        vldrb.s16     x0, [r3, #-48]
        vmlas.s16     x0, w0, r10       x0 * w0 + 0x8000, which is positive as an unsigned halfword
        vldrb.s16     w1, [r2, #40]     stored negated
        vldrb.s16     x1, [r3, #-32]
        vmlas.s16     x1, w1, r10
        vsub.i32      x0, x0, x1        the offsets cancel
        vqrdmlah.s32  q1, x0, r10       adds each word's rounded upper half
        vadd.i32      q0, q0, x0

    After the subtraction, each word is exactly `65536 * odd + even` for two neighbouring channels, with
    `|even| < 32768`. So its rounded upper half is the odd channel, and the accumulator of the even channels holds both
    until the end. A last tap without a partner is made positive by 0x3FFF instead, which comes off the bias.
    """

    variant = "16-bit products"

    @staticmethod
    def is_exact_for(op: Conv) -> bool:
        """Two neighbouring taps have to fit an int16. The odd channels' accumulator saturates, so it must not wrap."""
        magnitudes = np.abs(filters(op))
        pairs_fit = op.weight_bits <= 8 and (magnitudes[:, 1:] + magnitudes[:, :-1] < 256).all()
        return bool(op.inputs[0].dtype == np.int8 and pairs_fit and op.bound < 1 << 29)

    @property
    def constants(self) -> Mapping[Reg, int]:
        return {**super().constants, _SINGLE_OFFSET: _SINGLE_OFFSET_VALUE, _HALF: 1 << 15, _MINUS_UNIT: -(1 << 16)}

    def stored_weights(self, weights: Integers, tap_counts: Sequence[int]) -> Integers:
        signs = np.concatenate([np.resize([1, -1], count) for count in tap_counts])
        return np.asarray(weights * signs)

    def initial_accumulators(self, bias: Integers, tap_counts: Sequence[int]) -> Integers:
        single_taps = sum(count % 2 for count in tap_counts)
        initial = bias - _SINGLE_OFFSET_VALUE * single_taps
        initial[0::2] += initial[1::2] << 16
        return initial

    def accumulate(self, taps: Sequence[Sequence[Tap]], table: Mem) -> Fragment:
        code = []
        first_products: dict[int, Operand] = {}
        for number, pixels in enumerate(taps):
            weights = temporary(("weights", number))
            code.append(self._load_weights(weights, table, number))
            is_second = number % 2 == 1
            is_single = not is_second and number == len(taps) - 1
            for pixel, tap in enumerate(pixels):
                # VMLAS overwrites one factor. If the input is needed again, this is the last use of the weights.
                product, factor = (weights, tap.vector) if tap.is_reused else (tap.vector, weights)
                code += tap.fetch
                code.append(op("vmlas.s16", product, factor, _SINGLE_OFFSET if is_single else _HALF))
                if is_single:
                    code += _add_words(ACCUMULATORS[pixel], product)
                elif is_second:
                    pair = first_products[pixel]
                    code.append(op("vsub.i32", pair, pair, product))
                    code += _add_words(ACCUMULATORS[pixel], pair)
                else:
                    first_products[pixel] = product
        return Fragment(code, len(taps) * self._tap_bytes)

    def _separate(self, accumulators: Accumulators) -> list[Instruction]:
        return [op("vmla.s32", accumulators.even, accumulators.odd, _MINUS_UNIT)]


def _add_words(accumulators: Accumulators, words: Operand) -> list[Instruction]:
    even, odd = accumulators
    return [op("vqrdmlah.s32", odd, words, _HALF), op("vadd.i32", even, even, words)]
