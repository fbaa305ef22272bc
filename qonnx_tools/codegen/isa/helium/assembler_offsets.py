"""Making offsets of any size fit their loads and stores, by moving the base registers.

Unlike a `Cursor`, this sees the accesses that are still to come, so it can move a base by writeback at no cost.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qonnx_tools.codegen.asm.thumb import MOST_UPDATE, added
from qonnx_tools.targets.instructions import Instruction, Mem, Reg

INTERLEAVING = ("vld2", "vst2")
"""These take no offset."""

_SETTING_BASE = ("ldr", "mov")
"""After these, offsets from their first operand count from its new value."""
_ELEMENT_BYTES = {"b": 1, "h": 2, "w": 4}
_MOST_VECTOR_ELEMENTS = 127
"""The offset of a vector load or store is seven bits and a sign, in elements of memory."""
_MOST_DOUBLEWORD_OFFSET = 1020


def max_offset(mnemonic: str) -> int:
    """Of a load or a store: in bytes, in either direction, with or without writeback."""
    if mnemonic.startswith(("vldr", "vstr")):
        return _MOST_VECTOR_ELEMENTS * _ELEMENT_BYTES[mnemonic[4]]
    return _MOST_DOUBLEWORD_OFFSET if mnemonic in ("ldrd", "strd") else MOST_UPDATE


class _Need(NamedTuple):
    """A base has to be within `slack` bytes of `offset`: for an access, or with no slack, at the end of the code."""

    offset: int
    slack: int

    def is_met_at(self, position: int) -> bool:
        return abs(self.offset - position) <= self.slack


class _Access(NamedTuple):
    base: Reg
    need: _Need
    next_need: _Need
    """Of the same base."""


def legalize_offsets(code: Sequence[Instruction], moves: Mapping[Reg, int]) -> list[Instruction]:
    """Offsets count from where each base is at the start. The bases in `moves` end that many bytes further on.

    Accesses that already move their base are left alone.
    """
    accesses = _accesses(code, moves)
    positions: defaultdict[object, int] = defaultdict(int)
    result = []
    for number, line in enumerate(code):
        if access := accesses.get(number):
            base = access.base
            if not access.need.is_met_at(positions[base]):
                position = _position_for(access)
                result += added(base, base, position - positions[base])
                positions[base] = position
            address = _address(access, positions[base])
            if address.update:
                assert isinstance(address.offset, int)
                positions[base] += address.offset
            line = Instruction(line.name, (*line.operands[:-1], address))
        if line.name in _SETTING_BASE:
            positions.pop(line.operands[0], None)
        result.append(line)
    for base, amount in moves.items():
        result += added(base, base, amount - positions[base])
    return result


def _accesses(code: Sequence[Instruction], moves: Mapping[Reg, int]) -> dict[int, _Access]:
    """By the number of the instruction. It goes backwards, so that each learns what its base is needed for next."""
    upcoming: dict[object, _Need] = {base: _Need(amount, slack=0) for base, amount in moves.items()}
    accesses = {}
    for number, line in reversed(list(enumerate(code))):
        match line.operands[-1]:
            case Mem(base, int(offset), update="") if not line.name.startswith(INTERLEAVING):
                need = _Need(offset, max_offset(line.name))
                accesses[number] = _Access(base, need, next_need=upcoming.get(base, need))
                upcoming[base] = need
        if line.name in _SETTING_BASE:
            upcoming.pop(line.operands[0], None)
    return accesses


def _position_for(access: _Access) -> int:
    """Where to put a base that has to move: as near to its next need as this access allows."""
    offset, slack = access.need
    if not access.next_need.slack:
        return offset  # From here, this access's writeback can make the final move.
    distance = access.next_need.offset - offset
    # Whole words, so that what is left is an offset that any access can encode.
    whole_words = min(abs(distance), slack) // 4 * 4
    return offset + whole_words if distance > 0 else offset - whole_words


def _address(access: _Access, position: int) -> Mem:
    """With writeback, if that saves an addition before the base's next use."""
    base, need, next_need = access
    if not next_need.is_met_at(position):
        if need.offset == position and abs(next_need.offset - position) <= need.slack:
            return Mem(base, next_need.offset - position, "after")
        if need.offset != position and next_need.is_met_at(need.offset):
            return Mem(base, need.offset - position, "before")
    return Mem(base, need.offset - position)
