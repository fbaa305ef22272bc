"""Every tree ensemble as a TreeEnsembleRegressor that sums its leaves, with standard nodes behind it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical import scores
from qonnx_tools.frontends.classical.graph import TypedGraph
from qonnx_tools.frontends.classical.packed_trees import unpacked
from qonnx_tools.frontends.classical.thresholds import on_raw_features
from qonnx_tools.frontends.rewriter import floats, integers
from qonnx_tools.ops.ensembles import ML_DOMAIN, Ensemble, InvalidEnsembleError, listed

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""Both in the order in which `TreeEnsemble` numbers them."""


def tree_regressor(graph: TypedGraph) -> list[str]:
    attributes = graph.attributes
    targets = attributes.get("n_targets", 1)
    ensemble = Ensemble.of(attributes, "target", targets)
    raw = _with_base(graph, _aggregated(graph, ensemble, attributes.get("aggregate_function", "SUM")), attributes)
    return [scores.estimates(graph, raw, targets, attributes.get("post_transform", "NONE"))]


def tree_ensemble(graph: TypedGraph) -> list[str]:
    attributes = graph.attributes
    ensemble = unpacked(attributes)
    raw = _aggregated(graph, ensemble, _AGGREGATES[attributes.get("aggregate_function", 1)])
    result = scores.estimates(graph, raw, ensemble.weights.shape[1], _TRANSFORMS[attributes.get("post_transform", 0)])
    return [graph.cast(result, graph.dtype(graph.node.input[0]))]


def tree_classifier(graph: TypedGraph) -> list[str]:
    attributes = graph.attributes
    labels = scores.labels_of(graph)
    ensemble = Ensemble.of(attributes, "class", len(labels))
    transform = attributes.get("post_transform", "NONE")
    bases = listed(attributes, "base_values", np.float64)
    has_one_score = len(labels) == 2 and not ensemble.has_weight[:, 1].any() and len(bases) < 2
    if has_one_score:
        ensemble = replace(ensemble, weights=ensemble.weights[:, :1])
    # onnxruntime takes one score for a probability if no leaf is negative, and otherwise for a margin.
    is_share = bool((ensemble.weights >= 0).all())

    unit = float(ensemble.weights.max())
    if graph.dtype(graph.node.input[0]) == np.float64 and is_share and unit and not bases.any():
        # Sums of doubles do not round, so they tie where votes do. Floats do the same in units of one vote.
        votes = _summed(graph, replace(ensemble, weights=ensemble.weights / unit))
        raw = graph.add("Mul", votes, floats(unit))
        ranked = _against_limit(graph, votes, 0.5 / unit) if has_one_score else votes
    else:
        raw = _with_base(graph, _summed(graph, ensemble), attributes)
        ranked = None
    if not has_one_score:
        return [scores.best_label(graph, ranked or raw, labels), scores.transformed(graph, raw, transform)]
    pair = scores.against_complement(graph, raw) if is_share else scores.against_negation(graph, raw)
    return [scores.best_label(graph, ranked or pair, labels), scores.scores_of_two(graph, raw, pair, transform)]


def _against_limit(graph: TypedGraph, score: str, limit: float) -> str:
    """A column for each of two classes. The second wins above the limit."""
    most = np.float32(limit)
    if float(most) > limit:
        most = np.nextafter(most, np.float32(0))
    return graph.add("Add", graph.add("Mul", score, floats([0, 1])), floats([most, 0]))


def _with_base(graph: TypedGraph, sums: str, attributes: Mapping[str, Any]) -> str:
    bases = listed(attributes, "base_values", np.float32)
    return graph.add("Add", sums, bases) if bases.any() else sums


def _aggregated(graph: TypedGraph, ensemble: Ensemble, function: str) -> str:
    if function not in _AGGREGATES:
        raise InvalidEnsembleError(f'it has the unknown aggregate_function "{function}"')
    if function == "SUM":
        return _summed(graph, ensemble)
    numbers = np.unique(ensemble.trees, return_inverse=True)[1]
    if function == "AVERAGE":
        return graph.add("Div", _summed(graph, ensemble), floats(numbers.max() + 1))
    return _extremes(graph, ensemble, numbers, is_least=function == "MIN")


def _extremes(graph: TypedGraph, ensemble: Ensemble, tree_numbers: Array, is_least: bool) -> str:
    """Each tree gets targets of its own, among which a reduction chooses. A target that no leaf names is zero."""
    count = int(tree_numbers.max()) + 1
    nodes, targets = ensemble.weights.shape
    absent = np.finfo(np.float32).max * (1 if is_least else -1)
    weights = np.zeros((nodes, count, targets))
    weights[np.arange(nodes), tree_numbers] = np.where(ensemble.has_weight, ensemble.weights, absent)
    side_by_side = _summed(graph, replace(ensemble, weights=weights.reshape(nodes, -1)))
    by_tree = graph.add("Reshape", side_by_side, integers([-1, count, targets]))
    extremes = graph.along("ReduceMin" if is_least else "ReduceMax", by_tree, 1, keepdims=0)
    return graph.add("Where", graph.add("Equal", extremes, floats(absent)), floats(0), extremes)


def _summed(graph: TypedGraph, ensemble: Ensemble) -> str:
    x = graph.as_rows(graph.node.input[0])
    ensemble.check(graph.width(x))
    raw, ensemble = on_raw_features(graph, x, ensemble)
    sums = graph.add("TreeEnsembleRegressor", raw, domain=ML_DOMAIN, **ensemble.attributes())
    graph.declare(sums, np.float32, [(graph.shape(x) or [None])[0], ensemble.weights.shape[1]])
    return sums
