"""The instructions of RV32IM, as the operations that the scalar microkernels are written in."""

from collections.abc import Sequence

from qonnx_tools.codegen.asm.cursor import WORD
from qonnx_tools.codegen.isa.scalar.assembler import (
    SP,
    Condition,
    DType,
    Location,
    Scalar,
    ShiftKind,
    Source,
    scalar_assembler,
)
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op

_A = tuple(Reg(f"a{number}") for number in range(8))
_T = tuple(Reg(f"t{number}") for number in range(7))
_S = tuple(Reg(f"s{number}") for number in range(12))
_RA = Reg("ra")
_ZERO = Reg("zero")
_STACK_ALIGNMENT = 16
_IMMEDIATES = range(-2048, 2048)
_ODD_BYTE_MASK = 0x00FF00FF

_BRANCHES = {"==": "beq", "!=": "bne", "<=": "ble", ">=": "bge", "<= unsigned": "bleu"}
_SHIFTS = {"lsl": "slli", "lsr": "srli", "asr": "srai"}
_WIDTH_SUFFIXES = {1: "b", 2: "h", 4: "w"}

# What the 16-bit instructions of the C extension take.
_COMPRESSED_REGISTERS = (*_A[:6], *_S[:2])
_COMPRESSED_IMMEDIATES = range(-32, 32)
_COMPRESSED_OFFSETS = range(128)


@scalar_assembler
class Rv32(Scalar):
    isa = "rv32"
    preserved = frozenset({*_S, _RA})
    general_registers = (*_COMPRESSED_REGISTERS, *_A[6:], *_T, *_S[2:], _RA)
    has_few_registers = False
    branch_range = 2040  # Half of what a branch spans: without the C extension, the code may be twice as long.
    multiply_high_spares = 0
    odd_byte_coefficients = (0, 1, 0, 1 << 16)
    odd_byte_masks = (_ODD_BYTE_MASK,)

    def format(self, operand: Operand) -> str:
        if isinstance(operand, Mem):
            return f"{operand.offset}({operand.base.name})"
        return operand.name if isinstance(operand, Reg) else str(operand)

    def size_of(self, line: Instruction) -> int:
        """With the C extension."""
        return 2 if _is_compressible(line) else 4

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        slots = {register: self.local() for register in (*_S, _RA) if register in used}
        entry = [op("sw", register, slot) for register, slot in slots.items()]
        leave = [op("lw", register, slot) for register, slot in slots.items()]
        stack = round_up(self.frame, _STACK_ALIGNMENT)
        if stack:
            entry.insert(0, op("addi", SP, SP, -stack))
            leave.append(op("addi", SP, SP, stack))
        # Constants on the stack go by way of a4: it is the first to be reserved, so it never holds one itself.
        constants = self.hoisted_constants(spare=_A[4])
        return entry + constants, [*leave, op("ret")], stack

    def load_immediate(self, result: Reg, value: int) -> list[Instruction]:
        if value in _IMMEDIATES:
            return [op("li", result, value)]
        low = (value + 2048) % 4096 - 2048  # ADDI extends the sign of its 12 bits.
        code = [op("lui", result, ((value - low) >> 12) & 0xFFFFF)]
        if low:
            code.append(op("addi", result, result, low))
        return code

    def offset_range(self, dtype: DType) -> range:
        return _IMMEDIATES

    def load(self, result: Reg, address: Mem, dtype: DType = WORD) -> None:
        mnemonic = f"l{_WIDTH_SUFFIXES[dtype.itemsize]}"
        if dtype.kind == "u" and dtype.itemsize < 4:
            mnemonic += "u"
        self.emit(mnemonic, result, address)

    def store(self, value: Reg, address: Mem, dtype: DType = WORD) -> None:
        self.emit(f"s{_WIDTH_SUFFIXES[dtype.itemsize]}", value, address)

    def copy_register(self, result: Reg, source: Reg) -> None:
        self.emit("mv", result, source)

    def add(self, result: Reg, first: Location, second: Source, spare: Reg | None = None) -> None:
        if second == 0:
            self.move(result, first)
        else:
            self._binary("add", result, first, second, spare)

    def subtract(self, result: Reg, first: Location, second: Location, spare: Reg | None = None) -> None:
        self._binary("sub", result, first, second, spare)

    def multiply(self, result: Reg, first: Location, second: Source, spare: Reg | None = None) -> None:
        self._binary("mul", result, first, second, spare)

    def bitwise_and(self, result: Reg, first: Location, second: Source, spare: Reg | None = None) -> None:
        self._binary("and", result, first, second, spare)

    def _binary(self, mnemonic: str, result: Reg, first: Location, second: Source, spare: Reg | None) -> None:
        left = self.in_register(first, spare if result == second else result)
        if isinstance(second, int):
            if mnemonic in ("add", "and") and second in _IMMEDIATES:
                self.emit(f"{mnemonic}i", result, left, second)
                return
            second = self.hoist(second)
        right = self.in_register(second, spare if result == left else result)
        self.emit(mnemonic, result, left, right)

    def multiply_high(self, value: Reg, factor: Reg, spares: Sequence[Reg]) -> None:
        self.emit("mulh", value, value, factor)

    def bitwise_not(self, value: Reg) -> None:
        self.emit("xori", value, value, -1)

    def shift_register(self, kind: ShiftKind, result: Reg, source: Reg, bits: int) -> None:
        self.emit(_SHIFTS[kind], result, source, bits)

    def odd_bytes(self, result: Reg, word: Reg) -> None:
        self.shift("lsr", result, word, 8)
        self.bitwise_and(result, result, _ODD_BYTE_MASK)

    def branch(self, first: Reg, condition: Condition, second: Source, label: str, spare: Reg | None = None) -> None:
        if isinstance(second, int) and second != 0:
            second = self.hoist(second)
        right = _ZERO if second == 0 else self.in_register(second, spare)
        self.emit(_BRANCHES[condition], first, right, label)

    def jump_back(self, label: str, distance: int) -> None:
        self.emit("j", label)


def _is_compressible(line: Instruction) -> bool:
    name, operands = line
    if name == "ret":
        return True
    last = operands[-1]
    has_compressed_registers = all(register in _COMPRESSED_REGISTERS for register in line.registers)
    if name in ("lw", "sw") and isinstance(last, Mem):
        return last.base == SP or (has_compressed_registers and last.offset in _COMPRESSED_OFFSETS)
    if isinstance(last, int) and last not in _COMPRESSED_IMMEDIATES:
        return False
    if name in ("add", "addi", "slli"):
        return operands[0] == operands[1]
    if name in ("sub", "and", "andi", "srli", "srai"):
        return operands[0] == operands[1] and has_compressed_registers
    return name in ("mv", "li")
