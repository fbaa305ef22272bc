"""Replacing the nodes of a file that is not valid ONNX yet, and so cannot be loaded as a `Model`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.dependence import needed_names
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.opsets import opset_of
from qonnx_tools.graph.reader import all_graphs, constants_in, read_attribute

Operand = str | Array
"""The name of a value, or a constant."""

_OLDEST_OPSET = 13
"""From here to the first opset with Fourier transforms, no operator that tf2onnx writes changed its meaning."""
_FOURIER_OPSET = 17


class CannotRepairError(Exception):
    """Its argument says why, of the node that is being replaced."""


class Rewriter:
    """Passes over the outermost graph's nodes in order. Each is kept, or gives way to the nodes that are added."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto = proto
        self.graph = proto.graph
        graphs = list(all_graphs(self.graph))
        named = [each.name for graph in graphs for each in (*graph.input, *graph.initializer, *graph.node)]
        self._names = Names([*named, *(name for graph in graphs for node in graph.node for name in node.output)])
        self._producers = {name: node for node in self.graph.node for name in node.output}
        self._nodes: list[onnx.NodeProto] = []
        self._is_replaced = False
        self.node = onnx.NodeProto()
        """The one that the pass is at."""

    def nodes(self) -> Iterator[onnx.NodeProto]:
        for node in self.graph.node:
            self.node = node
            self._is_replaced = False
            yield node
            if not self._is_replaced:
                self._write(node)

    def finish(self) -> None:
        """Writes the graph, less what its outputs no longer need."""
        changed = onnx.GraphProto(node=self._nodes)
        needed = needed_names(changed, [value.name for value in self.graph.output], lambda _: False)
        needed |= {value.name for value in self.graph.input}
        kept = [tensor for tensor in self.graph.initializer if tensor.name in needed]
        for field in ("node", "initializer", "value_info"):
            self.graph.ClearField(field)
        self.graph.node.extend(node for node in changed.node if needed.intersection(node.output))
        self.graph.initializer.extend(kept)

    def producer(self, name: str, op: str) -> onnx.NodeProto | None:
        """In the graph as it was, if it is of that type."""
        node = self._producers.get(name)
        return node if node and node.op_type == op and not node.domain else None

    def constant(self, name: str) -> Array | None:
        return constants_in(self.graph, [name]).get(name)

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((read_attribute(each) for each in self.node.attribute if each.name == name), default)

    def add(self, op: str, *operands: Operand, **attributes: Any) -> str:
        name = self._names.fresh(f"{self.node.name or self.node.op_type}/{op}")
        result = self._names.fresh(f"{name}:0")
        self._write(helper.make_node(op, [*map(self._named, operands)], [result], name, **attributes))
        return result

    def add_like(self, *operands: Operand) -> list[str]:
        """A copy of the node, with other inputs."""
        twin = onnx.NodeProto(op_type=self.node.op_type, attribute=self.node.attribute)
        twin.name = self._names.fresh(self.node.name or self.node.op_type)
        twin.input.extend(map(self._named, operands))
        twin.output.extend(self._names.fresh(name) for name in self.node.output)
        self._write(twin)
        return list(twin.output)

    def drop(self) -> None:
        self._is_replaced = True

    def replace(self, *results: Operand) -> None:
        """The node's outputs keep their names."""
        for result, output in zip(results, self.node.output, strict=False):
            if output:
                name = self.node.name if output == self.node.output[0] else self._names.fresh(f"{output}/Identity")
                self._write(helper.make_node("Identity", [self._named(result)], [output], name))
        self.drop()

    def require_fourier_opset(self) -> int:
        """Raises the file's opset to one that has DFT and STFT, and returns it."""
        if opset_of(self._proto) < _OLDEST_OPSET:
            raise CannotRepairError(f"the file's opset is below {_OLDEST_OPSET}")
        for entry in self._proto.opset_import:
            if not entry.domain:
                entry.version = max(entry.version, _FOURIER_OPSET)
        return opset_of(self._proto)

    def _write(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        name = self._names.fresh(f"{self.node.name or self.node.op_type}/constant")
        self.graph.initializer.append(numpy_helper.from_array(operand, name))
        return name


def floats(values: Any) -> Array:
    return np.asarray(values, np.float32)


def integers(values: Any) -> Array:
    return np.asarray(values, np.int64)
