"""Lowering a node to ops that compute in float32."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.ops.lowering.constant_tables import compress
from qonnx_tools.ops.lowering.context import Lowering
from qonnx_tools.ops.lowering.sources import Bounds, Constant, Floats, Stored
from qonnx_tools.ops.lowering.view import View
from qonnx_tools.program import Float, Op, Tensor, Window
from qonnx_tools.program.formula import Formula, Operand, Term
from qonnx_tools.program.ops import FloatBlend, FloatMap, FloatPool, Reduction


def to_floats(view: View, lowering: Lowering) -> Tensor:
    """The view's real values as a row-major float tensor."""
    return lowering.floats(view)


def from_floats(floats: Tensor, bounds: Bounds = (-math.inf, math.inf)) -> View:
    """A float tensor as a node's result. With finite `bounds`, an operator without a float form can read it."""
    return View.of(Floats(floats, bounds))


def float_step(
    lowering: Lowering, kind: Callable[..., Op], views: Sequence[View], shape: Sequence[int], *fields: object
) -> View:
    """Emits an op from the views, as floats, to floats of a shape. `fields` are those that its class adds."""
    inputs = tuple(map(lowering.floats, views))
    output = Tensor.new(lowering.name, shape, Float())
    lowering.steps.append(kind(lowering.name, inputs, output, *fields))
    return View.of(Stored(output))


def mapped(
    lowering: Lowering, function: Callable[..., Operand], *operands: View | Array, limits: Bounds | None = None
) -> View:
    """A function of operands that broadcast. It gets a term for each, or a number for a constant with one value."""
    given = [each if isinstance(each, View) else View.of(Constant(each)) for each in operands]
    shape = np.broadcast_shapes(*(view.shape for view in given))
    views = [view.with_rank(len(shape)) for view in given]
    order = leading_order(views)
    views = [view.transpose(order) for view in views]
    views = [View.of(Constant(compress(view.constants()))) if view.is_constant else view for view in views]
    is_number = [view.is_constant and view.index.size == 1 for view in views]
    tensors = [view for view, is_left_out in zip(views, is_number, strict=True) if not is_left_out]

    def with_numbers(*terms: Term) -> Operand:
        rest = iter(terms)
        pairs = zip(views, is_number, strict=True)
        return function(*(view.constants().item() if is_left_out else next(rest) for view, is_left_out in pairs))

    computed = np.broadcast_shapes(*(view.shape for view in tensors))
    result = float_step(lowering, FloatMap, tensors, computed, Formula.of(with_numbers, len(tensors)), limits)
    result = result.untranspose(order)
    return result.with_index(np.broadcast_to(result.index, shape))


def leading_order(views: Sequence[View]) -> tuple[int, ...]:
    """For operands of one rank: the order in memory of the one that would be dearest to copy."""
    leading = max(views, key=lambda view: (not view.is_constant, view.index.size, bool(view.source)))
    return leading.memory_order()


def sparse_rows(matrix: Array) -> tuple[Array, Array]:
    """Where each row is not zero, and its values there. Rows with fewer than the most are filled up with zeros."""
    most = max(np.count_nonzero(matrix, axis=1).max(), 1)
    positions = np.argsort(matrix == 0, axis=1, kind="stable")[:, :most]
    return positions, np.take_along_axis(matrix, positions, axis=1)


def blended(lowering: Lowering, view: View, axis: int, matrix: Array) -> View:
    """The product of a sparse (outputs, inputs) matrix with one axis of the view."""
    order = view.memory_order()
    place = order.index(axis)
    stored = view.transpose(order)
    before, after = stored.shape[:place], stored.shape[place + 1 :]
    x = stored.reshape(math.prod(before), -1, math.prod(after))
    shape = x.shape[0], len(matrix), x.shape[2]
    result = float_step(lowering, FloatBlend, [x], shape, *sparse_rows(matrix.astype(np.float32)))
    return result.reshape(*before, -1, *after).untranspose(order)


def as_rows(view: View, count: int, lowering: Lowering) -> View:
    """As (rows, count) floats that lie in memory in that order, for steps that go through them several times."""
    return View.of(Stored(lowering.floats(view.reshape(-1, count))))


def of_rows(lowering: Lowering, reduction: Reduction, rows: View) -> View:
    """From (rows, count) to (rows, 1)."""
    number, count = rows.shape
    image = rows.reshape(number, count, 1)
    return float_step(lowering, FloatPool, [image], (number, 1, 1), Window((1, count)), reduction).reshape(number, 1)
