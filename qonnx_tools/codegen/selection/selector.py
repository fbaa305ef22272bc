"""Choosing a kernel for each op, by estimated cost alone."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qonnx_tools.codegen.kernel import Kernel, kernels_for
from qonnx_tools.codegen.selection.options import Priorities, Usage
from qonnx_tools.codegen.selection.sharing import Choice, Choices, layer_of, with_shared_code
from qonnx_tools.errors import QonnxError
from qonnx_tools.memory.arena import allows_own_overlap, pressure
from qonnx_tools.memory.liveness import ProgramPoint
from qonnx_tools.program import MemorySpace, Op, Program, all_ops
from qonnx_tools.targets import Core

USUAL_STACK_BYTES = 160
"""Few kernels in assembly take more, with their drivers."""


class LayoutPrices(NamedTuple):
    """The cycles that a byte costs which does not raise the peak, but makes the arena harder to pack."""

    overlap: float = 0
    """Of an overlap offset. Where outputs must overlap inputs, those add up."""
    scratch: float = 0


ParetoFront = list[Choice]
"""An op's cheapest choice, then each that is the cheapest of those with less pressure than the one before."""


class Selector:
    def __init__(self, core: Core, reserved: int, skip_zeros: bool) -> None:
        """`reserved` is the RAM outside the arena."""
        self._core = core
        self._reserved = reserved
        self._skip_zeros = skip_zeros
        self._candidates: dict[Op, list[Kernel[Any]]] = {}
        self._packed: dict[Op, list[Kernel[Any]]] = {}
        self.flash_price = 0.0
        """The cycles that a byte was worth in the last fronts."""

    def pareto_fronts(
        self, program: Program, points: Sequence[ProgramPoint], priorities: Priorities, layout: LayoutPrices
    ) -> dict[Op, ParetoFront]:
        choices = self._choices(program, points, priorities.packs)
        fastest = sum(min(choice.cycles for choice in each) for each in choices.values())
        delay = priorities.tolerated_delay * fastest
        choices = {op: _fast_enough(each, priorities.slowdown, delay) for op, each in choices.items()}
        smallest = sum(min(choice.flash for choice in each) for each in choices.values())
        self.flash_price = flash_price = priorities.flash_price(Usage(cycles=fastest, flash=smallest, ram=0))
        if priorities.packs:
            choices = with_shared_code(choices, flash_price)
        least_peak = max((min(choice.pressure for choice in each) for each in choices.values()), default=0)
        fronts = {}
        for op, each in choices.items():
            own_layout = layout if _must_overlap(op, least_peak) else layout._replace(overlap=0)
            fronts[op] = _pareto_front([_priced(choice, flash_price, own_layout) for choice in each])
        return fronts

    def select(self, fronts: Mapping[Op, ParetoFront], priorities: Priorities) -> dict[Op, Kernel[Any]]:
        """RAM is set by the op that needs the most, so only that one gives up speed for it."""
        ceiling = _best_ceiling(list(fronts.values()), priorities, self._reserved)
        chosen = {}
        for op, front in fronts.items():
            fitting = [choice for choice in front if choice.pressure <= ceiling]
            chosen[op] = fitting[0].kernel
        return chosen

    def candidates(self, op: Op, packs: bool) -> list[Kernel[Any]]:
        return [*self._candidates_for(op), *(self._packed_for(op) if packs else ())]

    def _choices(self, program: Program, points: Sequence[ProgramPoint], packs: bool) -> Choices:
        ops = list(all_ops(program.steps))
        points_of: defaultdict[Op, list[ProgramPoint]] = defaultdict(list)
        for point in points:
            points_of[point.op].append(point)
        layer_outputs = Counter[int]()
        for op, runs in ops:
            layer_outputs[layer_of(op)] += op.output.size * runs
        result = {}
        for op, runs in ops:
            share = op.output.size * runs / layer_outputs[layer_of(op)]
            # Tensors fill and empty evenly in a loop, so its first and last iterations stand for all.
            first, last = points_of[op][0], points_of[op][-1]
            result[op] = [
                Choice(
                    kernel,
                    cycles=kernel.cost.cycles * runs,
                    share=share,
                    flash=(kernel.cost.flash - sum(routine.size for routine in kernel.common_routines)) * share,
                    pressure=max(pressure(point, kernel.needs) for point in (first, last)) + _extra_stack(kernel),
                )
                for kernel in self.candidates(op, packs)
            ]
        return result

    def _candidates_for(self, op: Op) -> list[Kernel[Any]]:
        if op not in self._candidates:
            usable = [kernel for kernel in kernels_for(op, self._core) if self._is_usable(kernel)]
            if not usable:
                raise QonnxError(_why_no_kernel(op, self._core))
            self._candidates[op] = usable
        return self._candidates[op]

    def _packed_for(self, op: Op) -> list[Kernel[Any]]:
        if op not in self._packed:
            every = (packed for kernel in self._candidates_for(op) for packed in kernel.packed())
            self._packed[op] = [kernel for kernel in every if self._is_usable(kernel)]
        return self._packed[op]

    def _is_usable(self, kernel: Kernel[Any]) -> bool:
        return allows_own_overlap(kernel.op, kernel.needs) and (self._skip_zeros or kernel.cost.worst is None)


def _extra_stack(kernel: Kernel[Any]) -> int:
    """So that a kernel does not save RAM by moving it from its scratch to the stack."""
    return max(kernel.cost.stack - USUAL_STACK_BYTES, 0)


def _why_no_kernel(op: Op, core: Core) -> str:
    kind = type(op).__name__
    if kernels_for(op, core):
        return (
            f'node "{op.name}": no kernel for the op {kind} can write over its own input, or all of them skip zeros. '
            "Give one an `overlap_offset`, and a cost with no `worst`."
        )
    types = ", ".join(dict.fromkeys(str(tensor.dtype) for tensor in op.operands))
    return (
        f'node "{op.name}": {core.name} has no kernel for the op {kind} on {types}. '
        f"Register one with `@implements({kind})`, and list `Float` in its `tensor_types` if it takes floats."
    )


def _fast_enough(choices: Sequence[Choice], slowdown: float, delay: float) -> list[Choice]:
    fastest = min(choice.cycles for choice in choices)
    return [choice for choice in choices if choice.cycles <= max(slowdown * fastest, fastest + delay)]


def _must_overlap(op: Op, room: int) -> bool:
    x, y = op.inputs[0].buffer, op.output.buffer
    return x.space is y.space is MemorySpace.ARENA and x.size + y.size > room


def _priced(choice: Choice, flash_price: float, layout: LayoutPrices) -> Choice:
    overlap_offset = choice.kernel.needs.overlap_offsets[0]
    drift = choice.kernel.op.output.nbytes  # How far below its input the output has to start.
    if overlap_offset is not None:
        drift = min(max(overlap_offset, 0), drift)
    packing = layout.overlap * drift + layout.scratch * choice.kernel.cost.scratch
    return choice._replace(price=choice.cycles + flash_price * choice.flash + packing)


def _pareto_front(choices: list[Choice]) -> ParetoFront:
    front: ParetoFront = []
    for choice in sorted(choices, key=lambda choice: (choice.price, choice.pressure)):
        if not front or choice.pressure < front[-1].pressure:
            front.append(choice)
    return front


def _best_ceiling(fronts: list[ParetoFront], priorities: Priorities, reserved: int) -> int:
    """Moves the op with the highest pressure along its front until one cannot, and returns the best peak on the way."""
    cycles = sum(front[0].cycles for front in fronts)
    flash = sum(front[0].flash for front in fronts)
    positions = [0] * len(fronts)
    by_pressure = [(-front[0].pressure, number) for number, front in enumerate(fronts)]
    heapq.heapify(by_pressure)
    penalties_and_peaks = []
    while by_pressure:
        _, number = heapq.heappop(by_pressure)
        current, *leaner = fronts[number][positions[number] :]
        penalty = priorities.penalty(Usage(cycles, flash, ram=current.pressure + reserved))
        penalties_and_peaks.append((penalty, current.pressure))
        if not leaner:
            break
        cycles = cycles + leaner[0].cycles - current.cycles
        flash = flash + leaner[0].flash - current.flash
        positions[number] += 1
        heapq.heappush(by_pressure, (-leaner[0].pressure, number))
    _, peak = min(penalties_and_peaks, default=(0, 0))
    return peak
