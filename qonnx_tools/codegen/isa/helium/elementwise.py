"""Arithmetic between two tensors, and scaling and shifting one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.elementwise import Stream
from qonnx_tools.codegen.drivers.epilogue import HighWord
from qonnx_tools.codegen.drivers.packing import folded_zero_points
from qonnx_tools.codegen.isa.helium.assembler import ISA
from qonnx_tools.codegen.isa.helium.elementwise_loops import SECOND, VectorStream
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue, high_word, scaled
from qonnx_tools.codegen.isa.helium.formula import Field, Formula
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Op
from qonnx_tools.program.ops import Add, Affine, Maximum, Multiply
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Operand

_RAISED = 14
"""The shift that takes a centred 16-bit value to the top of a word."""


def is_narrow(op: Op) -> bool:
    return all(x.encoding.bits <= 16 for x in (*op.inputs, op.output))


def _fits_a_word(op: Op, bound: int, shift: int) -> bool:
    """With the output's zero point added before the shift."""
    return is_narrow(op) and bound + (abs(op.output.encoding.zero_point) << shift) < 1 << 31


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class Sum(VectorStream[Add]):
    algorithm = "add"

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        if _fits_a_word(op, op.bound, op.multipliers.shift):
            yield cls(op, core)

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        (first, second), shift, y = self.op.multipliers.values.tolist(), self.op.multipliers.shift, self.op.output
        offset = formula.scalar(sum(folded_zero_points(self.op)) + (y.encoding.zero_point << shift))
        total = formula.update("vmlas.s32", values[0], formula.vector(first), offset)
        return formula.saturated(
            formula.update("vmla.s32", total, values[1], formula.scalar(second)), y.encoding, shift
        )


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class LongSum(VectorStream[Add]):
    """Adds the upper words of two 64-bit products, and the carry out of their lower words."""

    algorithm = "add"
    variant = "64-bit products"

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        shift = op.multipliers.shift
        if is_narrow(op) and not _fits_a_word(op, op.bound, shift) and 32 < shift + _RAISED <= 64:
            yield cls(op, core)

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        op, highs, lows = self.op, [], []
        for value, x, multiplier in zip(values, op.inputs, op.multipliers.values.tolist(), strict=True):
            centred = formula.plus(value, -x.encoding.zero_point)
            raised = formula.update("vshl.i32", centred, centred, _RAISED)
            highs.append(formula.new("vmulh.s32", raised, formula.vector(multiplier)))
            lows.append(formula.update("vmul.i32", raised, raised, formula.scalar(multiplier)))
        carry = formula.update("vhadd.u32", lows[0], *lows)
        total = formula.update("vadd.i32", highs[0], *highs)
        formula.update("vadd.i32", total, total, formula.update("vshr.u32", carry, carry, 31))
        return formula.finished(total, op.output.encoding, op.multipliers.shift + _RAISED - 32)


@implements(Maximum, ISA)
@dataclass(frozen=True, eq=False)
class Extreme(VectorStream[Maximum]):
    algorithm = "maximum"

    @classmethod
    def candidates(cls, op: Maximum, core: Core) -> Iterator[Self]:
        if _fits_a_word(op, op.bound, op.multipliers.shift):
            yield cls(op, core)

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        op, shift, y = self.op, self.op.multipliers.shift, self.op.output.encoding
        first, second = (
            formula.update("vmlas.s32", value, formula.vector(factor), formula.scalar(offset + (y.zero_point << shift)))
            for value, factor, offset in zip(
                values, op.multipliers.values.tolist(), folded_zero_points(op), strict=True
            )
        )
        return formula.saturated(formula.update("vmin.s32" if op.least else "vmax.s32", first, first, second), y, shift)


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class Product(VectorStream[Multiply]):
    form: HighWord

    algorithm = "multiply"

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        if is_narrow(op) and (form := high_word(op.multipliers, op.bound)):
            yield cls(op, core, form)

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        op = self.op
        centred = (formula.plus(value, -x.encoding.zero_point) for value, x in zip(values, op.inputs, strict=True))
        product = formula.new("vmul.i32", *centred)
        formula.code += scaled(self.form, product, formula.vector(self.form.words(op.multipliers).item()))
        return formula.finished(product, op.output.encoding)


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class ShortProduct(VectorStream[Multiply]):
    """Eight at a time, where the centred values fit an int16."""

    output: RequantizeEpilogue

    algorithm = "multiply"
    variant = "8 lanes"
    lane_bits = 16

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        fits = all(x.encoding.bits == 8 or (x.dtype == np.int16 and not x.encoding.zero_point) for x in op.inputs)
        if fits and (output := RequantizeEpilogue.of(op.multipliers, np.array([op.bound]), op.output.encoding)):
            yield cls(op, core, output)

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        op, output = self.op, self.output
        centred = [formula.plus(value, -x.encoding.zero_point) for value, x in zip(values, op.inputs, strict=True)]
        products = [formula.new(f"vmull{half}.s16", *centred) for half in "bt"]
        multiplier = formula.vector(output.constants(op.multipliers).item())
        formula.code += output.code(products, [multiplier] * 2, formula.scalar(output.encoding.zero_point))
        return products[0]


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class ScaleAndShift(VectorStream[Affine]):
    """Its table is the gains, the offsets, and what the gains below zero have more, if anything."""

    algorithm = "scale and shift"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        if is_narrow(op) and op.bound < 1 << 31:
            yield cls(op, core)

    @property
    def _has_zero_point(self) -> bool:
        """Whether the offsets have room for the output's."""
        return _fits_a_word(self.op, self.op.bound, self.op.shift)

    @cached_property
    def tables(self) -> Sequence[Array]:
        op, bends = self.op, self.op.negative_gains - self.op.gains
        offsets = op.offsets + self._has_zero_point * (op.output.encoding.zero_point << op.shift)
        rows = [op.gains, offsets, *([bends] if bends.any() else [])]
        return [np.stack(np.broadcast_arrays(*rows)).astype(np.int32)]

    @property
    def streams(self) -> Sequence[Stream]:
        return Stream.of(self.op.inputs[0]), Stream(self.tables[0].shape[1:], 4), Stream.of(self.op.output)

    @property
    def fields(self) -> Sequence[Field]:
        (table,) = self.tables
        return [*super().fields, *(Field(SECOND, table.dtype, row * table[0].nbytes) for row in range(len(table)))]

    def compute(self, formula: Formula, *values: Operand) -> Operand:
        x, gain, offset, *bend = values
        x = formula.plus(x, -self.op.inputs[0].encoding.zero_point)
        total = formula.new("vmul.i32", x, gain)
        formula.update("vadd.i32", total, total, offset)
        if bend:
            below = formula.new("vmin.s32", x, formula.vector(0))
            formula.update("vadd.i32", total, total, formula.update("vmul.i32", below, below, bend[0]))
        finish = formula.saturated if self._has_zero_point else formula.finished
        return finish(total, self.op.output.encoding, self.op.shift)
