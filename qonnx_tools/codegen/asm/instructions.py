"""Instructions and their operands, and placing the loads that a run of them needs."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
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
            elif isinstance(operand, Mem | list):
                yield from (part for part in operand if isinstance(part, Reg))


def op(name: str, *operands: Operand) -> Instruction:
    """Leaves out shifts by nothing."""
    return Instruction(name, tuple(item for item in operands if not isinstance(item, Shift) or item.amount))


def most_live(code: Sequence[Instruction]) -> int:
    """The free registers that `allocate_registers` needs."""
    uses = [(item, at) for at, line in enumerate(code) for item in line.operands if isinstance(item, Value)]
    starts, ends = Counter(dict(reversed(uses)).values()), Counter(dict(uses).values())
    return max(accumulate(starts[at] - ends[at - 1] for at in range(len(code))), default=0)


def allocate_registers(code: Iterable[Instruction], free: Sequence[Reg]) -> list[Instruction]:
    """Gives each `Value` one of the free registers, and adds its load.

    Loads go in runs as long as the free registers allow, since adjacent loads pipeline on a Cortex-M4.
    """
    code = list(code)
    last_use = {item: at for at, line in enumerate(code) for item in line.operands if isinstance(item, Value)}
    waiting, spare = deque(last_use), deque(free)
    held: dict[Value, Reg] = {}
    result = []
    for at, line in enumerate(code):
        values = dict.fromkeys(item for item in line.operands if isinstance(item, Value))
        while missing := [value for value in values if value not in held]:
            if not spare:
                raise AssertionError(f"no register is free for {line}")
            loads = any(value.address for value in missing)
            for _ in range(min(len(spare), len(waiting)) if loads else 1):
                value = waiting.popleft()
                held[value] = spare.popleft()
                result += [Instruction(value.load, (held[value], value.address))] if value.address else []
        operands = tuple(held[item] if isinstance(item, Value) else item for item in line.operands)
        result.append(Instruction(line.name, operands))
        spare += [held.pop(value) for value in values if last_use[value] == at]
    return result
