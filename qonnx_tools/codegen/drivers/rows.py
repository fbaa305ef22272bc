"""Windowed ops that read the image in place, in runs of output rows that see the same rows of the window."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, byte_pointer
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, OpType
from qonnx_tools.codegen.overlap import may_alias
from qonnx_tools.targets import Work

ROWS = ("const void *x", "void *y", "const void *table", "int32_t rows")


class Run(NamedTuple):
    """`calls` calls for `rows` output rows each, from row `first` on."""

    first: int
    rows: int
    calls: int
    taps: range
    """The rows of the window that lie inside the image."""


def sees_image(image: Image) -> bool:
    """Whether every output's window has a tap inside the image."""
    positions = (image.window.positions(axis, image.result[axis]) for axis in (0, 1))
    return all(((at >= 0) & (at < size)).any(axis=1).all() for at, size in zip(positions, image.source, strict=True))


def runs_along(image: Image, axis: int, most: int) -> list[Run]:
    """Needs `sees_image`. For columns, read "columns" for "rows"."""
    positions = image.window.positions(axis, image.result[axis])
    before, inside = (positions < 0).sum(axis=1).tolist(), (positions < image.source[axis]).sum(axis=1).tolist()
    runs, first = [], 0
    for taps, same in groupby(map(range, before, inside)):
        calls, rest = divmod(count := len(list(same)), most)
        runs += [Run(first, most, calls, taps)] * bool(calls) + [Run(first + count - rest, rest, 1, taps)] * bool(rest)
        first += count
    return runs


@dataclass(frozen=True, eq=False)
class RowKernel(Tuned[OpType]):
    """A core supplies a routine for each range of window rows. It may work through a call's channels in any order."""

    image: Image
    band: int
    """The most output rows of one call. More save overhead, and fewer let the output overlap more of the input."""

    @abstractmethod
    def routine(self, taps: range) -> Routine:
        """Takes ROWS: `x` is the start of the first row that it reads, and `table` the first of `tables` or null."""

    def last_argument(self, run: Run) -> int:
        """A kernel whose bands have one row may pass something else than their height."""
        return run.rows

    @cached_property
    def runs(self) -> list[Run]:
        return runs_along(self.image, 0, self.band)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [self.routine(run.taps) for run in self.runs]

    @property
    def work(self) -> Work:
        return Work.total(
            routine.work(run.rows * run.calls, run.calls) + Work(operations=4) * run.calls
            for run, routine in zip(self.runs, self.routines, strict=True)
        )

    def overlap_offset(self, index: int) -> int | None:
        image = self.image
        starts = np.array([run.first + call * run.rows for run in self.runs for call in range(run.calls)])
        ends = np.append(starts[1:], image.result[0])
        needed = (starts * image.window.stride[0] - image.window.padding[0]).clip(0) * image.row_bytes
        return int((ends * image.out_row_bytes - needed).max()) if may_alias(self.op, index) else None

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        image, window, lines = self.image, self.image.window, []
        table = unit.constant("weights", self.tables[0]) if self.tables else "0"
        for run, routine in zip(self.runs, self.routines, strict=True):
            row = run.first * window.stride[0] - window.padding[0] + run.taps.start * window.dilation[0]
            x = byte_pointer(call.inputs[0], row * image.row_bytes)
            y = byte_pointer(call.output, run.first * image.out_row_bytes, is_output=True)
            if run.calls > 1:
                lines.append(f"for (int32_t band = 0; band < {run.calls}; band++)")
                x += f" + band * {run.rows * window.stride[0] * image.row_bytes}"
                y += f" + band * {run.rows * image.out_row_bytes}"
            lines.append(
                f"{'    ' * (run.calls > 1)}{routine.add_to(unit)}({x}, {y}, {table}, {self.last_argument(run)});"
            )
        return "\n".join(lines)
