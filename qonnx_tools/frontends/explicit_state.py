"""Declaring the last inputs and outputs of an export as its state."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.dependence import needed_names
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.reader import all_graphs, metadata_of
from qonnx_tools.graph.state import record_state

_LARGEST_OFFSET = 256
"""Beyond this, a start value is a mark such as "no minimum yet", and a difference from it would round the state."""


def state_names(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those of the inputs, and of the outputs."""
    return [f"{name}_in" for name in names], [f"{name}_out" for name in names]


def declare_state(proto: onnx.ModelProto, initial: Sequence[Array]) -> None:
    """`initial` has the start value of each. What is written but reaches no output, such as a counter, is no state."""
    if not initial:
        return
    graph = proto.graph
    inputs = [value.name for value in graph.input[-len(initial) :]]
    outputs = [value.name for value in graph.output[-len(initial) :]]
    pairs = _without_unread(graph, dict(zip(inputs, outputs, strict=True)))
    start = _ZeroStart(graph)
    for name, values in zip(inputs, initial, strict=True):
        if name in pairs and values.any():
            start.give(name, pairs[name], values)
    metadata = metadata_of(proto)
    record_state(metadata, pairs | start.finish())
    helper.set_model_props(proto, metadata)


def _without_unread(graph: onnx.GraphProto, pairs: dict[str, str]) -> dict[str, str]:
    results = {value.name for value in graph.output} - set(pairs.values())
    while True:
        needed = needed_names(graph, results, lambda _: False)
        read = {name: output for name, output in pairs.items() if name in needed}
        if results.issuperset(read.values()):
            break
        results.update(read.values())
    kept = {
        "input": [value for value in graph.input if value.name in read or value.name not in pairs],
        "output": [value for value in graph.output if value.name in results],
        "node": [node for node in graph.node if needed.intersection(node.output)],
        "initializer": [tensor for tensor in graph.initializer if tensor.name in needed],
    }
    for field, parts in kept.items():
        graph.ClearField(field)
        getattr(graph, field).extend(parts)
    return read


class _ZeroStart:
    """State is all zeros after a reset, so another start value has to come from the graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._names = Names(value.name for value in (*graph.input, *graph.output))
        self._before: list[onnx.NodeProto] = []
        self._after: list[onnx.NodeProto] = []
        self._flag: dict[str, str] = {}
        self._has_started = ""

    def give(self, source: str, result: str, values: Array) -> None:
        start = self._constant(values, f"{source}/start")
        current = self._renamed(source)
        if values.dtype.kind in "fi" and np.abs(values).max() <= _LARGEST_OFFSET:
            self._before.append(helper.make_node("Add", [source, start], [current], current))
            self._after.append(helper.make_node("Sub", [self._renamed(result), start], [result], result))
        else:
            self._before.append(helper.make_node("Where", [self._started(), source, start], [current], current))

    def finish(self) -> dict[str, str]:
        """Returns the state that was added."""
        nodes = [*self._before, *self._graph.node, *self._after]
        self._graph.ClearField("node")
        self._graph.node.extend(nodes)
        return self._flag

    def _started(self) -> str:
        """A condition that is false in the first call after a reset."""
        if not self._flag:
            source, result, self._has_started = map(self._names.fresh, ("started_in", "started_out", "started"))
            self._flag = {source: result}
            self._graph.input.append(helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, []))
            self._graph.output.append(helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, []))
            half = self._constant(np.array(0.5, np.float32), "started/half")
            one = self._constant(np.array(1, np.float32), "started/one")
            self._before.append(helper.make_node("Greater", [source, half], [self._has_started], self._has_started))
            self._after.append(helper.make_node("Max", [source, one], [result], result))
        return self._has_started

    def _constant(self, values: Array, hint: str) -> str:
        self._graph.initializer.append(numpy_helper.from_array(values, self._names.fresh(hint)))
        return str(self._graph.initializer[-1].name)

    def _renamed(self, old: str) -> str:
        """In all nodes, but not among the graph's inputs and outputs."""
        new = self._names.fresh(f"{old}/value")
        for graph in all_graphs(self._graph):
            for node in graph.node:
                node.input[:] = [new if name == old else name for name in node.input]
                node.output[:] = [new if name == old else name for name in node.output]
        return new
