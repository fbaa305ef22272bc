"""Every decision for one core: the program as it will run, its kernels, and its memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.selection.footprint import flash_of
from qonnx_tools.codegen.selection.options import Usage
from qonnx_tools.codegen.slices import STACK_BYTES, Slices
from qonnx_tools.codegen.warm_caches import spared_stalls
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.memory import Arena
from qonnx_tools.memory.arena import peak_pressure
from qonnx_tools.memory.liveness import program_points
from qonnx_tools.program import Buffer, MemorySpace, Op, Program, all_ops
from qonnx_tools.targets import Core

_FRAME_BYTES = 80  # The stack of `net_run` itself.
_MOST_STACK_ERROR = 160
"""In bytes. Under gcc 12.2 at -O2, the estimate has been up to 110 too low."""


class Time(NamedTuple):
    """Estimated cycles, as in `Cost`."""

    cycles: int
    stalls: int
    worst_cycles: int


@dataclass(frozen=True)
class Build:
    core: Core
    program: Program
    kernels: Mapping[Op, Kernel[Any]]
    arena: Arena
    flash_price: float = 0
    """The cycles that selection gave for a byte of flash."""
    step_cycles: int | None = None
    """If it runs in steps: the most cycles of one."""
    uncut: "Build | None" = None
    """What it was before its layers were cut to fit those, if any were."""
    bottleneck: Kernel[Any] | None = None
    """That of the layer which made `step_cycles` more than was asked for, if one did."""

    @cached_property
    def slices(self) -> Slices | None:
        return Slices(self.program.steps, self.kernels, self.core, self.step_cycles) if self.step_cycles else None

    @cached_property
    def times(self) -> dict[Op, Time]:
        """Of all of each op's runs. The caches start empty, unless the model has state and so runs again and again."""
        spared = spared_stalls(self.program, self.kernels, self.core.memory)
        times = {}
        for op, runs in all_ops(self.program.steps):
            cost = self.kernels[op].cost
            times[op] = Time(*(cold * runs - spared[op] for cold in (cost.cycles, cost.stalls, cost.worst_cycles)))
        return times

    @cached_property
    def cycles(self) -> int:
        """Estimated, for one run."""
        return sum(time.cycles for time in self.times.values()) + self._stepping_cycles

    @property
    def stalls(self) -> int:
        """The part of `cycles` that is spent waiting for flash."""
        return sum(time.stalls for time in self.times.values())

    @property
    def worst_cycles(self) -> int:
        """Estimated, for the slowest input. It differs from `cycles` only where kernels skip zeros."""
        return sum(time.worst_cycles for time in self.times.values()) + self._stepping_cycles

    @property
    def _stepping_cycles(self) -> int:
        return self.slices.cycles if self.slices else 0

    @cached_property
    def flash(self) -> int:
        """Estimated, in bytes. It includes the state's initial values, unless a loop can fill them in."""
        initial = (buffer.data for buffer in self.program.buffers(MemorySpace.STATE) if buffer.data is not None)
        initial_bytes = sum(data.nbytes for data in initial if np.ptp(data.view(np.uint8)))
        return flash_of(self.kernels.values()) + initial_bytes + (self.slices.flash if self.slices else 0)

    @cached_property
    def stack(self) -> int:
        """Estimated, in bytes."""
        frames = _FRAME_BYTES + (STACK_BYTES if self.step_cycles else 0)
        return frames + max((kernel.cost.stack for kernel in self.kernels.values()), default=0)

    @property
    def most_stack(self) -> int:
        return self.stack + _MOST_STACK_ERROR

    @property
    def ram(self) -> int:
        """The arena, the state and the stack. Inputs that stay the caller's are no part of it."""
        return self.arena.working_size + state_bytes(self.program) + self.stack

    @property
    def scratch(self) -> int:
        """By how much the kernels' scratch raises the arena's peak."""
        points = program_points(self.program)
        needs = {op: kernel.needs for op, kernel in self.kernels.items()}
        without = {op: replace(need, scratch=0) for op, need in needs.items()}
        return peak_pressure(points, needs) - peak_pressure(points, without)

    @property
    def usage(self) -> Usage:
        return Usage(self.cycles, self.flash, self.ram)


def state_bytes(program: Program) -> int:
    return sum(_state_sizes(program).values())


def state_offsets(program: Program) -> dict[Buffer, int]:
    """Where each buffer lies in the state struct."""
    sizes = _state_sizes(program)
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def _state_sizes(program: Program) -> dict[Buffer, int]:
    return {buffer: round_up(buffer.size, 4) for buffer in program.buffers(MemorySpace.STATE)}
