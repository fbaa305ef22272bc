"""Staging: copying constants from flash to scratch, so that a kernel which reads them many times waits only once.

They may be unpacked on the way, and then take less flash.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.bit_packing import Packing, Part, parts_of
from qonnx_tools.codegen.drivers.unpacking import Unpacker, may_unroll, title_of
from qonnx_tools.codegen.emit.unit import TranslationUnit, c_type, render
from qonnx_tools.codegen.kernel import Call, Cost, Kernel, Method, OpType
from qonnx_tools.fixedpoint import Array, round_up
from qonnx_tools.targets import Core, Reads, Traffic, Work

if TYPE_CHECKING:
    from qonnx_tools.codegen.drivers.base import Tuned

_MOST_STAGED_BYTES = 12 * 1024
_GROUP_WORDS = 6
"""That are loaded in a row, which a Cortex-M4 overlaps. More would not find registers on a Cortex-M0."""
_GROUPS = 4
"""In an iteration."""
LEAST_STAGED_BYTES = 4 * _GROUP_WORDS * _GROUPS
_CALL_BYTES = 16
_LEAST_SAVED_BYTES = 32

# Volatile keeps the order of the accesses, and keeps a compiler from calling a `memcpy` that may go byte by byte.
_COPY = """
    void NAME(const void *flash, void *scratch, int32_t words) {
    % set step = size * groups
        const volatile qonnx_bits32 *from = (const qonnx_bits32 *)flash;
        volatile qonnx_bits32 *to = (qonnx_bits32 *)scratch;
        /* The last round overlaps the one before it. */
        for (words -= {{step}};; words -= {{step}}, from += {{step}}, to += {{step}}) {
            qonnx_bits32 word[{{size}}];
    % for first in range(0, step, size)
            {% for n in range(size) %}word[{{n}}] = from[{{first + n}}];{{" " if not loop.last}}{% endfor %}
            {% for n in range(size) %}to[{{first + n}}] = word[{{n}}];{{" " if not loop.last}}{% endfor %}
    % endfor
            if (words >= {{step}}) continue;
            if (!words) return;
            from -= {{step}} - words, to -= {{step}} - words, words = {{step}};
        }
    }
"""


@cache
def stage_routine() -> Routine:
    """Takes the constants, the scratch and a count of words, which make at least `LEAST_STAGED_BYTES`."""
    return Routine(
        hint="stage",
        text=render(_COPY, size=_GROUP_WORDS, groups=_GROUPS),
        size=150,
        per_call=Work(operations=50, jumps=4),
        per_count=Work(word_copies=0.75),
        stack=24,
    )


def fits_cache(nbytes: int, core: Core) -> bool:
    return nbytes <= core.memory.table_bytes


def is_worth_staging(nbytes: int, core: Core) -> bool:
    """Whether they overflow the cache, and are few enough to be copied all at once."""
    return not fits_cache(nbytes, core) and LEAST_STAGED_BYTES <= nbytes <= _MOST_STAGED_BYTES


@dataclass(frozen=True, eq=False)
class Staged(Kernel[OpType]):
    """Any kernel, after a copy of all its tables to the end of its scratch."""

    kernel: "Tuned[OpType]"

    @property
    def method(self) -> Method:
        return replace(self.kernel.method, is_staged=True)

    @property
    def routines(self) -> Sequence[Routine]:
        return self.kernel.routines

    @cached_property
    def cost(self) -> Cost:
        nbytes = self.kernel.table_bytes
        routine = stage_routine()
        traffic = Traffic(code=(Reads(routine.size),), constants=(Reads(nbytes),))
        copy = Cost.of(self.core, routine.work(nbytes // 4), traffic, flash=routine.size + _CALL_BYTES)
        return self._cost_after(replace(copy, scratch=round_up(nbytes, 4), stack=routine.stack))

    def _cost_after(self, staging: Cost) -> Cost:
        rest = self.kernel.cost_from_ram
        return Cost(
            cycles=staging.cycles + rest.cycles,
            flash=staging.flash + rest.flash,
            scratch=self._start + staging.scratch,
            stack=max(staging.stack, rest.stack),
            worst=rest.worst and staging.cycles + rest.worst,
            stalls=staging.stalls + rest.stalls,
            unpacking=staging.unpacking,
        )

    def overlap_offset(self, index: int) -> int | None:
        return self.kernel.overlap_offset(index)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        end = self._start
        copies = []

        def stage(hint: str, values: Array, alignment: int | None) -> str:
            nonlocal end
            name = unit.constant(hint, values, alignment)
            words, odd_bytes = divmod(values.nbytes, 4)
            if odd_bytes or values.nbytes < LEAST_STAGED_BYTES:
                return name
            copy = _in_scratch(call, end)
            copies.append(f"{stage_routine().add_to(unit)}({name}, {copy}, {words});")
            end += values.nbytes
            return _as_table(copy, values)

        statement = self.kernel.emit(_StagingUnit(unit, stage), call)
        assert end <= self.cost.scratch, f"{self.method} has more tables than its `table_bytes`"
        return "\n".join([*copies, statement])

    @property
    def _start(self) -> int:
        """Of the tables, in scratch."""
        return round_up(self.kernel.scratch, 4)


@dataclass(frozen=True, eq=False)
class Unpacked(Staged[OpType]):
    """Any kernel, after one call that unpacks its tables to the end of its scratch."""

    tables: Sequence[Array]
    """Those that are packed, in order."""
    unpacker: Unpacker

    @classmethod
    def of(cls, kernel: "Tuned[OpType]") -> Iterator[Self]:
        if kernel.table_bytes > _MOST_STAGED_BYTES:
            return
        tables = []
        parts: list[Part] = []
        for number, table in enumerate(kernel.tables):
            if _can_be_words(table, kernel):
                own = parts_of(_as_words(table), () if number else kernel.panel_shapes)
                if Packing(own).nbytes < table.nbytes:
                    tables.append(table)
                    parts += own
        packing = Packing(tuple(parts))
        if tables and packing.nbytes + _LEAST_SAVED_BYTES <= sum(table.nbytes for table in tables):
            for is_unrolled in may_unroll(packing):
                yield cls(kernel.op, kernel.core, kernel, tables, Unpacker(packing, is_unrolled))

    @property
    def method(self) -> Method:
        return replace(super().method, packing=title_of([self.unpacker]))

    @property
    def common_routines(self) -> Sequence[Routine]:
        return [self.unpacker.routine]

    @cached_property
    def cost(self) -> Cost:
        unpacker = self.unpacker
        routine = unpacker.routine
        packed_bytes = unpacker.packing.nbytes
        code = (Reads(nbytes, distance or math.inf) for distance, nbytes in unpacker.work.fetches.items())
        traffic = Traffic(code=tuple(code), constants=(Reads(packed_bytes),))
        added = routine.size + _CALL_BYTES + packed_bytes - sum(table.nbytes for table in self.tables)
        scratch = sum(round_up(table.nbytes, 4) for table in self.tables)
        unpacking = Cost.of(self.core, unpacker.work, traffic, flash=added, scratch=scratch, stack=routine.stack)
        return self._cost_after(replace(unpacking, unpacking=unpacking.cycles - unpacking.stalls))

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        def place(hint: str, values: Array, alignment: int | None) -> str:
            start = self._start
            for table in self.tables:
                if table.dtype == values.dtype and np.array_equal(table, values):
                    return _as_table(_in_scratch(call, start), values)
                start += round_up(table.nbytes, 4)
            return unit.constant(hint, values, alignment)

        packing = self.unpacker.packing
        name = unit.constant("packed", packing.words)
        unpack = self.unpacker.call(unit, f"{name} + {len(packing.layout)}", name, _in_scratch(call, self._start))
        return f"{unpack};\n{self.kernel.emit(_StagingUnit(unit, place), call)}"


def _can_be_words(table: Array, kernel: "Tuned[Any]") -> bool:
    """The unpacker stores words. Reading them as anything else takes a known byte order, and in C allows only bytes."""
    if table.dtype.kind == "f" or not table.size:
        return False
    return table.itemsize == 4 or bool(kernel.method.isa) or (table.itemsize == 1 and bool(kernel.core.isas))


def _as_words(table: Array) -> Array:
    return np.frombuffer(table.tobytes() + bytes(-table.nbytes % 4), np.uint32)


def _in_scratch(call: Call, offset: int) -> str:
    return f"((uint8_t *){call.scratch} + {offset})"


def _as_table(pointer: str, values: Array) -> str:
    return f"(const {c_type(values.dtype)} *)(const void *){pointer}"


class _StagingUnit(TranslationUnit):
    """Adds functions to another unit, but asks `place` where each constant is."""

    def __init__(self, unit: TranslationUnit, place: Callable[[str, Array, int | None], str]) -> None:
        super().__init__(unit.prefix)
        self._unit = unit
        self._place = place

    def function(self, hint: str, text: str, inline: bool = False, condition: str = "") -> str:
        return self._unit.function(hint, text, inline, condition)

    def constant(self, hint: str, values: Array, alignment: int | None = None) -> str:
        return self._place(hint, values, alignment)
