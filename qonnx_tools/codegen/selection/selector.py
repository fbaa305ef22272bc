"""Choosing a kernel for each op, by estimated cost alone."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qonnx_tools.codegen.kernel import Cost, Kernel, kernels_for
from qonnx_tools.codegen.selection.options import Priorities, Usage
from qonnx_tools.memory import Needs
from qonnx_tools.memory.arena import allows_own_overlap, pressure
from qonnx_tools.memory.liveness import ProgramPoint
from qonnx_tools.program import MemorySpace, Op, Program, all_ops
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core


class Candidate(NamedTuple):
    kernel: Kernel[Any]
    cost: Cost
    needs: Needs


class Choice(NamedTuple):
    candidate: Candidate
    cycles: float
    """Of all its runs."""
    flash: float
    """Its share, if it is one band of a layer."""
    pressure: int
    price: float = 0
    """All that it costs but its pressure, in cycles."""


class Selector:
    def __init__(self, core: Core, reserved: int, skip_zeros: bool) -> None:
        """`reserved` is the RAM outside the arena."""
        self._core, self._reserved, self._skip_zeros = core, reserved, skip_zeros
        self._candidates: dict[Op, list[Candidate]] = {}

    def ladders(
        self, program: Program, points: Sequence[ProgramPoint], priorities: Priorities, lead_price: float = 0
    ) -> dict[Op, list[Choice]]:
        """For each op: its best choice, then each that is the best of those with less pressure than the one before.

        The leads of ops that have no room to stand clear of their input add up. Each byte costs `lead_price` cycles.
        """
        choices = {op: _fast_enough(each, priorities.slowdown) for op, each in self._choices(program, points).items()}
        fastest = sum(min(choice.cycles for choice in each) for each in choices.values())
        smallest = sum(min(choice.flash for choice in each) for each in choices.values())
        price = priorities.flash_price(Usage(fastest, smallest, 0))
        floor = max((min(choice.pressure for choice in each) for each in choices.values()), default=0)
        return {op: _ladder(each, price, lead_price * _must_overlap(op, floor)) for op, each in choices.items()}

    def select(self, ladders: Mapping[Op, list[Choice]], priorities: Priorities) -> dict[Op, Candidate]:
        """RAM is set by the op that needs the most, so only that one gives up speed for it."""
        ceiling = _best_ceiling(list(ladders.values()), priorities, self._reserved)
        return {
            op: next(rung.candidate for rung in ladder if rung.pressure <= ceiling) for op, ladder in ladders.items()
        }

    def _choices(self, program: Program, points: Sequence[ProgramPoint]) -> dict[Op, list[Choice]]:
        ops = list(all_ops(program.steps))
        times: defaultdict[Op, list[ProgramPoint]] = defaultdict(list)
        for point in points:
            times[point.op].append(point)
        totals = Counter[int]()
        for op, runs in ops:
            totals[_layer(op)] += op.output.size * runs
        result = {}
        for op, runs in ops:
            share, ends = op.output.size * runs / totals[_layer(op)], (times[op][0], times[op][-1])
            result[op] = [
                Choice(
                    each, each.cost.cycles * runs, each.cost.flash * share, max(pressure(m, each.needs) for m in ends)
                )
                for each in self._candidates_for(op)
            ]
        return result

    def _candidates_for(self, op: Op) -> list[Candidate]:
        if op not in self._candidates:
            usable = [kernel for kernel in kernels_for(op, self._core) if self._is_usable(kernel)]
            self._candidates[op] = [Candidate(kernel, kernel.cost, kernel.needs) for kernel in usable]
        return self._candidates[op]

    def _is_usable(self, kernel: Kernel[Any]) -> bool:
        return allows_own_overlap(kernel.op, kernel.needs) and (self._skip_zeros or kernel.cost.worst is None)


def _fast_enough(choices: list[Choice], slowdown: float) -> list[Choice]:
    fastest = min(choice.cycles for choice in choices)
    return [choice for choice in choices if choice.cycles <= slowdown * fastest]


def _layer(op: Op) -> int:
    """The same for ops that share their weights."""
    return id(op.weights if isinstance(op, Conv) else op)


def _must_overlap(op: Op, room: int) -> bool:
    x, y = op.inputs[0].buffer, op.output.buffer
    return x.space is y.space is MemorySpace.ARENA and x.size + y.size > room


def _ladder(choices: list[Choice], flash_price: float, lead_price: float) -> list[Choice]:
    def priced(choice: Choice) -> Choice:
        lead, whole = choice.candidate.needs.overlap_offsets[0], choice.candidate.kernel.op.output.nbytes
        drift = whole if lead is None else min(max(lead, 0), whole)
        return choice._replace(price=choice.cycles + flash_price * choice.flash + lead_price * drift)

    ladder: list[Choice] = []
    for choice in sorted(map(priced, choices), key=lambda choice: (choice.price, choice.pressure)):
        if not ladder or choice.pressure < ladder[-1].pressure:
            ladder.append(choice)
    return ladder


def _best_ceiling(ladders: list[list[Choice]], priorities: Priorities, reserved: int) -> int:
    """Steps the op with the highest pressure down its ladder until one cannot, and returns the best peak on the way."""
    cycles, flash = sum(ladder[0].cycles for ladder in ladders), sum(ladder[0].flash for ladder in ladders)
    highest = sorted((-ladder[0].pressure, number, 0) for number, ladder in enumerate(ladders))
    tried = []
    while highest:
        _, number, rung = heapq.heappop(highest)
        current, *lower = ladders[number][rung:]
        tried.append((priorities.penalty(Usage(cycles, flash, current.pressure + reserved)), current.pressure))
        if not lower:
            break
        cycles, flash = cycles + lower[0].cycles - current.cycles, flash + lower[0].flash - current.flash
        heapq.heappush(highest, (-lower[0].pressure, number, rung + 1))
    return min(tried, default=(0, 0))[1]
