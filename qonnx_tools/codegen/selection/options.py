"""What the user asks of a build, and how builds are weighed against each other."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

Goal = Literal["speed", "size", "ram"]

# Even a small chip has this much to spare, so halving a tiny model's needs is worth less than halving a large one's.
_SPARE_FLASH = 32 * 1024
_SPARE_FLASH_FOR_SIZE = 16 * 1024
_SPARE_RAM = 1024
_LARGEST_BUDGET = 128 * 1024  # Few microcontrollers have more to give.
_SPARE_FLASH_WHEN_SHORT = 1024
_DEARER = 8  # The factor by which the priority of RAM rises, each time that it misses its limit.
_ROOMY = 0.01  # The priority of a resource, while it is within a limit.

FLASH_PRIORITIES = (_ROOMY, 0.05, 0.2, 0.4, 0.8, 1.5, 3, 6, 12, 25, 100, 400, 3000)
"""Those that are tried to keep a limit."""
_PACKING_FROM = 0.4
_ANY_KERNEL_FROM = 100
_SLOWDOWN_WHEN_SHORT = 4
_DELAY_WHEN_SHORT = 0.05
_FOR_NARROW_WEIGHTS = 1.5
"""Whoever narrowed most of a model's weights did that to save flash."""


class Usage(NamedTuple):
    cycles: float
    flash: float
    ram: float


class Excess(NamedTuple):
    """The bytes beyond the limits."""

    flash: float
    ram: float

    @property
    def total(self) -> float:
        return self.flash + self.ram


@dataclass(frozen=True)
class Priorities:
    """What one percent of flash or of RAM is worth, in percent of cycles."""

    flash: float
    ram: float
    over_budget: float = 0
    """Is added to the priority of the RAM beyond `budget` bytes."""
    budget: float = math.inf
    spare_flash: int = _SPARE_FLASH
    slowdown: float = math.inf
    """A kernel that takes more than this many times the cycles of its op's fastest is passed over."""
    tolerated_delay: float = 0
    """Unless it adds no more than this share to the cycles of the whole model."""
    packs: bool = False
    """Whether tables may be bit-packed."""

    def penalty(self, usage: Usage) -> float:
        """The lower, the better the build."""
        flash = math.log(usage.flash + self.spare_flash)
        ram = math.log(usage.ram + _SPARE_RAM)
        beyond = math.log(max(usage.ram / self.budget, 1))
        return math.log(usage.cycles + 1) + self.flash * flash + self.ram * ram + self.over_budget * beyond

    def flash_price(self, usage: Usage) -> float:
        """The cycles that a byte is worth, to a build near this one."""
        return self.flash * usage.cycles / (usage.flash + self.spare_flash)

    def ram_price(self, usage: Usage) -> float:
        priority = self.ram
        if usage.ram > self.budget:
            priority += self.over_budget
        return priority * usage.cycles / (usage.ram + _SPARE_RAM)

    def with_flash_at(self, priority: float) -> Self:
        """For a build that is short of flash. It never makes flash cheaper than it is."""
        if priority <= self.flash:
            return self
        if priority < _PACKING_FROM:
            return replace(self, flash=priority)
        slowdown = math.inf if priority >= _ANY_KERNEL_FROM else max(self.slowdown, _SLOWDOWN_WHEN_SHORT)
        return replace(
            self,
            flash=priority,
            spare_flash=_SPARE_FLASH_WHEN_SHORT,
            slowdown=slowdown,
            tolerated_delay=_DELAY_WHEN_SHORT,
            packs=True,
        )

    def with_dearer_ram(self) -> Self:
        """For a build that missed its limit, to keep which any kernel will do."""
        return replace(self, over_budget=self.over_budget * _DEARER, slowdown=math.inf)

    def towards(self, other: Self) -> Self:
        """Halfway to its priority of RAM, on a logarithmic scale."""
        return replace(self, over_budget=math.sqrt(self.over_budget * other.over_budget), slowdown=other.slowdown)


_PRIORITIES = {
    "speed": Priorities(flash=0.2, ram=0.03, over_budget=0.4, slowdown=3),
    "size": Priorities(flash=30, ram=0.03, over_budget=0.4, spare_flash=_SPARE_FLASH_FOR_SIZE, packs=True),
    "ram": Priorities(flash=0.2, ram=5),
}


@dataclass(frozen=True)
class Options:
    optimize: Goal = "speed"
    flash: int | None = None
    """The most bytes of code and constants. A model that cannot be made to fit is refused."""
    ram: int | None = None
    """The most bytes of arena, state and stack together."""
    skip_zeros: bool = True
    """Whether kernels may skip zero activations, which makes their time depend on the data."""
    keep_inputs: bool = False
    """Whether the inputs stay in the caller's memory, which is never written and does not count as RAM."""
    flash_priority: float | None = None
    """In place of a limit on flash: one of `FLASH_PRIORITIES`, to learn what a limit would make of the model."""
    step_cycles: int | None = None
    """The most cycles of one step, to run in steps. A build that cannot keep that has the least that it can."""

    def priorities(self, interpreter_ram: int, has_narrow_weights: bool = False) -> Priorities:
        """The budget for RAM is half of what an interpreter would need.

        What a limit leaves room for is nearly free, unless it is the very thing to save.
        """
        budget = min(interpreter_ram / 2, _LARGEST_BUDGET)
        priorities = replace(_PRIORITIES[self.optimize], budget=budget)
        if (self.flash is not None or self.flash_priority) and self.optimize != "size":
            priorities = replace(priorities, flash=_ROOMY).with_flash_at(self.flash_priority or 0)
        elif has_narrow_weights:
            priorities = priorities.with_flash_at(_FOR_NARROW_WEIGHTS)
        if self.ram is not None:
            ram = priorities.ram if self.optimize == "ram" else _ROOMY
            priorities = replace(priorities, ram=ram, over_budget=1, budget=max(self.ram, 1))
        return priorities

    def excess(self, usage: Usage) -> Excess:
        return Excess(flash=_beyond(usage.flash, self.flash), ram=_beyond(usage.ram, self.ram))


def _beyond(used: float, limit: int | None) -> float:
    return 0 if limit is None else max(used - limit, 0)
