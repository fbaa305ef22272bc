"""Inference in steps: the parts that a program is divided into, and what each is charged against a step's cycles.

`net_step` runs parts for as long as their charges fit the bound. So a loop or a branch needs no plan of its own.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qonnx_tools.codegen.kernel import Cost, Kernel
from qonnx_tools.program import If, Loop, Op, Step, all_ops
from qonnx_tools.targets import Core, Reads, Traffic, Work

# The factors by which a kernel may take longer than its estimate. docs/slices.md has what was measured.
_ASSEMBLY_MARGIN = 1.2
_C_MARGIN = 1.5
_PARTS_IN_A_STEP = 16
"""Small layers are joined into parts of about this share of a step, as each part takes some time to start."""

_STEP = Work(operations=14, loads=8, stores=6, jumps=2)
_PART = Work(operations=16, loads=12, stores=8, jumps=5)
_ARGUMENTS = Work(operations=10, stores=2)
_STEP_BYTES = 160
"""Of `net_step`, `net_start` and the frame of the function that has the parts."""
_PART_BYTES = 24
_ARGUMENT_BYTES = 32
STACK_BYTES = 56


@dataclass
class Part:
    """Steps of the program that always run in one go, and then at most one jump."""

    steps: list[Step] = field(default_factory=list)
    jump: Step | None = None
    """A loop that it ends, a branch that it opens, or its one op if that is resumed until it is done."""
    target: int = 0
    """The first part of that loop, or the first after that branch."""

    @property
    def is_empty(self) -> bool:
        return not self.steps and self.jump is None


@dataclass(frozen=True)
class Charges:
    """Cycles for the slowest input, from empty caches, with a margin for the error of the estimates."""

    core: Core

    def of_call(self, kernel: Kernel[Any]) -> int:
        margin = _ASSEMBLY_MARGIN if kernel.method.isa else _C_MARGIN
        return math.ceil(margin * _longest_call(kernel)) + self.call

    def least_bound(self, kernel: Kernel[Any]) -> int:
        """What a step that only calls this kernel is charged."""
        return self.step + self.part + self.of_call(kernel)

    @cached_property
    def step(self) -> int:
        return self._cycles(_STEP, _STEP_BYTES)

    @cached_property
    def part(self) -> int:
        return self._cycles(_PART, _PART_BYTES)

    @cached_property
    def call(self) -> int:
        return self._cycles(_ARGUMENTS, _ARGUMENT_BYTES)

    def _cycles(self, work: Work, code_bytes: int) -> int:
        return Cost.of(self.core, work, Traffic(code=(Reads(code_bytes),)), flash=code_bytes).cycles


def _longest_call(kernel: Kernel[Any]) -> int:
    return kernel.phases.most_cycles if kernel.phases else kernel.cost.worst_cycles


class Slices:
    """For a program in which every op fits a step."""

    def __init__(self, steps: Sequence[Step], kernels: Mapping[Op, Kernel[Any]], core: Core, bound: int) -> None:
        self.bound = bound
        self._kernels = kernels
        self._charges = Charges(core)
        self.budget = bound - self._charges.step
        """What the parts of one step may be charged."""
        self.parts = [Part()]
        room = self.budget - self._charges.part
        self._grain = room if self._charge(steps) <= room else room // _PARTS_IN_A_STEP
        self._divide(steps)
        if len(self.parts) > 1 and self.parts[-1].is_empty:
            self.parts.pop()

    @cached_property
    def charges(self) -> list[int]:
        """Of each part."""
        return [self._charges.part + self._charge(part.steps) for part in self.parts]

    @property
    def count(self) -> int:
        """The steps of an inference in which every branch is taken. No other has more."""
        return len(self._steps)

    @property
    def longest(self) -> int:
        """The estimated cycles of the longest step: for the slowest input and from empty caches, with no margin."""
        calls = [list(all_ops(part.steps)) for part in self.parts]
        cycles = [sum(_longest_call(self._kernels[op]) * runs for op, runs in each) for each in calls]
        longest = max(sum(self._charges.part + cycles[number] for number in step) for step in self._steps)
        if any(isinstance(part.jump, If | Op) for part in self.parts):  # Other parts may then meet, and fill a step.
            longest = max(longest, round(self.budget / _ASSEMBLY_MARGIN))
        return self._charges.step + longest

    @property
    def cycles(self) -> int:
        """What stepping adds to an inference. A kernel that is resumed counts its usual calls itself."""
        steps = ([number for number in step if not isinstance(self.parts[number].jump, Op)] for step in self._steps)
        return sum(self._charges.step + self._charges.part * len(step) for step in steps if step)

    @property
    def flash(self) -> int:
        """What it adds to the code."""
        return _STEP_BYTES + _PART_BYTES * len(self.parts)

    def _charge(self, steps: Iterable[Step]) -> int:
        return sum(self._charges.of_call(self._kernels[op]) * runs for op, runs in all_ops(steps))

    def _divide(self, steps: Iterable[Step]) -> None:
        """Adds to the last part, which never has a jump yet."""
        for step in steps:
            is_resumed = any(self._kernels[op].phases for op, _ in all_ops([step]))
            if isinstance(step, Op) and is_resumed:
                number = self._start_part()
                self.parts[number] = Part([step], jump=step, target=number)
                self._start_part()
            elif isinstance(step, Op) or (self._charge([step]) <= self._grain and not is_resumed):
                if self._charge([*self.parts[-1].steps, step]) > self._grain:
                    self._start_part()
                self.parts[-1].steps.append(step)
            elif isinstance(step, Loop):
                first = self._start_part()
                self._divide(step.body)
                self.parts[-1].jump = step
                self.parts[-1].target = first
                self._start_part()
            else:
                opening = self.parts[-1]
                opening.jump = step
                self._start_part()
                self._divide(step.body)
                opening.target = self._start_part()

    def _start_part(self) -> int:
        """Returns the number of an empty last part."""
        if not self.parts[-1].is_empty:
            self.parts.append(Part())
        return len(self.parts) - 1

    @cached_property
    def _steps(self) -> list[list[int]]:
        """The numbers of the parts in each, as `net_step` takes them."""
        steps: list[list[int]] = [[]]
        left = self.budget
        for number in self._longest_path():
            if self.charges[number] > left:
                steps.append([])
                left = self.budget
            steps[-1].append(number)
            left -= self.charges[number]
        return steps

    def _longest_path(self) -> Iterator[int]:
        for number, part in enumerate(self.parts):
            yield number
            if isinstance(part.jump, Loop):
                yield from list(range(part.target, number + 1)) * (part.jump.count - 1)
            elif isinstance(part.jump, Op) and (phases := self._kernels[part.jump].phases):
                yield from [number] * (phases.most_calls - 1)
