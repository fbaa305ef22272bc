"""Following a feature back to where it comes from, through moves and monotonic functions of one column."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
import onnx
from onnx import helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical.graph import TypedGraph

Step = Callable[[Array], Array]

ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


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


class Imputation(NamedTuple):
    source: str
    fills: Array
    """What takes the place of a NaN."""


def imputation(graph: TypedGraph, name: str) -> Imputation | None:
    """If the value is the result of one."""
    node = graph.maker(name)
    if node is None or node.op_type != "Where":
        return None
    condition, fills, source = node.input
    test = graph.maker(condition)
    array = graph.constant(fills)
    is_test_of_source = test is not None and test.op_type == "IsNaN" and test.input[0] == source
    is_as_wide = graph.width(source) == graph.width(name)
    return Imputation(source, array) if is_test_of_source and is_as_wide and _is_row(array) else None


def keeps_order(op: str, constant: Array) -> bool:
    """Whether arithmetic with the constant is monotonic, and makes a NaN of nothing but a NaN."""
    return bool(np.isfinite(constant).all() and (op in ("Add", "Sub") or np.all(constant)))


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

    if found := imputation(graph, name):
        fill = _of_column(found.fills, index)
        return Column(found.source, index, (lambda values: np.where(np.isnan(values), fill, values),))

    source, *operands = node.input or [""]
    if graph.width(source) != width or graph.dtype(name).kind != "f" or graph.constant(source) is not None:
        return None
    if node.op_type in ("Flatten", "Reshape"):
        return Column(source, index)
    if node.op_type == "Cast":
        return Column(source, index, (_cast(graph.dtype(name)),)) if graph.dtype(name).itemsize >= 4 else None
    constants = [_of_column(array, index) for array in map(graph.constant, operands) if _is_row(array)]
    if node.op_type == "Clip" and len(constants) == 2:
        return Column(source, index, (lambda values: np.clip(values, constants[0], constants[1]),))
    if node.op_type in ARITHMETIC and constants and keeps_order(node.op_type, constants[0]):
        return Column(source, index, (lambda values: ARITHMETIC[node.op_type](values, constants[0]),))
    return None


def _part_of_join(graph: TypedGraph, node: onnx.NodeProto, index: int) -> Column | None:
    for part in node.input:
        width = graph.width(part)
        if width is None or graph.constant(part) is not None:
            return None
        if index < width:
            return Column(part, index)
        index -= width
    return None


def _is_row(array: Array | None) -> TypeGuard[Array]:
    """Whether it is a constant that all samples share."""
    return array is not None and array.size == (array.shape or (1,))[-1]


def _of_column(row: Array, index: int) -> Any:
    return row.flat[index if row.size > 1 else 0]


def _cast(dtype: Any) -> Step:
    return lambda values: values.astype(dtype)
