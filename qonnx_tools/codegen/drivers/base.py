"""What all drivers share. The operations that they state for their own C are rough counts of what gcc makes of it."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

from qonnx_tools.codegen.asm.routine import PARTIAL_LINES, Routine
from qonnx_tools.codegen.drivers.bit_packing import Shape
from qonnx_tools.codegen.drivers.staging import Staged, Unpacked, is_worth_staging
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Cost, Kernel, Method, OpType, c_hint
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Reads, Traffic, Work, passes_over

_CALL_BYTES = 24


def offset_pointer(pointer: str, offset: int) -> str:
    return f"{pointer} + {offset}" if offset else pointer


def byte_pointer(pointer: str, offset: int = 0, is_output: bool = False) -> str:
    """C for the address so many bytes after one of a `Call`'s operands, or after a table."""
    untyped = re.sub(r"^(\((const )?\w+ \*\))+", "", pointer)
    cast = "(uint8_t *)" if is_output else "(const uint8_t *)"
    return offset_pointer(cast + untyped, offset)


def driver_call(unit: TranslationUnit, call: Call, driver: str, weights: Array, *others: int | str) -> str:
    """For a C function that takes bytes: the input, the output, the weights and the scratch."""
    return driver_call_on(unit.constant("weights", weights), call, driver, *others)


def driver_call_on(table: str, call: Call, driver: str, *others: int | str) -> str:
    """Likewise, with a pointer to the weights."""
    x = byte_pointer(call.inputs[0])
    y = byte_pointer(call.output, is_output=True)
    return f"{driver}({', '.join(map(str, (x, y, byte_pointer(table), call.scratch, *others)))});"


class Tuned(Kernel[OpType]):
    """A kernel made of routines and tables. Its cost follows from those, and from the work that it states."""

    algorithm: ClassVar[str]

    @property
    @abstractmethod
    def routines(self) -> Sequence[Routine]: ...

    @property
    @abstractmethod
    def work(self) -> Work:
        """Of one call, on typical data."""

    @property
    def variant(self) -> str:
        """What tells it apart from other kernels of its algorithm and instruction set."""
        return ""

    @property
    def driver_bytes(self) -> int:
        """The estimated code of the C function that calls the routines, if there is one."""
        return 0

    @property
    def driver_stack(self) -> int:
        """Likewise its stack."""
        return 0

    @property
    def tables(self) -> Sequence[Array]:
        return ()

    @property
    def table_bytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    @property
    def table_passes(self) -> float:
        """How many times a call reads all of its tables."""
        return 1

    @property
    def scratch(self) -> int:
        return 0

    @property
    def hint(self) -> str:
        """For the name of its main function."""
        return c_hint(self.algorithm)

    @property
    def method(self) -> Method:
        isa = next((routine.isa for routine in self.routines if routine.isa), None)
        return Method(self.algorithm, isa, self.variant)

    @property
    def table_reads(self) -> Sequence[Reads]:
        return passes_over(self.table_bytes, self.table_passes)

    @cached_property
    def slowest(self) -> Self | None:
        """If its time depends on the data: the same kernel, with its work stated for the slowest."""
        return None

    @cached_property
    def cost(self) -> Cost:
        worst = self.slowest._cost_with(self.slowest.table_reads).cycles if self.slowest else None
        return replace(self._cost_with(self.table_reads), worst=worst, unpacking=round(self.unpacking_cycles))

    @cached_property
    def cost_from_ram(self) -> Cost:
        """If its tables were in RAM."""
        worst = self.slowest._cost_with(()).cycles if self.slowest else None
        return replace(self._cost_with(()), worst=worst)

    def staged(self) -> Iterator[Kernel[OpType]]:
        if self.core.memory.wait_states and self.table_passes > 1 and is_worth_staging(self.table_bytes, self.core):
            yield Staged(self.op, self.core, self)

    def packed(self) -> Iterator[Kernel[OpType]]:
        if isinstance(self.op, Conv) and not self.method.stage:
            yield from Unpacked.of(self)

    @property
    def unpacking_cycles(self) -> float:
        """Those of its `work` that unpack its tables."""
        return 0

    @property
    def panel_shapes(self) -> Sequence[Shape]:
        """What its first table is made of, if that is known."""
        return ()

    def cycles_of(self, work: Work) -> float:
        """With the stalls for its code, to choose between routines."""
        reads = tuple(Reads(nbytes, distance or math.inf) for distance, nbytes in work.fetches.items())
        return self.core.timing.cycles(work) + self.core.memory.stall_cycles(Traffic(code=reads))

    @cached_property
    def _code_bytes(self) -> int:
        return sum(routine.size for routine in set(self.routines)) + self.driver_bytes

    def _cost_with(self, table_reads: Sequence[Reads]) -> Cost:
        work, code_reads = self._work_and_code_reads
        return Cost.of(
            self.core,
            work,
            Traffic(code=code_reads, constants=tuple(table_reads)),
            flash=self._code_bytes + self.table_bytes + _CALL_BYTES,
            scratch=self.scratch,
            stack=max((routine.stack for routine in self.routines), default=0) + self.driver_stack,
        )

    @cached_property
    def _work_and_code_reads(self) -> tuple[Work, tuple[Reads, ...]]:
        """What no loop of `work` accounts for is in the driver's outermost one, which goes through all its code."""
        work = self.work
        if not self.core.memory.wait_states:
            return work, ()
        fetches = work.fetches
        size = self.driver_bytes + sum(routine.size + PARTIAL_LINES for routine in set(self.routines))
        outermost = fetches.pop(None, 0)
        first = min(outermost + self.driver_bytes, size)
        driver_share = 1 + self.driver_bytes / size  # Its C runs about as often as the routines that it calls.
        again = Reads(max(outermost * driver_share - first, 0), distance=size)
        return work, (
            Reads(first),
            again,
            *(Reads(nbytes, distance) for distance, nbytes in fetches.items() if distance),
        )
