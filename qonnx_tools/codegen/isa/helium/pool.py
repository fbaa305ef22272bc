"""Pools of any size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.pool import keeps_sums
from qonnx_tools.codegen.isa.helium.assembler import ISA, splat, store_of
from qonnx_tools.codegen.isa.helium.epilogue import LANES, RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.window_loops import (
    CONSTANTS,
    TOTALS,
    Part,
    Sweep,
    SweepKernel,
    Tap,
    WindowReducer,
    paired_store,
)
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program import Window
from qonnx_tools.program.ops import MaxPool, SumPool
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op, temporary

_ZERO_POINT, _BIAS, _MULTIPLIER = CONSTANTS[:3]
_WIDEST_FOLD = 12


@dataclass(frozen=True)
class _Extreme(WindowReducer):
    least: bool

    @property
    def lane_bits(self) -> int:
        return 8 * self.source.itemsize

    def start(self, pixels: int) -> Part:
        return Part([line for best, _ in TOTALS[:pixels] for line in splat(best, self.fill, self.lane_bits)])

    def take(self, taps: Sequence[Sequence[Tap]], at: int) -> Part:
        name = f"{'vmin' if self.least else 'vmax'}.{'s' if self.source.kind == 'i' else 'u'}{self.lane_bits}"
        code = []
        for tap in taps:
            for seen, (best, _) in zip(tap, TOTALS, strict=False):
                code += [] if seen.is_padding else [*seen.fetch, op(name, best, best, seen.vector)]
        return Part(code)

    def finish(self, places: Sequence[Mem], at: int) -> Part:
        store = store_of(self.lane_bits, self.lane_bits)
        return Part([op(store, best, place) for (best, _), place in zip(TOTALS, places, strict=False)])


@dataclass(frozen=True)
class _Sum(WindowReducer):
    """Bytes are summed as halfwords, and widened once for each stretch of straight code."""

    taps: int
    output: RequantizeEpilogue | None
    """None stores the sums themselves."""
    multiplier: int

    @property
    def constants(self) -> Mapping[Reg, int]:
        scaling = {_ZERO_POINT: self.output.encoding.zero_point, _MULTIPLIER: self.multiplier} if self.output else {}
        return {_BIAS: -self.fill * self.taps, **scaling}

    def start(self, pixels: int) -> Part:
        return Part([op("vdup.32", total, _BIAS) for totals in TOTALS[:pixels] for total in totals])

    def take(self, taps: Sequence[Sequence[Tap]], at: int) -> Part:
        code, sums = [], dict[int, Operand]()
        for number, tap in enumerate(taps):
            for pixel, seen in enumerate(tap):
                code += seen.fetch
                if self.source.itemsize > 1 or len(taps) == 1:
                    code += self._widened(seen.vector, pixel, number)
                elif number:
                    code.append(op("vadd.i16", temporary(pixel), sums[pixel], seen.vector))
                    code += self._widened(temporary(pixel), pixel, number) if number == len(taps) - 1 else []
                sums[pixel] = temporary(pixel) if number else seen.vector
        return Part(code)

    def _widened(self, vector: Operand, pixel: int, number: int) -> Iterator[Instruction]:
        for half, total in zip("bt", TOTALS[pixel], strict=True):
            wide = temporary(("wide", number, total))
            yield op(f"vmovl{half}.{'u' if self.source == np.uint16 else 's'}16", wide, vector)
            yield op("vadd.i32", total, total, wide)

    def finish(self, places: Sequence[Mem], at: int) -> Part:
        pixels, multiplier = zip(TOTALS, places, strict=False), temporary("multiplier")
        if not self.output:
            return Part([line for totals, place in pixels for line in paired_store(totals, place)])
        code = [op("vdup.32", multiplier, _MULTIPLIER)]
        for totals, place in pixels:
            code += [*self.output.code(totals, (multiplier, multiplier), _ZERO_POINT)]
            code.append(op(self.output.store, totals[0], place))
        return Part(code)


def _variants(op: MaxPool | SumPool, reducer: WindowReducer) -> Iterator[tuple[Image, Sweep]]:
    """A window over the whole image may take its pixels in rows of any length that divides them."""
    image = Image.of(op, op.window)
    if image.window.size == image.source and image.pixels == 1 and not image.is_padded:
        pixels = math.prod(image.source)
        columns = max(size for size in range(1, _WIDEST_FOLD + 1) if pixels % size == 0)
        image = replace(image, window=Window((pixels // columns, columns)), source=(pixels // columns, columns))
    return Sweep.variants(image, reducer)


@implements(MaxPool, ISA)
@dataclass(frozen=True, eq=False)
class ExtremePool(SweepKernel[MaxPool]):
    algorithm = "max pool"

    @classmethod
    def candidates(cls, op: MaxPool, core: Core) -> Iterator[Self]:
        x = op.inputs[0].encoding
        if x == op.output.encoding and x.bits <= 16:
            yield from (
                cls(op, core, *each) for each in _variants(op, _Extreme(x.dtype, (x.low, x.high)[op.least], op.least))
            )


@implements(SumPool, ISA)
@dataclass(frozen=True, eq=False)
class AveragePool(SweepKernel[SumPool]):
    algorithm = "average pool"

    @classmethod
    def candidates(cls, op: SumPool, core: Core) -> Iterator[Self]:
        x, y, multipliers = op.inputs[0].encoding, op.output.encoding, op.multipliers
        if x.bits > 16 or np.ptp(multipliers.values):
            return
        output = RequantizeEpilogue.of(multipliers, np.array([op.bound]), y)
        if output or (keeps_sums(op) and op.output.shape[2] >= LANES):
            multiplier = int(output.constants(multipliers).max()) if output else 1
            reducer = _Sum(x.dtype, x.zero_point, math.prod(op.window.size), output, multiplier)
            yield from (cls(op, core, *each) for each in _variants(op, reducer))
