"""The steps of a program: ops, and the two control structures round them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from qonnx_tools.program.op import Op
from qonnx_tools.program.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs its body `count` times, moving each tensor by its `step`. Loops do not nest."""

    name: str
    count: int
    body: "tuple[Step, ...]"


@dataclass(frozen=True, eq=False)
class If:
    """Runs its body if the centred value of the one-element `flag` is not zero."""

    name: str
    flag: Tensor
    body: "tuple[Step, ...]"


Step: TypeAlias = Op | Loop | If


def all_ops(steps: Iterable[Step], runs: int = 1) -> Iterator[tuple[Op, int]]:
    """Each op once, with the number of times that it runs at most."""
    for step in steps:
        if isinstance(step, Op):
            yield step, runs
        elif isinstance(step, Loop):
            yield from all_ops(step.body, runs * step.count)
        else:
            yield from all_ops(step.body, runs)


def map_ops(steps: Iterable[Step], rewrite: Callable[[Op], Iterable[Step]]) -> tuple[Step, ...]:
    """Puts any number of steps in the place of each op."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Op):
            result += rewrite(step)
        else:
            result.append(replace(step, body=map_ops(step.body, rewrite)))
    return tuple(result)


def map_tensors(steps: Iterable[Step], rewrite: Callable[[Tensor], Tensor]) -> tuple[Step, ...]:
    def mapped(step: Step) -> Step:
        if isinstance(step, Op):
            return step.with_tensors(rewrite)
        step = replace(step, body=map_tensors(step.body, rewrite))
        return replace(step, flag=rewrite(step.flag)) if isinstance(step, If) else step

    return tuple(map(mapped, steps))
