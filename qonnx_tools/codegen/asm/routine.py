"""A function that a kernel calls, and what a call of it executes."""

from dataclasses import dataclass, field

from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.targets import Work


@dataclass(frozen=True, kw_only=True)
class Routine:
    """In assembly from an `Assembler`, or in C with its size and work stated by hand."""

    hint: str
    """A part of its name."""
    text: str
    """Its definition, which calls it NAME."""
    size: int
    per_call: Work = field(compare=False)
    """Apart from the loops over its run-time count."""
    per_count: Work = field(default=Work(), compare=False)
    """What each unit of that count adds."""
    stack: int = 0
    isa: str | None = None
    """None for C."""

    def work(self, count: float = 0, calls: float = 1) -> Work:
        """Of `calls` calls whose counts add up to `count`."""
        return self.per_call * calls + self.per_count * count

    def add_to(self, unit: TranslationUnit) -> str:
        """Returns its name."""
        return unit.function(self.hint, self.text)
