"""Scaling and shifting a tensor, with a second gain for PRelu. `elementwise_loops` has the register map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.thumb import added, load_mnemonic
from qonnx_tools.codegen.drivers.elementwise import CodedRecords, Stream
from qonnx_tools.codegen.drivers.packing import words
from qonnx_tools.codegen.isa.armv7em.assembler import ISA
from qonnx_tools.codegen.isa.armv7em.elementwise_epilogue import WORD_MASK, ShiftEpilogue
from qonnx_tools.codegen.isa.armv7em.elementwise_loops import Addresses, Body, LockstepKernel, Prologue
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.lattice import HIGH_WORD_SHIFT
from qonnx_tools.program.ops import Affine
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class LockstepAffine(LockstepKernel[Affine]):
    """Constants that are the same for all elements are in registers.

    The others are in flash, with a record for each element that has a word for each of `_varying`.
    """

    epilogue: ShiftEpilogue

    algorithm = "scale and shift"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        if LockstepCodedAffine.epilogue_for(op):
            return
        epilogue = ShiftEpilogue.of(op, op.bound, op.shift)
        if epilogue and op.inputs[0].encoding.reach << epilogue.input_shift < 1 << 31:
            yield cls(op, core, epilogue)

    @property
    def tables(self) -> Sequence[Array]:
        return [words([self._records])] if self._varying else []

    @property
    def streams(self) -> Sequence[Stream]:
        x, table, y = super().streams
        if self._varying:
            table = Stream(shape=self._records.shape[:-1], size=4 * len(self._varying))
        return x, table, y

    def bodies(self, prologue: Prologue) -> list[Body]:
        uniform = {
            name: prologue.constant(int(values.flat[0]))
            for name, values in self._constants.items()
            if name not in self._varying
        }
        # SMLAL accumulates onto the offset, so each body needs its own copy of that.
        uses_smlal = self.epilogue.is_long and not self._is_one_product
        copied = [name for name in ("offset_low", "offset_high") if uses_smlal and name in uniform]
        own_names = ["x", *self._varying, *copied]
        if self.op.is_prelu:
            own_names.append("chosen_gain")

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            own = dict(zip(own_names, registers, strict=True))
            return [
                op(load_mnemonic(self.op.inputs[0].dtype), own["x"], addresses.first),
                *(op("ldr", own[name], addresses.second.moved(4 * slot)) for slot, name in enumerate(self._varying)),
                *(op("mov", own[name], uniform[name]) for name in copied),
                *self._compute(uniform | own, addresses.output),
            ]

        return [Body(elements=1, registers=len(own_names), code=code)]

    def _compute(self, registers: dict[str, Reg], address: Mem) -> list[Instruction]:
        epilogue = self.epilogue
        x = registers["x"]
        gain = registers["gain"]
        code = added(x, x, -self.op.inputs[0].encoding.zero_point) if self._centres else []
        if self.op.is_prelu:
            code += _chosen_gain(registers["chosen_gain"], x, gain, registers["extra_negative_gain"])
            gain = registers["chosen_gain"]
        if self._is_one_product:
            multiply = op(epilogue.upper_word_mnemonic, x, x, gain, registers["offset_high"])
            return [*code, *epilogue.shift_input(x), multiply, *epilogue.store(x, address)]
        low = registers["offset_low"]
        if epilogue.is_long:
            high = registers["offset_high"]
            return [*code, *epilogue.shift_input(x), op("smlal", low, high, x, gain), *epilogue.store(high, address)]
        return [*code, op("mla", x, x, gain, low), *epilogue.store(x, address)]

    @cached_property
    def _is_one_product(self) -> bool:
        """Whether a long accumulator has no offset of the op's own, so that its upper word takes one instruction."""
        return self.epilogue.is_long and not self.op.offsets.any()

    @property
    def _centres(self) -> bool:
        """Otherwise the zero point joins the offset."""
        return self.op.is_prelu or self._is_one_product

    @cached_property
    def _constants(self) -> dict[str, Array]:
        """Words that broadcast to the input, in the order of a record."""
        op = self.op
        offsets = op.offsets.astype(object) + self.epilogue.addend  # Python's integers, which cannot overflow.
        if not self._centres:
            offsets = offsets - op.gains.astype(object) * op.inputs[0].encoding.zero_point
        offsets = offsets << self.epilogue.input_shift

        constants = {"gain": op.gains}
        if not self._is_one_product:
            constants["offset_low"] = offsets
        if self.epilogue.is_long:
            constants["offset_high"] = offsets >> 32
        if op.is_prelu:
            constants["extra_negative_gain"] = op.negative_gains - op.gains
        return {name: np.asarray(values & WORD_MASK, np.int64) for name, values in constants.items()}

    @cached_property
    def _varying(self) -> list[str]:
        """The constants that differ between elements."""
        return [name for name, values in self._constants.items() if np.ptp(values)]

    @cached_property
    def _records(self) -> Array:
        return np.stack(np.broadcast_arrays(*(self._constants[name] for name in self._varying)), axis=-1)


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class LockstepCodedAffine(CodedRecords, LockstepKernel[Affine]):
    """One MLA decodes each field of a record.

    One element, with both:

        ldrsb   x, [r0]
        ldrh    gain, [r1]
        ldrh    offset, [r1, #2]
        sub     x, x, #zero_point
        mla     gain, gain, gain_unit, gain_origin
        mla     offset, offset, offset_unit, offset_origin
        mla     x, x, gain, offset          or, for 64 bits, LSL and SMMLA
        ssat    x, #8, x, asr #shift
        strb    x, [r2]
    """

    epilogue: ShiftEpilogue

    algorithm = "scale and shift"
    variant = "coded tables"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        if epilogue := cls.epilogue_for(op):
            yield cls(op, core, epilogue)

    @staticmethod
    def epilogue_for(op: Affine) -> ShiftEpilogue | None:
        epilogue = ShiftEpilogue.of(op, op.bound, op.shift) if op.coded_tables else None
        if epilogue is None or not epilogue.is_long:
            return epilogue
        return ShiftEpilogue.of_long(op, op.bound, op.shift, HIGH_WORD_SHIFT) if op.has_high_word_offsets else None

    def bodies(self, prologue: Prologue) -> list[Body]:
        affine = self.op
        epilogue = self.epilogue
        tables = affine.coded_tables
        dtype = self.tables[0].dtype
        zero_point = affine.inputs[0].encoding.zero_point
        gain = int(affine.gains.flat[0])
        centres = "gains" in tables or epilogue.is_long

        def offset_word(value: int) -> Reg:
            return prologue.constant((value << epilogue.input_shift >> 32 if epilogue.is_long else value) & WORD_MASK)

        first_offset = tables["offsets"].origin if "offsets" in tables else int(affine.offsets.flat[0])
        offset_origin = offset_word(first_offset + epilogue.addend - (0 if centres else gain * zero_point))
        decoding = {}
        if "offsets" in tables:
            decoding["offsets"] = offset_word(tables["offsets"].unit), offset_origin
        if "gains" in tables:  # A PRelu decodes what its gains below zero have more.
            origin = tables["gains"].origin - (gain if affine.is_prelu else 0)
            decoding["gains"] = prologue.constant(tables["gains"].unit), prologue.constant(origin & WORD_MASK)
        uniform = {"offsets": offset_origin}
        if affine.is_prelu or "gains" not in tables:
            uniform["gains"] = prologue.constant(gain & WORD_MASK)

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            x = registers[0]
            own = dict(zip(tables, registers[1:], strict=True))
            lines = [op(load_mnemonic(affine.inputs[0].dtype), x, addresses.first)]
            for slot, name in enumerate(tables):
                lines.append(op(load_mnemonic(dtype), own[name], addresses.second.moved(slot * dtype.itemsize)))
            if centres:
                lines += added(x, x, -zero_point)
            lines += [op("mla", own[name], own[name], *decoding[name]) for name in tables]
            if affine.is_prelu:
                lines += _chosen_gain(own["gains"], x, uniform["gains"], extra=own["gains"])
            terms = uniform | own
            lines += epilogue.shift_input(x)
            multiply = epilogue.upper_word_mnemonic if epilogue.is_long else "mla"
            return [*lines, op(multiply, x, x, terms["gains"], terms["offsets"]), *epilogue.store(x, addresses.output)]

        return [Body(elements=1, registers=1 + len(tables), code=code)]


def _chosen_gain(chosen: Reg, centred: Reg, gain: Reg, extra: Reg) -> list[Instruction]:
    """The centred value's sign, spread over a word, masks what a PRelu's gain has more below zero."""
    return [op("and", chosen, extra, centred, Shift("asr", 31)), op("add", chosen, chosen, gain)]
