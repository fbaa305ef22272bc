"""Other forms of a matrix product, written as a MatMul with any weights on its right."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qonnx_tools.graph import Model, Node, Value, constant_of, shape_of
from qonnx_tools.passes.rules.axes import AxisMap
from qonnx_tools.passes.rules.driver import for_any_size


@for_any_size
def weights_to_the_right(model: Model, node: Node) -> str | None:
    """`W x` is the transpose of `x^T W^T`."""
    if node.op != "MatMul":
        return None
    weights = constant_of(node.inputs[0])
    source = node.inputs[1]
    if weights is None or weights.ndim > 2 or constant_of(source) is not None:
        return None
    name = node.name
    rows = _swap_last_axes(model, source, name)
    product = model.add("MatMul", [rows, model.constant(weights.T, name)], name, node_name=name)
    if weights.ndim == 2:
        product = _swap_last_axes(model, product, name)
    model.substitute(node.outputs[0], product)
    return "written with its weights on the right"


def _swap_last_axes(model: Model, value: Value, hint: str) -> Value:
    axes = list(range(len(shape_of(value))))
    return _arrange(model, value, axes, [*axes[:-2], *reversed(axes[-2:])], hint)


class _Operand(NamedTuple):
    value: Value
    labels: list[int]
    """One for each axis."""


def einsum_to_matmul(model: Model, node: Node) -> str | None:
    if node.op != "Einsum" or len(node.inputs) != 2:
        return None
    labels = _labels(node)
    if labels is None:
        return None
    *terms, result = labels
    left, right = map(_Operand, node.inputs, terms)
    if constant_of(left.value) is not None:  # Weights go on the right.
        left, right = right, left
    sizes = _sizes(left, right)
    if sizes is None or 0 in sizes.values():
        return None

    shared = [label for label in result if label in left.labels and label in right.labels]
    summed = [label for label in left.labels if label in right.labels and label not in result]
    rows = [label for label in left.labels if label not in (*shared, *summed)]
    columns = [label for label in right.labels if label not in (*shared, *summed)]
    order = [*shared, *rows, *columns]
    if sorted(order) != sorted(result):  # An axis of only one operand is summed.
        return None

    name = node.name
    leading = [[label] for label in shared]
    first = _group(model, left, [*leading, rows, summed], sizes, name)
    second = _group(model, right, [*leading, summed, columns], sizes, name)
    product = model.add("MatMul", [first, second], name, node_name=name)
    product = model.reshape(product, [sizes[label] for label in order], f"{name}_shape")
    model.substitute(node.outputs[0], _arrange(model, product, order, result, name))
    return "written as a MatMul"


def _sizes(*operands: _Operand) -> dict[int, int] | None:
    """The size of each label. None if the operands disagree on one, as they do where they broadcast."""
    sizes: dict[int, int] = {}
    for value, labels in operands:
        for label, size in zip(labels, shape_of(value), strict=True):
            if sizes.get(label, size) != size:
                return None
            sizes[label] = size
    return sizes


def _labels(node: Node) -> list[list[int]] | None:
    """A number for each axis of each operand and of the result. Those under an ellipsis are negative.

    None if a term repeats a label, which takes a diagonal.
    """
    equation = node.attrs["equation"].replace(" ", "").replace("...", ".")
    given, arrow, result = equation.partition("->")
    if not arrow:  # The result then has the ellipsis, and the letters that occur once in alphabetical order.
        result = "." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    found = []
    for term, value in zip([*given.split(","), result], [*node.inputs, *node.outputs], strict=True):
        before, _, after = term.partition(".")
        hidden = len(shape_of(value)) - len(before) - len(after)
        found.append([*map(ord, before), *range(-hidden, 0), *map(ord, after)])
    return found if all(len(set(term)) == len(term) for term in found) else None


def _group(model: Model, operand: _Operand, groups: list[list[int]], sizes: Mapping[int, int], hint: str) -> Value:
    """The operand with one axis for each group of labels."""
    order = [label for group in groups for label in group]
    arranged = _arrange(model, operand.value, operand.labels, order, hint)
    return model.reshape(arranged, [math.prod(sizes[label] for label in group) for group in groups], f"{hint}_operand")


def _arrange(model: Model, value: Value, labels: Sequence[int], order: Sequence[int], hint: str) -> Value:
    """Transposes a value whose axes have these labels, so that they come in that order."""
    axes = AxisMap(sources=tuple(map(labels.index, order)), source_rank=len(labels))
    return axes.build(model, value, f"{hint}_layout")
