"""Following a feature back to where it comes from, through moves and monotonic functions of one column."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx
from onnx import helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical.graph import TypedGraph

Step = Callable[[Array], Array]

_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


@dataclass(frozen=True)
class Column:
    """A monotonic function of one column of a matrix."""

    source: str
    index: int
    steps: tuple[Step, ...] = ()
    """From the source on. Each rounds as its node does."""

    def compute(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            for step in self.steps:
                values = step(values)
        return values

    def then(self, later: Self) -> Self:
        return replace(self, steps=self.steps + later.steps)


def trace(graph: TypedGraph, name: str, index: int) -> Column:
    """The result takes float32, as the C does, whatever the type of its source."""
    column = Column(name, index)
    while (earlier := _one_node_back(graph, column.source, column.index)) is not None:
        column = earlier.then(column)
    if graph.dtype(column.source) == np.float64:
        return Column(column.source, column.index, (_cast(np.float64), *column.steps))
    return column


def _one_node_back(graph: TypedGraph, name: str, index: int) -> Column | None:
    node = graph.maker(name)
    width = graph.width(name)
    if node is None or node.domain or width is None:
        return None
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    is_along_rows = attributes.get("axis") in (1, -1)
    if node.op_type == "Concat" and is_along_rows:
        return _part_of_join(graph, node, index)
    if node.op_type == "Gather" and is_along_rows:
        chosen = graph.constant(node.input[1])
        before = graph.width(node.input[0])
        return Column(node.input[0], int(chosen[index]) % before) if chosen is not None and before else None

    source = node.input[-1] if node.op_type == "Where" else node.input[0]
    if graph.width(source) != width or graph.dtype(name).kind != "f" or graph.constant(source) is not None:
        return None
    if node.op_type in ("Flatten", "Reshape"):
        return Column(source, index)
    if node.op_type == "Cast":
        return Column(source, index, (_cast(graph.dtype(name)),)) if graph.dtype(name).itemsize >= 4 else None
    step = _step(graph, node, lambda array: np.broadcast_to(array, (1, width))[0, index])
    return Column(source, index, (step,)) if step else None


def _part_of_join(graph: TypedGraph, node: onnx.NodeProto, index: int) -> Column | None:
    for part in node.input:
        width = graph.width(part)
        if width is None or graph.constant(part) is not None:
            return None
        if index < width:
            return Column(part, index)
        index -= width
    return None


def _step(graph: TypedGraph, node: onnx.NodeProto, element: Callable[[Array], Any]) -> Step | None:
    """`element` picks the column's own from a constant."""
    if node.op_type == "Where":
        test = graph.maker(node.input[0])
        if test is None or test.op_type != "IsNaN" or test.input[0] != node.input[2]:
            return None
    arrays = [graph.constant(name) for name in (node.input[1:2] if node.op_type == "Where" else node.input[1:])]
    constants = [element(array) for array in arrays if array is not None and array.size == (array.shape or (1,))[-1]]
    if len(constants) < len(arrays) or not np.isfinite(constants).all():
        return None
    if node.op_type == "Where":
        return lambda values: np.where(np.isnan(values), constants[0], values)
    if node.op_type == "Clip" and len(constants) == 2:
        return lambda values: np.clip(values, constants[0], constants[1])
    if node.op_type in _ARITHMETIC and (constants[0] != 0 or node.op_type in ("Add", "Sub")):
        return lambda values: _ARITHMETIC[node.op_type](values, constants[0])
    return None


def _cast(dtype: Any) -> Step:
    return lambda values: values.astype(dtype)
