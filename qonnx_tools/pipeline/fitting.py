"""Finding a build whose footprint keeps `flash:` and `ram:`, though the search knows only estimates."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from qonnx_tools.codegen import Build, Options
from qonnx_tools.codegen.selection.limits import Sized, shortfall, step_refusal
from qonnx_tools.codegen.selection.options import FLASH_PRIORITIES
from qonnx_tools.codegen.selection.search import nearest_build
from qonnx_tools.config import Settings
from qonnx_tools.errors import QonnxError
from qonnx_tools.passes.flash_fit import FITTED_KEY, fitted_for
from qonnx_tools.pipeline.footprint import Footprint, footprint
from qonnx_tools.program import Program

_CORRECTIONS = 2
_HOPELESS = 1.5
"""A build whose estimates are over this many times the limits is not worth linking."""
_NEAR = 0.75
"""A build that takes this share of a limit may have been held back by it."""
_WORTH_A_SEARCH = 0.02
"""The least error in an estimate, as a share of the limit, for which a build that fits is searched for again."""


class Fitted(NamedTuple):
    build: Build
    footprint: Footprint | None
    """None without a limit, when nothing is linked."""


def options_of(settings: Settings) -> Options:
    return Options(
        settings.optimize,
        flash=settings.flash,
        ram=settings.ram,
        skip_zeros=settings.skip_zeros,
        keep_inputs=settings.keep_inputs,
        step_cycles=settings.step_cycles,
    )


def fit(program: Program, settings: Settings, metadata: Mapping[str, str]) -> Fitted:
    """The best build that was found within the limits. A refusal names limits under which one is found."""
    found = _within_limits(program, settings, metadata)
    if found.build.step_cycles == settings.step_cycles:
        return found
    tried = settings.step_cycles
    has_limits = settings.flash is not None or settings.ram is not None
    while has_limits and found.build.step_cycles != tried:  # Limits may lead to other layers under another bound.
        tried = found.build.step_cycles
        found = _within_limits(program, settings.model_copy(update={"step_cycles": tried}), metadata)
    raise QonnxError(step_refusal(found.build, settings.step_cycles))


def _within_limits(program: Program, settings: Settings, metadata: Mapping[str, str]) -> Fitted:
    limits = options_of(settings)
    if limits.flash is None and limits.ram is None:
        return Fitted(nearest_build(program, settings.core, limits), None)
    fitting = _Fitting(program, settings)
    if found := fitting.as_planned(metadata) or fitting.searched():
        return Fitted(found.build, footprint(found.build, settings))
    misses = []
    for candidate in fitting.last_resorts():
        if not candidate.excess(limits).total:
            return Fitted(candidate.build, footprint(candidate.build, settings))
        misses.append(candidate)
    smallest = min(misses, key=lambda each: (each.excess(limits).flash, each.ram))
    leanest = min(misses, key=lambda each: (each.excess(limits).ram, each.flash))
    raise QonnxError(shortfall(smallest, leanest, limits))


class _Fitting:
    def __init__(self, program: Program, settings: Settings) -> None:
        self._program = program
        self._settings = settings
        self._limits = options_of(settings)

    def as_planned(self, metadata: Mapping[str, str]) -> Sized | None:
        """If the weights were narrowed for this very limit: with the kind of kernels that they leave room for."""
        for priority in FLASH_PRIORITIES:
            if metadata.get(FITTED_KEY) == fitted_for(self._limits.flash, priority):
                found = self._sized(self._nearest(replace(self._limits, flash=None, flash_priority=priority)))
                return None if found.excess(self._limits).total else found
        return None

    def searched(self) -> Sized | None:
        """After a miss, the search gets limits that are moved by the error in its estimates."""
        asked = self._limits
        for corrections in range(1 + _CORRECTIONS):
            built = self._nearest(asked)
            if self._is_hopeless(built):
                break
            found = self._sized(built)
            if not found.excess(self._limits).total:
                return found if corrections else self._faster(found)
            if asked.excess(built.usage).total:  # The search has nothing smaller.
                break
            asked = self._corrected_by(found)
        return None

    def last_resorts(self) -> Iterator[Sized]:
        """These do not depend on the limits' values, so the footprint of any of them is a limit that works."""
        free = replace(self._limits, flash=None, ram=None)
        for goal in dict.fromkeys((free.optimize, "ram" if self._limits.flash is None else "size")):
            built = self._nearest(replace(free, optimize=goal))
            if not self._is_hopeless(built):
                yield self._sized(built)
        if self._limits.flash is not None:
            yield self._sized(self._nearest(replace(free, flash=0)))
        if self._limits.ram is not None:
            yield self._sized(self._nearest(replace(free, ram=0)))

    def _faster(self, found: Sized) -> Sized:
        """Where estimates that were too high held the search back, it gets the room that they hid."""
        built = found.build
        limits = self._limits
        hides_room = _hides_room(built.flash, found.flash, limits.flash) or _hides_room(
            built.ram, found.ram, limits.ram
        )
        if limits.optimize != "speed" or not hides_room:
            return found
        other = self._nearest(self._corrected_by(found))
        if other.cycles >= built.cycles:
            return found
        faster = self._sized(other)
        return found if faster.excess(limits).total else faster

    def _corrected_by(self, found: Sized) -> Options:
        flash = _moved(self._limits.flash, found.build.flash - found.flash)
        ram = _moved(self._limits.ram, found.build.ram - found.ram)
        return replace(self._limits, flash=flash, ram=ram)

    def _nearest(self, options: Options) -> Build:
        return nearest_build(self._program, self._settings.core, options)

    def _is_hopeless(self, built: Build) -> bool:
        usage = built.usage
        return self._limits.excess(usage._replace(flash=usage.flash / _HOPELESS, ram=usage.ram / _HOPELESS)).total > 0

    def _sized(self, built: Build) -> Sized:
        taken = footprint(built, self._settings)
        return Sized(built, taken.flash, taken.ram)


def _moved(limit: int | None, by: int) -> int | None:
    return None if limit is None else max(limit + by, 0)


def _hides_room(estimate: int, taken: int, limit: int | None) -> bool:
    return limit is not None and estimate > _NEAR * limit and estimate - taken > _WORTH_A_SEARCH * limit
