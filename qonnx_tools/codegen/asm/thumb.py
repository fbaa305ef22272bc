"""The syntax and the calling convention of Thumb, and the idioms of its 32-bit instructions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from qonnx_tools.codegen.asm.assembler import Assembler
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, Shift, op

R = tuple(Reg(name) for name in (*(f"r{number}" for number in range(13)), "lr"))
"""Every register that a function may use. Its arguments arrive in the first four."""
SP = Reg("sp")
LR = R[13]
PC = Reg("pc")
MOST_OFFSET = 4095
"""Of a 32-bit load or store."""
MOST_UPDATE = 255
"""Of one that also moves its base."""
WIDTH_SUFFIXES = {1: "b", 2: "h", 4: ""}
"""Of a load or a store, by the bytes that it moves."""

_LOW_REGISTERS = frozenset(R[:8])
_PRESERVED_FLOATS = (*(Reg(f"d{number}") for number in range(8, 16)), *(Reg(f"s{number}") for number in range(16, 32)))
_NARROW = {"adds", "subs", "movs", "lsls", "lsrs", "asrs", "cmp", "push", "pop", "ldm", "stm"}
"""These have 16-bit forms for low registers."""
_NARROW_OFFSETS = {"ldr": 124, "str": 124, "ldrh": 62, "strh": 62, "ldrb": 31, "strb": 31}
_NARROW_STACK_OFFSET = 1020


def load_mnemonic(dtype: np.dtype[Any]) -> str:
    extends_sign = dtype.kind == "i" and dtype.itemsize < 4
    return ("ldrs" if extends_sign else "ldr") + WIDTH_SUFFIXES[dtype.itemsize]


def store_mnemonic(dtype: np.dtype[Any]) -> str:
    return "str" + WIDTH_SUFFIXES[dtype.itemsize]


def writeback(base: Reg) -> str:
    """The base of an LDM or STM that moves past the words."""
    return f"{base.name}!"


def is_immediate(value: int) -> bool:
    """Whether a 32-bit data instruction can hold this constant: a byte that is repeated, or that is shifted."""
    value &= 0xFFFFFFFF
    first_byte = value & 0xFF
    second_byte = (value >> 8) & 0xFF
    is_repeated = value in (first_byte * 0x00010001, first_byte * 0x01010101, second_byte * 0x01000100)
    lowest_bit = value & -value
    return is_repeated or value < lowest_bit << 8


def constant(register: Operand, value: int) -> list[Instruction]:
    value &= 0xFFFFFFFF
    if is_immediate(value):
        return [op("mov", register, value)]
    if is_immediate(~value):
        return [op("mvn", register, ~value & 0xFFFFFFFF)]
    code = [op("movw", register, value & 0xFFFF)]
    if value >> 16:
        code.append(op("movt", register, value >> 16))
    return code


def added(result: Operand, source: Operand, amount: int) -> list[Instruction]:
    """`result = source + amount`, with no other register and no change of flags."""
    if not amount:
        return [] if result == source else [op("mov", result, source)]
    name = "add" if amount > 0 else "sub"
    rest = abs(amount)
    code = []
    while rest:  # The top eight bits at a time, until twelve or fewer are left.
        low_bits = 0 if rest <= MOST_OFFSET else rest.bit_length() - 8
        part = (rest >> low_bits) << low_bits
        code.append(op(name if is_immediate(part) else f"{name}w", result, source, part))
        source = result
        rest -= part
    return code


def far_address(spare: Reg, base: Reg, offset: int) -> tuple[list[Instruction], Mem]:
    """The code that has to come first if the offset is out of reach, and then the address."""
    if 0 <= offset <= MOST_OFFSET:
        return [], Mem(base, offset)
    return added(spare, base, offset & ~MOST_OFFSET), Mem(spare, offset & MOST_OFFSET)


def format_operand(operand: Operand) -> str:
    match operand:
        case Reg(name):
            return name
        case Shift(kind, amount):
            return f"{kind} #{amount}"
        case Mem():
            return _format_address(operand)
        case list():
            return "{" + ", ".join(register.name for register in operand) + "}"
        case int():
            return f"#{operand}" if operand < 1 << 16 else f"#{operand:#x}"
    return str(operand)


def _format_address(address: Mem) -> str:
    if address.update == "after":
        return f"[{address.base.name}], {format_operand(address.offset)}"
    parts = [address.base.name]
    if address.offset:
        parts.append(format_operand(address.offset))
    if address.shift:
        parts.append(f"lsl #{address.shift}")
    text = f"[{', '.join(parts)}]"
    return f"{text}!" if address.update and address.offset else text


class Thumb(Assembler):
    """For cores with the 32-bit instructions. Armv6-M shares only the syntax."""

    preserved = frozenset({*R[4:12], LR, *_PRESERVED_FLOATS})
    pointer_granule = 256

    def format(self, operand: Operand) -> str:
        return format_operand(operand)

    def size_of(self, line: Instruction) -> int:
        name = line.name
        last = line.operands[-1] if line.operands else None
        if isinstance(last, Mem):
            is_on_stack = last.base == SP and name in ("ldr", "str")
            most = _NARROW_STACK_OFFSET if is_on_stack else _NARROW_OFFSETS.get(name, -1)
            is_near = not last.update and isinstance(last.offset, int) and 0 <= last.offset <= most
            return 2 if is_near and _LOW_REGISTERS.issuperset(set(line.registers) - {SP}) else 4
        if name.startswith("it") or name in ("bx", "cbz", "cbnz") or (name in ("mov", "cmp") and isinstance(last, Reg)):
            return 2
        return 2 if name in _NARROW and _LOW_REGISTERS.issuperset(line.registers) else 4

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        saved = [register for register in R[4:12] if register in used]
        entry = added(SP, SP, -self.frame)
        leave = added(SP, SP, self.frame)
        if not saved and LR not in used:
            return entry, [*leave, op("bx", LR)], self.frame
        stack = self.frame + 4 * len(saved) + 4
        return [op("push", [*saved, LR]), *entry], [*leave, op("pop", [*saved, PC])], stack

    def offset_range(self, dtype: np.dtype[Any]) -> range:
        return range(MOST_OFFSET + 1)

    def move_pointer(self, pointer: Reg, amount: int, spare: Reg | None) -> None:
        self.add(pointer, amount)

    def load(self, result: Reg, address: Mem, dtype: np.dtype[Any]) -> None:
        self.emit(load_mnemonic(dtype), result, address)

    def store(self, value: Reg, address: Mem, dtype: np.dtype[Any]) -> None:
        self.emit(store_mnemonic(dtype), value, address)

    def local(self, source: Reg | None = None) -> Mem:
        """A word of stack, which starts as a copy of `source`."""
        place = Mem(SP, self.slot())
        if source:
            self.emit("str", source, place)
        return place

    def add_to_local(self, local: Mem, amount: int, spare: Reg) -> None:
        """Moves a pointer that is kept on the stack."""
        self.emit("ldr", spare, local)
        self.add(spare, amount)
        self.emit("str", spare, local)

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
