"""The call frame information of a routine, by which a debugger finds its caller and the caller's registers."""

from qonnx_tools.targets.instructions import Instruction, Mem, Reg

_SP = Reg("sp")
_LOWERS = {"push": 1, "vpush": 1, "sub": 1, "subw": 1, "pop": -1, "vpop": -1, "add": -1, "addw": -1, "addi": -1}


class Unwinding:
    """Follows the entry and then the exit of a routine, in Thumb or RISC-V. Its body never moves the stack pointer."""

    def __init__(self, preserved: frozenset[Reg]) -> None:
        self._unsaved = set(preserved)
        self._carried: dict[Reg, Reg] = {}
        """Armv6-M pushes a high register by way of a low one."""

    def after(self, line: Instruction) -> list[str]:
        """The directives that state what this instruction changed."""
        directives = []
        if lowered := _bytes_lowered(line):
            directives.append(f".cfi_adjust_cfa_offset {lowered}")
        match line:
            case Instruction("mov", (Reg() as carrier, Reg() as register)):
                self._carried[carrier] = register
            case Instruction("push" | "vpush", (list() as registers,)):
                for place, register in enumerate(registers):
                    directives += self._saved(self._carried.get(register, register), place * _width(register))
            case Instruction("sw", (Reg() as register, Mem(_, int() as offset))):
                directives += self._saved(register, offset)
            case Instruction("lw", (Reg("ra"), _)):  # The slot is given up before the return.
                directives.append(".cfi_restore ra")
            case Instruction("pop", (list() as registers,)) if Reg("pc") in registers:
                return []
        return directives

    def _saved(self, register: Reg, offset: int) -> list[str]:
        if register not in self._unsaved:
            return []
        self._unsaved.remove(register)
        return [f".cfi_rel_offset {register.name}, {offset}"]


def _width(register: Reg) -> int:
    return 8 if register.name.startswith("d") else 4


def _bytes_lowered(line: Instruction) -> int:
    sign = _LOWERS.get(line.name, 0)
    match line.operands:
        case (list() as registers,):
            return sign * sum(map(_width, registers))
        case (Reg() as result, *_, int() as amount) if result == _SP:
            return sign * amount
    return 0
