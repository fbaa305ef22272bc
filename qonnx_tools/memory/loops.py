"""Rolling the tiles of a schedule that is written out in full back into loops."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace

import numpy as np

from qonnx_tools.program import Loop, Op, Step, Tensor

Strides = list[list[int]]
"""For each op of an iteration, the bytes by which each of its operands moves."""


def roll_loops(iterations: list[list[Op]]) -> Iterator[Step]:
    """Iterations that differ only by even moves of their tensors become a loop."""
    start = 0
    while start < len(iterations):
        strides = _strides_after(iterations, start)
        if strides is None:
            yield from iterations[start]
            start += 1
            continue
        last = start + 1
        while _strides_after(iterations, last) == strides:
            last += 1
        body = tuple(map(_moving, iterations[start], strides))
        yield Loop(f"{body[0].name} to {body[-1].name}, in row tiles", last + 1 - start, body)
        start = last + 1


def _strides_after(iterations: list[list[Op]], number: int) -> Strides | None:
    """From one iteration to the next. None, if there is no next one or anything else differs."""
    if number + 1 == len(iterations):
        return None
    before, after = iterations[number : number + 2]
    if len(before) != len(after) or not all(map(_alike, before, after)):
        return None
    return [
        [y.offset - x.offset for x, y in zip(old.operands, new.operands, strict=True)]
        for old, new in zip(before, after, strict=True)
    ]


def _alike(first: object, second: object) -> bool:
    """Whether they are equal but for the offsets of tensors."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return (first.buffer, first.shape, first.type) == (second.buffer, second.shape, second.type)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_alike, first, second))
    if is_dataclass(first):
        return all(_alike(getattr(first, field.name), getattr(second, field.name)) for field in fields(first))
    x, y = np.asarray(first), np.asarray(second)
    if x.dtype.kind == "f":  # Zeros of unlike sign are equal, but may give other results.
        return x.shape == y.shape and x.tobytes() == y.tobytes()
    return np.array_equal(x, y)


def _moving(op: Op, strides: list[int]) -> Op:
    *inputs, output = (replace(x, step=stride) for x, stride in zip(op.operands, strides, strict=True))
    return replace(op, inputs=tuple(inputs), output=output)
