"""What all drivers share. The operations that they state for their own C are rough counts of what gcc makes of it."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Cost, Kernel, Method, OpType, c_hint
from qonnx_tools.fixedpoint import Array
from qonnx_tools.targets import Traffic, Work, WorkingSet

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
    x = byte_pointer(call.inputs[0])
    y = byte_pointer(call.output, is_output=True)
    table = byte_pointer(unit.constant("weights", weights))
    return f"{driver}({', '.join(map(str, (x, y, table, call.scratch, *others)))});"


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
    def worst_work(self) -> Work | None:
        """On the slowest data, if that matters."""
        return None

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

    @cached_property
    def cost(self) -> Cost:
        worst = self.worst_work
        return Cost(
            cycles=self._cycles(self.work),
            flash=self._code_bytes + self.table_bytes + _CALL_BYTES,
            scratch=self.scratch,
            stack=max((routine.stack for routine in self.routines), default=0) + self.driver_stack,
            worst=self._cycles(worst) if worst else None,
        )

    @cached_property
    def _code_bytes(self) -> int:
        return sum(routine.size for routine in set(self.routines)) + self.driver_bytes

    def _cycles(self, work: Work) -> int:
        return round(self.core.cycles(work, self._traffic(work)))

    def _traffic(self, work: Work) -> Traffic:
        """Code outside the loops of a routine is in the driver's loop, which goes through all the routines."""
        fetched: defaultdict[int, float] = defaultdict(float)
        for listing, runs in work.assembly:
            for loop_size, count in listing.fetched_bytes.items():
                fetched[loop_size or self._code_bytes] += runs * count
        tables = WorkingSet(self.table_bytes, self.table_bytes * self.table_passes)
        return Traffic(code=tuple(WorkingSet(*each) for each in fetched.items()), constants=(tables,))
