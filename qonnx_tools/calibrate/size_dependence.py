"""Finding the values whose range changes with a model's open sizes, as that of a sum over time does.

A range from calibration at one size would clip them at another, so they get no quantizer.
"""

import numpy as np

from qonnx_tools.calibrate import tuning
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, Session, Value, is_op, present
from qonnx_tools.graph.nodes import dependencies
from qonnx_tools.graph.open_sizes import OpenModel, computed_from_sizes
from qonnx_tools.graph.runtime import noise_for
from qonnx_tools.ops import is_constant, is_float

_FEEDS = 4
"""In one alone, a small tensor may happen to be near zero."""

_SUMS = (
    *("CumSum", "DFT", "Einsum", "GlobalLpPool", "LogSoftmax", "Loop", "LpNormalization", "ReduceL1", "ReduceL2"),
    *("ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Scan", "Softmax"),
)
"""Operators that may add up along an axis, or divide by such a sum. Means and maxima keep their range."""


def find_size_dependent(model: OpenModel) -> frozenset[str]:
    """The graph says which values may be, and noise that is repeated along each open axis which of those are."""
    from_sizes = computed_from_sizes(model)
    found = {value.name for value in from_sizes if is_float(value)}
    suspects = _suspects(model, from_sizes)
    if not suspects:
        return frozenset(found)
    session = Session(model.for_any_size().to_proto(), suspects)
    feeds = [noise_for(model.inputs, seed) for seed in range(_FEEDS)]
    example = _peaks(session, feeds)
    for shapes in model.other_shapes:
        repeated = [{name: _repeated(x, shapes.get(name, x.shape)) for name, x in feed.items()} for feed in feeds]
        if any(repeated[0][name].size >= 2 * x.size for name, x in feeds[0].items()):
            other = _peaks(session, repeated)
            higher = np.maximum(example, other)
            differs = higher > tuning.SIZE_DEPENDENT_RATIO * np.minimum(example, other)
            found.update(name for name, is_dependent in zip(suspects, differs, strict=True) if is_dependent)
    return frozenset(found)


def _suspects(model: OpenModel, from_sizes: list[Value]) -> list[str]:
    """The floats that follow a sum, or a size that is used as a number."""
    sizes = {id(value) for value in from_sizes}
    reached = {id(value) for value in from_sizes if is_float(value)}
    names = []
    for node in model.nodes:
        if _may_sum(node) or any(id(value) in reached for value in dependencies(node)):
            results = [value for value in present(node.outputs) if id(value) not in sizes]
            reached.update(map(id, results))
            names += [value.name for value in results if is_float(value)]
    return names


def _may_sum(node: Node) -> bool:
    return is_op(node, *_SUMS) or (is_op(node, "Gemm", "MatMul") and not any(map(is_constant, node.inputs[:2])))


def _repeated(array: Array, shape: tuple[int, ...]) -> Array:
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array


def _peaks(session: Session, feeds: list[dict[str, Array]]) -> Array:
    """For each output, the largest finite magnitude."""
    peaks = [[np.abs(y[np.isfinite(y)]).max(initial=0) for y in session.run(feed).values()] for feed in feeds]
    return np.asarray(np.max(peaks, axis=0), np.float64)
