"""The ONNX graph that a file is translated to."""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.rewriter import Operand
from qonnx_tools.graph import evaluate_node
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.nodes import GraphNode
from qonnx_tools.graph.writer import element_type


class Graph:
    """Computes at once what is constant, and adds no node twice."""

    def __init__(self, outer: Self | None = None) -> None:
        self.proto = onnx.GraphProto(name="graph")
        self.names: Names = outer.names if outer else Names()
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = outer.constants if outer else {}
        """Of this graph and of all bodies in it, by their content."""
        self.layer: str = outer.layer if outer else ""
        """What new nodes are named after."""
        self._results: dict[bytes, list[str]] = {}

    def add(self, op: str, *operands: Operand | None, name: str = "", **attributes: Any) -> Operand:
        return self.add_several(op, 1, *operands, name=name, **attributes)[0]

    def add_several(
        self, op: str, count: int, *operands: Operand | None, name: str = "", **attributes: Any
    ) -> list[Operand]:
        """For a node with `count` outputs."""
        constants = [each for each in operands if not isinstance(each, str)]
        if len(constants) < len(operands):
            return [*self.add_node(op, count, *operands, name=name, **attributes)]
        outputs = [gs.Variable(f"y{index}") for index in range(count)]
        return [*evaluate_node(GraphNode(op, self.layer, attributes, outputs=outputs), constants)]

    def add_node(self, op: str, count: int, *operands: Operand | None, name: str = "", **attributes: Any) -> list[str]:
        """Also where all operands are constant."""
        node = helper.make_node(op, ["" if each is None else self.named(each) for each in operands], [], **attributes)
        key = node.SerializeToString()
        if key not in self._results:
            node.name = name or self.layer
            node.output.extend(self.names.fresh("value") for _ in range(count))
            self.proto.node.append(node)
            self._results[key] = list(node.output)
        return self._results[key]

    def named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        key = (array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self.names.fresh("constant"))
        return str(self.constants[key].name)

    def input(self, dtype: Any, sizes: Sequence[int | str | None] | None = None) -> str:
        name = self.names.fresh("input")
        self.proto.input.append(helper.make_tensor_value_info(name, element_type(dtype), sizes))
        return name

    def output(self, operand: Operand, dtype: Any, sizes: Sequence[int | str | None] | None = None) -> str:
        """Each output is a value of its own, which a node of this graph computes."""
        name = self.named(operand)
        is_computed_here = any(name in results for results in self._results.values())
        if not is_computed_here or any(value.name == name for value in self.proto.output):
            copy = helper.make_node("Identity", [name], [self.names.fresh("value")], self.layer)
            self.proto.node.append(copy)
            name = copy.output[0]
        self.proto.output.append(helper.make_tensor_value_info(name, element_type(dtype), sizes))
        return name

    def cast(self, operand: Operand, dtype: Any) -> Operand:
        if isinstance(operand, str):
            return self.add("Cast", operand, to=element_type(dtype))
        return np.asarray(operand).astype(dtype)

    def select(self, condition: Operand, chosen: Operand, other: Operand, dtype: Any) -> Operand:
        """onnxruntime has no Where for the narrow types."""
        if np.dtype(dtype).itemsize >= np.dtype(np.int32).itemsize:
            return self.add("Where", condition, chosen, other)
        return self.cast(self.add("Where", condition, self.cast(chosen, np.int32), self.cast(other, np.int32)), dtype)


def is_constant(operand: Operand) -> bool:
    return not isinstance(operand, str)


def as_array(operand: Operand) -> Array:
    assert not isinstance(operand, str)
    return np.asarray(operand)
