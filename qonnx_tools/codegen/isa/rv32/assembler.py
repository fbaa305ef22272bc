"""The instructions of RV32IM, as the operations that the scalar microkernels are written in."""

from collections.abc import Sequence
from typing import Literal

from qonnx_tools.codegen.asm.cursor import WORD
from qonnx_tools.codegen.isa.scalar.assembler import Condition, Place, Scalar, Source, Type, scalar_assembler
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op

_SP, _ZERO = Reg("sp"), Reg("zero")
_SAVED = (*(Reg(f"s{number}") for number in range(12)), Reg("ra"))
_VOLATILE = (*(Reg(f"a{number}") for number in range(8)), *(Reg(f"t{number}") for number in range(7)))
_COMPRESSIBLE = frozenset((*_VOLATILE[:6], *_SAVED[:2]))
_IMMEDIATES = range(-2048, 2048)
_BRANCHES = {"==": "beq", "!=": "bne", "<=": "ble", ">=": "bge", "<= unsigned": "bleu"}
_SUFFIXES = {1: "b", 2: "h", 4: "w"}


@scalar_assembler
class Rv32(Scalar):
    isa = "rv32"
    working = (*_VOLATILE[:6], *_SAVED[:2], *_VOLATILE[6:], *_SAVED[2:])
    has_few_registers = False
    branch_reach = 2040  # Without the C extension, the code may be twice as long.
    high_product_spares = 0
    odd_byte_masks = (0x00FF00FF,)
    odd_byte_gains = (0, 1, 0, 1 << 16)

    def format(self, operand: Operand) -> str:
        if isinstance(operand, Mem):
            return f"{operand.offset}({operand.base.name})"
        return operand.name if isinstance(operand, Reg) else str(operand)

    def size_of(self, line: Instruction) -> int:
        """With the C extension."""
        name, operands = line
        is_common = _COMPRESSIBLE.issuperset(line.registers)
        if name in ("lw", "sw") and isinstance(address := operands[1], Mem):
            return 2 if address.base == _SP or (is_common and address.offset in range(128)) else 4
        is_small = not isinstance(operands[-1], int) or -32 <= operands[-1] < 32 if operands else True
        if name in ("add", "addi", "slli") or (is_common and name in ("sub", "and", "xor", "andi", "srli", "srai")):
            return 2 if operands[0] == operands[1] and is_small else 4
        return 2 if name in ("mv", "li", "ret") and is_small else 4

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        """Constants on the stack go by way of a4, which holds neither an argument nor a constant by then."""
        saved = [(register, Mem(_SP, self.slot())) for register in _SAVED if register in used]
        stack = round_up(self.frame, 16)
        entry = [op("addi", _SP, _SP, -stack)] * bool(stack) + [op("sw", *each) for each in saved]
        leave = [op("lw", *each) for each in saved] + [op("addi", _SP, _SP, stack)] * bool(stack)
        return entry + self.set_constants(self.working[4]), [*leave, op("ret")], stack

    def literal(self, result: Reg, value: int) -> list[Instruction]:
        if value in _IMMEDIATES:
            return [op("li", result, value)]
        low = (value + 2048) % 4096 - 2048
        return [op("lui", result, (value - low) >> 12 & 0xFFFFF), *[op("addi", result, result, low)] * bool(low)]

    def offset_range(self, dtype: Type) -> range:
        return _IMMEDIATES

    def load(self, result: Reg, address: Mem, dtype: Type = WORD) -> None:
        self.emit(f"l{_SUFFIXES[dtype.itemsize]}{'u' * (dtype.kind == 'u' and dtype.itemsize < 4)}", result, address)

    def store(self, value: Reg, address: Mem, dtype: Type = WORD) -> None:
        self.emit(f"s{_SUFFIXES[dtype.itemsize]}", value, address)

    def copy(self, result: Reg, source: Reg) -> None:
        self.emit("mv", result, source)

    def add(self, result: Reg, first: Place, second: Source, spare: Reg | None = None) -> None:
        if second == 0:
            self.move(result, first)
        else:
            self._operate("add", result, first, second, spare)

    def subtract(self, result: Reg, first: Place, second: Place, spare: Reg | None = None) -> None:
        self._operate("sub", result, first, second, spare)

    def combine(
        self, name: Literal["mul", "and", "xor"], result: Reg, first: Place, second: Source, spare: Reg | None = None
    ) -> None:
        self._operate(name, result, first, second, spare)

    def _operate(self, name: str, result: Reg, first: Place, second: Source, spare: Reg | None) -> None:
        left = self.fetch(first, spare if second == result else result)
        if isinstance(second, int) and second in _IMMEDIATES and name != "mul":
            self.emit(f"{name}i", result, left, second)
        else:
            second = self.constant(second) if isinstance(second, int) else second
            self.emit(name, result, left, self.fetch(second, spare if left == result else result))

    def shift(self, name: Literal["left", "right", "signed"], result: Reg, source: Place, bits: int) -> None:
        if not bits:
            return self.move(result, source)
        mnemonic = {"left": "slli", "right": "srli", "signed": "srai"}[name]
        return self.emit(mnemonic, result, self.fetch(source, result), bits)

    def invert(self, value: Reg) -> None:
        self.emit("xori", value, value, -1)

    def high_product(self, value: Reg, factor: Reg, spares: Sequence[Reg]) -> None:
        self.emit("mulh", value, value, factor)

    def odd_bytes(self, result: Reg, word: Reg) -> None:
        self.shift("right", result, word, 8)
        self.combine("and", result, result, *self.odd_byte_masks)

    def branch(self, first: Reg, condition: Condition, second: Source, label: str, spare: Reg | None = None) -> None:
        if isinstance(second, int) and second:
            second = self.constant(second)
        self.emit(_BRANCHES[condition], first, _ZERO if second == 0 else self.fetch(second, spare), label)

    def jump_back(self, label: str, distance: int) -> None:
        self.emit("j", label)
