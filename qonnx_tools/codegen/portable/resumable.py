"""Selections that stop and resume, for inference in steps. Each element of their output depends on all of the input,
so they cannot be cut into smaller ops.

A call runs one phase and returns the next, or 0 once the output is complete. The variables wait in scratch.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Cost, Kernel, Method, Phases, c_hint
from qonnx_tools.codegen.portable.counts import CALL
from qonnx_tools.codegen.portable.selection import (
    CROWDED_PAIR,
    ExpressionKernel,
    OpType,
    PortableFilter,
    PortableSuppress,
    PortableTopK,
)
from qonnx_tools.codegen.portable.writer import Span, Writer
from qonnx_tools.fixedpoint import divide_up
from qonnx_tools.program import Op
from qonnx_tools.program.ops.selection import Filter, Range, Suppress, TopK
from qonnx_tools.targets import Core, Traffic, Work, passes_over

_DONE = 0
_SCAN, _SORT, _TAKE, _WRITE = range(1, 5)
_FEWEST_POSITIONS = 8
"""In one call."""
_SAVED_WORDS = 10
_RESUMING = CALL + Work(loads=_SAVED_WORDS, stores=_SAVED_WORDS, operations=16, jumps=3)


class _Phase(NamedTuple):
    comment: str
    write: Callable[[Writer], None]
    """Its statements, which set `phase`."""
    most_calls: int = 1


@dataclass(frozen=True, eq=False)
class _Resumable(ExpressionKernel[OpType]):
    shares: int
    """The calls among which each of its long loops is shared out."""

    variables: ClassVar[tuple[str, ...]]

    @property
    @abstractmethod
    def plain(self) -> ExpressionKernel[OpType]:
        """The kernel that does it all in one call."""

    @abstractmethod
    def plan(self) -> list[_Phase]:
        """In the order of their numbers."""

    @abstractmethod
    def declare(self, c: Writer) -> None:
        """What all phases see, besides the variables."""

    @property
    def method(self) -> Method:
        method = self.plain.method
        return replace(method, variant=", ".join(filter(None, (method.variant, "resumable"))))

    @property
    def scratch(self) -> int:
        return 4 * _SAVED_WORDS + self.plain.scratch

    @cached_property
    def phases(self) -> Phases:
        return Phases(sum(phase.most_calls for phase in self.plan()), max(self._cycles_of_phases))

    @cached_property
    def cost(self) -> Cost:
        worst = sum(phase.most_calls * each for phase, each in zip(self.plan(), self._cycles_of_phases, strict=True))
        cycles = self.plain.cost.cycles + self.shares * round(self.core.timing.cycles(_RESUMING))
        return replace(self.plain.cost, cycles=cycles, worst=max(worst, cycles), flash=self._code, scratch=self.scratch)

    def write(self, c: Writer, is_worst: bool) -> None:
        self._write_phases(c)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        parameters, arguments = self.operands(call)
        body = "\n".join(self._written(unit, is_worst=True).lines)
        text = f"int32_t NAME({parameters}, int32_t phase) {{\n{body}\n}}"
        return f"{call.phase} = {unit.function(c_hint(self.method.algorithm), text)}({arguments}, {call.phase});"

    def span(self, c: Writer, positions: Range) -> Span:
        """The next share of the positions, from the variable `first` on."""
        count = self.positions_in_a_call(positions)
        size = c(positions.size)
        c.line(f"const int32_t end = first + {count} < {size} ? first + {count} : {size};", Work(selects=1))
        return Span("first", "end", count)

    def scan_share(self, c: Writer, plain: PortableFilter | PortableTopK) -> None:
        """Scans the next share of the positions. After the last, sorting comes next."""
        positions = plain.op.positions
        span = self.span(c, positions)
        plain.write_scan(c, span.trips, span)
        c.line(f"first = end;\nif (end == {c(positions.size)}) phase = {_SORT};")

    def positions_in_a_call(self, positions: Range) -> int:
        return max(divide_up(positions.size.high, self.shares), _FEWEST_POSITIONS)

    def scans(self, positions: Range) -> int:
        return max(divide_up(positions.size.high, self.positions_in_a_call(positions)), 1)

    @cached_property
    def _code(self) -> int:
        return self.code_bytes(self._written(TranslationUnit("net"), is_worst=True))

    @cached_property
    def _cycles_of_phases(self) -> list[int]:
        """Of one call of each, for the slowest input."""
        traffic = Traffic(code=passes_over(self._code, 1))
        works = self._write_phases(Writer(TranslationUnit("net"), self.core, self.op, typical=None))
        return [Cost.of(self.core, work + _RESUMING, traffic, flash=0).cycles for work in works]

    def _write_phases(self, c: Writer) -> list[Work]:
        c.line(f"int32_t *const saved = (int32_t *)scratch;\nscratch = saved + {_SAVED_WORDS};")
        for number, name in enumerate(self.variables):
            c.line(f"int32_t {name} = phase ? saved[{number}] : 0;", Work(loads=1, operations=1))
        self.declare(c)
        works = []
        for number, phase in enumerate(self.plan()):
            c.work = Work()
            with c.block(f"{'else ' if number else ''}if (phase == {number})"):
                c.line(f"/* {phase.comment} */")
                phase.write(c)
            works.append(c.work)
        for number, name in enumerate(self.variables):
            c.line(f"saved[{number}] = {name};", Work(stores=1))
        c.line("return phase;")
        return works


class _ResumableFilter(_Resumable[Filter]):
    variables = "first", "found", "size", "bar"

    @cached_property
    def plain(self) -> PortableFilter:
        return PortableFilter(self.op, self.core)

    def declare(self, c: Writer) -> None:
        if self.plain.heap:
            self.plain.heap.declare(c)

    def plan(self) -> list[_Phase]:
        return [
            _Phase("Start.", self._start),
            _Phase("Test some positions.", self._scan, self.scans(self.op.positions)),
            _Phase("Write the list.", self._finish),
        ]

    def _start(self, c: Writer) -> None:
        self.clear(c)
        if self.plain.heap:
            c.line(f"bar = {self.plain.heap.base};")
        c.line(f"phase = {_SCAN};")

    def _scan(self, c: Writer) -> None:
        self.scan_share(c, self.plain)

    def _finish(self, c: Writer) -> None:
        self.plain.write_list(c, 2 * self.op.capacity)  # Reranking takes about as long as sorting.
        c.line(f"phase = {_DONE};")


class _ResumableTopK(_Resumable[TopK]):
    variables = "row", "first", "size", "bar"

    @cached_property
    def plain(self) -> PortableTopK:
        return PortableTopK(self.op, self.core)

    def declare(self, c: Writer) -> None:
        self.plain.heap.declare(c)
        c.bind(self.op.rows.counter, "row")

    def plan(self) -> list[_Phase]:
        rows = self.op.rows.size.high
        return [
            _Phase("Start.", self._start),
            _Phase("Offer some positions of a row.", self._scan, rows * self.scans(self.op.positions)),
            _Phase("Write the best of that row.", self._finish_row, rows),
        ]

    def _start(self, c: Writer) -> None:
        c.line(f"first = size = 0;\nbar = {self.plain.heap.base};")
        c.line(f"phase = row < {c(self.op.rows.size)} ? {_SCAN} : {_DONE};")

    def _scan(self, c: Writer) -> None:
        self.scan_share(c, self.plain)

    def _finish_row(self, c: Writer) -> None:
        c.line(f"y += row++ * {self.plain.heap.capacity};")
        self.plain.write_row(c, self.plain.heap.capacity)
        self._start(c)


class _ResumableSuppress(_Resumable[Suppress]):
    variables = "row", "first", "size", "bar", "next", "count", "is_truncated", "ceiling_low", "ceiling_high"

    @cached_property
    def plain(self) -> PortableSuppress:
        return PortableSuppress(self.op, self.core)

    def declare(self, c: Writer) -> None:
        self.plain.declare(c)

    def plan(self) -> list[_Phase]:
        op = self.op
        capacity = self.plain.heap.capacity
        groups = op.groups.size.high
        rounds = groups * op.positions.size.high // capacity + 1
        return [
            _Phase("Start.", self._start),
            _Phase("Offer some positions of a group.", self._scan, rounds * groups * self.scans(op.positions)),
            _Phase("Sort the best that have not had their turn.", self._sort, rounds),
            _Phase("Keep or suppress some of those.", self._take, rounds * divide_up(capacity, self._candidates)),
            _Phase("Write the list.", self._finish),
        ]

    @property
    def _candidates(self) -> int:
        """In one call."""
        return divide_up(self.plain.heap.capacity, self.shares)

    def _start(self, c: Writer) -> None:
        self.plain.clear_counts(c)
        c.line("ceiling_low = ceiling_high = -1; /* Better entries have had their turn. */")
        self._start_round(c)

    def _start_round(self, c: Writer) -> None:
        c.line(f"row = size = next = 0;\nbar = {c(self.op.floor)};")
        c.line(f"phase = 0 < {c(self.op.groups.size)} ? {_SCAN} : {_WRITE};")

    def _scan(self, c: Writer) -> None:
        op = self.op
        high = "(uint64_t)(uint32_t)ceiling_high << 32 | " if self.plain.heap.is_long else ""
        c.line(f"const {self.plain.heap.entry_type} ceiling = {high}(uint32_t)ceiling_low;")
        c.bind(op.groups.counter, "row")
        span = self.span(c, op.positions)
        self.plain.write_scan(c, "row", span.trips, span)
        c.line(f"first = end < {c(op.positions.size)} ? end : 0;")
        c.line(f"if (!first && ++row == {c(op.groups.size)}) phase = {_SORT};")

    def _sort(self, c: Writer) -> None:
        best = self.plain.heap
        best.sort(c, best.capacity)
        c.line(f"const uint64_t ceiling = size == {best.capacity} ? heap[size - 1] - 1 : 0;")
        c.line("ceiling_low = (int32_t)(uint32_t)ceiling;\nceiling_high = (int32_t)(uint32_t)(ceiling >> 32);")
        c.line(f"phase = {_TAKE};")

    def _take(self, c: Writer) -> None:
        c.hoist([*self.op.corners, self.op.most_overlap, self.op.most_in_group])
        c.line(f"const int32_t end = next + {self._candidates} < size ? next + {self._candidates} : size;")
        with c.block("for (; next < end; next++)", runs=self._candidates):
            self.plain.write_candidate(c, self.op.capacity, CROWDED_PAIR)
        c.line(f"if (is_truncated || (next == size && !ceiling_low && !ceiling_high)) phase = {_WRITE};")
        with c.block("else if (next == size)"):
            self._start_round(c)

    def _finish(self, c: Writer) -> None:
        self.plain.write_list(c, self.op.capacity)
        c.line(f"phase = {_DONE};")


_KERNELS: dict[type[Op], type[_Resumable[Any]]] = {
    Filter: _ResumableFilter,
    TopK: _ResumableTopK,
    Suppress: _ResumableSuppress,
}


def resumable_kernels(op: Op, core: Core) -> Iterator[Kernel[Any]]:
    """With ever shorter calls."""
    if isinstance(op, Filter | TopK | Suppress):
        longest_loop = op.positions.size.high // _FEWEST_POSITIONS
        if isinstance(op, Suppress):
            longest_loop = max(longest_loop, PortableSuppress(op, core).heap.capacity)
        for doublings in range(longest_loop.bit_length() + 1):
            yield _KERNELS[type(op)](op, core, 1 << doublings)
