"""Writing a function in assembly, and estimating its size and cycles from the instructions written."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from qonnx_tools.codegen.asm.instructions import Instruction, Operand, Reg, op
from qonnx_tools.codegen.emit.unit import NAKED, TranslationUnit

_LONGEST_STRING = 4095
_LONG_STRINGS = """#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverlength-strings"
{}
#pragma GCC diagnostic pop"""


@dataclass(frozen=True)
class Routine:
    """A function, in assembly or in C, and what it costs. Its text calls it NAME."""

    hint: str
    text: str
    size: int
    fixed: float
    """The cycles of a call, apart from its counted loops."""
    each: float = 0
    """The cycles that each unit of its run-time count adds."""
    stack: int = 0

    def cycles(self, count: float = 0, calls: float = 1) -> float:
        """For `calls` calls whose counts add up to `count`."""
        return self.fixed * calls + self.each * count

    def add_to(self, unit: TranslationUnit) -> str:
        return unit.function(self.hint, self.text)


@dataclass
class _Run:
    """Straight code that runs `times` times for each call, or for each unit of the count if `is_counted`."""

    times: float
    is_counted: bool
    heading: list[str] = field(default_factory=list)
    code: list[Instruction] = field(default_factory=list)


class Assembler(ABC):
    """The body of one function. A subclass gives the syntax, the timing and the calling convention of its cores."""

    taken_branch: ClassVar[int] = 2
    """The cycles that a branch costs more when it is taken."""
    preamble: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._runs = [_Run(1, False)]
        self._labels = 0
        self._extra = {False: 0.0, True: 0.0}
        self.frame = 0
        """The bytes of stack that `slot` has given out."""

    @abstractmethod
    def format(self, operand: Operand) -> str: ...

    @abstractmethod
    def size_of(self, line: Instruction) -> int: ...

    @abstractmethod
    def cycles_of(self, code: Sequence[Instruction]) -> float:
        """For straight code, with no branch taken."""

    @abstractmethod
    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        """The entry and the exit of a function that uses these registers and `frame`, and its bytes of stack."""

    def emit(self, name: str, *operands: Operand) -> None:
        self._runs[-1].code.append(op(name, *operands))

    def extend(self, code: Iterable[Instruction]) -> None:
        self._runs[-1].code += code

    def slot(self, words: int = 1) -> int:
        """Reserves stack, and returns its offset from the stack pointer."""
        self.frame += 4 * words
        return self.frame - 4 * words

    def label(self) -> str:
        """A new local label. Refer to it with `b` appended from below, and with `f` from above."""
        self._labels += 1
        return str(self._labels)

    def place(self, label: str) -> None:
        self._runs.append(_Run(self._runs[-1].times, self._runs[-1].is_counted, [f"{label}:"]))

    def align(self) -> None:
        """The next instruction starts on a word boundary."""
        self._runs.append(_Run(self._runs[-1].times, self._runs[-1].is_counted, [".p2align 2"]))

    def charge(self, cycles: float) -> None:
        """Adds cycles that the instructions here do not show, such as those of an unaligned access."""
        self._extra[self._runs[-1].is_counted] += cycles * self._runs[-1].times

    @contextmanager
    def weighted(self, times: float, is_counted: bool = False) -> Iterator[None]:
        """For the estimate alone: the code inside runs `times` as often as the code round it."""
        outer = self._runs[-1]
        self._runs.append(_Run(outer.times * times, outer.is_counted or is_counted))
        yield
        self._runs.append(_Run(outer.times, outer.is_counted))

    @contextmanager
    def loop(self, trips: float, is_counted: bool = False) -> Iterator[str]:
        """Yields the label that the body must branch back to. A counted loop makes `trips` for each unit of count."""
        label = self.label()
        self.charge(-self.taken_branch)
        with self.weighted(trips, is_counted):
            self._runs[-1].heading = [".p2align 2", f"{label}:"]
            self.charge(self.taken_branch)
            yield f"{label}b"

    def finish(self, hint: str, parameters: Sequence[str]) -> Routine:
        """A naked function, so that no compiler option changes its registers or its frame."""
        used = {register for run in self._runs for line in run.code for register in line.registers}
        entry, leave, stack = self.enclose(used)
        runs = [_Run(1, False, list(self.preamble), entry), *self._runs, _Run(1, False, [], leave)]
        cycles = dict(self._extra)
        for run in runs:
            cycles[run.is_counted] += run.times * self.cycles_of(run.code) if run.code else 0
        lines = [text for run in runs for text in (*run.heading, *map(self._text, run.code))]
        body = "\n".join(f'        "{line}\\n"' for line in lines)
        declared = ", ".join(f"{parameter} __attribute__((unused))" for parameter in parameters)
        head = f"{NAKED} void NAME({declared})"
        definition = f"    __asm__(\n{body});"
        if len(body) > _LONGEST_STRING:
            definition = _LONG_STRINGS.format(definition)
        size = sum(self.size_of(line) for run in runs for line in run.code)
        call = len(parameters) + 1 + 2 * self.taken_branch
        return Routine(hint, f"{head} {{\n{definition}\n}}", size, cycles[False] + call, cycles[True], stack)

    def _text(self, line: Instruction) -> str:
        return f"{line.name} {', '.join(map(self.format, line.operands))}".rstrip()
