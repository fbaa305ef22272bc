"""The 16-bit instructions of Armv6-M, as the operations that the scalar microkernels are written in."""

from collections.abc import Callable, Sequence
from typing import Literal

from qonnx_tools.codegen.asm.cursor import WORD, Cursor
from qonnx_tools.codegen.asm.thumb import LR, PC, SP, WIDTH_SUFFIXES, R, Thumb, format_operand
from qonnx_tools.codegen.isa.scalar.assembler import Condition, Place, Scalar, Source, Type, scalar_assembler
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op

_BRANCHES = {"==": "beq", "!=": "bne", "<=": "ble", ">=": "bge", "<= unsigned": "bls"}
_JUMP_REACH = 2030
"""Backwards, less the instructions that compare and branch."""


@scalar_assembler
class Armv6m(Scalar):
    isa = "armv6m"
    working, upper = R[:8], (R[12], *R[8:12], LR)
    preamble = Thumb.preamble
    has_few_registers = True
    branch_reach = 240
    high_product_spares = 3
    odd_byte_gains = (1 << 8, 1, 1 << 24, 1 << 16)

    def format(self, operand: Operand) -> str:
        return format_operand(operand)

    def size_of(self, line: Instruction) -> int:
        return 4 if line.name == "bl" else 2

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        """Upper registers are saved by way of lower ones."""
        upper = [register for register in R[8:12] if register in used]
        constants = self.set_constants(R[4])
        count = max(len(upper), bool(constants), *(R.index(register) - 3 for register in used & set(R[4:8])))
        lower, carriers = list(R[4 : 4 + count]), list(R[4 : 4 + len(upper)])
        pairs = list(zip(carriers, upper, strict=True))
        entry, leave = [op("push", [*lower, LR])], [op("pop", [*lower, PC])]
        if upper:
            entry += [*(op("mov", low, high) for low, high in pairs), op("push", carriers)]
            leave[:0] = [op("pop", carriers), *(op("mov", high, low) for low, high in pairs)]
        if self.frame:
            entry.append(op("sub", SP, self.frame))
            leave.insert(0, op("add", SP, self.frame))
        return entry + constants, leave, self.frame + 4 * (len(lower) + len(upper) + 1)

    def literal(self, result: Reg, value: int) -> list[Instruction]:
        """Built from immediates, so that no pool has to lie within reach and execute-only memory works."""
        if value < 0:
            return [*self.literal(result, ~value), op("mvns", result, result)]
        if value < 256:
            return [op("movs", result, value)]
        if (zeros := (value & -value).bit_length() - 1) >= 8 or value >> zeros < 256:
            return [*self.literal(result, value >> zeros), op("lsls", result, result, zeros)]
        return [*self.literal(result, value & ~255), op("adds", result, value & 255)]

    def offset_range(self, dtype: Type) -> range:
        return range(0, 32 * dtype.itemsize, dtype.itemsize)

    def load(self, result: Reg, address: Mem, dtype: Type = WORD) -> None:
        suffix = WIDTH_SUFFIXES[dtype.itemsize]
        self.emit(f"ldr{suffix}", result, address)
        if suffix and dtype.kind == "i":  # The signed loads take no immediate offset.
            self.emit(f"sxt{suffix}", result, result)

    def store(self, value: Reg, address: Mem, dtype: Type = WORD) -> None:
        self.emit(f"str{WIDTH_SUFFIXES[dtype.itemsize]}", value, address)

    def load_indexed(self, result: Reg, base: Reg, offset: Reg, dtype: Type) -> None:
        self.load(result, Mem(base, offset), dtype)

    def load_words(self, results: Sequence[Reg], cursor: Cursor, offset: int) -> None:
        if len(results) + (offset == cursor.offset) < 3:
            return super().load_words(results, cursor, offset)
        return self._multiple("ldm", results, cursor, offset)

    def store_words(self, values: Sequence[Reg], cursor: Cursor, offset: int) -> None:
        if len(values) + (offset == cursor.offset) < 3:
            return super().store_words(values, cursor, offset)
        return self._multiple("stm", values, cursor, offset)

    def _multiple(self, name: str, registers: Sequence[Reg], cursor: Cursor, offset: int) -> None:
        assert list(registers) == sorted(registers)
        cursor.move_to(offset, registers[0] if name == "ldm" else None)
        self.emit(name, f"{cursor.register.name}!", list(registers))
        cursor.offset += 4 * len(registers)

    def copy(self, result: Reg, source: Reg) -> None:
        self.emit("mov", result, source)

    def add(self, result: Reg, first: Place, second: Source, spare: Reg | None = None) -> None:
        if isinstance(second, int):
            if not second or (result in self.working and abs(second) <= 2 * 255):
                return self._add_small(result, first, second)
            second = self.constant(second)
        if {result, first, second} <= set(self.working):
            return self.emit("adds", result, first, second)
        other = self._with_one_in(result, first, second, lambda source: isinstance(source, Reg))
        assert isinstance(other, Reg) or spare != result
        return self.emit("add", result, other if isinstance(other, Reg) else self.fetch(other, spare))

    def _add_small(self, result: Reg, source: Place, amount: int) -> None:
        name, size = "adds" if amount > 0 else "subs", abs(amount)
        if 0 < size < 8 and source in self.working:
            return self.emit(name, result, source, size)
        self.move(result, source)
        return self.extend(op(name, result, part) for part in (min(size, 255), size - 255) if part > 0)

    def _with_one_in(self, result: Reg, first: Source, second: Source, is_usable: Callable[[Source], bool]) -> Source:
        """Brings one operand of a commutative instruction into its result, and returns the other."""
        if second == result or (first != result and not is_usable(second)):
            first, second = second, first
        self.move(result, first)
        return second

    def subtract(self, result: Reg, first: Place, second: Place, spare: Reg | None = None) -> None:
        minuend = self.fetch(first, spare if result == second else result)
        self.emit("subs", result, minuend, self.fetch(second, spare if minuend == result else result))

    def combine(
        self, name: Literal["mul", "and", "xor"], result: Reg, first: Place, second: Source, spare: Reg | None = None
    ) -> None:
        if name == "and" and second in (0xFF, 0xFFFF):
            return self.emit("uxtb" if second == 0xFF else "uxth", result, self.fetch(first, result))
        second = self.constant(second) if isinstance(second, int) else second
        other = self.fetch(self._with_one_in(result, first, second, self.working.__contains__), spare)
        assert other != result or first == second
        if name == "mul":
            return self.emit("muls", result, other, result)
        return self.emit("ands" if name == "and" else "eors", result, other)

    def shift(self, name: Literal["left", "right", "signed"], result: Reg, source: Place, bits: int) -> None:
        if not bits:
            return self.move(result, source)
        mnemonic = {"left": "lsls", "right": "lsrs", "signed": "asrs"}[name]
        return self.emit(mnemonic, result, self.fetch(source, result), bits)

    def invert(self, value: Reg) -> None:
        self.emit("mvns", value, value)

    def high_product(self, value: Reg, factor: Reg, spares: Sequence[Reg]) -> None:
        """From four products of halves."""
        low, middle, part = spares[:3]
        self.extend([op("uxth", low, value), op("asrs", value, value, 16), op("uxth", middle, factor)])
        self.combine("mul", part, low, middle)
        self.shift("right", part, part, 16)
        self.combine("mul", middle, middle, value)
        self.add(middle, middle, part)
        self.shift("signed", part, factor, 16)
        self.combine("mul", low, low, part)
        self.combine("mul", value, value, part)
        self.emit("uxth", part, middle)
        self.add(low, low, part)
        for carry in (low, middle):
            self.shift("signed", carry, carry, 16)
            self.add(value, value, carry)

    def odd_bytes(self, result: Reg, word: Reg) -> None:
        self.emit("rev16", result, word)

    def isolate_odd_bytes(self, total: Reg, words: Reg, spare: Reg) -> None:
        # The subtraction leaves the wanted sum times 1 - 2**16, whose inverse modulo 2**32 is 1 + 2**16.
        self.shift("left", spare, words, 8)
        self.subtract(total, total, spare)
        self.shift("left", spare, total, 16)
        self.add(total, total, spare)

    def branch(self, first: Reg, condition: Condition, second: Source, label: str, spare: Reg | None = None) -> None:
        if isinstance(second, int) and not 0 <= second < 256:
            second = self.constant(second)
        if not (second == 0 and condition in ("==", "!=") and self._flags_describe(first)):
            is_usable = isinstance(second, Reg) or (isinstance(second, int) and 0 <= second < 256)
            self.emit("cmp", first, second if is_usable else self.fetch(second, spare))
        self.emit(_BRANCHES[condition], label)

    def _flags_describe(self, register: Reg) -> bool:
        for name, operands in reversed(self._blocks[-1].code):
            if name != "str" and (name != "mov" or operands[0] == register):
                return name in ("adds", "subs", "lsls", "lsrs") and operands[0] == register
        return False

    def jump_back(self, label: str, distance: int) -> None:
        self.emit("b" if distance <= _JUMP_REACH else "bl", label)
