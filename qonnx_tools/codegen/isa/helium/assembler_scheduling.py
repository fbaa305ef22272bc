"""List scheduling: ordering straight code so that the vector units stay busy."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from qonnx_tools.targets.instructions import Instruction, Reg
from qonnx_tools.targets.timing.cortex_m55 import CortexM55, Demand, Pipeline

_LOOKAHEAD = 20
"""How far an instruction may move forwards."""
_ALL_MEMORY = "memory"


class _MemoryAt(NamedTuple):
    """The bytes behind one base register."""

    base: Reg


def list_schedule(code: Sequence[Instruction], timing: CortexM55) -> list[Instruction]:
    """Issues whichever ready instruction can start first. Of several, it takes one for the unit with most left to do.

    Stores stay behind all earlier accesses. A load may pass a store only if they use different base registers.
    """
    demands = [timing.demand(line) for line in code]
    waiting_for = []
    successors: list[list[int]] = [[] for _ in code]
    for number, predecessors in enumerate(_predecessors(demands)):
        waiting_for.append(len(predecessors))
        for earlier in predecessors:
            successors[earlier].append(number)

    backlog = Counter[str]()
    for demand in demands:
        if demand.unit != "scalar":
            backlog[demand.unit] += demand.held
    pipeline = Pipeline()

    def priority(number: int) -> tuple[int, int, int]:
        return pipeline.start_of(demands[number]), -backlog[demands[number].unit], number

    scheduled = []
    ready = [number for number, count in enumerate(waiting_for) if not count]
    while ready:
        horizon = min(ready) + _LOOKAHEAD
        chosen = min((number for number in ready if number < horizon), key=priority)
        pipeline.issue(demands[chosen])
        backlog[demands[chosen].unit] -= demands[chosen].held
        scheduled.append(code[chosen])
        ready.remove(chosen)
        for successor in successors[chosen]:
            waiting_for[successor] -= 1
            if not waiting_for[successor]:
                ready.append(successor)
    return scheduled


def _predecessors(demands: Sequence[Demand]) -> list[set[int]]:
    """For each instruction, the numbers of those that have to come before it."""
    last_writer: dict[Hashable, int] = {}
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    result = []
    for number, demand in enumerate(demands):
        touched: set[Hashable] = set(demand.registers)
        written: set[Hashable] = set(demand.written)
        if demand.base:
            touched.add(_MemoryAt(demand.base))
            if demand.is_store:
                written |= {_MemoryAt(demand.base), _ALL_MEMORY}

        predecessors = {last_writer[item] for item in touched | written if item in last_writer}
        for item in written:
            predecessors.update(readers.pop(item, ()))
            last_writer[item] = number
        result.append(predecessors)

        if demand.base:
            touched.add(_ALL_MEMORY)  # So later stores wait for a load, though it did not wait for earlier ones.
        for item in touched - written:
            readers[item].append(number)
    return result
