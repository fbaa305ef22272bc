"""Other forms of a matrix product, written as a MatMul with any weights on its right."""

import math
from collections.abc import Mapping, Sequence

from qonnx_tools.graph import Model, Node, Value, constant_of, shape_of
from qonnx_tools.passes.rules.axes import AxisMap, reshape


def weights_to_the_right(model: Model, node: Node) -> str | None:
    if node.op != "MatMul" or (weights := constant_of(node.inputs[0])) is None or weights.ndim > 2:
        return None
    source = node.inputs[1]
    name = node.name
    if constant_of(source) is not None:
        return None
    product = model.add(
        "MatMul", [_swap_last_axes(model, source, name), model.constant(weights.T, name)], name, node_name=name
    )
    model.substitute(node.outputs[0], _swap_last_axes(model, product, name) if weights.ndim == 2 else product)
    return "written with its weights on the right"


def _swap_last_axes(model: Model, value: Value, hint: str) -> Value:
    axes = list(range(len(shape_of(value))))
    return _arrange(model, value, axes, [*axes[:-2], *reversed(axes[-2:])], hint)


def einsum_to_matmul(model: Model, node: Node) -> str | None:
    if node.op != "Einsum" or len(node.inputs) != 2 or not (labels := _labels(node)):
        return None
    *terms, result = labels
    operands = list(zip(node.inputs, terms, strict=True))
    (left, first), (right, second) = operands if constant_of(node.inputs[0]) is None else operands[::-1]
    sizes = dict(zip(first, shape_of(left), strict=True))
    if any(sizes.setdefault(label, size) != size for label, size in zip(second, shape_of(right), strict=True)):
        return None
    shared = [label for label in result if label in first and label in second]
    summed = [label for label in first if label in second and label not in result]
    rows, columns = ([label for label in term if label not in (*shared, *summed)] for term in (first, second))
    if sorted([*shared, *rows, *columns]) != sorted(result) or not all(sizes.values()):
        return None
    name = node.name
    outer = [[label] for label in shared]
    left = _group(model, left, first, [*outer, rows, summed], sizes, name)
    product = model.add(
        "MatMul", [left, _group(model, right, second, [*outer, summed, columns], sizes, name)], name, node_name=name
    )
    order = [*shared, *rows, *columns]
    product = reshape(model, product, [sizes[label] for label in order], f"{name}_shape")
    model.substitute(node.outputs[0], _arrange(model, product, order, result, name))
    return "written as a MatMul"


def _labels(node: Node) -> list[list[int]] | None:
    """A number for each axis of each operand and of the result. Those under an ellipsis are negative."""
    given, arrow, result = node.attrs["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        result = "." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    found = []
    for term, value in zip([*given.split(","), result], [*node.inputs, *node.outputs], strict=True):
        before, _, after = term.partition(".")
        hidden = len(shape_of(value)) - len(before) - len(after)
        found.append([*map(ord, before), *range(-hidden, 0), *map(ord, after)])
    return found if all(len(set(term)) == len(term) for term in found) else None


def _group(
    model: Model, value: Value, labels: list[int], groups: list[list[int]], sizes: Mapping[int, int], hint: str
) -> Value:
    """The value with one axis for each group of labels."""
    arranged = _arrange(model, value, labels, [label for group in groups for label in group], hint)
    return reshape(model, arranged, [math.prod(sizes[label] for label in group) for group in groups], f"{hint}_operand")


def _arrange(model: Model, value: Value, labels: Sequence[int], order: Sequence[int], hint: str) -> Value:
    return AxisMap(tuple(map(labels.index, order)), len(labels)).build(model, value, f"{hint}_layout")
