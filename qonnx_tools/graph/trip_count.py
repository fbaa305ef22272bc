"""How often a Loop runs, found by running only the nodes that its condition depends on.

A body takes the iteration's number, the condition and the carried values. It gives the condition, the carried values
and whatever is collected. So its output `n` is its input `n + 1` in the next iteration.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.folding import is_pure
from qonnx_tools.graph.limits import MAX_ITERATIONS
from qonnx_tools.graph.nodes import Node, Value, constant_of, describe, input_at, present, producer
from qonnx_tools.graph.runtime import evaluate_node

ValueOf = Callable[[Value | None], Array | None]
"""The array of a value that no data affects."""


class _Control(NamedTuple):
    """What the condition of a Loop depends on."""

    nodes: list[Node]
    outputs: set[int]
    """The numbers of the body's outputs that are fed back to those nodes. The condition itself is 0."""


def trip_count(node: Node, value_of: ValueOf = constant_of) -> int | None:
    """None if the data decides it."""
    body = node.attrs["body"]
    given_limit = input_at(node, 0)
    given_condition = input_at(node, 1)
    if any(given is not None and value_of(given) is None for given in (given_limit, given_condition)):
        return None
    limit = value_of(given_limit)
    counter, condition = body.inputs[:2]
    control = _control_of(body, value_of)

    state = {id(body.inputs[index + 1]): value_of(input_at(node, index + 1)) for index in control.outputs}
    if given_condition is None:  # onnxruntime heeds the body's condition even where the Loop has none.
        state[id(condition)] = np.array(True)

    def current(value: Value) -> Array | None:
        return state.get(id(value), value_of(value))

    for iteration in range(MAX_ITERATIONS + 1):
        goes_on = state[id(condition)]
        if goes_on is None:
            return None
        if not goes_on.item() or (limit is not None and iteration >= limit.item()):
            return iteration
        state[id(counter)] = np.full(counter.shape or (), iteration, np.int64)
        for inner in control.nodes:
            if not is_pure(inner) or any(current(value) is None for value in present(inner.inputs)):
                return None
            results = evaluate_node(inner, [current(value) for value in inner.inputs])
            state.update(zip(map(id, inner.outputs), results, strict=True))
        state = {id(body.inputs[index + 1]): current(body.outputs[index]) for index in control.outputs}
    raise QonnxError(f"{describe(node)} runs more than {MAX_ITERATIONS} times, which is the limit.")


def _control_of(body: gs.Graph, value_of: ValueOf) -> _Control:
    feeding_output = {id(value): index for index, value in enumerate(body.inputs[1:])}
    needed = set()
    outputs = {0}
    stack = [body.outputs[0]]
    while stack:
        value = stack.pop()
        index = feeding_output.get(id(value))
        source = producer(value)
        if index is not None and index not in outputs:
            outputs.add(index)
            stack.append(body.outputs[index])
        elif source and id(source) not in needed and value_of(value) is None:
            needed.add(id(source))
            stack += present(source.inputs)
    return _Control([node for node in body.nodes if id(node) in needed], outputs)
