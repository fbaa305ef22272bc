"""A variance that is written as the difference of two moments, which rounding would cancel to nothing."""

import numpy as np

from qonnx_tools.graph import Model, Node, Value, is_op, producer, shape_of
from qonnx_tools.ops.description import axis_of
from qonnx_tools.ops.elementwise import scalar_of
from qonnx_tools.ops.pool import reduced_axes
from qonnx_tools.passes.rules.driver import for_any_size
from qonnx_tools.passes.rules.revisions import KEEPS_ENERGIES


@for_any_size
def centre_variance(model: Model, node: Node, revision: int) -> str | None:
    """`mean(x**2) - mean(x)**2` is `mean((x - mean(x))**2)`. So it is with sums that a Softmax weighs."""
    if node.op != "Sub" or revision < KEEPS_ENERGIES or np.dtype(node.outputs[0].dtype) != np.float32:
        return None
    mean = _base_of_square(node.inputs[1])
    first = producer(mean) if mean else None
    second = producer(node.inputs[0])
    if mean is None or first is None or second is None or first.op != second.op:
        return None
    if not is_op(first, "ReduceMean", "GlobalAveragePool", "ReduceSum"):
        return None
    axes = reduced_axes(first)
    if axes != reduced_axes(second) or shape_of(mean) != shape_of(node.inputs[0]):
        return None
    x, weights = _weighted(first, axes)
    squares, other_weights = _weighted(second, axes)
    if x is None or squares is None or weights is not other_weights or _base_of_square(squares) is not x:
        return None
    name = node.name
    kept = [1 if axis in axes else size for axis, size in enumerate(shape_of(x))]
    if model.has_open_sizes and len(shape_of(mean)) != len(kept):
        return None
    deviations = model.add("Sub", [x, model.reshape(mean, kept, name)], name, node_name=name)
    terms = model.add("Mul", [deviations, deviations], f"{name}_squares")
    if weights:
        terms = model.add("Mul", [terms, weights], f"{name}_weighted")
    model.substitute(node.outputs[0], model.add(second.op, [terms, *second.inputs[1:]], second.name, **second.attrs))
    return "the variance is taken round the mean"


def _base_of_square(value: Value) -> Value | None:
    node = producer(value)
    if node is None:
        return None
    is_product = is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    is_square = is_product or (is_op(node, "Pow") and scalar_of(node.inputs[1]) == 2)
    return node.inputs[0] if is_square and shape_of(node.inputs[0]) == shape_of(value) else None


def _weighted(reduction: Node, axes: list[int]) -> tuple[Value | None, Value | None]:
    """The values of which the node takes a mean, and any weights. Those add up to one."""
    if not is_op(reduction, "ReduceSum"):
        return reduction.inputs[0], None
    product = producer(reduction.inputs[0])
    if product is None or not is_op(product, "Mul"):
        return None, None
    shape = shape_of(product.outputs[0])
    for values, weights in (product.inputs, product.inputs[::-1]):
        softmax = producer(weights)
        if softmax and is_op(softmax, "Softmax") and [axis_of(softmax, -1)] == axes and shape_of(values) == shape:
            sizes = shape_of(weights)
            if len(sizes) == len(shape) and sizes[axes[0]] == shape[axes[0]]:
                return values, weights
    return None, None
