"""Removing ops whose results nothing needs."""

from collections.abc import Iterable
from dataclasses import replace

from qonnx_tools.program import If, MemorySpace, Op, Program, Step
from qonnx_tools.program.optimize.uses import Uses


def remove_dead_ops(program: Program) -> Program:
    uses = Uses(program)
    needed: set[Op] = set()
    waiting = [port.tensor.buffer for port in program.outputs] + program.buffers(MemorySpace.STATE)
    seen = set(waiting)
    while waiting:
        for use in uses.of[waiting.pop()]:
            if use.writes and use.op:
                needed.add(use.op)
                flags = [step.flag for step in use.scope if isinstance(step, If)]
                fresh = {tensor.buffer for tensor in (*use.op.inputs, *flags)} - seen
                seen |= fresh
                waiting += fresh
    return replace(program, steps=keep_ops(program.steps, needed))


def keep_ops(steps: Iterable[Step], kept: set[Op]) -> tuple[Step, ...]:
    """The steps without the other ops, and without the bodies that this empties."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Op):
            if step in kept:
                result.append(step)
        elif body := keep_ops(step.body, kept):
            result.append(replace(step, body=body))
    return tuple(result)
