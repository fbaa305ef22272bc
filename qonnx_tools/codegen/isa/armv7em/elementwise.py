"""Adding and multiplying two tensors, and scaling and shifting one. `elementwise_loops` has their register map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.thumb import R, added, load_mnemonic, store_mnemonic
from qonnx_tools.codegen.drivers.elementwise import Stream
from qonnx_tools.codegen.drivers.packing import folded_zero_points, has_short_codes, words
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, SIGN_BITS, byte_rotation, in_both_halves, widen_mnemonic
from qonnx_tools.codegen.isa.armv7em.elementwise_loops import Addresses, Body, LockstepKernel, Prologue
from qonnx_tools.codegen.isa.armv7em.epilogue import Clamp, RequantizeEpilogue
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Op
from qonnx_tools.program.ops import Add, Affine, Multiply
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op

_WORD_MASK = 0xFFFFFFFF
_MOST_INPUT_SHIFT = 15
"""A 16-bit code that is shifted further may not fit a signed word."""


@dataclass(frozen=True, kw_only=True)
class _ShiftEpilogue:
    """Makes a code of `round_shift(accumulator, shift)`: from 32 bits, or from the upper word of 64."""

    shift: int
    clamp: Clamp
    is_long: bool = False
    input_shift: int = 0
    """How far the inputs are shifted left, so that the lower word of a long accumulator holds no bit of the result."""

    @classmethod
    def of(cls, elementwise: Op, bound: int, shift: int) -> Self | None:
        """The cheapest that cannot overflow for accumulators within ±bound, if any."""
        if not has_short_codes(elementwise):
            return None
        plain = Clamp.of(elementwise.output.encoding)
        clamps = plain, plain.with_late_offset()
        for clamp in clamps:
            if bound + (abs(clamp.offset) << shift) < 1 << 31:
                return cls(shift=shift, clamp=clamp)
        input_shift = max(32 - shift, 0)
        for clamp in clamps:
            if input_shift <= _MOST_INPUT_SHIFT and (bound + (abs(clamp.offset) << shift)) << input_shift < 1 << 63:
                return cls(shift=shift, clamp=clamp, is_long=True, input_shift=input_shift)
        return None

    @property
    def addend(self) -> int:
        """The rounding term and the clamp's offset, which the accumulator must include."""
        return self.clamp.addend(self.shift)

    def shift_input(self, value: Reg) -> list[Instruction]:
        return [op("lsl", value, value, self.input_shift)] if self.input_shift else []

    def store(self, value: Reg, address: Mem, element: int = 0) -> list[Instruction]:
        """`value` is the accumulator, or its upper word."""
        shift = self.shift + self.input_shift - 32 if self.is_long else self.shift
        return [*self.clamp.saturate(value, shift), _store(self.clamp, value, address, element)]


def _store(clamp: Clamp, value: Reg, address: Mem, element: int = 0) -> Instruction:
    return op(store_mnemonic(clamp.dtype), value, address.moved(element * clamp.dtype.itemsize))


def _load_inputs(binary: Op, addresses: Addresses, a: Reg, b: Reg) -> list[Instruction]:
    first, second = binary.inputs
    return [op(load_mnemonic(first.dtype), a, addresses.first), op(load_mnemonic(second.dtype), b, addresses.second)]


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class LockstepAdd(LockstepKernel[Add]):
    """Computes `a * first_factor + b * second_factor + offset` from codes, so the offset holds the zero points."""

    epilogue: _ShiftEpilogue

    algorithm = "add"

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        if epilogue := _ShiftEpilogue.of(op, op.bound, op.multipliers.shift):
            yield cls(op, core, epilogue)

    def bodies(self, prologue: Prologue) -> list[Body]:
        factors = self.op.multipliers.values.tolist()
        offset = self.epilogue.addend + sum(folded_zero_points(self.op))
        if self.epilogue.is_long:
            return [self._one_long(prologue, factors, offset)]
        one = self._one(prologue, factors, offset)
        if self.has_two_byte_streams and max(map(abs, factors)) < 1 << 15:
            return [self._four(prologue, factors, offset), one]
        return [one]

    def _one(self, prologue: Prologue, factors: Sequence[int], offset: int) -> Body:
        first_factor, second_factor = map(prologue.constant, factors)
        initial = prologue.constant(offset & _WORD_MASK)

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            a, b = registers
            return [
                *_load_inputs(self.op, addresses, a, b),
                op("mla", a, a, first_factor, initial),
                op("mla", a, b, second_factor, a),
                *self.epilogue.store(a, addresses.output),
            ]

        return Body(elements=1, registers=2, code=code)

    def _one_long(self, prologue: Prologue, factors: Sequence[int], offset: int) -> Body:
        epilogue = self.epilogue
        first_factor, second_factor = map(prologue.constant, factors)
        offset <<= epilogue.input_shift
        offset_low = prologue.constant(offset & _WORD_MASK)
        offset_high = prologue.constant(offset >> 32)
        one = prologue.constant(1)

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            a, b, low = registers
            high = a
            return [
                *_load_inputs(self.op, addresses, a, b),
                *epilogue.shift_input(a),
                *epilogue.shift_input(b),
                op("smull", low, high, a, first_factor),
                op("smlal", low, high, b, second_factor),
                op("umlal", low, high, offset_low, one),  # Bodies interleave, so they cannot use the carry flag.
                op("add", high, high, offset_high),
                *epilogue.store(high, addresses.output),
            ]

        return Body(elements=1, registers=3, code=code)

    def _four(self, prologue: Prologue, factors: Sequence[int], offset: int) -> Body:
        """Puts each byte of one word beside its partner from the other, so that one SMLAD does both products."""
        first, second = self.op.inputs
        first_factor, second_factor = factors
        # One instruction widens both, so the second input has to become as signed as the first.
        flips_sign = first.encoding.signed != second.encoding.signed
        if flips_sign:
            offset += 128 * second_factor if first.encoding.signed else -128 * second_factor
        initial = prologue.constant(offset & _WORD_MASK)
        both_factors = prologue.constant((first_factor & 0xFFFF) | (second_factor << 16))

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            a, b, lower_halves = registers
            lines = [op("ldr", a, addresses.first), op("ldr", b, addresses.second)]
            if flips_sign:
                lines.append(op("eor", b, b, SIGN_BITS))
            upper_halves = b
            lines.append(op("pkhbt", lower_halves, a, b, Shift("lsl", 16)))  # a0 a1 b0 b1
            lines.append(op("pkhtb", upper_halves, b, a, Shift("asr", 16)))  # a2 a3 b2 b3
            total = a
            for element in range(4):
                halves = lower_halves if element < 2 else upper_halves
                lines.append(op(widen_mnemonic(first.dtype), total, halves, byte_rotation(element % 2)))
                lines.append(op("smlad", total, total, both_factors, initial))
                lines += self.epilogue.store(total, addresses.output, element)
            return lines

        return Body(elements=4, registers=3, code=code)


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class LockstepAffine(LockstepKernel[Affine]):
    """Constants that are the same for all elements are in registers.

    The others are in flash, with a record for each element that has a word for each of `_varying`.
    """

    epilogue: _ShiftEpilogue

    algorithm = "scale and shift"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        epilogue = _ShiftEpilogue.of(op, op.bound, op.shift)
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
        copied = [name for name in ("offset_low", "offset_high") if self.epilogue.is_long and name in uniform]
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
        low = registers["offset_low"]
        code = []
        if self.op.is_prelu:  # The centred value's sign, spread over a word, masks the extra gain.
            chosen = registers["chosen_gain"]
            code += added(x, x, -self.op.inputs[0].encoding.zero_point)
            code.append(op("and", chosen, registers["extra_negative_gain"], x, Shift("asr", 31)))
            code.append(op("add", chosen, chosen, gain))
            gain = chosen
        if epilogue.is_long:
            high = registers["offset_high"]
            return [*code, *epilogue.shift_input(x), op("smlal", low, high, x, gain), *epilogue.store(high, address)]
        return [*code, op("mla", x, x, gain, low), *epilogue.store(x, address)]

    @cached_property
    def _constants(self) -> dict[str, Array]:
        """Words that broadcast to the input, in the order of a record."""
        op = self.op
        offsets = op.offsets.astype(object) + self.epilogue.addend  # Python's integers, which cannot overflow.
        if not op.is_prelu:  # With one gain, the zero point can join the offset.
            offsets = offsets - op.gains.astype(object) * op.inputs[0].encoding.zero_point
        offsets = offsets << self.epilogue.input_shift

        constants = {"gain": op.gains, "offset_low": offsets}
        if self.epilogue.is_long:
            constants["offset_high"] = offsets >> 32
        if op.is_prelu:
            constants["extra_negative_gain"] = op.negative_gains - op.gains
        return {name: np.asarray(values & _WORD_MASK, np.int64) for name, values in constants.items()}

    @cached_property
    def _varying(self) -> list[str]:
        """The constants that differ between elements."""
        return [name for name, values in self._constants.items() if np.ptp(values)]

    @cached_property
    def _records(self) -> Array:
        return np.stack(np.broadcast_arrays(*(self._constants[name] for name in self._varying)), axis=-1)


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class LockstepMultiply(LockstepKernel[Multiply]):
    """Centres both inputs, and requantizes their product."""

    epilogue: RequantizeEpilogue
    is_long: bool
    """Whether the product needs 64 bits."""

    algorithm = "multiply"

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        is_long = op.bound >= 1 << 31
        find_epilogue = RequantizeEpilogue.of_long if is_long else RequantizeEpilogue.of
        epilogue = find_epilogue(op.multipliers, op.bound, op.output.encoding)
        if epilogue and all(x.encoding.bits <= 16 for x in op.inputs):
            yield cls(op, core, epilogue, is_long)

    def bodies(self, prologue: Prologue) -> list[Body]:
        epilogue = self.epilogue
        multiplier = prologue.constant(epilogue.constants(self.op.multipliers).item())
        # An addend of zero is not read, so any register can stand in for it.
        addend = prologue.constant(epilogue.addend) if epilogue.addend else multiplier
        one = self._one(prologue, multiplier, addend)
        return [self._four(prologue, multiplier, addend), one] if self.has_two_byte_streams else [one]

    def _one(self, prologue: Prologue, multiplier: Reg, addend: Reg) -> Body:
        epilogue = self.epilogue
        zero_points = [x.encoding.zero_point for x in self.op.inputs]
        # A zero point gets a register only if one instruction cannot hold it.
        zero_registers = {zero: prologue.constant(zero) for zero in zero_points if len(added(R[0], R[0], zero)) > 1}

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            a, b = registers[:2]
            lines = _load_inputs(self.op, addresses, a, b)
            for value, zero in zip((a, b), zero_points, strict=True):
                if zero in zero_registers:
                    lines.append(op("sub", value, value, zero_registers[zero]))
                else:
                    lines += added(value, value, -zero)
            if self.is_long:
                lines.append(op("smull", a, b, a, b))
                lines += epilogue.requantize_long(a, b, multiplier=multiplier, addend=addend, spare=registers[2])
            else:
                lines.append(op("mul", a, a, b))
                lines += epilogue.requantize(a, multiplier, addend)
            return [*lines, _store(epilogue.clamp, a, addresses.output)]

        return Body(elements=1, registers=3 if self.is_long else 2, code=code)

    def _four(self, prologue: Prologue, multiplier: Reg, addend: Reg) -> Body:
        """Widening a word also centres it, by adding the negated zero point to each half."""
        widen_a, widen_b = (widen_mnemonic(x.dtype, adds=True) for x in self.op.inputs)
        zero_a, zero_b = (prologue.constant(in_both_halves(-x.encoding.zero_point)) for x in self.op.inputs)

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            a, b, even_a, even_b, product = registers
            lines = [
                op("ldr", a, addresses.first),
                op("ldr", b, addresses.second),
                op(widen_a, even_a, zero_a, a),
                op(widen_b, even_b, zero_b, b),
                op(widen_a, a, zero_a, a, byte_rotation(1)),
                op(widen_b, b, zero_b, b, byte_rotation(1)),
            ]
            for element in range(4):
                factors = (a, b) if element % 2 else (even_a, even_b)
                lines.append(op("smulbb" if element < 2 else "smultt", product, *factors))
                lines += self.epilogue.requantize(product, multiplier, addend)
                lines.append(_store(self.epilogue.clamp, product, addresses.output, element))
            return lines

        return Body(elements=4, registers=5, code=code)
