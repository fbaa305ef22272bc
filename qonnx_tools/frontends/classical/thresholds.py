"""Moving a scaler or an imputer into the thresholds of the trees behind it, so that no comparison changes."""

from dataclasses import replace

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical.columns import Column, trace
from qonnx_tools.frontends.classical.graph import TypedGraph
from qonnx_tools.ops.ensembles import COMPARISONS, EQUALITIES, Ensemble
from qonnx_tools.program.float_order import INFINITY_KEY, floats_of


def on_raw_features(graph: TypedGraph, x: str, ensemble: Ensemble) -> tuple[str, Ensemble]:
    """A float32 matrix from as early in the graph as can be, and an ensemble that makes the same walks on it."""
    is_split = ensemble.is_split
    is_equality = np.isin(ensemble.modes, EQUALITIES)
    modes = ensemble.modes.astype(object)
    features = ensemble.features.copy()
    thresholds = ensemble.thresholds.copy()
    missing_is_true = ensemble.missing_is_true.copy()
    starts: dict[str, int] = {}
    for feature in np.unique(ensemble.features[is_split]).tolist():
        reads_it = is_split & (ensemble.features == feature)
        column = trace(graph, x, feature)
        if is_equality[reads_it].any():  # Several raw values may round to the one that is asked for.
            column = Column(x, feature)
        if column.source not in starts:
            starts[column.source] = sum(graph.width(source) or 0 for source in starts)
        features[reads_it] = starts[column.source] + column.index
        for mode in set(ensemble.modes[reads_it & ~is_equality].tolist()):
            rows = reads_it & (ensemble.modes == mode)
            modes[rows], thresholds[rows], missing_is_true[rows] = _raw_tests(
                column, mode, ensemble.thresholds[rows], ensemble.missing_is_true[rows]
            )
    parts = [graph.cast(source, np.float32) for source in starts or [x]]
    raw = parts[0] if len(parts) == 1 else graph.add("Concat", *parts, axis=1)
    changes = {"features": features, "thresholds": thresholds, "missing_is_true": missing_is_true}
    return raw, replace(ensemble, modes=modes.astype(str), **changes)


def _raw_tests(column: Column, mode: str, thresholds: Array, missing_is_true: Array) -> tuple[Array, Array, Array]:
    """The modes, the thresholds and the way of a NaN for the column's source.

    The answer of a test changes at most once from -∞ to ∞. A bisection over all floats finds the last before it does.
    """

    def passes(raw: Array) -> Array:
        values = column.compute(raw)
        return np.asarray(COMPARISONS[mode](values, thresholds) | (np.isnan(values) & missing_is_true))

    last_alike = np.full(len(thresholds), -INFINITY_KEY)
    first_unlike = np.full(len(thresholds), INFINITY_KEY + 1)
    passes_lowest = passes(floats_of(last_alike))
    while (first_unlike - last_alike > 1).any():
        middle = (last_alike + first_unlike) // 2
        is_alike = passes(floats_of(middle)) == passes_lowest
        last_alike = np.where(is_alike, middle, last_alike)
        first_unlike = np.where(is_alike, first_unlike, middle)
    passes_nan = passes(np.full(len(thresholds), np.nan, np.float32))
    return np.where(passes_lowest, "BRANCH_LEQ", "BRANCH_GT"), floats_of(last_alike), passes_nan
