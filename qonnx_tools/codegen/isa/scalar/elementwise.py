"""Adding, scaling and multiplying tensors. The loops and registers are those of `elementwise_loops`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.drivers.elementwise import Stream
from qonnx_tools.codegen.drivers.packing import folded_zero_points, words
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Scalar, Source, assembler_for
from qonnx_tools.codegen.isa.scalar.elementwise_coded import ScalarCodedAffine
from qonnx_tools.codegen.isa.scalar.elementwise_limbs import Limb, affine_limbs, emit_limbs, split_into_limbs
from qonnx_tools.codegen.isa.scalar.elementwise_loops import NEGATIVE_SHARE, ComputeElement, Element, ScalarElementwise
from qonnx_tools.codegen.isa.scalar.epilogue import Clamp, RequantizeEpilogue, epilogue_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Add, Affine, Multiply
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Reg


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class ScalarAdd(ScalarElementwise[Add]):
    """It has no table, and the zero points are folded into the offset.

    One element, with one limb:

        ldrb  a, [first, #n]
        ldrb  b, [second, #n]
        muls  a, a_factor, a
        muls  b, b_factor, b
        adds  a, a, b
        add   a, offset
        asrs  a, a, #shift
        ...                         `Clamp`
        strb  a, [y, #n]
    """

    limbs: list[Limb]

    algorithm = "add"

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        limbs = split_into_limbs(
            factors=list(op.multipliers.values.ravel()),
            max_abs=[max(-x.encoding.low, x.encoding.high) for x in op.inputs],
            offset=np.asarray(sum(folded_zero_points(op))),
            shift=op.multipliers.shift,
            output=op.output.encoding,
        )
        if limbs:
            yield cls(op, core, limbs)

    def prepare(self, asm: Scalar, temporaries: Sequence[Reg]) -> ComputeElement:
        values = temporaries[:2]
        spares = temporaries[2:]
        factors: list[list[Source]] = [[int(factor) for factor in limb.factors] for limb in self.limbs]
        if len(self.limbs) == 1:  # That leaves two of the spares free to keep the factors.
            factors[0] = [asm.in_register(factor, spare) for factor, spare in zip(factors[0], spares, strict=False)]

        def compute(first: Element, second: Element) -> Reg:
            first.load(values[0], self.op.inputs[0].dtype)
            second.load(values[1], self.op.inputs[1].dtype)
            total = emit_limbs(
                asm,
                self.limbs,
                values,
                spares,
                factor=lambda limb, index: factors[limb][index],
                offset=lambda limb: int(self.limbs[limb].offset),
            )
            Clamp.of(self.op.output.encoding).emit(asm, total, spares[-1])
            return total

        return compute


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class ScalarAffine(ScalarElementwise[Affine]):
    """Its table has a record of words for each gain.

    A record has each limb's factor, for a PRelu each limb's factor for negative values, and then each limb's offset.
    One element, with one limb:

        ldrb  value, [first, #n]
        subs  value, #zero_point
        ldr   constant, [second, #factor]
        muls  value, constant, value
        ldr   constant, [second, #offset]
        adds  value, value, constant
        asrs  value, value, #shift
        ...                             `Clamp`
        strb  value, [y, #n]
    """

    limbs: list[Limb]

    algorithm = "scale and shift"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        limbs = affine_limbs(op)
        if limbs and not ScalarCodedAffine.suits(op, limbs):
            yield cls(op, core, limbs)

    @cached_property
    def _records(self) -> Array:
        fields = [limb.factors[0][..., 0] for limb in self.limbs]
        if self.op.is_prelu:
            fields += [limb.factors[0][..., 1] for limb in self.limbs]
        fields += [limb.offset.astype(np.int64) for limb in self.limbs]
        return np.stack(np.broadcast_arrays(*fields), axis=-1)

    @property
    def tables(self) -> Sequence[Array]:
        return [words([self._records])]

    @property
    def streams(self) -> Sequence[Stream]:
        x, _, y = super().streams
        return x, Stream(shape=self._records.shape[:-1], size=4 * self._records.shape[-1]), y

    def prepare(self, asm: Scalar, temporaries: Sequence[Reg]) -> ComputeElement:
        x = self.op.inputs[0].encoding
        value, constant, *spares = temporaries
        record_words = self._records.shape[-1]
        first_negative_factor = len(self.limbs)
        first_offset = record_words - len(self.limbs)

        def compute(element: Element, record: Element) -> Reg:
            def load_factor(limb: int, _: int) -> Reg:
                record.load(constant, field=limb)
                if self.op.is_prelu:
                    with asm.skip_if(value, ">=", 0, run_share=NEGATIVE_SHARE):
                        record.load(constant, field=first_negative_factor + limb)
                return constant

            def load_offset(limb: int) -> Reg:
                record.load(constant, field=first_offset + limb)
                return constant

            # The table's pointer must not move in a load that may be skipped.
            record.cursor.cover(record.offset, record.offset + 4 * record_words, constant)
            element.load(value, x.dtype)
            asm.add(value, value, -x.zero_point, constant)
            total = emit_limbs(asm, self.limbs, [value], spares, factor=load_factor, offset=load_offset)
            Clamp.of(self.op.output.encoding).emit(asm, total, constant)
            return total

        return compute


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class ScalarMultiply(ScalarElementwise[Multiply]):
    """It has no table, and the last temporaries keep the epilogue's constants.

    One element:

        ldrb  a, [first, #n]
        subs  a, #zero_point
        ldrb  b, [second, #n]
        subs  b, #zero_point
        muls  a, b, a
        ...                         less the epilogue's origin, and then the epilogue
        strb  a, [y, #n]
    """

    epilogue: RequantizeEpilogue

    algorithm = "multiply"

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        if epilogue := epilogue_for(assembler_for(core), op.multipliers, op.bound, op.output.encoding):
            yield cls(op, core, epilogue)

    def prepare(self, asm: Scalar, temporaries: Sequence[Reg]) -> ComputeElement:
        multipliers = self.op.multipliers
        left, right = (x.encoding for x in self.op.inputs)
        value, *spares = temporaries[: -self.epilogue.words]
        constants = temporaries[-self.epilogue.words :]
        for register, constant in zip(constants, self.epilogue.per_tensor_constants(multipliers), strict=True):
            asm.move(register, constant)

        def compute(first: Element, second: Element) -> Reg:
            other = spares[0]
            first.load(value, left.dtype)
            asm.add(value, value, -left.zero_point, other)
            second.load(other, right.dtype)
            asm.add(other, other, -right.zero_point, spares[-1])
            asm.multiply(value, value, other)
            asm.add(value, value, -self.epilogue.per_tensor_origin(multipliers), other)
            self.epilogue.emit(asm, value, constants, spares)
            return value

        return compute
