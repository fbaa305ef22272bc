"""Finding where a node that only moves values takes each from, by running it on their positions."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.nodes import Node, Value, constant_of, input_at, shape_of
from qonnx_tools.graph.runtime import evaluate_node

_EXACT_IN_FLOAT32 = 1 << 24


def positions(shape: Sequence[int]) -> Array:
    """Each element's position in row-major order."""
    return np.arange(math.prod(shape), dtype=np.int64).reshape(shape)


def index_map(
    node: Node,
    given: Mapping[int, Array] | None = None,
    setting: Callable[[Value], Array | None] = constant_of,
) -> list[Array]:
    """For each element of each output, the position of the element that it is a copy of.

    `given` holds positions for the inputs that carry data; by default, the first input counts from zero. `setting`
    gives the value of any other input.
    """
    if given is None:
        given = {0: positions(shape_of(node.inputs[0]))}
    dtype = _narrowest_exact_type(max(int(array.max(initial=0)) for array in given.values()))
    arguments: list[Array | None] = []
    for index in range(max(len(node.inputs), max(given) + 1)):
        if index in given:
            arguments.append(given[index].astype(dtype))
        else:
            value = input_at(node, index)
            arguments.append(None if value is None else setting(value))
    return [result.astype(np.int64) for result in evaluate_node(node, arguments)]


def _narrowest_exact_type(largest: int) -> type[np.number]:
    """Every kernel of onnxruntime takes float32, and more take int32 than int64."""
    if largest <= _EXACT_IN_FLOAT32:
        return np.float32
    return np.int32 if largest <= np.iinfo(np.int32).max else np.int64
