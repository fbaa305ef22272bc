"""The timing of a Cortex-M55, and ordering straight code for it.

A vector instruction holds one of three units for two cycles, and the next one starts a cycle later if its unit is idle.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from qonnx_tools.codegen.asm.instructions import Instruction, Mem, Reg

_PREDICATE = Reg("p0")
_WINDOW = 20
"""How far an instruction may move forwards."""


class _Use(NamedTuple):
    unit: str
    issue: int
    """The cycles before the next instruction can start."""
    held: int
    """Those before the next one for the same unit can."""
    latency: int
    registers: frozenset[Reg]
    written: frozenset[Reg]
    base: Reg | None
    is_store: bool


def predicated(line: Instruction) -> Instruction:
    """A load or a store of only the lanes that the last VCTP chose."""
    return line._replace(name=line.name.replace(".", "t."))


def is_predicated(line: Instruction) -> bool:
    return line.name.startswith(("vldr", "vstr")) and line.name[5:6] == "t"


@cache
def _timing(name: str) -> tuple[str, int, int]:
    """The unit, the cycles that it is held, and the latency. Products and loads take a cycle more to be ready."""
    if name.startswith(("vld", "vst")):
        return "memory", 2, 1
    if name.startswith(("ldr", "str")):
        return "memory", 1, 2
    if re.match("vmladav|vaddv|vm(ax|in)v", name):
        return "multiply", 2, 3
    if re.match("vq?r?d?(mul|mla)", name):
        return "multiply", 2, 2
    return ("add", 2, 1) if name[0] == "v" and not name.startswith(("vctp", "vpst")) else ("scalar", 1, 1)


def _use(line: Instruction) -> _Use:
    name, operands = line
    unit, held, latency = _timing(name)
    place = next((item for item in operands if isinstance(item, Mem)), None)
    is_store, issue = name.startswith(("vst", "str")), 1
    targets = () if is_store else operands[: 2 if name.startswith(("ldrd", "vld2")) else 1]
    written = {item for item in targets if isinstance(item, Reg)} if not name.startswith("vctp") else {_PREDICATE}
    if place and place.update:
        written.add(place.base)
    if place and isinstance(place.offset, Reg) and name[0] == "v":  # Two lanes a cycle, and only the end overlaps.
        held = 64 // int(re.findall(r"\d+", name)[-1])
        issue = held - 1
    registers = {*line.registers, *written, *([_PREDICATE] if is_predicated(line) else [])}
    return _Use(unit, issue, held, latency, frozenset(registers), frozenset(written), place and place.base, is_store)


class _Clock:
    def __init__(self) -> None:
        self.now = 0
        self._idle: dict[str, int] = {}
        self._ready: dict[Reg, int] = {}

    def start_of(self, use: _Use) -> int:
        return max(self.now, self._idle.get(use.unit, 0), *(self._ready.get(register, 0) for register in use.registers))

    def run(self, use: _Use) -> None:
        start = self.start_of(use)
        self.now, self._idle[use.unit] = start + use.issue, start + use.held
        self._ready |= dict.fromkeys(use.written - {use.base}, start + use.issue - 1 + use.latency)


def cycles_of(code: Sequence[Instruction]) -> int:
    clock = _Clock()
    for line in code:
        if line.operands and isinstance(listed := line.operands[-1], list):
            clock.now += len(listed) if line.name[0] == "v" else (len(listed) + 1) // 2
        else:
            clock.run(_use(line))
    return clock.now


def interleaved(code: Sequence[Instruction]) -> list[Instruction]:
    """The same straight code in an order that keeps the units busy.

    Stores stay behind all earlier accesses. A load may pass a store only if they use different base registers.
    """
    uses = [_use(line) for line in code]
    waiting, followers = _dependencies(uses)
    work = Counter[str]()
    for use in uses:
        work[use.unit] += use.held * (use.unit != "scalar")
    clock, order = _Clock(), []
    ready = [number for number, count in enumerate(waiting) if not count]
    while ready:
        horizon = min(ready) + _WINDOW
        near = (number for number in ready if number < horizon)
        chosen = min(near, key=lambda number: (clock.start_of(uses[number]), -work[uses[number].unit], number))
        clock.run(uses[chosen])
        work[uses[chosen].unit] -= uses[chosen].held
        order.append(code[chosen])
        ready.remove(chosen)
        for follower in followers[chosen]:
            waiting[follower] -= 1
            ready += [] if waiting[follower] else [follower]
    return order


def _dependencies(uses: Sequence[_Use]) -> tuple[list[int], list[list[int]]]:
    """For each instruction, how many have to come before it, and which have to come after."""
    writer: dict[object, int] = {}
    readers: dict[object, list[int]] = {}
    waiting, followers = [], [list[int]() for _ in uses]
    for number, use in enumerate(uses):
        touched: set[object] = {*use.registers, *([("through", use.base)] if use.base else [])}
        written: set[object] = {*use.written, *([("through", use.base), "memory"] if use.is_store else [])}
        before = {writer[item] for item in touched | written if item in writer}
        for item in written:
            before.update(readers.pop(item, ()))
            writer[item] = number
        for item in (touched | {"memory"} if use.base else touched) - written:
            readers.setdefault(item, []).append(number)
        waiting.append(len(before))
        for earlier in before:
            followers[earlier].append(number)
    return waiting, followers
