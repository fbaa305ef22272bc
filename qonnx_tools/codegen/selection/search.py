"""Trying fusions, tile orders and kernels for a program, and keeping the best build."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qonnx_tools.codegen.build import Build, state_bytes
from qonnx_tools.codegen.drivers.sparsity import with_densities
from qonnx_tools.codegen.kernel import kernels_for
from qonnx_tools.codegen.selection.epilogues import with_tables_in_epilogues
from qonnx_tools.codegen.selection.interpreter import interpreter_ram
from qonnx_tools.codegen.selection.limits import refusal, step_refusal
from qonnx_tools.codegen.selection.offers import Prices
from qonnx_tools.codegen.selection.options import FLASH_PRIORITIES, Options, Priorities, Usage
from qonnx_tools.codegen.selection.selector import USUAL_STACK_BYTES, LayoutPrices, ParetoFront, Selector
from qonnx_tools.codegen.selection.slicing import Catalogue, in_slices
from qonnx_tools.codegen.slices import STACK_BYTES
from qonnx_tools.errors import QonnxError
from qonnx_tools.memory import check_plan, plan_arena
from qonnx_tools.memory.arena import ARENA_ALIGNMENT, allows_own_overlap, peak_pressure
from qonnx_tools.memory.grouping import Fusion, Grouping, Load, Segment
from qonnx_tools.memory.liveness import ProgramPoint, program_points
from qonnx_tools.memory.reversed_tiles import with_reversed_tiles
from qonnx_tools.memory.schedule import schedule
from qonnx_tools.program import Op, Program, all_ops
from qonnx_tools.program.ops import Conv
from qonnx_tools.program.optimize import optimize
from qonnx_tools.program.optimize.ports import with_inputs_kept
from qonnx_tools.targets import Core

_CHANNEL_MULTIPLE = 4  # Kernels load words, and work on four channels at a time.
_NARROW_BITS = 6  # Tools for x86 use 7 bits, for other reasons.
_TILED_CODE_BYTES = 800  # What an op's further variants add, for the first and the last tile.
_FUSIONS_PLANNED = 3  # The others are judged by their estimates alone.
_TIGHT = 1.03  # An arena within this factor of its peak is not worth improving.
_SCRATCH_SHARE = 1 / 16  # Of the price of RAM, for scratch in such an arena. It drops what hardly gains anything.
# The search for the priority at which a build keeps its limit on RAM: where it gives up, and how finely it ends.
_HIGHEST_PRIORITY = 4000
_BISECTIONS = 3


def build(program: Program, core: Core, options: Options | None = None) -> Build:
    """The best build that keeps the limits. Its outputs are those of the given program, byte for byte."""
    options = options or Options()
    best = nearest_build(program, core, options)
    if options.excess(best.usage).total:
        raise QonnxError(refusal(best, options, lambda other: nearest_build(program, core, other)))
    if best.step_cycles != options.step_cycles:
        raise QonnxError(step_refusal(best, options.step_cycles))
    return best


def nearest_build(program: Program, core: Core, options: Options) -> Build:
    """The best build whose estimates keep the limits or, if there is none, the nearest to them."""
    program = optimize(
        with_inputs_kept(program) if options.keep_inputs else program,
        signed=core.activation_dtype is np.int8,
        channel_multiple=_CHANNEL_MULTIPLE,
        runs_in_place=lambda op: _runs_in_place(op, core),
    )
    program = schedule(with_densities(program) if options.skip_zeros else program)
    best = _Search(program, core, options).best()
    check_plan(best.program, {op: kernel.needs for op, kernel in best.kernels.items()}, best.arena)
    return best


def _runs_in_place(op: Op, core: Core) -> bool:
    """Only C is counted on: it takes tensors of either sign, and the signs are not yet chosen."""
    portable_first = reversed(kernels_for(op, core))  # Asking any other for its method writes its assembly.
    return any(allows_own_overlap(op, kernel.needs) for kernel in portable_first if not kernel.method.isa)


def _has_narrow_weights(program: Program) -> bool:
    sizes = [(op.weights.size, op.weight_bits) for op, _ in all_ops(program.steps) if isinstance(op, Conv)]
    return sum(size if bits <= _NARROW_BITS else -size for size, bits in sizes) > 0


class _Search:
    def __init__(self, program: Program, core: Core, options: Options) -> None:
        self._program = program
        self._core = core
        self._options = options
        self._selector = Selector(core, state_bytes(program) + USUAL_STACK_BYTES, options.skip_zeros)
        self._catalogues = [Catalogue(partial(self._selector.candidates, packs=packs)) for packs in (False, True)]
        self._points = program_points(program)
        self._interpreter_ram = interpreter_ram(program, self._points)
        self._priorities = options.priorities(self._interpreter_ram, _has_narrow_weights(program))

    def best(self) -> Build:
        """Or the nearest to the limits, if none keeps them."""
        best = min(self._explored(), key=self._rank)
        return min(best, with_tables_in_epilogues(best), key=self._rank)

    def _rank(self, candidate: Build) -> tuple[float, float]:
        return self._options.excess(candidate.usage).total, self._priorities.penalty(candidate.usage)

    def _explored(self) -> Iterator[Build]:
        """If the flash misses its limit, the lowest priority at which it fits is found by bisection."""
        dearer = [priority for priority in FLASH_PRIORITIES if priority > self._priorities.flash]
        found, priorities = self._within_ram(self._priorities)
        yield found
        has_fitted = not self._options.excess(found.usage).total
        if not self._options.excess(found.usage).flash:
            dearer = []
        while dearer:
            middle = len(dearer) // 2
            tried = replace(self._priorities, over_budget=priorities.over_budget).with_flash_at(dearer[middle])
            found, _ = self._within_ram(tried)
            yield found
            excess = self._options.excess(found.usage)
            has_fitted |= not excess.total
            dearer = dearer[middle + 1 :] if excess.flash else dearer[:middle]
        if not has_fitted:
            # The search is not exhaustive, but a limit that another goal keeps must never be refused.
            for other in (Options("ram"), Options("size")):
                priorities = other.priorities(self._interpreter_ram)
                yield from (self._sliced(each, priorities) for each in self._builds(priorities))

    def _within_ram(self, first: Priorities) -> tuple[Build, Priorities]:
        """If the RAM misses its limit, it gets dearer until it fits. Then the last step is bisected."""

        def rank(found: Build) -> tuple[float, ...]:
            excess = self._options.excess(found.usage)
            return excess.ram, excess.flash, first.penalty(found.usage)

        priorities = first
        tried = []
        too_cheap: Priorities | None = None
        dear_enough: Priorities | None = None
        bisections = 0
        while bisections <= _BISECTIONS and priorities.over_budget < _HIGHEST_PRIORITY:
            found = self._sliced(min(self._builds(priorities), key=rank), priorities)
            tried.append((found, priorities))
            if self._options.excess(found.usage).ram:
                too_cheap = priorities
            else:
                dear_enough = priorities
            if too_cheap is None:
                break
            if dear_enough is None:
                priorities = priorities.with_dearer_ram()
            else:
                priorities = too_cheap.towards(dear_enough)
                bisections += 1
        return min(tried, key=lambda pair: rank(pair[0]))

    def _sliced(self, whole: Build, priorities: Priorities) -> Build:
        if self._options.step_cycles is None:
            return whole
        catalogue = self._catalogues[priorities.packs]
        usage = whole.usage
        spare = 0
        # What a limit leaves is free, and the price is that of RAM beyond it.
        if self._options.ram is not None and self._options.optimize != "ram":
            spare = max(self._options.ram - whole.ram - STACK_BYTES, 0)
            usage = usage._replace(ram=max(whole.ram, self._options.ram + 1))
        prices = Prices(whole.flash_price, priorities.ram_price(usage), room=spare)
        return in_slices(whole, self._options.step_cycles, catalogue, prices)

    def _builds(self, priorities: Priorities) -> Iterator[Build]:
        """The program as it is, then with the fusions that promise the most."""
        plain = self._tightened(self._program, self._points, priorities)
        yield plain
        fronts = self._selector.pareto_fronts(self._program, self._points, priorities, LayoutPrices())
        grouping = Grouping(self._program, self._points, {op: _loads(front) for op, front in fronts.items()})
        fastest = min(sum(front[0].cycles for front in fronts.values()), plain.cycles)

        def estimated_penalty(fusion: Fusion) -> float:
            usage = Usage(
                cycles=fastest + fusion.cycles,
                flash=plain.flash + _TILED_CODE_BYTES * fusion.ops,
                ram=plain.ram - plain.arena.working_size + fusion.peak,
            )
            return priorities.penalty(usage)

        fusions = grouping.fusions(cycles_an_op=_TILED_CODE_BYTES * priorities.flash_price(plain.usage))
        distinct: dict[tuple[Segment, ...], Fusion] = {}
        for fusion in sorted(fusions, key=estimated_penalty):
            distinct.setdefault(fusion.groups, fusion)
        lowest_penalty = priorities.penalty(plain.usage)
        for fusion in list(distinct.values())[:_FUSIONS_PLANNED]:
            if estimated_penalty(fusion) < lowest_penalty:
                program = grouping.fused(fusion)
                fused = self._tightened(program, program_points(program), priorities)
                yield fused
                lowest_penalty = min(lowest_penalty, priorities.penalty(fused.usage))

    def _tightened(self, program: Program, points: Sequence[ProgramPoint], priorities: Priorities) -> Build:
        """Where overlap offsets add up to more than any one op needs, it tries smaller ones and reversed tile order."""
        first = self._planned(program, points, priorities, LayoutPrices())
        needs = {op: kernel.needs for op, kernel in first.kernels.items()}
        peak = peak_pressure(points, needs)
        if first.arena.working_size <= peak * _TIGHT + ARENA_ALIGNMENT:
            return first
        ram_price = priorities.ram_price(first.usage)
        lean = LayoutPrices(scratch=_SCRATCH_SHARE * ram_price)
        builds = [first, self._planned(program, points, priorities, lean._replace(overlap=ram_price))]
        reordered = with_reversed_tiles(program, points, needs, capacity=peak)
        if reordered.steps != program.steps:
            builds.append(self._planned(reordered, program_points(reordered), priorities, lean))
        return min(builds, key=lambda each: priorities.penalty(each.usage))

    def _planned(
        self, program: Program, points: Sequence[ProgramPoint], priorities: Priorities, layout: LayoutPrices
    ) -> Build:
        fronts = self._selector.pareto_fronts(program, points, priorities, layout)
        kernels = self._selector.select(fronts, priorities)
        arena = plan_arena(program, {op: kernel.needs for op, kernel in kernels.items()}, points)
        return Build(self._core, program, kernels, arena, self._selector.flash_price)


def _loads(front: ParetoFront) -> list[Load]:
    return [
        Load(
            cycles=choice.cycles,
            extra=choice.price - front[0].price,
            scratch=choice.kernel.cost.scratch,
            pressure=choice.pressure,
        )
        for choice in front
    ]
