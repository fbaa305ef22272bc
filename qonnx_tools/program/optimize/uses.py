"""Who reads and writes each buffer, and when."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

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


class Uses:
    def __init__(self, program: Program) -> None:
        self.of: defaultdict[Buffer, list[Use]] = defaultdict(list)
        """In order of position."""
        self.results: dict[Op, Use] = {}
        self.spans: dict[Loop | If, tuple[int, int]] = {}
        """The first and the last position of each body."""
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
        return (
            writes[0] if buffer.space is MemorySpace.ARENA and len(writes) == 1 and is_whole(writes[0].tensor) else None
        )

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
            self.spans[step] = first, self._position

    def _note(self, scope: Scope, op: Op | None, tensor: Tensor, writes: bool) -> Use:
        use = Use(self._position, scope, op, tensor, writes)
        self.of[tensor.buffer].append(use)
        return use


def is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.buffer.size and not tensor.step


def connected(links: Iterable[Iterable[Buffer]]) -> dict[Buffer, list[Buffer]]:
    """For each buffer, all that it is linked with, directly or not. The members of a group share one list."""
    groups: dict[Buffer, list[Buffer]] = {}
    for link in links:
        found = {id(group): group for buffer in link for group in [groups.setdefault(buffer, [buffer])]}
        *others, largest = sorted(found.values(), key=len)
        for group in others:
            largest += group
            groups |= dict.fromkeys(group, largest)
    return groups
