"""Who reads and writes each buffer, and when."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from qonnx_tools.program import Buffer, If, Loop, MemorySpace, Op, Program, Step, Tensor

Scope = tuple[Loop | If, ...]


@dataclass(frozen=True)
class Use:
    position: int
    """Counts steps as they are written down. Inputs are written before all of them, and outputs read after."""
    scope: Scope
    """The steps round it, outermost first."""
    op: Op | None
    """None for a port or a flag."""
    tensor: Tensor
    writes: bool

    @property
    def loop(self) -> Loop | None:
        """The one round it, if any."""
        for step in self.scope:
            if isinstance(step, Loop):
                return step
        return None


class Span(NamedTuple):
    """Positions, both inclusive."""

    first: int
    last: int


class Uses:
    def __init__(self, program: Program) -> None:
        self.of: defaultdict[Buffer, list[Use]] = defaultdict(list)
        """In order of position."""
        self.results: dict[Op, Use] = {}
        """The write of each op, in order of position."""
        self.spans: dict[Loop | If, Span] = {}
        """From each control structure itself to the last step of its body."""
        self.ports = {port.tensor.buffer for port in (*program.inputs, *program.outputs)}
        self._position = 0
        for port in program.inputs:
            self._note((), None, port.tensor, writes=True)
        self._walk(program.steps, ())
        self._position += 1
        for port in program.outputs:
            self._note((), None, port.tensor, writes=False)

    def sole_writer(self, buffer: Buffer) -> Use | None:
        """The one write that fills a buffer of the arena, if there is no other."""
        writes = [use for use in self.of[buffer] if use.writes]
        if buffer.space is MemorySpace.ARENA and len(writes) == 1 and writes[0].tensor.is_whole:
            return writes[0]
        return None

    def _walk(self, steps: Iterable[Step], scope: Scope) -> None:
        for step in steps:
            self._position += 1
            if isinstance(step, Op):
                for tensor in step.inputs:
                    self._note(scope, step, tensor, writes=False)
                self.results[step] = self._note(scope, step, step.output, writes=True)
                continue
            if isinstance(step, If):
                self._note(scope, None, step.flag, writes=False)
            first = self._position
            self._walk(step.body, (*scope, step))
            self.spans[step] = Span(first, self._position)

    def _note(self, scope: Scope, op: Op | None, tensor: Tensor, writes: bool) -> Use:
        use = Use(self._position, scope, op, tensor, writes)
        self.of[tensor.buffer].append(use)
        return use
