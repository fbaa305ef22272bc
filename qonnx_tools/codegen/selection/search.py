"""Trying fusions, lifts and kernels for a program, and keeping the best build."""

from collections.abc import Iterator, Sequence

import numpy as np

from qonnx_tools.codegen.build import Build, state_bytes
from qonnx_tools.codegen.kernel import kernels_for
from qonnx_tools.codegen.selection.limits import refusal
from qonnx_tools.codegen.selection.options import Options, Priorities, Usage
from qonnx_tools.codegen.selection.selector import Choice, Selector
from qonnx_tools.errors import QonnxError
from qonnx_tools.memory import Needs, check_plan, plan_arena
from qonnx_tools.memory.arena import allows_own_overlap, pressure
from qonnx_tools.memory.grouping import Fusion, Grouping, Load
from qonnx_tools.memory.liveness import ProgramPoint, program_points
from qonnx_tools.memory.reversed_tiles import with_reversed_tiles
from qonnx_tools.memory.schedule import schedule
from qonnx_tools.program import Op, Program
from qonnx_tools.program.optimize import optimize
from qonnx_tools.targets import Core

_CHANNEL_MULTIPLE = 4  # Kernels load words, and work on four channels at a time.
_USUAL_STACK_BYTES = 160
_BANDED_CODE_BYTES = 800  # What an op's further variants add, for the first and the last band.
_FUSIONS_PLANNED = 3
_TIGHT = 1.03  # An arena within this factor of its peak is not worth improving.
_DEAREST, _HALVINGS = 4000, 3  # Of the search for the priorities at which a build keeps its limits.


def build(program: Program, core: Core, options: Options | None = None) -> Build:
    """The best build that keeps the limits. Its outputs are those of the given program, byte for byte."""
    options = options or Options()
    program = optimize(
        program,
        signed=core.activation_dtype is np.int8,
        channel_multiple=_CHANNEL_MULTIPLE,
        runs_in_place=lambda op: _runs_in_place(op, core),
    )
    program = schedule(program)
    best = _Search(program, core, options).best()
    if any(options.excess(best.usage)):
        raise QonnxError(refusal(best, options, lambda other: _Search(program, core, other).best()))
    check_plan(best.program, {op: kernel.needs for op, kernel in best.kernels.items()}, best.arena)
    return best


def _runs_in_place(op: Op, core: Core) -> bool:
    """Only C is counted on: it takes tensors of either sign, and the signs are not yet chosen."""
    return any(allows_own_overlap(op, kernel.needs) for kernel in kernels_for(op, core) if not kernel.method.isa)


class _Search:
    def __init__(self, program: Program, core: Core, options: Options) -> None:
        self._program, self._core, self._options = program, core, options
        self._selector = Selector(core, state_bytes(program) + _USUAL_STACK_BYTES, options.skip_zeros)
        self._moments = program_points(program)
        apart = (pressure(point, Needs(0, (None,) * len(point.op.inputs))) for point in self._moments)
        self._plain_ram = max(apart, default=0) + state_bytes(program)
        self._priorities = options.priorities(self._plain_ram)

    def best(self) -> Build:
        """Or the nearest to the limits, if none keeps them."""
        return min(self._explored(), key=self._rank)

    def _rank(self, candidate: Build) -> tuple[float, float]:
        return sum(self._options.excess(candidate.usage)), self._priorities.penalty(candidate.usage)

    def _explored(self) -> Iterator[Build]:
        """A resource that misses its limit gets dearer until it fits. Then the last step is narrowed down."""
        priorities, too_cheap, enough, halvings = self._priorities, None, None, 0
        while halvings <= _HALVINGS and max(priorities.flash, priorities.over_budget) < _DEAREST:
            found = list(self._builds(priorities))
            yield from found
            flash, ram = self._options.excess(min(found, key=self._rank).usage)
            too_cheap, enough = (priorities, enough) if flash or ram else (too_cheap, priorities)
            if not too_cheap:
                return
            halvings += bool(enough)
            priorities = too_cheap.towards(enough) if enough else priorities.dearer(bool(flash), bool(ram))
        if not enough:  # The search is not exhaustive, but a limit that another goal keeps must never be refused.
            yield from self._builds(Options("ram").priorities(self._plain_ram))
            yield from self._builds(Options("size").priorities(self._plain_ram))

    def _builds(self, priorities: Priorities) -> Iterator[Build]:
        """The program as it is, then with the fusions that promise the most."""
        best = plain = self._settled(self._program, self._moments, priorities)
        yield plain
        ladders = self._selector.ladders(self._program, self._moments, priorities)
        grouping = Grouping(self._program, self._moments, {op: _loads(ladder) for op, ladder in ladders.items()})
        fastest = sum(ladder[0].cycles for ladder in ladders.values())

        def promise(fusion: Fusion) -> float:
            flash, ram = plain.flash + _BANDED_CODE_BYTES * fusion.ops, plain.ram - plain.arena.size + fusion.peak
            return priorities.penalty(Usage(min(fastest, plain.cycles) + fusion.cycles, flash, ram))

        fusions = grouping.fusions(_BANDED_CODE_BYTES * priorities.flash_price(plain.usage))
        distinct: dict[object, Fusion] = {}
        for fusion in sorted(fusions, key=promise):
            distinct.setdefault(fusion.groups, fusion)
        for fusion in list(distinct.values())[:_FUSIONS_PLANNED]:
            if promise(fusion) < priorities.penalty(best.usage):
                program = grouping.fused(fusion)
                yield (fused := self._settled(program, program_points(program), priorities))
                best = min(best, fused, key=lambda each: priorities.penalty(each.usage))

    def _settled(self, program: Program, points: Sequence[ProgramPoint], priorities: Priorities) -> Build:
        """Where leads add up to more than any one op needs, smaller leads and lifts are both tried."""
        first = self._planned(program, points, priorities)
        needs = {op: kernel.needs for op, kernel in first.kernels.items()}
        peak = max((pressure(point, needs[point.op]) for point in points), default=0)
        if first.arena.size <= peak * _TIGHT + 16:
            return first
        builds = [first, self._planned(program, points, priorities, priorities.ram_price(first.usage))]
        if (other := with_reversed_tiles(program, points, needs, peak)).steps != program.steps:
            builds.append(self._planned(other, program_points(other), priorities))
        return min(builds, key=lambda each: priorities.penalty(each.usage))

    def _planned(
        self, program: Program, points: Sequence[ProgramPoint], priorities: Priorities, lead_price: float = 0
    ) -> Build:
        chosen = self._selector.select(self._selector.ladders(program, points, priorities, lead_price), priorities)
        arena = plan_arena(program, {op: candidate.needs for op, candidate in chosen.items()}, points)
        return Build(self._core, program, {op: candidate.kernel for op, candidate in chosen.items()}, arena)


def _loads(ladder: list[Choice]) -> list[Load]:
    return [
        Load(rung.cycles, rung.price - ladder[0].price, rung.candidate.cost.scratch, rung.pressure) for rung in ladder
    ]
