"""The 16-bit instructions of Armv6-M, as the operations that the scalar microkernels are written in.

Most of them take only r0 to r7, and overwrite one of their operands.
"""

from collections.abc import Sequence

import numpy as np

from qonnx_tools.codegen.asm.cursor import WORD, Cursor
from qonnx_tools.codegen.asm.thumb import (
    LR,
    PC,
    SP,
    WIDTH_SUFFIXES,
    R,
    Thumb,
    format_operand,
    load_mnemonic,
    store_mnemonic,
    writeback,
)
from qonnx_tools.codegen.isa.scalar.assembler import (
    Condition,
    DType,
    Location,
    Scalar,
    ShiftKind,
    Source,
    scalar_assembler,
)
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op

_SAVED_LOW = R[4:8]
_SAVED_HIGH = R[8:12]
_BRANCHES = {"==": "beq", "!=": "bne", "<=": "ble", ">=": "bge", "<= unsigned": "bls"}
_ZERO_EXTENSIONS: dict[Source, str] = {0xFF: "uxtb", 0xFFFF: "uxth"}
"""By the mask that each applies."""
_MOST_IMM8 = 255
"""The immediate of MOVS and CMP, and of ADDS and SUBS in place."""
_MOST_IMM3 = 7
"""That of ADDS and SUBS into another register."""
_OFFSET_STEPS = 32
"""The offset of a load or a store has five bits, and counts elements."""
_JUMP_RANGE = 2030
"""Of B backwards, less the instructions that compare and branch round it."""


def _is_imm8(source: Source) -> bool:
    return isinstance(source, int) and 0 <= source <= _MOST_IMM8


@scalar_assembler
class Armv6m(Scalar):
    isa = "armv6m"
    preserved = Thumb.preserved
    general_registers = R[:8]
    high_registers = (R[12], *_SAVED_HIGH, LR)
    has_few_registers = True
    branch_range = 240
    multiply_high_spares = 3
    odd_byte_coefficients = (1 << 8, 1, 1 << 24, 1 << 16)  # REV16 swaps the bytes of each halfword.

    def format(self, operand: Operand) -> str:
        return format_operand(operand)

    def size_of(self, line: Instruction) -> int:
        return 4 if line.name == "bl" else 2

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        # PUSH and POP take no high register but LR and PC, so the others go by way of low ones that are saved first.
        high = [register for register in _SAVED_HIGH if register in used]
        carriers = list(_SAVED_LOW[: len(high)])
        overwritten = used | set(carriers)
        constants = self.hoisted_constants(spare=_SAVED_LOW[0])
        if constants:
            overwritten.add(_SAVED_LOW[0])
        low = list(_SAVED_LOW)
        while low and low[-1] not in overwritten:
            low.pop()

        entry = [op("push", [*low, LR])]
        leave = [op("pop", [*low, PC])]
        if high:
            pairs = list(zip(carriers, high, strict=True))
            entry += [*(op("mov", carrier, register) for carrier, register in pairs), op("push", carriers)]
            leave = [op("pop", carriers), *(op("mov", register, carrier) for carrier, register in pairs), *leave]
        if self.frame:
            entry.append(op("sub", SP, self.frame))
            leave.insert(0, op("add", SP, self.frame))
        return entry + constants, leave, self.frame + 4 * (len(low) + len(high) + 1)

    def load_immediate(self, result: Reg, value: int) -> list[Instruction]:
        """Builds it a byte at a time, so that no literal pool has to be near, and execute-only memory works."""
        if value < 0:
            return [*self.load_immediate(result, ~value), op("mvns", result, result)]
        if _is_imm8(value):
            return [op("movs", result, value)]
        trailing_zeros = (value & -value).bit_length() - 1
        if trailing_zeros >= 8 or _is_imm8(value >> trailing_zeros):
            return [*self.load_immediate(result, value >> trailing_zeros), op("lsls", result, result, trailing_zeros)]
        return [*self.load_immediate(result, value & ~0xFF), op("adds", result, value & 0xFF)]

    def offset_range(self, dtype: DType) -> range:
        return range(0, _OFFSET_STEPS * dtype.itemsize, dtype.itemsize)

    def load(self, result: Reg, address: Mem, dtype: DType = WORD) -> None:
        # The signed loads take no immediate offset, so the sign is extended afterwards.
        self.emit(load_mnemonic(np.dtype(f"u{dtype.itemsize}")), result, address)
        if dtype.kind == "i" and dtype.itemsize < 4:
            self.emit(f"sxt{WIDTH_SUFFIXES[dtype.itemsize]}", result, result)

    def store(self, value: Reg, address: Mem, dtype: DType = WORD) -> None:
        self.emit(store_mnemonic(dtype), value, address)

    def load_indexed(self, result: Reg, base: Reg, offset: Reg, dtype: DType) -> None:
        self.load(result, Mem(base, offset), dtype)

    def load_words(self, results: Sequence[Reg], cursor: Cursor, offset: int) -> None:
        if self._is_multiple_quicker(results, cursor, offset):
            cursor.move_to(offset, spare=results[0])
            self._transfer_multiple("ldm", results, cursor)
        else:
            super().load_words(results, cursor, offset)

    def store_words(self, values: Sequence[Reg], cursor: Cursor, offset: int) -> None:
        if self._is_multiple_quicker(values, cursor, offset):
            cursor.move_to(offset)
            self._transfer_multiple("stm", values, cursor)
        else:
            super().store_words(values, cursor, offset)

    @staticmethod
    def _is_multiple_quicker(registers: Sequence[Reg], cursor: Cursor, offset: int) -> bool:
        """LDM and STM save a cycle on each word but the first. They take no offset, and moving the base costs one."""
        return len(registers) >= (2 if offset == cursor.offset else 3)

    def _transfer_multiple(self, mnemonic: str, registers: Sequence[Reg], cursor: Cursor) -> None:
        assert list(registers) == sorted(registers)
        self.emit(mnemonic, writeback(cursor.register), list(registers))
        cursor.offset += 4 * len(registers)

    def copy_register(self, result: Reg, source: Reg) -> None:
        self.emit("mov", result, source)

    def add(self, result: Reg, first: Location, second: Source, spare: Reg | None = None) -> None:
        if isinstance(second, int):
            if second == 0 or (result in self.general_registers and abs(second) <= 2 * _MOST_IMM8):
                self._add_immediate(result, first, second)
                return
            second = self.hoist(second)
        if all(operand in self.general_registers for operand in (result, first, second)):
            self.emit("adds", result, first, second)
            return
        # The ADD that takes high registers has only two operands.
        other = self._to_two_operands(result, first, second, takes_second=isinstance(second, Reg))
        if not isinstance(other, Reg):
            assert spare != result
            other = self.in_register(other, spare)
        self.emit("add", result, other)

    def _add_immediate(self, result: Reg, source: Location, amount: int) -> None:
        mnemonic = "adds" if amount > 0 else "subs"
        rest = abs(amount)
        if 0 < rest <= _MOST_IMM3 and source in self.general_registers:
            self.emit(mnemonic, result, source, rest)
            return
        self.move(result, source)
        while rest:
            part = min(rest, _MOST_IMM8)
            self.emit(mnemonic, result, part)
            rest -= part

    def subtract(self, result: Reg, first: Location, second: Location, spare: Reg | None = None) -> None:
        minuend = self.in_register(first, spare if result == second else result)
        subtrahend = self.in_register(second, spare if result == minuend else result)
        self.emit("subs", result, minuend, subtrahend)

    def multiply(self, result: Reg, first: Location, second: Source, spare: Reg | None = None) -> None:
        other = self._to_two_low_registers(result, first, second, spare)
        self.emit("muls", result, other, result)

    def bitwise_and(self, result: Reg, first: Location, second: Source, spare: Reg | None = None) -> None:
        if second in _ZERO_EXTENSIONS:
            self.emit(_ZERO_EXTENSIONS[second], result, self.in_register(first, result))
        else:
            self.emit("ands", result, self._to_two_low_registers(result, first, second, spare))

    def _to_two_operands(self, result: Reg, first: Source, second: Source, takes_second: bool) -> Source:
        """Brings one operand of a commutative instruction into its result, and returns the other.

        If the instruction cannot take the second where it is, that is the one to bring, as it has to move anyway.
        """
        if second == result or (first != result and not takes_second):
            first, second = second, first
        self.move(result, first)
        return second

    def _to_two_low_registers(self, result: Reg, first: Location, second: Source, spare: Reg | None) -> Reg:
        """The same for an instruction that takes neither immediates nor high registers."""
        if isinstance(second, int):
            second = self.hoist(second)
        other = self._to_two_operands(result, first, second, takes_second=second in self.general_registers)
        register = self.in_register(other, spare)
        assert register != result or first == second
        return register

    def bitwise_not(self, value: Reg) -> None:
        self.emit("mvns", value, value)

    def absolute(self, name: str, result: Reg, *operands: Reg) -> None:
        """Of what an instruction that sets the flags gives. It takes two cycles more, whatever the sign."""
        done = self.label()
        self.emit(name, result, *operands)
        self.emit("bpl", f"{done}f")
        self.emit("negs", result, result)
        self.place(done)

    def shift_register(self, kind: ShiftKind, result: Reg, source: Reg, bits: int) -> None:
        self.emit(f"{kind}s", result, source, bits)

    def multiply_high(self, value: Reg, factor: Reg, spares: Sequence[Reg]) -> None:
        """From the four products of halfwords: `value` is `v0 + (v1 << 16)`, and `factor` is `f0 + (f1 << 16)`."""
        low, middle, part = spares[:3]
        self.emit("uxth", low, value)  # v0
        self.shift("asr", value, value, 16)  # v1
        self.emit("uxth", middle, factor)  # f0

        # middle = v1 * f0 + (v0 * f0 >> 16), which cannot overflow.
        self.multiply(part, low, middle)
        self.shift("lsr", part, part, 16)
        self.multiply(middle, middle, value)
        self.add(middle, middle, part)

        # low = v0 * f1 + (middle & 0xFFFF), which cannot either, and value = v1 * f1.
        self.shift("asr", part, factor, 16)
        self.multiply(low, low, part)
        self.multiply(value, value, part)
        self.emit("uxth", part, middle)
        self.add(low, low, part)

        for carry in (low, middle):
            self.shift("asr", carry, carry, 16)
            self.add(value, value, carry)

    def odd_bytes(self, result: Reg, word: Reg) -> None:
        self.emit("rev16", result, word)

    def isolate_odd_bytes(self, odd_sum: Reg, word_sum: Reg, spare: Reg) -> None:
        # This cancels the even bytes, and leaves the wanted sum times 1 - 2**16.
        self.shift("lsl", spare, word_sum, 8)
        self.subtract(odd_sum, odd_sum, spare)
        # Modulo 2**32, the inverse of that factor is 1 + 2**16.
        self.shift("lsl", spare, odd_sum, 16)
        self.add(odd_sum, odd_sum, spare)

    def branch(self, first: Reg, condition: Condition, second: Source, label: str, spare: Reg | None = None) -> None:
        if isinstance(second, int) and not _is_imm8(second):
            second = self.hoist(second)
        if not (isinstance(second, Reg) or _is_imm8(second)):
            second = self.in_register(second, spare)
        tests_zero = second == 0 and condition in ("==", "!=")
        if not (tests_zero and self._zero_flag_describes(first)):
            self.emit("cmp", first, second)
        self.emit(_BRANCHES[condition], label)

    def _zero_flag_describes(self, register: Reg) -> bool:
        """Whether the last instruction that set the flags computed the register's present value."""
        for name, operands in reversed(self._blocks[-1].code):
            changes_neither = name == "str" or (name == "mov" and operands[0] != register)
            if not changes_neither:
                return name in ("adds", "subs", "lsls", "lsrs") and operands[0] == register
        return False

    def jump_back(self, label: str, distance: int) -> None:
        # BL goes further, and overwrites LR, which the entry has saved.
        self.emit("b" if distance <= _JUMP_RANGE else "bl", label)
