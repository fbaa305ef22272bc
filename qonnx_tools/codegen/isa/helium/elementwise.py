"""Arithmetic between two tensors, and scaling and shifting one. `elementwise_loops` has the registers.

One vector of an add of two int8 tensors:

    vldrb.s32    a, [r0]
    vldrb.s32    b, [r1]
    vmlas.s32    a, q0, r4      a * its multiplier + all three zero points
    vmla.s32     a, b, r5
    vrshr.s32    y, a, #22
    vqmovnb.s32  y, y
    vqmovnb.s16  y, y
    vstrb.32     y, [r2]
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.drivers.elementwise import Stream
from qonnx_tools.codegen.drivers.epilogue import HighWord
from qonnx_tools.codegen.drivers.packing import code_records, folded_zero_points, has_short_codes
from qonnx_tools.codegen.isa.helium.assembler import ISA
from qonnx_tools.codegen.isa.helium.elementwise_builder import InputArray, VectorBuilder
from qonnx_tools.codegen.isa.helium.elementwise_loops import SECOND, VectorElementwise
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue, saturating_high_word
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program import Op, Tensor
from qonnx_tools.program.lattice import HIGH_WORD_SHIFT, HIGH_WORD_UNIT
from qonnx_tools.program.ops import Add, Affine, Maximum, Multiply
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Operand


def _fits_word(op: Op, bound: int, shift: int) -> bool:
    """Whether a sum within ±bound does, with the output's zero point added before the shift."""
    return has_short_codes(op) and bound + (abs(op.output.encoding.zero_point) << shift) < 1 << 31


def _centred(builder: VectorBuilder, op: Op, values: Sequence[Operand]) -> list[Operand]:
    return [builder.add_constant(value, -x.encoding.zero_point) for value, x in zip(values, op.inputs, strict=True)]


class _Long(NamedTuple):
    """Four 64-bit values."""

    high: Operand
    low: Operand


def _high_word_shift(shift: int) -> int:
    """What is left of a shift for the high word. If it is positive, the low word cannot change the rounding."""
    return shift + HIGH_WORD_SHIFT - 32


def _needs_high_words(op: Add | Maximum) -> bool:
    """Whether its products pass 32 bits, and their high words decide the result."""
    shift = op.multipliers.shift
    return has_short_codes(op) and not _fits_word(op, op.bound, shift) and 0 < _high_word_shift(shift) <= 32


def _at_top(builder: VectorBuilder, codes: Operand, x: Tensor) -> Operand:
    """Their centred values, shifted left by `HIGH_WORD_SHIFT`."""
    zero_point = x.encoding.zero_point
    if not zero_point:
        return builder.update("vshl.i32", codes, codes, HIGH_WORD_SHIFT)
    # One instruction for both, on the unit that has less to do.
    unit = builder.broadcast(1 << HIGH_WORD_SHIFT)
    return builder.update("vmlas.s32", codes, unit, builder.scalar(-zero_point << HIGH_WORD_SHIFT))


def _long_product(builder: VectorBuilder, values: Operand, factors: Operand) -> _Long:
    high = builder.new("vmulh.s32", values, factors)
    return _Long(high, builder.update("vmul.i32", values, values, factors))


def _high_word_of_sum(builder: VectorBuilder, first: _Long, second: _Long) -> Operand:
    # A halving addition keeps the carry, as its top bit.
    half_low = builder.update("vhadd.u32", first.low, first.low, second.low)
    total = builder.update("vadd.i32", first.high, first.high, second.high)
    carry = builder.update("vshr.u32", half_low, half_low, 31)
    return builder.update("vadd.i32", total, total, carry)


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class WeightedSum(VectorElementwise[Add]):
    algorithm = "add"

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        if _fits_word(op, op.bound, op.multipliers.shift):
            yield cls(op, core)

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        first, second = values
        first_multiplier, second_multiplier = self.op.multipliers.values.tolist()
        shift = self.op.multipliers.shift
        y = self.op.output.encoding
        zero_points = builder.scalar(sum(folded_zero_points(self.op)) + (y.zero_point << shift))
        total = builder.update("vmlas.s32", first, builder.broadcast(first_multiplier), zero_points)
        total = builder.update("vmla.s32", total, second, builder.scalar(second_multiplier))
        return builder.saturate(total, y, shift)


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class LongWeightedSum(VectorElementwise[Add]):
    """Adds the high words of two 64-bit products, and the carry out of their low words."""

    algorithm = "add"
    variant = "64-bit products"

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        if _needs_high_words(op):
            yield cls(op, core)

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        products = [
            _long_product(builder, _at_top(builder, value, x), builder.broadcast(multiplier))
            for value, x, multiplier in zip(values, op.inputs, op.multipliers.values.tolist(), strict=True)
        ]
        total = _high_word_of_sum(builder, *products)
        return builder.encode(total, op.output.encoding, _high_word_shift(op.multipliers.shift))


@implements(Maximum, ISA)
@dataclass(frozen=True, eq=False)
class MinMax(VectorElementwise[Maximum]):
    algorithm = "maximum"

    @classmethod
    def candidates(cls, op: Maximum, core: Core) -> Iterator[Self]:
        if _fits_word(op, op.bound, op.multipliers.shift):
            yield cls(op, core)

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        shift = op.multipliers.shift
        y = op.output.encoding
        scaled = []
        for value, multiplier, offset in zip(
            values, op.multipliers.values.tolist(), folded_zero_points(op), strict=True
        ):
            zero_points = builder.scalar(offset + (y.zero_point << shift))
            scaled.append(builder.update("vmlas.s32", value, builder.broadcast(multiplier), zero_points))
        winner = builder.update("vmin.s32" if op.least else "vmax.s32", scaled[0], *scaled)
        return builder.saturate(winner, y, shift)


@implements(Maximum, ISA)
@dataclass(frozen=True, eq=False)
class LongMinMax(VectorElementwise[Maximum]):
    """Compares the high words of two 64-bit products."""

    algorithm = "maximum"
    variant = "64-bit products"

    @classmethod
    def candidates(cls, op: Maximum, core: Core) -> Iterator[Self]:
        if _needs_high_words(op):
            yield cls(op, core)

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        highs = [
            builder.new("vmulh.s32", _at_top(builder, value, x), builder.broadcast(multiplier))
            for value, x, multiplier in zip(values, op.inputs, op.multipliers.values.tolist(), strict=True)
        ]
        winner = builder.update("vmin.s32" if op.least else "vmax.s32", highs[0], *highs)
        return builder.encode(winner, op.output.encoding, _high_word_shift(op.multipliers.shift))


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class Multiplication(VectorElementwise[Multiply]):
    high_word: HighWord

    algorithm = "multiply"

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        high_word = saturating_high_word(op.multipliers, op.bound)
        if high_word and has_short_codes(op):
            yield cls(op, core, high_word)

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        product = builder.new("vmul.i32", *_centred(builder, op, values))
        return builder.requantize(product, self.high_word, op.multipliers, op.output.encoding)


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class HalfwordMultiplication(VectorElementwise[Multiply]):
    """Eight at a time, where the centred values fit an int16."""

    epilogue: RequantizeEpilogue

    algorithm = "multiply"
    variant = "8 lanes"
    lane_bits = 16

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        fits = all(x.encoding.bits == 8 or (x.dtype == np.int16 and not x.encoding.zero_point) for x in op.inputs)
        epilogue = RequantizeEpilogue.of(op.multipliers, np.array([op.bound]), op.output.encoding)
        if fits and epilogue:
            yield cls(op, core, epilogue)

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        epilogue = self.epilogue
        centred = _centred(builder, self.op, values)
        even = builder.new("vmullb.s16", *centred)
        odd = builder.new("vmullt.s16", *centred)
        multiplier = builder.broadcast(epilogue.constants(self.op.multipliers).item())
        zero_point = builder.scalar(epilogue.encoding.zero_point)
        builder.extend(epilogue.requantize((even, odd), (multiplier, multiplier), zero_point))
        return even


@dataclass(frozen=True, eq=False)
class _TableRows(VectorElementwise[Affine]):
    """The first axis of its table counts rows, each of which broadcasts to the output."""

    algorithm = "scale and shift"

    @property
    def streams(self) -> Sequence[Stream]:
        row = self.tables[0][0]
        return Stream.of(self.op.inputs[0]), Stream(row.shape, row.itemsize), Stream.of(self.op.output)

    @property
    def arrays(self) -> Sequence[InputArray]:
        rows = (InputArray(SECOND, row.dtype, number * row.nbytes) for number, row in enumerate(self.tables[0]))
        return [*super().arrays, *rows]


@dataclass(frozen=True, eq=False)
class _AffineKernel(_TableRows):
    """Its table has rows of int32: its `rows`, and then for a PRelu, what the gains below zero have more."""

    @property
    @abstractmethod
    def rows(self) -> Sequence[Integers]: ...

    @cached_property
    def tables(self) -> Sequence[Array]:
        op = self.op
        extra_gains = [op.negative_gains - op.gains] if op.is_prelu else []
        return [np.stack(np.broadcast_arrays(*self.rows, *extra_gains)).astype(np.int32)]


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class ScaleAndShift(_AffineKernel):
    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        if has_short_codes(op) and op.bound < 1 << 31 and not CodedScaleAndShift.suits(op):
            yield cls(op, core)

    @property
    def rows(self) -> Sequence[Integers]:
        op = self.op
        if self._folds_zero_point:
            return op.gains, op.offsets + (op.output.encoding.zero_point << op.shift)
        return op.gains, op.offsets

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        codes, gain, offset = values[:3]
        x = builder.add_constant(codes, -op.inputs[0].encoding.zero_point)
        total = builder.new("vmul.i32", x, gain)
        builder.update("vadd.i32", total, total, offset)
        if op.is_prelu:
            extra_gain = values[3]
            negative_part = builder.new("vmin.s32", x, builder.broadcast(0))
            builder.update("vmul.i32", negative_part, negative_part, extra_gain)
            builder.update("vadd.i32", total, total, negative_part)
        if self._folds_zero_point:
            return builder.saturate(total, op.output.encoding, op.shift)
        return builder.encode(total, op.output.encoding, op.shift)

    @property
    def _folds_zero_point(self) -> bool:
        """Whether the offsets have room for the output's."""
        return _fits_word(self.op, self.op.bound, self.op.shift)


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class LongScaleAndShift(_AffineKernel):
    """Takes the high word of a 64-bit product and a 64-bit offset, as from one 16-bit scale to another."""

    variant = "64-bit products"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        needs_64_bits = 1 << 31 <= op.bound < 1 << (63 - HIGH_WORD_SHIFT)
        fits = has_short_codes(op) and 0 < _high_word_shift(op.shift) <= 32
        if fits and needs_64_bits and not CodedScaleAndShift.suits(op):
            yield cls(op, core)

    @property
    def rows(self) -> Sequence[Integers]:
        offsets = self.op.offsets << HIGH_WORD_SHIFT
        return self.op.gains, offsets >> 32, offsets

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        codes, gain, offset_high, offset_low = values[:4]
        x = _at_top(builder, codes, op.inputs[0])
        if op.is_prelu:
            chosen = _where_negative(builder, x, values[4])
            gain = builder.update("vadd.i32", chosen, chosen, gain)
        total = _high_word_of_sum(builder, _long_product(builder, x, gain), _Long(offset_high, offset_low))
        return builder.encode(total, op.output.encoding, _high_word_shift(op.shift))


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class CodedScaleAndShift(_TableRows):
    """Its table has a row of bytes or halfwords for each coded table. Of a 64-bit product it needs the high word."""

    variant = "coded tables"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        if cls.suits(op):
            yield cls(op, core)

    @staticmethod
    def suits(op: Affine) -> bool:
        if not op.coded_tables:
            return False
        if _fits_word(op, op.bound, op.shift):
            return True
        return op.has_high_word_offsets and _fits_word(op, op.bound // HIGH_WORD_UNIT + 1, _high_word_shift(op.shift))

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [np.moveaxis(code_records(self.op), -1, 0).copy()]

    def compute(self, builder: VectorBuilder, *values: Operand) -> Operand:
        op = self.op
        tables = op.coded_tables
        codes = dict(zip(tables, values[1:], strict=True))
        if _fits_word(op, op.bound, op.shift):
            (x,) = _centred(builder, op, values[:1])
            total = builder.new("vmul.i32", x, self._gains(builder, x, codes))
            shift = op.shift
        else:
            x = _at_top(builder, values[0], op.inputs[0])
            total = builder.new("vmulh.s32", x, self._gains(builder, x, codes))
            shift = _high_word_shift(op.shift)
        dropped = op.shift - shift
        origin = int(op.offsets.flat[0])
        if table := tables.get("offsets"):
            builder.update("vmla.s32", total, codes["offsets"], builder.scalar(table.unit >> dropped))
            origin = table.origin
        y = op.output.encoding
        return builder.saturate(builder.add_constant(total, (origin >> dropped) + (y.zero_point << shift)), y, shift)

    def _gains(self, builder: VectorBuilder, centred: Operand, codes: dict[str, Operand]) -> Operand:
        op = self.op
        gain = int(op.gains.flat[0])
        table = op.coded_tables.get("gains")
        if table is None:
            return builder.broadcast(gain)
        origin = table.origin - (gain if op.is_prelu else 0)
        decoded = builder.update("vmlas.s32", codes["gains"], builder.broadcast(table.unit), builder.scalar(origin))
        return builder.add_constant(_where_negative(builder, centred, decoded), gain) if op.is_prelu else decoded


def _where_negative(builder: VectorBuilder, centred: Operand, values: Operand) -> Operand:
    """Zero in the other lanes: the sign, spread over a word, is the mask."""
    mask = builder.new("vshr.s32", centred, 31)
    return builder.update("vand", mask, mask, values)
