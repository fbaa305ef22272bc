"""Pools of any size, in the loops of `window_loops`. They have no table.

Registers, besides those of `window_loops`:

    q0, q2   in a max pool, the result so far for each pixel
    r8       in an average pool, the output's zero point
    r9       what its accumulators start from
    r10      its multiplier

One tap of one pixel, for int8:

    max pool                         average pool
    vldrb.u8  x, [r3, #-32]          vldrb.s16  x, [r3, #-32]
    vmax.s8   q0, q0, x              vadd.i16   sum, sum, x
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.pool import keeps_sums
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, ISA, splat, vector_store
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.window_loops import WindowKernel
from qonnx_tools.codegen.isa.helium.window_reducer import (
    ACCUMULATORS,
    CONSTANTS,
    SPARE,
    Fragment,
    Tap,
    WindowReducer,
    point_spare_at,
)
from qonnx_tools.codegen.isa.helium.window_spec import WindowSpec
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program import Window
from qonnx_tools.program.ops import MaxPool, SumPool
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op, temporary

_ZERO_POINT, _BIAS, _MULTIPLIER = CONSTANTS[:3]
_RESULTS = tuple(accumulators.even for accumulators in ACCUMULATORS)
_MOST_GLOBAL_COLUMNS = 12
"""Of the window that a global pool is reshaped to. A row of that is straight code."""


@dataclass(frozen=True, kw_only=True)
class _MinMax(WindowReducer):
    """Its `fill` is the code that never wins, so it starts from that and skips the padding."""

    is_min: bool
    flips_sign: bool
    """Whether the output has the other type of 8 bits."""

    hint = "pool"

    @property
    def lane_bits(self) -> int:
        return 8 * self.dtype.itemsize

    def start(self, pixels: int, table: Mem) -> Fragment:
        return Fragment([line for result in _RESULTS[:pixels] for line in splat(result, self.fill, self.lane_bits)])

    def accumulate(self, taps: Sequence[Sequence[Tap]], table: Mem) -> Fragment:
        name = "vmin" if self.is_min else "vmax"
        sign = "s" if self.dtype.kind == "i" else "u"
        code = []
        for pixels in taps:
            for tap, result in zip(pixels, _RESULTS, strict=False):
                if not tap.is_padding:
                    code += tap.fetch
                    code.append(op(f"{name}.{sign}{self.lane_bits}", result, result, tap.vector))
        return Fragment(code)

    def finish(self, outputs: Sequence[Mem], table: Mem) -> Fragment:
        store = vector_store(self.lane_bits, self.lane_bits)
        code = []
        if self.flips_sign:
            sign_bits = temporary("sign bits")
            code = splat(sign_bits, 0x80, 8) + [op("veor", each, each, sign_bits) for each in _RESULTS[: len(outputs)]]
        return Fragment(code + [op(store, result, output) for result, output in zip(_RESULTS, outputs, strict=False)])


@dataclass(frozen=True, kw_only=True)
class _Sum(WindowReducer):
    """Stores the sums of the centred values as words. Its `fill` is the input's zero point."""

    taps: int

    hint = "pool"

    @property
    def constants(self) -> Mapping[Reg, int]:
        return {_BIAS: -self.fill * self.taps}

    def start(self, pixels: int, table: Mem) -> Fragment:
        return Fragment([op("vdup.32", vector, _BIAS) for pair in ACCUMULATORS[:pixels] for vector in pair])

    def accumulate(self, taps: Sequence[Sequence[Tap]], table: Mem) -> Fragment:
        """Bytes are summed as halfwords, and widened once at the end of this straight code."""
        code = []
        partial_sums: dict[int, Operand] = {}
        for number, pixels in enumerate(taps):
            for pixel, tap in enumerate(pixels):
                code += tap.fetch
                if self.dtype.itemsize > 1:
                    code += self._add_widened(tap.vector, pixel, number)
                    continue
                if number == 0:
                    partial_sums[pixel] = tap.vector
                else:
                    total = temporary(("sum", pixel))
                    code.append(op("vadd.i16", total, partial_sums[pixel], tap.vector))
                    partial_sums[pixel] = total
                if number == len(taps) - 1:
                    code += self._add_widened(partial_sums[pixel], pixel, number)
        return Fragment(code)

    def _add_widened(self, halfwords: Operand, pixel: int, tap_number: int) -> list[Instruction]:
        sign = "u" if self.dtype == np.uint16 else "s"
        code = []
        for half, accumulator in zip("bt", ACCUMULATORS[pixel], strict=True):
            wide = temporary(("wide", tap_number, accumulator))
            code.append(op(f"vmovl{half}.{sign}16", wide, halfwords))
            code.append(op("vadd.i32", accumulator, accumulator, wide))
        return code

    def finish(self, outputs: Sequence[Mem], table: Mem) -> Fragment:
        code = []
        for accumulators, output in zip(ACCUMULATORS, outputs, strict=False):
            code += point_spare_at(output)
            code.append(op("vst20.32", *accumulators, Mem(SPARE)))
            code.append(op("vst21.32", *accumulators, Mem(SPARE)))
        return Fragment(code)


@dataclass(frozen=True, kw_only=True)
class _RequantizedSum(_Sum):
    epilogue: RequantizeEpilogue
    multiplier: int

    @property
    def constants(self) -> Mapping[Reg, int]:
        return {**super().constants, _ZERO_POINT: self.epilogue.encoding.zero_point, _MULTIPLIER: self.multiplier}

    def finish(self, outputs: Sequence[Mem], table: Mem) -> Fragment:
        multiplier = temporary("multiplier")
        code = [op("vdup.32", multiplier, _MULTIPLIER)]
        for accumulators, output in zip(ACCUMULATORS, outputs, strict=False):
            code += self.epilogue.requantize(accumulators, (multiplier, multiplier), _ZERO_POINT)
            code.append(op(self.epilogue.store, accumulators.even, output))
        return Fragment(code)


@implements(MaxPool, ISA)
@dataclass(frozen=True, eq=False)
class MinMaxPool(WindowKernel[MaxPool]):
    algorithm = "max pool"

    @classmethod
    def candidates(cls, op: MaxPool, core: Core) -> Iterator[Self]:
        x = op.inputs[0].encoding
        flips_sign = x.bits == 8 and x.with_sign(not x.signed) == op.output.encoding
        if flips_sign or (x == op.output.encoding and x.bits <= 16):
            reducer = _MinMax(dtype=x.dtype, fill=x.high if op.least else x.low, is_min=op.least, flips_sign=flips_sign)
            for image, spec in WindowSpec.variants(_image_of(op), reducer):
                yield cls(op, core, image, spec)


@implements(SumPool, ISA)
@dataclass(frozen=True, eq=False)
class AveragePool(WindowKernel[SumPool]):
    algorithm = "average pool"

    @classmethod
    def candidates(cls, op: SumPool, core: Core) -> Iterator[Self]:
        if reducer := _sum_reducer(op):
            for image, spec in WindowSpec.variants(_image_of(op), reducer):
                yield cls(op, core, image, spec)


def _sum_reducer(op: SumPool) -> _Sum | None:
    x = op.inputs[0].encoding
    has_one_divisor = not np.ptp(op.multipliers.values)
    if x.bits > 16 or not has_one_divisor:
        return None
    taps = math.prod(op.window.size)
    if epilogue := RequantizeEpilogue.of(op.multipliers, np.array([op.bound]), op.output.encoding):
        multiplier = int(epilogue.constants(op.multipliers).max())
        return _RequantizedSum(dtype=x.dtype, fill=x.zero_point, taps=taps, epilogue=epilogue, multiplier=multiplier)
    if keeps_sums(op) and op.output.shape[2] >= HALFWORD_LANES:  # VST2 cannot be predicated.
        return _Sum(dtype=x.dtype, fill=x.zero_point, taps=taps)
    return None


def _image_of(op: MaxPool | SumPool) -> Image:
    """A window over the whole image may take its pixels in rows of any length that divides them."""
    image = Image.of(op, op.window)
    is_global = image.window.size == image.source and image.pixels == 1 and not image.is_padded
    if not is_global:
        return image
    pixels = math.prod(image.source)
    columns = max(size for size in range(1, _MOST_GLOBAL_COLUMNS + 1) if pixels % size == 0)
    shape = pixels // columns, columns
    return replace(image, window=Window(shape), source=shape)
