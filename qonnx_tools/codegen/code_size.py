"""The flash of a whole build, with what no kernel's estimate has: library routines, and the arguments of calls.

The figures are in bytes. They are fitted to what gcc 12.2 at -O2 links for some 130 small models on each family of
cores. The search does not use them, so they can be refitted without changing any build.
"""

import math
import re
from dataclasses import dataclass
from typing import Self

from qonnx_tools.codegen.build import Build
from qonnx_tools.codegen.emit.body import Body
from qonnx_tools.codegen.emit.unit import ASSEMBLY, TranslationUnit
from qonnx_tools.codegen.selection.footprint import CALL_BYTES, pieces_of
from qonnx_tools.fixedpoint import Array
from qonnx_tools.targets import Core

_ARGUMENT = 4
_SOFT_FLOAT = 3800
_SOFT_FLOAT_IN_THUMB2 = 1600  # libgcc has these routines in assembly.
_LONG_DIVISION = 900
_LONG_PRODUCT = 90

# The terms of the upper bound, which hold only as a sum.
_MOST_C_FACTOR = 1.3
_MOST_LOOP = 22
_MOST_PORTABLE_FACTOR = 1.6  # In place of both, as such a kernel has loops for each kind of processor.
_MOST_ARGUMENT = 8
_MOST_HELPER_CALL = 32  # With 8 registers, where a helper's 64-bit product is several of 32 bits.
_MOST_TABLE_PADDING = 8
_MOST_ENTRIES = 128  # The frames of `net_run` and `net_reset`, and the padding of sections.
_MOST_MEMCPY_AND_MEMSET = 480  # gcc may turn any loop that copies or fills into a call.
_MOST_SOFT_FLOAT = 4400
_MOST_LONG_DIVISION = 1250
_MOST_DIVISION = 750

_FEW_REGISTERS = 8
"""Such a core also has no instruction that divides, and none for a 64-bit product."""
_THUMB2_REGISTERS = 16
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_DIVISION = re.compile(r" [/%]=? ")
_HOOK = re.compile(r"NET_(BEGIN|END)\(.*")


class _Functions(TranslationUnit):
    """Keeps the texts of the functions in C, and spells out no table."""

    def __init__(self) -> None:
        super().__init__("net")
        self.in_c: set[str] = set()

    def function(self, hint: str, text: str, inline: bool = False, condition: str = "") -> str:
        if not text.startswith(ASSEMBLY):
            self.in_c.add(_COMMENT.sub("", text))
        return super().function(hint, text, inline, condition)

    def constant(self, hint: str, values: Array, alignment: int | None = None) -> str:
        return hint


@dataclass(frozen=True, kw_only=True)
class CodeSize:
    core: Core
    certain: int
    """The bytes of tables and of assembly, which no compiler changes."""
    compiled: int
    """What the kernels estimate for their functions in C."""
    tables: int
    arguments: int
    """Of the calls in `net_run`. Each call counts as one more."""
    loops: int
    helper_calls: int
    has_floats: bool
    has_division: bool
    has_long_division: bool
    has_long_integers: bool

    @classmethod
    def of(cls, build: Build) -> Self:
        pieces = {key: size for kernel in build.kernels.values() for key, size in pieces_of(kernel).items()}
        compiled = sum(size for key, size in pieces.items() if isinstance(key, str) and not key.startswith(ASSEMBLY))
        unit = _Functions()
        calls = _COMMENT.sub("", "\n".join(Body(build, unit).lines(build.program.steps)))
        code = "\n".join(unit.in_c)
        return cls(
            core=build.core,
            certain=build.flash - compiled - CALL_BYTES * len(build.kernels),
            compiled=compiled,
            tables=sum(not isinstance(key, str) for key in pieces),
            arguments=len(re.findall(r"[,;]", _HOOK.sub("", calls))),
            loops=len(re.findall(r"\b(?:for|while) \(", code)),
            helper_calls=len(re.findall(r"\b(?:net|qonnx)_\w+\(", code)),
            has_floats=any(op.computes_in_float for op in build.kernels),
            has_division=bool(_DIVISION.search(code)),
            has_long_division=any(map(_divides_long_integer, unit.in_c)),
            has_long_integers="int64_t" in code,
        )

    @property
    def estimate(self) -> int:
        timing = self.core.timing
        size = self.certain + self.compiled + _ARGUMENT * self.arguments
        if self.has_floats and not timing.has_fpu:
            size += _SOFT_FLOAT_IN_THUMB2 if timing.registers == _THUMB2_REGISTERS else _SOFT_FLOAT
        if self.has_long_division:
            size += _LONG_DIVISION
        if self.has_long_integers and timing.registers == _FEW_REGISTERS:
            size += _LONG_PRODUCT
        return size

    @property
    def bound(self) -> int:
        """Portable C may be built for any processor, so it is charged for the poorest."""
        is_portable = not self.core.isas
        size = self.certain + _MOST_TABLE_PADDING * self.tables + _MOST_ENTRIES + _MOST_MEMCPY_AND_MEMSET
        size += _MOST_ARGUMENT * self.arguments
        if is_portable:
            size += math.ceil(_MOST_PORTABLE_FACTOR * self.compiled)
        else:
            size += math.ceil(_MOST_C_FACTOR * self.compiled) + _MOST_LOOP * self.loops
        if self.has_floats and (is_portable or not self.core.timing.has_fpu):
            size += _MOST_SOFT_FLOAT
        if self.has_long_division:
            size += _MOST_LONG_DIVISION
        if is_portable or self.core.timing.registers == _FEW_REGISTERS:
            size += _MOST_HELPER_CALL * self.helper_calls
            size += _MOST_DIVISION if self.has_division else 0
            size += _LONG_PRODUCT if self.has_long_integers else 0
        return size


def _divides_long_integer(function: str) -> bool:
    """Whether a line that divides names a 64-bit type, or a variable of one."""
    long_words = {"int64_t", "uint64_t", *re.findall(r"int64_t (\w+)", function)}
    divisions = filter(_DIVISION.search, function.splitlines())
    return any(long_words.intersection(re.findall(r"\w+", line)) for line in divisions)
