"""What every tuned kernel has: routines and tables, from which its flash and its stack follow."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

from qonnx_tools.codegen.asm.assembler import Routine
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Cost, Kernel, OpType
from qonnx_tools.fixedpoint import Array

_CALL_BYTES = 24


def byte_pointer(pointer: str, *offsets: int | str, is_output: bool = False) -> str:
    """C for the address so many bytes after one of a `Call`'s operands, or after a table."""
    untyped = re.sub(r"^(\((const )?\w+ \*\))+", "", pointer)
    return " + ".join([f"({'' if is_output else 'const '}uint8_t *){untyped}", *map(str, filter(None, offsets))])


def driver_call(unit: TranslationUnit, call: Call, driver: str, weights: Array, *others: int | str) -> str:
    """For a C function that takes bytes: the input, the output, the weights and the scratch."""
    x, y, table = call.inputs[0], call.output, unit.constant("weights", weights)
    pointers = byte_pointer(x), byte_pointer(y, is_output=True), byte_pointer(table), call.scratch
    return f"{driver}({', '.join(map(str, (*pointers, *others)))});"


class Tuned(Kernel[OpType]):
    driver_bytes = 0
    """The estimated code and stack of a C function that calls the routines, if there is one."""
    driver_stack = 0

    @property
    @abstractmethod
    def routines(self) -> Sequence[Routine]: ...

    @property
    @abstractmethod
    def cycles(self) -> float: ...

    @property
    def hint(self) -> str:
        """A name for its main function."""
        return self.method.split(",")[0].replace(" ", "_")

    @property
    def worst_cycles(self) -> float | None:
        return None

    @property
    def tables(self) -> Sequence[Array]:
        return ()

    @property
    def scratch(self) -> int:
        return 0

    @cached_property
    def cost(self) -> Cost:
        code = sum(routine.size for routine in set(self.routines)) + self.driver_bytes + _CALL_BYTES
        stack = max((routine.stack for routine in self.routines), default=0) + self.driver_stack
        flash, worst = code + sum(table.nbytes for table in self.tables), self.worst_cycles
        return Cost(round(self.cycles), flash, self.scratch, stack, None if worst is None else round(worst))
