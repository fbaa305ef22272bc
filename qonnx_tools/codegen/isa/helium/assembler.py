"""Writing functions for Helium: vector registers, offsets within reach, predication and low-overhead loops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from qonnx_tools.codegen.asm.thumb import LR, Thumb, added
from qonnx_tools.codegen.isa.helium.scheduling import list_schedule
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op
from qonnx_tools.targets.timing.cortex_m55 import CORTEX_M55, is_predicated

ISA = "helium"
Q = tuple(Reg(f"q{number}") for number in range(8))
VECTOR_BYTES = 16

_WIDTHS = {8: "b", 16: "h", 32: "w"}
_INTERLEAVING = ("vld2", "vst2")
_SETTING = ("ldr", "mov")
"""After these, offsets from their first operand count from its new value."""


def load_of(dtype: np.dtype[np.generic], lane_bits: int) -> str:
    """One that widens needs a base among r0 to r7, as does a store that narrows."""
    bits = 8 * dtype.itemsize
    return f"vldr{_WIDTHS[bits]}.{'s' if dtype.kind == 'i' and bits < lane_bits else 'u'}{lane_bits}"


def store_of(bits: int, lane_bits: int) -> str:
    return f"vstr{_WIDTHS[bits]}.{lane_bits}"


def splat(vector: Operand, code: int, bits: int) -> list[Instruction]:
    """Sets every lane of 8 or 16 bits, with no other register."""
    high = [op("vorr.i16", vector, code & 0xFF00)] if bits == 16 and code & 0xFF00 else []
    return [op(f"vmov.i{bits}", vector, code & 0xFF), *high]


def predicated(line: Instruction) -> Instruction:
    """A load or a store of only the lanes that the last VCTP chose."""
    return line._replace(name=line.name.replace(".", "t."))


def reach_of(name: str) -> int:
    """The largest offset of a load or a store, in either direction."""
    if name[0] == "v":
        return 127 * {"b": 1, "h": 2, "w": 4}[name[4]]
    return 1020 if name.endswith("d") else 255


class Helium(Thumb):
    isa = ISA

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        entry, leave, stack = super().enclose(used)
        last = max((number for number, register in enumerate(Q) if register in used), default=0)
        if not (saved := [Reg(f"d{number}") for number in range(8, 2 * last + 2)]):
            return entry, leave, stack
        pushed = sum(line.name == "push" for line in entry)
        entry.insert(pushed, op("vpush", saved))
        leave.insert(-1, op("vpop", saved))
        return entry, leave, stack + 8 * len(saved)

    def block(self, code: Iterable[Instruction], free: Sequence[Reg] = (), moves: Mapping[Reg, int] = {}) -> None:
        """Straight code, whose temporaries get the free registers, in a fast order.

        Offsets may be of any size, and count from where each base is at the start.
        The bases in `moves` end that much further on, and the others anywhere.
        """
        ordered = list_schedule(_within_reach(list(map(_indexed, self.allocated(code, free))), moves), CORTEX_M55)
        for needs_block, run in groupby(ordered, is_predicated):
            lines = list(run)
            for start in range(0, len(lines), 4):
                self.extend([op("vps" + "t" * len(lines[start : start + 4]))] * needs_block)
                self.extend(lines[start : start + 4])

    @contextmanager
    def tight_loop(self, trips: int) -> Iterator[None]:
        """An innermost loop, which takes lr and whose branch is free. It runs at least once."""
        if trips == 1:
            yield
            return
        self.set(LR, trips)
        with self.tight_count(LR, trips):
            yield

    @contextmanager
    def tight_count(self, count: Reg, trips: float, is_counted: bool = False) -> Iterator[None]:
        """Likewise, for a count in a register. `trips` is for the estimate."""
        self.emit("dls", LR, count)
        with self._low_overhead("le", trips, is_counted):
            yield

    @contextmanager
    def over_lanes(self, count: Reg, elements: float, lane_bits: int, is_counted: bool = False) -> Iterator[None]:
        """An innermost loop over `count` elements, whose last turn leaves out the lanes beyond them."""
        self.emit(f"dlstp.{lane_bits}", LR, count)
        with self._low_overhead("letp", elements * lane_bits / 128 + 0.5 * (not is_counted), is_counted):
            yield

    @contextmanager
    def _low_overhead(self, end: str, trips: float, is_counted: bool) -> Iterator[None]:
        self.charge(Work(operations=1, jumps=1))
        with self.loop(trips, is_counted) as top:
            yield
            self.emit(end, LR, top)
            self.charge(Work(operations=-1, jumps=-1))

    def choose_lanes(self, count: int, lane_bits: int, spare: Reg) -> None:
        """For the predicated instructions that follow."""
        self.set(spare, count)
        self.emit(f"vctp.{lane_bits}", spare)

    def _text(self, line: Instruction) -> str:
        if line.name.startswith(_INTERLEAVING):
            first, second, place = line.operands
            assert isinstance(place, Mem)
            pair = f"{{{self.format(first)}, {self.format(second)}}}"
            return f"{line.name} {pair}, [{place.base.name}]{'!' * bool(place.update)}"
        return super()._text(line)


def _indexed(line: Instruction) -> Instruction:
    """A gather or a scatter is written with its vector of offsets as a third operand, where it can be a temporary."""
    match line.operands:
        case (vector, Mem(base), Reg() as offsets):
            return op(line.name, vector, Mem(base, offsets))
    return line


def _within_reach(code: Sequence[Instruction], moves: Mapping[Reg, int]) -> list[Instruction]:
    """Moves a base with an access where that saves an addition. Accesses that already move theirs are left alone."""
    upcoming: dict[object, tuple[int, int]] = {base: (amount, 0) for base, amount in moves.items()}
    accesses = {}
    for number, (name, operands) in reversed(list(enumerate(code))):
        match operands[-1]:
            case Mem(base, int(offset), "") if not name.startswith(_INTERLEAVING):
                accesses[number] = base, offset, reach_of(name), *upcoming.get(base, (offset, reach_of(name)))
                upcoming[base] = offset, reach_of(name)
        if name in _SETTING:
            upcoming.pop(operands[0], None)
    at, result = defaultdict[object, int](int), []
    for number, line in enumerate(code):
        if number in accesses:
            base, *access = accesses[number]
            before, place, at[base] = _address(base, at[base], *access)
            result += before
            line = Instruction(line.name, (*line.operands[:-1], place))
        if line.name in _SETTING:
            at.pop(line.operands[0], None)
        result.append(line)
    return result + [line for base, amount in moves.items() for line in added(base, base, amount - at[base])]


def _address(
    base: Reg, at: int, offset: int, reach: int, wanted: int, slack: int
) -> tuple[list[Instruction], Mem, int]:
    """An access at `offset` through a base that is `at`, which should end within `slack` of `wanted`."""
    before = []
    if abs(offset - at) > reach:
        target = min(max(wanted, offset - reach), offset + reach) if slack else offset
        target = offset + int((target - offset) / 4) * 4
        before, at = added(base, base, target - at), target
    if abs(wanted - at) > slack:
        if offset == at and abs(wanted - at) <= reach:
            return before, Mem(base, wanted - at, "after"), wanted
        if offset != at and abs(wanted - offset) <= slack:
            return before, Mem(base, offset - at, "before"), offset
    return before, Mem(base, offset - at), at
