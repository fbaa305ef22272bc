"""From a model's raw scores to its probabilities and its label."""

import math

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical.graph import TypedGraph
from qonnx_tools.frontends.rewriter import CannotRepairError, floats

_LABEL_LISTS = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")
_ZERO_SCORE = 1e-7
"""SOFTMAX_ZERO takes a score for zero up to this size."""
_WINITZKI_A = 0.147
"""Of the approximation of the inverse error function that onnxruntime's PROBIT is."""


def labels_of(graph: TypedGraph) -> Array:
    """Those of the node that the pass is at."""
    for name in _LABEL_LISTS:
        if labels := graph.attribute(name):
            return np.array(labels, object if name.endswith("strings") else np.int64)
    raise CannotRepairError("it has no class labels. Export the model again")


def as_numbers(graph: TypedGraph, labels: Array) -> Array:
    """Records the classes, and gives what stands for each in the label output: itself, or a string's position."""
    graph.classes = labels.tolist()
    if labels.dtype.hasobject:
        return np.arange(len(labels))
    if np.abs(labels.astype(np.float64)).max() > np.iinfo(np.int32).max:
        raise CannotRepairError("a class label does not fit 32 bits. Train with smaller labels, as LabelEncoder gives")
    return labels.astype(np.int64)


def label_at(graph: TypedGraph, positions: str, labels: Array) -> str:
    numbers = as_numbers(graph, labels)
    return positions if np.array_equal(numbers, np.arange(len(numbers))) else graph.add("Gather", numbers, positions)


def best_label(graph: TypedGraph, scores: str, labels: Array) -> str:
    """The first of equal scores wins."""
    return label_at(graph, graph.add("ArgMax", scores, axis=1, keepdims=0), labels)


def transformed(graph: TypedGraph, scores: str, transform: str) -> str:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return graph.add("Sigmoid", scores)
        case "SOFTMAX":
            return graph.add("Softmax", scores, axis=1)
        case "SOFTMAX_ZERO":
            counts = graph.cast(graph.add("Greater", graph.add("Abs", scores), floats(_ZERO_SCORE)), np.float32)
            shares = graph.add("Mul", graph.add("Softmax", scores, axis=1), counts)
            return graph.add("LpNormalization", shares, axis=1, p=1)
        case "PROBIT":
            return _probit(graph, scores)
    raise CannotRepairError(f'it has the unknown post_transform "{transform}". Export the model again')


def estimates(graph: TypedGraph, scores: str, targets: int, transform: str) -> str:
    """Those of a regressor. To a single target, onnxruntime applies no transform but PROBIT."""
    return transformed(graph, scores, transform if targets > 1 or transform == "PROBIT" else "NONE")


def against_negation(graph: TypedGraph, score: str) -> str:
    """From the one score of two classes to a column for each. The second wins above zero."""
    return graph.add("Concat", graph.add("Neg", score), score, axis=1)


def against_complement(graph: TypedGraph, score: str) -> str:
    """Likewise above a half."""
    return graph.add("Concat", graph.add("Sub", floats(1), score), score, axis=1)


def scores_of_two(graph: TypedGraph, score: str, pair: str, transform: str) -> str:
    """What a classifier with one score gives for its two classes: that `pair`, unless they are to be probabilities."""
    if transform == "PROBIT":
        raise CannotRepairError(
            "onnxruntime gives no defined result for PROBIT of the one score of two classes. Export it without that"
            " post_transform"
        )
    return transformed(graph, against_negation(graph, score), transform) if transform == "LOGISTIC" else pair


def _probit(graph: TypedGraph, shares: str) -> str:
    centred = graph.add("Sub", graph.add("Mul", shares, floats(2)), floats(1))
    logarithm = graph.add("Log", graph.add("Sub", floats(1), graph.add("Mul", centred, centred)))
    term = graph.add("Add", graph.add("Mul", logarithm, floats(0.5)), floats(2 / (math.pi * _WINITZKI_A)))
    radicand = graph.add("Sub", graph.add("Mul", term, term), graph.add("Mul", logarithm, floats(1 / _WINITZKI_A)))
    size = graph.add("Sqrt", graph.add("Abs", graph.add("Sub", graph.add("Sqrt", radicand), term)))
    return graph.add("Mul", graph.add("Mul", size, graph.add("Sign", centred)), floats(math.sqrt(2)))
