"""Machine instructions and their operands, as assemblers write them and timing tables price them."""

from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple, TypeAlias


class Reg(NamedTuple):
    name: str


class Mem(NamedTuple):
    """`base + offset`, or `base + (offset << shift)` for a register. `update` also moves the base by the offset."""

    base: Reg
    offset: int | Reg = 0
    update: Literal["", "before", "after"] = ""
    shift: int = 0

    def moved(self, amount: int) -> "Mem":
        assert isinstance(self.offset, int)
        return self._replace(offset=self.offset + amount)


class Shift(NamedTuple):
    """Applies to the operand before it."""

    kind: Literal["lsl", "lsr", "asr", "ror"]
    amount: int


class Value(NamedTuple):
    """Holds a register from `allocate_registers`, from its first use to its last. Equal values share one."""

    load: str
    """The instruction that fetches it. Empty for a temporary, which its first use writes."""
    address: Mem | None
    tag: Hashable = None
    """Tells apart temporaries, and separate loads of one address."""


def temporary(tag: Hashable) -> Value:
    return Value("", None, tag)


Operand: TypeAlias = Reg | Mem | Shift | Value | int | str | list[Reg]
"""An int is an immediate, a list is a register list, and a str is a label or other literal text."""


class Instruction(NamedTuple):
    name: str
    operands: tuple[Operand, ...]

    @property
    def registers(self) -> Iterator[Reg]:
        for operand in self.operands:
            if isinstance(operand, Reg):
                yield operand
            elif isinstance(operand, Mem):
                yield operand.base
                if isinstance(operand.offset, Reg):
                    yield operand.offset
            elif isinstance(operand, list):
                yield from operand


def op(name: str, *operands: Operand) -> Instruction:
    """Leaves out shifts by nothing."""
    if Shift in map(type, operands):
        operands = tuple(item for item in operands if not isinstance(item, Shift) or item.amount)
    return Instruction(name, operands)
