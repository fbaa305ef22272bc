"""The syntax and the calling convention of Thumb, and the idioms of its 32-bit instructions."""

from collections.abc import Iterator
from contextlib import contextmanager

from qonnx_tools.codegen.asm.assembler import Assembler
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, Shift, op

R = tuple(Reg(name) for name in (*(f"r{number}" for number in range(13)), "lr"))
"""Every register that a function may use. Its arguments arrive in the first four."""
SP, LR, PC = Reg("sp"), R[13], Reg("pc")
MOST_OFFSET = 4095
"""Of a 32-bit load or store."""
MOST_UPDATE = 255
"""Of one that also moves its base."""

_LOW = frozenset(R[:8])
_NARROW = {"adds", "subs", "movs", "lsls", "lsrs", "asrs", "cmp", "push", "pop", "ldm", "stm"}
_NARROW_REACH = {"ldr": 124, "str": 124, "ldrh": 62, "strh": 62, "ldrb": 31, "strb": 31}


def is_immediate(value: int) -> bool:
    """Whether a 32-bit data instruction can hold this constant."""
    value &= 0xFFFFFFFF
    low, second = value & 0xFF, value >> 8 & 0xFF
    return value in (low * 0x10001, low * 0x1010101, second * 0x1000100) or value < (value & -value) << 8


def constant(register: Operand, value: int) -> list[Instruction]:
    value &= 0xFFFFFFFF
    if is_immediate(value):
        return [op("mov", register, value)]
    if is_immediate(~value):
        return [op("mvn", register, ~value & 0xFFFFFFFF)]
    return [op("movw", register, value & 0xFFFF), *([op("movt", register, value >> 16)] if value >> 16 else [])]


def added(result: Operand, source: Operand, amount: int) -> list[Instruction]:
    """`result = source + amount`, with no other register and no change of flags."""
    name, rest, code = "add" if amount > 0 else "sub", abs(amount), []
    while rest:
        dropped = 0 if rest <= MOST_OFFSET else rest.bit_length() - 8
        part = rest >> dropped << dropped
        code.append(op(name if is_immediate(part) else f"{name}w", result, source, part))
        source, rest = result, rest - part
    return code or ([] if result == source else [op("mov", result, source)])


def reaching(spare: Reg, base: Reg, offset: int) -> tuple[list[Instruction], Mem]:
    """An address at any offset from `base`, and the code that has to come first if it is far."""
    if 0 <= offset <= MOST_OFFSET:
        return [], Mem(base, offset)
    return added(spare, base, offset & ~MOST_OFFSET), Mem(spare, offset & MOST_OFFSET)


class Thumb(Assembler):
    """For cores with the 32-bit instructions. Armv6-M shares only the syntax."""

    preamble = (".syntax unified",)

    def format(self, operand: Operand) -> str:
        match operand:
            case Reg(name):
                return name
            case Shift(kind, amount):
                return f"{kind} #{amount}"
            case Mem(base, offset, "after"):
                return f"[{base.name}], {self.format(offset)}"
            case Mem(base, offset, update, shift):
                index = f", {self.format(offset)}" * bool(offset) + f", lsl #{shift}" * bool(shift)
                return f"[{base.name}{index}]{'!' * bool(update and offset)}"
            case list():
                return f"{{{', '.join(register.name for register in operand)}}}"
            case int():
                return f"#{operand}" if operand < 1 << 16 else f"#{operand:#x}"
        return str(operand)

    def size_of(self, line: Instruction) -> int:
        name, last = line.name, line.operands[-1] if line.operands else None
        if isinstance(last, Mem):
            reach = 1020 if last.base == SP and name in ("ldr", "str") else _NARROW_REACH.get(name, -1)
            is_near = not last.update and isinstance(last.offset, int) and 0 <= last.offset <= reach
            return 2 if is_near and _LOW.issuperset(set(line.registers) - {SP}) else 4
        if name.startswith("it") or name in ("bx", "cbz", "cbnz") or (name in ("mov", "cmp") and isinstance(last, Reg)):
            return 2
        return 2 if name in _NARROW and _LOW.issuperset(line.registers) else 4

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        saved = [register for register in R[4:12] if register in used]
        entry, leave = added(SP, SP, -self.frame), added(SP, SP, self.frame)
        if not saved and LR not in used:
            return entry, [*leave, op("bx", LR)], self.frame
        stack = self.frame + 4 * len(saved) + 4
        return [op("push", [*saved, LR]), *entry], [*leave, op("pop", [*saved, PC])], stack

    def local(self, source: Reg | None = None) -> Mem:
        """A word of stack, which starts as a copy of `source`."""
        place = Mem(SP, self.slot())
        if source:
            self.emit("str", source, place)
        return place

    def set(self, register: Reg, value: int) -> None:
        self.extend(constant(register, value))

    def add(self, register: Reg, amount: int, source: Reg | None = None) -> None:
        self.extend(added(register, source or register, amount))

    @contextmanager
    def repeat(self, trips: int, counter: Reg | Mem, spare: Reg | None = None) -> Iterator[None]:
        """Runs the body `trips` times, at least once. A counter on the stack needs a register free at both ends."""
        if trips == 1:
            yield
            return
        register = counter if isinstance(counter, Reg) else spare
        assert register is not None
        self.set(register, trips)
        if isinstance(counter, Mem):
            self.emit("str", register, counter)
        with self.count_down(counter, spare, trips):
            yield

    @contextmanager
    def count_down(self, counter: Reg | Mem, spare: Reg | None = None, trips: int | None = None) -> Iterator[None]:
        """Runs the body until the counter, which is positive, reaches zero. With no `trips`, it is the call's count."""
        with self.loop(trips or 1, is_counted=trips is None) as top:
            yield
            if isinstance(counter, Reg):
                self.emit("subs", counter, 1)
            else:
                assert spare is not None
                self.extend([op("ldr", spare, counter), op("subs", spare, 1), op("str", spare, counter)])
            self.emit("bne", top)


class Cursor:
    """A pointer that is moved only when an offset is out of its reach."""

    def __init__(self, asm: Thumb, register: Reg) -> None:
        self._asm, self._register = asm, register
        self.ahead = 0
        """How far the place that offsets count from lies beyond the register."""

    def at(self, offset: int) -> Mem:
        if not 0 <= self.ahead + offset <= MOST_OFFSET:
            step = (self.ahead + offset) & ~0xFF
            self._asm.add(self._register, step)
            self.ahead -= step
        return Mem(self._register, self.ahead + offset)

    def skip(self, amount: int) -> None:
        self.ahead += amount

    def move(self, amount: int) -> None:
        """Skips, and brings the register up to date, as the end of a loop's body must."""
        self._asm.add(self._register, self.ahead + amount)
        self.ahead = 0
