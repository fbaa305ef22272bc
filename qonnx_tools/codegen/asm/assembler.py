"""Writing a function in assembly, and noting how often each of its instructions runs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from qonnx_tools.codegen.asm.allocation import allocate_registers
from qonnx_tools.codegen.asm.routine import PARTIAL_LINES, Routine
from qonnx_tools.codegen.asm.unwinding import Unwinding
from qonnx_tools.codegen.emit.unit import ASSEMBLY
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Instruction, Operand, Reg, op
from qonnx_tools.targets.work import BasicBlock, Listing

_ALIGN = ".p2align 2"
_DIRECTIVES_IN_A_LINE = 4


class _Times(NamedTuple):
    times: float
    is_counted: bool


@dataclass
class _Block:
    """Straight code that runs `times` times for each call, or for each unit of the count if `is_counted`."""

    times: float = 1
    is_counted: bool = False
    directives: list[str] = field(default_factory=list)
    code: list[Instruction] = field(default_factory=list)
    size: int = 0
    """Of the code, in bytes."""
    entries: _Times | None = None
    """How often the outermost loop round it, of those that are finished, starts to run it."""

    @property
    def first_fetches(self) -> _Times:
        """Those that no finished loop accounts for."""
        return self.entries or _Times(self.times, self.is_counted)


class Assembler(ABC):
    """The body of one function. A subclass gives the syntax and the calling convention of an instruction set."""

    isa: ClassVar[str]
    preserved: ClassVar[frozenset[Reg]] = frozenset()
    """The registers that a debugger must find again in the caller: the callee-saved ones and the return address."""

    def __init__(self) -> None:
        self._blocks = [_Block()]
        self._labels = 0
        self._reserved: set[Reg] = set()
        self._charges: list[tuple[_Block, Work]] = []
        self._refetches: dict[bool, defaultdict[float | None, float]] = {
            False: defaultdict(float),
            True: defaultdict(float),
        }
        """By `is_counted`: what the finished loops add to `Listing.fetches`."""
        self.frame = 0
        """The bytes of stack that `slot` has given out."""

    @abstractmethod
    def format(self, operand: Operand) -> str: ...

    @abstractmethod
    def size_of(self, line: Instruction) -> int: ...

    @abstractmethod
    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        """The entry and the exit of a function that uses these registers and `frame`, and its bytes of stack."""

    def emit(self, name: str, *operands: Operand) -> None:
        self._append(self._blocks[-1], op(name, *operands))

    def extend(self, code: Iterable[Instruction]) -> None:
        for line in code:
            self._append(self._blocks[-1], line)

    def reserve(self, *registers: Reg) -> None:
        """These keep their roles to the end of the function, so nothing else may be given them."""
        for register in registers:
            self._require_free([register])
            self._reserved.add(register)

    def allocated(self, code: Iterable[Instruction], free: Sequence[Reg]) -> list[Instruction]:
        """The straight code, with registers from `free` for its values, and with their loads."""
        self._require_free(free)
        return allocate_registers(code, free)

    def extend_allocated(self, code: Iterable[Instruction], free: Sequence[Reg]) -> None:
        self.extend(self.allocated(code, free))

    def slot(self, words: int = 1) -> int:
        """Reserves stack, and returns its offset from the stack pointer."""
        offset = self.frame
        self.frame += 4 * words
        return offset

    def label(self) -> str:
        """A new local label. Refer to it with `b` appended from below, and with `f` from above."""
        self._labels += 1
        return str(self._labels)

    def place(self, label: str) -> None:
        self._directive(f"{label}:")

    def align(self) -> None:
        """The next instruction starts on a word boundary."""
        self._directive(_ALIGN)

    def charge(self, work: Work) -> None:
        """Adds to the estimate what the instructions here do not show, such as an access being unaligned."""
        self._charges.append((self._blocks[-1], work))

    @contextmanager
    def weighted(self, times: float, is_counted: bool = False) -> Iterator[None]:
        """For the estimate alone: the code inside runs `times` as often as the code round it."""
        outer = self._blocks[-1]
        self._blocks.append(_Block(outer.times * times, outer.is_counted or is_counted))
        yield
        self._blocks.append(_Block(outer.times, outer.is_counted))

    @contextmanager
    def loop(self, trips: float, is_counted: bool = False) -> Iterator[str]:
        """Yields the label that the body must branch back to. A counted loop makes `trips` for each unit of count."""
        label = self.label()
        outer = self._blocks[-1]
        first = len(self._blocks)
        self.charge(Work(jumps=-1))  # The last trip's branch is not taken.
        with self.weighted(trips, is_counted):
            self._blocks[-1].directives = [_ALIGN, f"{label}:"]
            self.charge(Work(jumps=1))
            yield f"{label}b"
            self._note_refetches(self._blocks[first:], _Times(outer.times, outer.is_counted))

    def finish(self, hint: str, parameters: Sequence[str]) -> Routine:
        """The whole function in assembly, so that no compiler changes its registers or its frame."""
        used = {register for block in self._blocks for line in block.code for register in line.registers}
        entry, leave, stack = self.enclose(used)
        blocks = [self._block_of(entry), *self._blocks, self._block_of(leave)]
        calling = Work(operations=len(parameters) + 1, jumps=2)
        return Routine(
            hint=hint,
            text=self._definition(entry, leave, parameters),
            size=sum(block.size for block in blocks),
            per_call=calling + self._work(blocks, is_counted=False),
            per_count=self._work(blocks, is_counted=True),
            stack=stack,
            isa=self.isa,
        )

    def _note_refetches(self, body: Sequence[_Block], entries: _Times) -> None:
        """Each time that a loop is entered, all but the first fetch of a block come from going round it."""
        size = sum(block.size for block in body)
        for block in body:
            before = block.first_fetches
            block.entries = min(before, entries) if before.is_counted == entries.is_counted else entries
            self._refetches[before.is_counted][size] += block.size * before.times
            self._refetches[entries.is_counted][size] -= block.size * block.entries.times

    def _require_free(self, registers: Sequence[Reg]) -> None:
        for register in registers:
            if register in self._reserved or registers.count(register) > 1:
                raise AssertionError(f"{register.name} is handed out twice")

    def _directive(self, text: str) -> None:
        last = self._blocks[-1]
        self._blocks.append(_Block(last.times, last.is_counted, [text]))

    def _append(self, block: _Block, line: Instruction) -> None:
        block.code.append(line)
        block.size += self.size_of(line)

    def _block_of(self, code: Iterable[Instruction]) -> _Block:
        block = _Block()
        for line in code:
            self._append(block, line)
        return block

    def _work(self, blocks: Sequence[_Block], is_counted: bool) -> Work:
        first_fetches = ((block.size, block.first_fetches) for block in blocks)
        outermost = sum(size * fetches.times for size, fetches in first_fetches if fetches.is_counted == is_counted)
        own = [block for block in blocks if block.code and block.is_counted == is_counted]
        listing = Listing(
            blocks=tuple(BasicBlock(tuple(block.code), block.times) for block in own),
            size=0 if is_counted else sum(block.size for block in blocks) + PARTIAL_LINES,
            fetches={**self._refetches[is_counted], None: outermost},
        )
        charged = Work.total(work * block.times for block, work in self._charges if block.is_counted == is_counted)
        return charged + Work(listings=((listing, 1),))

    def _definition(self, entry: list[Instruction], leave: list[Instruction], parameters: Sequence[str]) -> str:
        unwinding = Unwinding(self.preserved)
        body = (text for block in self._blocks for text in (*block.directives, *map(self._text, block.code)))
        lines = [*self._with_unwinding(entry, unwinding), *map(_quoted, body), *self._with_unwinding(leave, unwinding)]
        return "\n        ".join([f"{ASSEMBLY} void NAME({', '.join(parameters)})", *lines])

    def _with_unwinding(self, code: list[Instruction], unwinding: Unwinding) -> Iterator[str]:
        for line in code:
            yield _quoted(self._text(line))
            directives = unwinding.after(line)
            for first in range(0, len(directives), _DIRECTIVES_IN_A_LINE):
                yield f'QONNX_UNWIND("{"; ".join(directives[first : first + _DIRECTIVES_IN_A_LINE])}")'

    def _text(self, line: Instruction) -> str:
        return f"{line.name} {', '.join(map(self.format, line.operands))}".rstrip()


def _quoted(line: str) -> str:
    return f'"{line}\\n"'
