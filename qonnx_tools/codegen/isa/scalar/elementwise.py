"""Adding, multiplying and scaling tensors, with 32-bit products alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.drivers.elementwise import Stream
from qonnx_tools.codegen.drivers.packing import folded_zero_points, words
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Scalar, Source, assembler_for
from qonnx_tools.codegen.isa.scalar.elementwise_loops import Element, Elementwise, Operands
from qonnx_tools.codegen.isa.scalar.epilogue import Clamp, RequantizeEpilogue, scaling_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.program.ops import Add, Affine, Multiply
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Reg


class Limb(NamedTuple):
    """Some bits of each factor and of the offset. Their terms join the sum so far, which is then shifted down."""

    factors: Sequence[Array]
    offset: Array
    shift: int


def limbs_of(factors: Sequence[Array], reaches: Sequence[int], offset: Array, shift: int, y: Encoding) -> list[Limb]:
    """Cuts `round_shift(sum(x * factor) + offset)`, counted from the lowest code, into sums that fit 32 bits.

    Low limbs come first. The bits that their shifts drop are among those that the result drops. Empty if none do.
    """
    offset = np.asarray(np.asarray(offset, object) + (1 << shift >> 1) - (y.span[0] << shift), object)
    limbs, carry = list[Limb](), 0
    while y.bits <= 16 and sum(reaches) < 1 << 20:
        terms = sum(reach * int(np.abs(factor).max()) for factor, reach in zip(factors, reaches, strict=True))
        if terms + int(np.max(np.abs(offset))) + carry < 1 << 31 and shift < 32:
            return [*limbs, Limb(factors, offset, shift)]
        bits = min((((1 << 31) - 1 - carry) // (sum(reaches) + 1)).bit_length() - 1, shift)
        if not bits:
            break
        mask = (1 << bits) - 1
        limbs.append(Limb([factor & mask for factor in factors], np.asarray(offset & mask, object), bits))
        factors, offset = [factor >> bits for factor in factors], np.asarray(offset >> bits, object)
        shift, carry = shift - bits, 1 << 31 - bits
    return []


Fetch = Callable[[int, int], Source]
"""Gives a limb's factor of an operand, or its offset for the number after the last operand."""


def _weighted_sum(asm: Scalar, limbs: list[Limb], values: Sequence[Reg], free: Sequence[Reg], fetch: Fetch) -> Reg:
    """Needs two free registers unless it has one limb, and overwrites the values."""
    total, spare = free[0] if len(limbs) > 1 else values[0], free[-1]
    for number, limb in enumerate(limbs):
        for operand, value in enumerate(values):
            is_first = not number and not operand
            product = total if is_first else spare if len(limbs) > 1 else value
            asm.combine("mul", product, value, fetch(number, operand), spare)
            if not is_first:
                asm.add(total, total, product)
        asm.add(total, total, fetch(number, len(values)), spare)
        asm.shift("signed", total, total, limb.shift)
    return total


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class WeightedSum(Elementwise[Add]):
    algorithm = "add"
    limbs: list[Limb]

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        encodings, factors = [x.encoding for x in op.inputs], op.multipliers.values.ravel()
        offset = sum(folded_zero_points(op))
        reaches = [max(-x.low, x.high) for x in encodings]
        if limbs := limbs_of(list(factors), reaches, np.asarray(offset), op.multipliers.shift, op.output.encoding):
            yield cls(op, core, limbs)

    def element(self, asm: Scalar, free: Sequence[Reg]) -> Element:
        values, constants = free[:2], [[*map(int, limb.factors), int(limb.offset)] for limb in self.limbs]
        sources: list[list[Source]] = [list(each) for each in constants]
        if len(self.limbs) == 1:
            sources[0][:2] = [asm.fetch(factor, place) for factor, place in zip(constants[0], free[2:4], strict=False)]

        def one(operands: Operands) -> Reg:
            for operand, (value, x) in enumerate(zip(values, self.op.inputs, strict=True)):
                operands.load(operand, value, x.dtype)
            total = _weighted_sum(asm, self.limbs, values, free[2:], lambda limb, field: sources[limb][field])
            Clamp.of(self.op.output.encoding).emit(asm, total, free[-1])
            return total

        return one


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class ScaleAndShift(Elementwise[Affine]):
    """Its table has a record for each gain: the factors of all limbs, those for negative values, and the offsets."""

    algorithm = "scale and shift"
    limbs: list[Limb]

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        gains = np.stack(np.broadcast_arrays(op.gains, op.negative_gains), axis=-1)
        gains = gains[..., : 1 + op.is_prelu]
        if limbs := limbs_of([gains], [op.inputs[0].encoding.reach], op.offsets, op.shift, op.output.encoding):
            yield cls(op, core, limbs)

    @cached_property
    def _records(self) -> Array:
        signs = self.limbs[0].factors[0].shape[-1]
        fields = [limb.factors[0][..., sign] for sign in range(signs) for limb in self.limbs]
        fields += [limb.offset.astype(np.int64) for limb in self.limbs]
        return np.stack(np.broadcast_arrays(*fields), axis=-1)

    @property
    def tables(self) -> Sequence[Array]:
        return [words([self._records])]

    @property
    def streams(self) -> Sequence[Stream]:
        x, _, y = super().streams
        return x, Stream(self._records.shape[:-1], 4 * self._records.shape[-1]), y

    def element(self, asm: Scalar, free: Sequence[Reg]) -> Element:
        x, (value, field, *others) = self.op.inputs[0].encoding, free
        count, fields = len(self.limbs), self._records.shape[-1]

        def one(operands: Operands) -> Reg:
            def fetch(limb: int, is_offset: int) -> Reg:
                operands.load(1, field, field=fields - count + limb if is_offset else limb)
                if fields > 2 * count and not is_offset:
                    asm.branch(value, ">=", 0, f"{(label := asm.label())}f")
                    with asm.sometimes(0.5, label):
                        operands.load(1, field, field=count + limb)
                return field

            operands.cursors[1].cover(operands.offsets[1], operands.offsets[1] + 4 * fields, field)
            operands.load(0, value, x.dtype)
            asm.add(value, value, -x.zero_point, field)
            total = _weighted_sum(asm, self.limbs, [value], others, fetch)
            Clamp.of(self.op.output.encoding).emit(asm, total, field)
            return total

        return one


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class Product(Elementwise[Multiply]):
    algorithm = "multiply"
    scaling: RequantizeEpilogue

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        if scaling := scaling_for(assembler_for(core), op.multipliers, op.bound, op.output.encoding):
            yield cls(op, core, scaling)

    def element(self, asm: Scalar, free: Sequence[Reg]) -> Element:
        (value, *spares), constants = free[: -self.scaling.form.words], free[-self.scaling.form.words :]
        for register, number in zip(constants, self.scaling.constants(self.op.multipliers)[0].tolist(), strict=True):
            asm.move(register, number)

        def one(operands: Operands) -> Reg:
            operands.load(0, value, self.op.inputs[0].dtype)
            asm.add(value, value, -self.op.inputs[0].encoding.zero_point, spares[0])
            operands.load(1, spares[0], self.op.inputs[1].dtype)
            asm.add(spares[0], spares[0], -self.op.inputs[1].encoding.zero_point, spares[-1])
            asm.combine("mul", value, value, spares[0])
            asm.add(value, value, -int(self.scaling.origins(self.op.multipliers)[0]), spares[0])
            self.scaling.form.emit(asm, value, constants, spares)
            return value

        return one
