"""Writing functions for Helium: vector registers, tail predication and low-overhead loops."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np

from qonnx_tools.codegen.asm.thumb import LR, Thumb
from qonnx_tools.codegen.isa.helium.assembler_offsets import INTERLEAVING, legalize_offsets
from qonnx_tools.codegen.isa.helium.assembler_scheduling import list_schedule
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op
from qonnx_tools.targets.timing.cortex_m55 import CORTEX_M55, is_predicated

ISA = "helium"
Q = tuple(Reg(f"q{number}") for number in range(8))
VECTOR_BYTES = 16
HALFWORD_LANES = 8
WORD_LANES = 4

_WIDTH_SUFFIXES = {8: "b", 16: "h", 32: "w"}
_FIRST_CALLEE_SAVED = 8
"""Among the d registers, two of which make a q register."""
_LONGEST_VPT_BLOCK = 4


def lanes_of(lane_bits: int) -> int:
    return 8 * VECTOR_BYTES // lane_bits


def vector_load(dtype: np.dtype[Any], lane_bits: int) -> str:
    """The mnemonic. One that widens needs a base among r0 to r7."""
    bits = 8 * dtype.itemsize
    extends_sign = dtype.kind == "i" and bits < lane_bits
    return f"vldr{_WIDTH_SUFFIXES[bits]}.{'s' if extends_sign else 'u'}{lane_bits}"


def vector_store(bits: int, lane_bits: int) -> str:
    """The mnemonic. One that narrows needs a base among r0 to r7."""
    return f"vstr{_WIDTH_SUFFIXES[bits]}.{lane_bits}"


def splat(vector: Operand, value: int, lane_bits: int) -> list[Instruction]:
    """Sets every lane of 8 or 16 bits, with no other register. An immediate holds only one byte."""
    code = [op(f"vmov.i{lane_bits}", vector, value & 0xFF)]
    if lane_bits == 16 and value & 0xFF00:
        code.append(op("vorr.i16", vector, value & 0xFF00))
    return code


def predicated(line: Instruction) -> Instruction:
    """A load or a store of only the lanes that the last VCTP chose. A load sets the others to zero."""
    return line._replace(name=line.name.replace(".", "t."))


class Helium(Thumb):
    isa = ISA

    def enclose(self, used: set[Reg]) -> tuple[list[Instruction], list[Instruction], int]:
        entry, leave, stack = super().enclose(used)
        highest = max((number for number, register in enumerate(Q) if register in used), default=0)
        saved = [Reg(f"d{number}") for number in range(_FIRST_CALLEE_SAVED, 2 * highest + 2)]
        if not saved:
            return entry, leave, stack
        # They lie between the saved core registers and the frame.
        after_push = 1 if entry and entry[0].name == "push" else 0
        entry.insert(after_push, op("vpush", saved))
        leave.insert(-1, op("vpop", saved))
        return entry, leave, stack + 8 * len(saved)

    def extend_scheduled(
        self, code: Iterable[Instruction], free: Sequence[Reg] = (), moves: Mapping[Reg, int] | None = None
    ) -> None:
        """Adds straight code in a fast order. Its temporaries get the free registers.

        Offsets may be of any size, and count from where each base is at the start.
        The bases in `moves` end that many bytes further on, and the others anywhere.
        """
        allocated = [_with_vector_offsets(line) for line in self.allocated(code, free)]
        scheduled = list_schedule(legalize_offsets(allocated, moves or {}), CORTEX_M55)
        self.extend(_with_vpt_blocks(scheduled))

    def set_tail_predicate(self, lanes: int, lane_bits: int, spare: Reg) -> None:
        """The `predicated` instructions that follow take only the first so many lanes."""
        self.set(spare, lanes)
        self.emit(f"vctp.{lane_bits}", spare)

    @contextmanager
    def low_overhead_repeat(self, trips: int) -> Iterator[None]:
        """Like `repeat`, for an innermost loop. It counts in lr, and its branch is free."""
        if trips == 1:
            yield
            return
        self.set(LR, trips)
        with self.low_overhead_loop(LR, trips):
            yield

    @contextmanager
    def low_overhead_loop(self, count: Reg, trips: float, is_counted: bool = False) -> Iterator[None]:
        """Likewise, for a positive count in a register. `trips` and `is_counted` are for the estimate, as in `loop`."""
        self.emit("dls", LR, count)
        with self._loop_ending_in("le", trips, is_counted):
            yield

    @contextmanager
    def tail_predicated_loop(
        self, count: Reg, elements: float, lane_bits: int, is_counted: bool = False
    ) -> Iterator[None]:
        """An innermost loop over `count` elements, whose last iteration leaves out the lanes beyond them."""
        trips = elements / lanes_of(lane_bits)
        if not is_counted:
            trips += 0.5  # The estimate's allowance for a last vector that is not full.
        self.emit(f"dlstp.{lane_bits}", LR, count)
        with self._loop_ending_in("letp", trips, is_counted):
            yield

    @contextmanager
    def _loop_ending_in(self, branch: str, trips: float, is_counted: bool) -> Iterator[None]:
        # The branch costs once for the whole loop, where `loop` charges it for each iteration.
        self.charge(Work(operations=1, jumps=1))
        with self.loop(trips, is_counted) as top:
            yield
            self.emit(branch, LR, top)
            self.charge(Work(operations=-1, jumps=-1))

    def _text(self, line: Instruction) -> str:
        if not line.name.startswith(INTERLEAVING):
            return super()._text(line)
        first, second, address = line.operands
        assert isinstance(address, Mem)
        writeback = "!" if address.update else ""
        return f"{line.name} {{{self.format(first)}, {self.format(second)}}}, [{address.base.name}]{writeback}"


def _with_vector_offsets(line: Instruction) -> Instruction:
    """Moves the offsets of a gather or a scatter into its address.

    Generators write them as a third operand, because only there can they be a temporary.
    """
    match line.operands:
        case (vector, Mem(base), Reg() as offsets):
            return op(line.name, vector, Mem(base, offsets))
    return line


def _with_vpt_blocks(code: Iterable[Instruction]) -> Iterator[Instruction]:
    """Opens each run of predicated instructions with a VPST, which has a `t` for each one that it covers."""
    for needs_block, run in groupby(code, is_predicated):
        lines = list(run)
        for start in range(0, len(lines), _LONGEST_VPT_BLOCK):
            block = lines[start : start + _LONGEST_VPT_BLOCK]
            if needs_block:
                yield op("vps" + "t" * len(block))
            yield from block
