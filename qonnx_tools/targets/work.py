"""What a kernel executes, stated for no processor in particular. A timing table turns it into cycles."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple

from qonnx_tools.targets.instructions import Instruction


class BasicBlock(NamedTuple):
    code: tuple[Instruction, ...]
    runs: float
    size: int
    """In bytes."""
    loop_size: int | None
    """Of the innermost loop round it, if its function has one."""


@dataclass(frozen=True, eq=False)
class Listing:
    """Assembly, weighted by how often each block runs."""

    blocks: tuple[BasicBlock, ...]
    cycles: dict[object, float] = field(default_factory=dict, repr=False)
    """By each timing table that has priced it."""

    @cached_property
    def fetched_bytes(self) -> dict[int | None, float]:
        """The bytes of code that it executes, by `BasicBlock.loop_size`."""
        fetched: defaultdict[int | None, float] = defaultdict(float)
        for block in self.blocks:
            fetched[block.loop_size] += block.runs * block.size
        return fetched


@dataclass(frozen=True, kw_only=True)
class Counts:
    """A number for each kind of operation: how many a kernel does, or how many cycles one takes on a core."""

    operations: float = 0
    """Additions, shifts, comparisons and branches on 32 bits."""
    jumps: float = 0
    """Branches that are taken. This is what they cost beyond their operation."""
    iterations: float = 0
    """Trips of an innermost loop with a fixed count, which some cores repeat for free."""
    loads: float = 0
    """With the step of the pointer."""
    stores: float = 0
    word_copies: float = 0
    """Aligned words that an unrolled loop or `memcpy` moves, with their share of the loop."""
    spills: float = 0
    """Uses of a value or a constant that stays in a register only on a core with more than eight."""
    multiplies: float = 0
    multiply_adds: float = 0
    divisions: float = 0
    selects: float = 0
    """The lesser or the greater of two values. A clamp takes two."""
    long_operations: float = 0
    """On 64 bits, as are the next two."""
    long_multiplies: float = 0
    long_divisions: float = 0
    float_operations: float = 0
    """Additions, multiplications, comparisons and conversions."""
    float_divisions: float = 0
    unaligned: float = 0
    """The further bus accesses that unaligned loads and stores make."""


KINDS = tuple(each.name for each in fields(Counts))


@dataclass(frozen=True, kw_only=True)
class Work(Counts):
    """Counts for code that a C compiler writes, and the assembly that runs besides. Add and scale it like a number."""

    assembly: tuple[tuple[Listing, float], ...] = ()
    """Each with the number of times that it runs."""

    @staticmethod
    def total(parts: Iterable["Work"]) -> "Work":
        return sum(parts, Work())

    def __add__(self, other: "Work") -> "Work":
        counts = {kind: getattr(self, kind) + getattr(other, kind) for kind in KINDS}
        return Work(assembly=self.assembly + other.assembly, **counts)

    def __mul__(self, times: float) -> "Work":
        counts = {kind: getattr(self, kind) * times for kind in KINDS}
        return Work(assembly=tuple((listing, runs * times) for listing, runs in self.assembly), **counts)

    __rmul__ = __mul__
