"""Sums that need more than 32 bits, without a carry flag or a long product.

Such a sum is kept twice: exactly but modulo 2**32, and roughly, with each term shifted down. The rough one tells how
often the exact one has wrapped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.gemm import GEMM
from qonnx_tools.codegen.isa.scalar.assembler import Place, Scalar
from qonnx_tools.codegen.isa.scalar.epilogue import HighProduct, RequantizeEpilogue, by_high_product
from qonnx_tools.codegen.isa.scalar.gemm import Product, ProductWriter
from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers
from qonnx_tools.targets.instructions import Reg

ROUGH_SHIFT = 12
_MOST_TERMS, _LARGEST = 1 << 30 - ROUGH_SHIFT, 1 << 30 + ROUGH_SHIFT
_CHUNK = 128
"""So many products of 16 and 8 bits fit a signed word."""


def long_scaling(multipliers: Multipliers, bound: int, terms: int, output: Encoding) -> RequantizeEpilogue | None:
    """For `emit_long`, and sums within ±bound that have so many terms."""
    scaling = by_high_product(multipliers, bound, output, longest=_LARGEST)
    is_usable = scaling and isinstance(scaling.form, HighProduct) and not scaling.form.before
    return scaling if is_usable and terms < _MOST_TERMS else None


def emit_long(asm: Scalar, form: HighProduct, value: Reg, rough: Place, multiplier: Reg, spares: Sequence[Reg]) -> None:
    """Turns the exact sum into a code. Overwrites the rough one."""
    wraps, spare = spares[:2]
    asm.shift("signed", wraps, value, ROUGH_SHIFT)
    asm.subtract(wraps, rough, wraps, spare)
    asm.add(wraps, wraps, 1 << 31 - ROUGH_SHIFT, spare)
    asm.shift("signed", wraps, wraps, 32 - ROUGH_SHIFT)
    asm.combine("mul", wraps, wraps, multiplier)
    asm.move(rough, wraps)
    asm.high_product(value, multiplier, spares)
    asm.add(value, value, rough, spare)
    form.finish(asm, value, spare)


@dataclass(frozen=True)
class LongProduct(Product):
    """Computes chunks of the taps as usual, and adds up their sums on the stack."""

    def initial(self, starts: Integers) -> Integers:
        return np.stack([starts, starts >> ROUGH_SHIFT], axis=-1).reshape(len(starts), -1)

    def routine(self, pixels: int, density: float) -> Routine:
        return _multiply(self, density)


@lru_cache(maxsize=64)
def _multiply(product: LongProduct, density: float) -> Routine:
    return _LongWriter(product, 1, density).asm.finish("multiply_long", GEMM)


class _LongWriter(ProductWriter):
    def group(self, channels: int) -> None:
        asm, product, table, (value, *spares) = self.asm, self.product, Cursor(self.asm, self.table), self.spares
        width = -(-channels // product.lanes.channels)
        sums = [(asm.local(), asm.local()) for _ in range(width * product.lanes.channels)]
        for number, place in enumerate(place for both in sums for place in both):
            table.load(value, 4 * number)
            asm.move(place, value)
        table.restart(8 * len(sums))
        asm.move(self.x, self.first)
        chunks, rest = divmod(product.taps, _CHUNK)
        for times, taps in ((chunks, _CHUNK), (1, rest)):
            if times and taps:
                with asm.repeat(times, asm.local(), value):
                    self._chunk(table, taps, sums[:channels])
        asm.move(self.x, self.y)
        y, (multiplier, *others) = Cursor(asm, self.x), [*spares, self.sums[0][0][0]]
        assert isinstance(product.form, HighProduct)
        for number, (exact, rough) in enumerate(sums[:channels]):
            asm.move(value, exact)
            table.load(multiplier, 4 * number)
            emit_long(asm, product.form, value, rough, multiplier, others)
            y.store(value, number * product.y_type.itemsize, product.y_type)
        table.restart(4 * channels)
        y.restart(channels * product.y_type.itemsize)
        asm.move(self.y, self.x)

    def _chunk(self, table: Cursor, taps: int, sums: Sequence[tuple[Place, Place]]) -> None:
        asm, lanes, (pair, free) = self.asm, self.product.lanes, self.pair_and_spares()
        width, zero = -(-len(sums) // lanes.channels), asm.fetch(0, free[0])
        for forms in self.sums[0][:width]:
            for total in forms:
                asm.move(total, zero)
        self.multiply(table, taps, width, leaves_x_behind=False)
        for first in range(0, len(sums), 2):
            word, lane = divmod(first, lanes.channels)
            lanes.separate(asm, self.sums[0][word], lane, pair, free)
            for value, places in zip(pair, sums[first:], strict=False):
                for place, shift in zip(places, (0, ROUGH_SHIFT), strict=True):
                    asm.shift("signed", value, value, shift)
                    asm.add(free[0], place, value)
                    asm.move(place, free[0])
