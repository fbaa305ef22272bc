"""Finding a build whose footprint keeps `flash:` and `ram:`, though the search knows only estimates."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from qonnx_tools.codegen import Build, Options
from qonnx_tools.codegen.selection.limits import Sized, shortfall
from qonnx_tools.codegen.selection.search import nearest_build
from qonnx_tools.config import Settings
from qonnx_tools.errors import QonnxError
from qonnx_tools.pipeline.footprint import Footprint, footprint
from qonnx_tools.program import Program

_CORRECTIONS = 2
_HOPELESS = 1.5
"""A build whose estimates are over this many times the limits is not worth linking."""


class Fitted(NamedTuple):
    build: Build
    footprint: Footprint | None
    """None without a limit, when nothing is linked."""


def options_of(settings: Settings) -> Options:
    return Options(settings.optimize, flash=settings.flash, ram=settings.ram, skip_zeros=settings.skip_zeros)


def fit(program: Program, settings: Settings) -> Fitted:
    """The best build that was found within the limits. A refusal names limits under which one is found."""
    limits = options_of(settings)
    if limits.flash is None and limits.ram is None:
        return Fitted(nearest_build(program, settings.core, limits), None)
    fitting = _Fitting(program, settings)
    for candidate in fitting.corrected():
        if not candidate.excess(limits).total:
            return Fitted(candidate.build, footprint(candidate.build, settings))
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

    def corrected(self) -> Iterator[Sized]:
        """Each is for limits that are moved by the error in the estimates of the one before."""
        asked = self._limits
        for _ in range(1 + _CORRECTIONS):
            built = self._nearest(asked)
            if self._is_hopeless(built):
                return
            sized = self._sized(built)
            yield sized
            if asked.excess(built.usage).total:  # The search has nothing smaller.
                return
            flash = _moved(self._limits.flash, built.flash - sized.flash)
            ram = _moved(self._limits.ram, built.ram - sized.ram)
            asked = replace(asked, flash=flash, ram=ram)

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
