"""List scheduling: ordering straight code so that the vector units stay busy."""

from collections import Counter
from collections.abc import Sequence

from qonnx_tools.targets.instructions import Instruction
from qonnx_tools.targets.timing.cortex_m55 import CortexM55, Demand, Pipeline

_LOOKAHEAD = 20
"""How far an instruction may move forwards."""


def list_schedule(code: Sequence[Instruction], timing: CortexM55) -> list[Instruction]:
    """Issues whichever ready instruction can start first. Of several, it takes one for the unit with most left to do.

    Stores stay behind all earlier accesses. A load may pass a store only if they use different base registers.
    """
    demands = [timing.demand(line) for line in code]
    waiting, followers = _dependencies(demands)
    backlog = Counter[str]()
    for demand in demands:
        if demand.unit != "scalar":
            backlog[demand.unit] += demand.held
    pipeline = Pipeline()

    def priority(number: int) -> tuple[int, int, int]:
        return pipeline.start_of(demands[number]), -backlog[demands[number].unit], number

    order = []
    ready = [number for number, count in enumerate(waiting) if not count]
    while ready:
        horizon = min(ready) + _LOOKAHEAD
        chosen = min((number for number in ready if number < horizon), key=priority)
        pipeline.issue(demands[chosen])
        backlog[demands[chosen].unit] -= demands[chosen].held
        order.append(code[chosen])
        ready.remove(chosen)
        for follower in followers[chosen]:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)
    return order


def _dependencies(demands: Sequence[Demand]) -> tuple[list[int], list[list[int]]]:
    """For each instruction, how many have to come before it, and which have to come after."""
    last_writer: dict[object, int] = {}
    readers: dict[object, list[int]] = {}
    waiting = []
    followers = [list[int]() for _ in demands]
    for number, demand in enumerate(demands):
        # Besides registers, there are the bytes behind each base register, and memory as a whole.
        touched: set[object] = set(demand.registers)
        written: set[object] = set(demand.written)
        if demand.base:
            touched.add(("through", demand.base))
        if demand.is_store:
            written |= {("through", demand.base), "memory"}
        before = {last_writer[item] for item in touched | written if item in last_writer}
        for item in written:
            before.update(readers.pop(item, ()))
            last_writer[item] = number
        if demand.base:
            touched.add("memory")  # So later stores wait for it, though it did not wait for earlier ones.
        for item in touched - written:
            readers.setdefault(item, []).append(number)
        waiting.append(len(before))
        for earlier in before:
            followers[earlier].append(number)
    return waiting, followers
