"""Pools, a few channels at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.pool import PoolKernel, PoolType, keeps_codes, keeps_sums
from qonnx_tools.codegen.drivers.rows import ROWS, OutputRun, first_input
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Place, Scalar, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import RequantizeEpilogue, scaling_for
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Multipliers
from qonnx_tools.program.ops import MaxPool, SumPool
from qonnx_tools.targets.instructions import Reg

_CHANNELS = 4
_UNROLLED = 9
"""Taps."""


@dataclass(frozen=True)
class _Frame:
    """The registers of a routine."""

    asm: Scalar
    x: Reg
    y: Reg
    data: Sequence[Reg]
    results: Sequence[Reg]
    counters: Sequence[Place]
    """Innermost first."""


@dataclass(frozen=True, eq=False)
class _Pool(PoolKernel[PoolType]):
    @abstractmethod
    def _reduce(self, frame: _Frame, channels: int, rows: range, columns: OutputRun) -> None:
        """Reduces these channels of the window at `x` to the outputs at `y`. Moves `y` past them, and `x` as far."""

    def routine(self, taps: range) -> Routine:
        asm: Scalar = assembler_for(self.core)()
        image, size = self.image, self.op.inputs[0].dtype.itemsize
        x, y, spare, count = asm.arguments
        data, results = [spare, count, *asm.take(4)], asm.accumulators(_CHANNELS)
        counters, tiles, pixels = [asm.keep(), asm.keep()], asm.keep(), asm.keep()
        frame, step = _Frame(asm, x, y, data, results, counters), image.window.stride[1] * image.pixel_bytes
        whole, rest = divmod(self.op.output.shape[2], _CHANNELS)
        with asm.count_down(asm.keep(count), spare):
            at = 0
            for run in self.columns:
                asm.add(x, x, first_input(image, 1, run) * image.pixel_bytes - at, spare)
                with asm.repeat(run.length, pixels, spare):
                    if whole:
                        with asm.sweep(x, _CHANNELS * size, whole, tiles, spare):
                            self._reduce(frame, _CHANNELS, taps, run)
                    if rest:
                        self._reduce(frame, rest, taps, run)
                    asm.add(x, x, step - image.pixel_bytes, spare)
                at = first_input(image, 1, run) * image.pixel_bytes + run.length * step
            asm.add(x, x, image.window.stride[0] * image.row_bytes - at, spare)
        return asm.finish("pool", ROWS)

    def _values(self, frame: _Frame, channels: int, rows: int, columns: int) -> Iterator[tuple[Reg, Reg, bool]]:
        """Loads each code of the window, in loops if it is large. Yields it, its result, and if it is the first."""
        asm, image, dtype, (value, spare, *_) = frame.asm, self.image, self.op.inputs[0].dtype, frame.data
        row_step, step = image.window.dilation[0] * image.row_bytes, image.window.dilation[1] * image.pixel_bytes
        if row_step == columns * step:
            rows, columns = 1, rows * columns
        x, is_small = Cursor(asm, frame.x, spare), rows * columns <= _UNROLLED

        def taps(offsets: Sequence[int]) -> Iterator[tuple[Reg, Reg, bool]]:
            for offset in offsets:
                for channel, result in enumerate(frame.results[:channels]):
                    x.load(value, offset + channel * dtype.itemsize, dtype)
                    yield value, result, is_small and not offset

        if is_small:
            yield from taps([row * row_step + column * step for row, column in np.ndindex(rows, columns)])
            return x.restart(channels * dtype.itemsize)
        trips, rest = divmod(columns, chunk := min(columns, _UNROLLED - 1))
        with asm.repeat(rows, frame.counters[1], spare):
            with asm.repeat(trips, frame.counters[0], spare):
                yield from taps(range(0, chunk * step, step))
                x.restart(chunk * step)
            yield from taps(range(0, rest * step, step))
            x.restart(row_step - trips * chunk * step)
        return x.restart(channels * dtype.itemsize - rows * row_step)

    def _store(self, frame: _Frame, values: Iterator[Reg]) -> None:
        y, dtype, stored = Cursor(frame.asm, frame.y), self.op.output.dtype, 0
        for value in values:
            y.store(value, stored, dtype)
            stored += dtype.itemsize
        y.restart(stored)


@implements(MaxPool, ISA)
@dataclass(frozen=True, eq=False)
class Extreme(_Pool[MaxPool]):
    algorithm = "max pool"

    def applies(self) -> bool:
        return keeps_codes(self.op) and self.op.output.encoding.bits <= 16

    def _reduce(self, frame: _Frame, channels: int, rows: range, columns: OutputRun) -> None:
        asm, x, results = frame.asm, self.op.inputs[0].encoding, frame.results[:channels]
        if len(rows) * len(columns.taps) > _UNROLLED:
            _set_all(frame, results, x.high if self.op.least else x.low)
        for value, best, is_first in self._values(frame, channels, len(rows), len(columns.taps)):
            if is_first:
                asm.move(best, value)
                continue
            asm.branch(value, ">=" if self.op.least else "<=", best, f"{(label := asm.label())}f")
            with asm.sometimes(0.3, label):
                asm.move(best, value)
        self._store(frame, (asm.fetch(best, frame.data[0]) for best in results))


@implements(SumPool, ISA)
@dataclass(frozen=True, eq=False)
class Sum(_Pool[SumPool]):
    algorithm = "average pool"

    def applies(self) -> bool:
        op = self.op
        if keeps_sums(op):
            return op.inputs[0].encoding.bits <= 16
        return bool(self._is_scalable and self.is_regional(op.multipliers.values))

    @cached_property
    def _is_scalable(self) -> bool:
        return all(map(self._scaling, np.unique(self.op.multipliers.values).tolist()))

    def _scaling(self, multiplier: int) -> RequantizeEpilogue | None:
        op = self.op
        return scaling_for(
            assembler_for(self.core),
            Multipliers(np.array([multiplier]), op.multipliers.shift),
            op.bound,
            op.output.encoding,
        )

    def _reduce(self, frame: _Frame, channels: int, rows: range, columns: OutputRun) -> None:
        asm, op, results, (value, *rest) = frame.asm, self.op, frame.results[:channels], frame.data
        multiplier = self.in_region(op.multipliers.values, rows, columns)[0]
        multipliers = Multipliers(np.array([multiplier]), op.multipliers.shift)
        scaling = self._scaling(multiplier)
        start = -len(rows) * len(columns.taps) * op.inputs[0].encoding.zero_point
        _set_all(frame, results, start - (int(scaling.origins(multipliers)[0]) if scaling else 0))
        for code, total, _ in self._values(frame, channels, len(rows), len(columns.taps)):
            asm.add(total, total, code)
        constants = scaling.fetch(asm, multipliers, rest) if scaling else []

        def outputs() -> Iterator[Reg]:
            for total in results:
                result = asm.fetch(total, value)
                if scaling:
                    scaling.form.emit(asm, result, constants, rest[len(constants) :])
                yield result

        self._store(frame, outputs())


def _set_all(frame: _Frame, results: Sequence[Reg], value: int) -> None:
    source = frame.asm.fetch(frame.asm.constant(value), frame.data[0])
    for result in results:
        frame.asm.move(result, source)
