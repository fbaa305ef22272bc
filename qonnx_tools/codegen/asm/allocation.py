"""Register allocation for straight code, which also places the loads that the code needs."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import accumulate

from qonnx_tools.targets.instructions import Instruction, Reg, Value


def most_live(code: Sequence[Instruction]) -> int:
    """The free registers that `allocate_registers` needs."""
    uses = _uses(code)
    starts = Counter(dict(reversed(uses)).values())
    ends = Counter(dict(uses).values())
    return max(accumulate(starts[at] - ends[at - 1] for at in range(len(code))), default=0)


def allocate_registers(code: Iterable[Instruction], free: Sequence[Reg]) -> list[Instruction]:
    """Gives each `Value` one of the free registers, and adds its load.

    Loads go in runs as long as the free registers allow, since adjacent loads pipeline on a Cortex-M4.
    """
    code = list(code)
    last_use = dict(_uses(code))
    waiting = deque(last_use)  # In the order of their first use.
    spare = deque(free)
    held: dict[Value, Reg] = {}
    result = []
    for at, line in enumerate(code):
        values = dict.fromkeys(operand for operand in line.operands if isinstance(operand, Value))
        while missing := [value for value in values if value not in held]:
            if not spare:
                raise AssertionError(f"no register is free for {line}")
            needs_load = any(value.address for value in missing)
            for _ in range(min(len(spare), len(waiting)) if needs_load else 1):
                value = waiting.popleft()
                held[value] = spare.popleft()
                if value.address:
                    result.append(Instruction(value.load, (held[value], value.address)))
        operands = tuple(held[operand] if isinstance(operand, Value) else operand for operand in line.operands)
        result.append(Instruction(line.name, operands))
        spare += [held.pop(value) for value in values if last_use[value] == at]
    return result


def _uses(code: Sequence[Instruction]) -> list[tuple[Value, int]]:
    """Each with the number of its instruction."""
    return [(operand, at) for at, line in enumerate(code) for operand in line.operands if isinstance(operand, Value)]
