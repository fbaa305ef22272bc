"""Holding energies as 16-bit logarithms, which keep the same relative precision over 190 dB.

Such a value is a function of a tensor's codes like any other, so the functions that follow it join one table.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.ops.lowering.constant_tables import compress
from qonnx_tools.ops.lowering.requantize import multipliers_into
from qonnx_tools.ops.lowering.sources import UNBOUNDED, Computed, Constant, Mapped, Source, Stored
from qonnx_tools.ops.lowering.tables import table_op
from qonnx_tools.program import Float, Op, Tensor, Window
from qonnx_tools.program.ops.logarithms import (
    LOG_CODES,
    OCTAVE,
    LogTermSum,
    LogToFloat,
    Reading,
    ScaledTermSum,
    Term,
)

LAST_CODE = LOG_CODES.span[1]
USUAL_OCTAVES = 64
"""With 1,024 codes to the octave, no value is more than 0.034% off."""
MOST_OCTAVES = 256
_EPSILON_MARGIN = 6
"""In octaves. Later layers may weigh one channel so much less than another."""
_HIGHEST_TOP = 126
"""As far as a float32 goes."""
_LEAST_NORMAL = 2.0**-120
_POWER_TOLERANCE = 1e-5
"""Relative. Values this near to a power of the codes differ only by float32 rounding."""


class LogGrid(NamedTuple):
    """The last code stands for 2**top, and the others for levels that lie evenly below it. Code 0 is zero."""

    top: float
    octaves: int = USUAL_OCTAVES
    """What the codes span: a power of two, which is also the level of one step."""

    @classmethod
    def reaching(cls, top: float, octaves: float = USUAL_OCTAVES) -> Self:
        """Its top is a whole number, so that moving between such grids rounds nothing."""
        covered = 2 ** math.ceil(math.log2(np.clip(octaves, USUAL_OCTAVES, MOST_OCTAVES)))
        return cls(min(math.ceil(top), _HIGHEST_TOP), covered)

    def holding(self, addends: Array) -> Self:
        """Coarser if need be, so that the least of these stays well above zero: it may be a logarithm's epsilon."""
        least = addends[addends > 0].min(initial=math.inf)
        return self.reaching(self.top, max(self.octaves, self.top - math.log2(least) + _EPSILON_MARGIN))

    @classmethod
    def covering(cls, values: Array) -> Self:
        positive = values[np.isfinite(values) & (values > _LEAST_NORMAL)].astype(np.float64)
        if not positive.size:
            return cls(0)
        top = math.ceil(math.log2(positive.max()))
        return cls.reaching(top, top - math.log2(positive.min()))

    @property
    def bottom(self) -> float:
        """In octaves, where code 0 would lie if it were not zero."""
        return self.top - LAST_CODE * self.octaves / OCTAVE

    @property
    def shift(self) -> int:
        return self.octaves.bit_length() - 1

    def values(self) -> Array:
        values = np.exp2(self.bottom + np.arange(LAST_CODE + 1) * self.octaves / OCTAVE)
        values[0] = 0
        return values

    def steps(self, values: Array) -> Array:
        """The centred codes of real values, before rounding."""
        with np.errstate(divide="ignore", invalid="ignore"):
            octaves = np.log2(values.astype(np.float64)) - self.bottom
        return np.asarray(np.nan_to_num(octaves * OCTAVE / self.octaves, posinf=LAST_CODE, neginf=0).clip(0, LAST_CODE))

    def reading(self, unit: float, sign: int = 1) -> Reading:
        """For levels that count from `unit`, in octaves. With a negative sign, of the reciprocals."""
        return Reading(sign * self.octaves, round((sign * self.bottom - unit) * OCTAVE))

    def offsets(self, units: Array) -> Integers:
        """What is added to the level of a whole number, whose unit has this real value."""
        return compress(np.rint((np.log2(units) - self.bottom) * OCTAVE).astype(np.int64))


@dataclass(frozen=True, eq=False)
class Logs(Mapped):
    """Energies that are stored as logarithms, or a function of them."""

    grid: LogGrid

    @classmethod
    def of(cls, tensor: Tensor, grid: LogGrid) -> Self:
        return cls(tensor, grid.values(), grid)

    def as_power(self) -> "Logs | None":
        """The same codes on another grid, if the function is a multiple of a square, a root or the like."""
        own = self.grid.values()
        known = np.flatnonzero((own > _LEAST_NORMAL) & (self.values > _LEAST_NORMAL) & np.isfinite(self.values))
        if self.values[0] != 0 or len(known) < 2:
            return None
        first, last = np.log2(self.values[known[[0, -1]]].astype(np.float64))
        octaves = round((last - first) * OCTAVE / (known[-1] - known[0]))
        if not 0 < octaves <= MOST_OCTAVES or octaves.bit_count() != 1:
            return None
        power = Logs.of(self.tensor, LogGrid(last + (LAST_CODE - known[-1]) * octaves / OCTAVE, octaves))
        is_power = np.allclose(power.values, self.values, rtol=_POWER_TOLERANCE, atol=_LEAST_NORMAL)
        return power if is_power else None


@dataclass(frozen=True, eq=False)
class Terms:
    """A sum of squares or magnitudes that is yet to be computed."""

    name: str
    inputs: tuple[Tensor, ...]
    term: Term
    window: Window | None
    shape: tuple[int, ...]
    units: Array
    """The real value of one unit of the sum, which broadcasts to the shape."""

    @classmethod
    def of(cls, source: Source | None, name: str) -> "Terms | None":
        """For a source that is such a sum, or one term of it."""
        if isinstance(source, SumOfTerms):
            return source.terms if source.limits == UNBOUNDED else None
        if isinstance(source, Logs) or not isinstance(source, Stored | Mapped) or not is_non_negative(source):
            return None
        values = source.values if isinstance(source, Mapped) else source.levels()
        low, high = source.tensor.encoding.span
        for term in Term:
            terms = term.of(np.arange(low, high + 1, dtype=np.float64))
            unit = float(values.max()) / max(terms.max(), 1)
            if 0 < unit < math.inf and np.allclose(values, unit * terms, rtol=_POWER_TOLERANCE, atol=0):
                return cls(name, (source.tensor,), term, None, source.layout, np.array(unit))
        return None

    def result(self) -> "SumOfTerms":
        largest = self._bound * float(self.units.max())
        return SumOfTerms(self.shape, (0, largest), self._scaled, fold=self._fold, is_loose=True, terms=self)

    def in_logs(self) -> tuple[Op, Logs]:
        grid = LogGrid.reaching(math.log2(max(self._bound, 1) * self.units.max()))
        output = Tensor.new(self.name, self.shape, LOG_CODES)
        op = LogTermSum(self.name, self.inputs, output, self.term, self.window, grid.offsets(self.units), grid.shift)
        return op, Logs.of(output, grid)

    @property
    def _bound(self) -> int:
        return self.term.bound(self.inputs, self.window)

    def _scaled(self, output: Tensor) -> Op:
        multipliers = multipliers_into(output.encoding, compress(self.units), self._bound)
        return ScaledTermSum(self.name, self.inputs, output, self.term, self.window, multipliers)

    def _fold(self, gain: Array, offset: Array) -> Computed | None:
        return None if offset.any() or (gain <= 0).any() else replace(self, units=self.units * gain).result()


@dataclass(frozen=True, eq=False, kw_only=True)
class SumOfTerms(Computed):
    """A quantizer takes it as it is, and all else as logarithms."""

    terms: Terms


def is_energy(source: Source) -> bool:
    return isinstance(source, Logs | SumOfTerms)


def is_non_negative(source: Source) -> bool:
    """Whether it can be held as logarithms. NaN counts as zero, as it does in a table."""
    if isinstance(source, Constant | Mapped):
        return not (source.values < 0).any()
    if isinstance(source, Stored):
        return source.tensor.dtype.itemsize <= 2 and source.bounds[0] >= 0
    return isinstance(source, SumOfTerms) and source.bounds[0] >= 0


def logs_of(source: Source, name: str) -> tuple[list[Op], Logs]:
    """The ops that store a source as logarithms, and their result with no function on it."""
    if isinstance(source, Logs) and (power := source.as_power()):
        return [], power
    if isinstance(source, Constant):
        grid = LogGrid.covering(source.values)
        return [], constant_logs(source.values, grid, name)
    terms = Terms.of(source, name)
    if terms and (isinstance(source, SumOfTerms) or terms.inputs[0].encoding.bits > 8):
        op, logs = terms.in_logs()
        return [op], logs
    ops = []
    if isinstance(source, SumOfTerms):
        op, source = clamped_logs(source)
        ops.append(op)
    assert isinstance(source, Stored | Mapped)
    values = source.values if isinstance(source, Mapped) else source.levels()
    grid = LogGrid.covering(values)
    output = Tensor.new(name, source.layout, LOG_CODES)
    return [*ops, table_op(name, source.tensor, output, grid.steps(values))], Logs.of(output, grid)


def clamped_logs(source: SumOfTerms) -> tuple[Op, Logs]:
    """The op that stores the sum as logarithms, and their result with the clamp as its function."""
    op, logs = source.terms.in_logs()
    return op, replace(logs, values=logs.values.clip(*source.limits))


def constant_logs(values: Array, grid: LogGrid, name: str) -> Logs:
    return Logs.of(Tensor.holding(name, LOG_CODES.quantize(grid.steps(values)), LOG_CODES), grid)


def floats_of(source: Source, name: str) -> list[Op]:
    """The ops that store an energy as floats. The last one's output is the result."""
    ops, logs = logs_of(source, name)
    output = Tensor.new(name, logs.layout, Float())
    return [*ops, LogToFloat(name, (logs.tensor,), output, logs.grid.reading(unit=0))]
