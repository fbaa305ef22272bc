"""Linear models and support vector machines, as matrix products."""

from itertools import combinations

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical import scores
from qonnx_tools.frontends.classical.graph import TypedGraph
from qonnx_tools.frontends.rewriter import CannotRepairError, floats


def linear_regressor(graph: TypedGraph) -> list[str]:
    targets = graph.attribute("targets", 1)
    raw = _affine(graph, _features(graph), _matrix(graph, "coefficients", targets), graph.attribute("intercepts") or 0)
    return [scores.estimates(graph, raw, targets, _transform(graph))]


def linear_classifier(graph: TypedGraph) -> list[str]:
    labels = scores.labels_of(graph)
    intercepts = graph.attribute("intercepts") or [0] * len(labels)
    raw = _affine(graph, _features(graph), _matrix(graph, "coefficients", len(intercepts)), intercepts)
    if len(intercepts) == 1 and len(labels) == 2:
        label = scores.best_label(graph, scores.against_negation(graph, raw), labels)
        return [label, scores.scores_of_two(graph, raw, scores.against_complement(graph, raw), _transform(graph))]
    if len(intercepts) != len(labels):
        raise CannotRepairError(f"it has {len(intercepts)} scores for {len(labels)} classes. Export the model again")
    return [scores.best_label(graph, raw, labels), scores.transformed(graph, raw, _transform(graph))]


def svm_regressor(graph: TypedGraph) -> list[str]:
    count = graph.attribute("n_supports", 0)
    coefficients = _matrix(graph, "coefficients", 1)
    rho = graph.attribute("rho", [0])[:1]
    raw = _decisions(graph, count, coefficients, rho) if count else _affine(graph, _features(graph), coefficients, rho)
    if graph.attribute("one_class"):
        return [graph.add("Where", graph.add("Greater", raw, floats(0)), floats(1), floats(-1))]
    return [raw]


def svm_classifier(graph: TypedGraph) -> list[str]:
    """Each pair of classes has a decision. The first of the pair gets its vote if that is positive."""
    labels = scores.labels_of(graph)
    counts = graph.attribute("vectors_per_class", [])
    if len(counts) != len(labels) or len(labels) < 2 or sum(counts) < 1:
        raise CannotRepairError("it has no support vectors for each class. Export it as a LinearClassifier")
    pairs = list(combinations(range(len(labels)), 2))
    owners = np.repeat(np.arange(len(labels)), counts)
    duals = _matrix(graph, "coefficients", len(labels) - 1)
    coefficients = [
        duals[second - 1] * (owners == first) + duals[first] * (owners == second) for first, second in pairs
    ]
    decisions = _decisions(graph, len(owners), np.array(coefficients), graph.attribute("rho", [0]))
    if len(pairs) == 1:
        return _svm_of_two(graph, decisions, labels)
    if graph.attribute("prob_a"):
        raise CannotRepairError(
            "its probabilities of more than two classes come from an iteration, which is not supported. Train the SVC"
            " with probability=False, which gives the same labels"
        )
    firsts, seconds = (np.eye(len(labels))[list(classes)] for classes in zip(*pairs, strict=True))
    wins = graph.cast(graph.add("Greater", decisions, floats(0)), np.int32)
    gains = graph.add("MatMul", wins, (firsts - seconds).astype(np.int32))
    votes = graph.add("Add", gains, seconds.sum(axis=0).astype(np.int32))
    return [scores.best_label(graph, votes, labels), scores.transformed(graph, decisions, _transform(graph))]


def _svm_of_two(graph: TypedGraph, decision: str, labels: Array) -> list[str]:
    ranked = graph.add("Concat", decision, graph.add("Neg", decision), axis=1)
    label = scores.label_at(graph, graph.add("ArgMax", ranked, axis=1, keepdims=0), labels)
    if slope := graph.attribute("prob_a"):  # Platt scaling.
        logit = graph.add("Add", graph.add("Mul", decision, floats(slope)), floats(graph.attribute("prob_b", [0])))
        shares = scores.transformed(graph, scores.against_negation(graph, logit), "LOGISTIC")
        return [label, scores.transformed(graph, shares, _transform(graph))]
    return [label, scores.scores_of_two(graph, decision, scores.against_negation(graph, decision), _transform(graph))]


def _decisions(graph: TypedGraph, count: int, coefficients: Array, rho: list[float]) -> str:
    """The kernel of the sample and each of so many support vectors, weighted by each row of the coefficients."""
    vectors = _matrix(graph, "support_vectors", count)
    gamma, offset, degree = graph.attribute("kernel_params") or (0, 0, 0)
    x = _features(graph)
    match graph.attribute("kernel_type", "LINEAR"):
        case "LINEAR":
            return _affine(graph, x, coefficients @ vectors, rho)
        case "POLY":
            kernels = graph.add("Pow", _affine(graph, x, gamma * vectors, offset), floats(degree))
        case "SIGMOID":
            kernels = graph.add("Tanh", _affine(graph, x, gamma * vectors, offset))
        case "RBF":
            # |x - v|² = |x|² - 2 x·v + |v|². Measured from the vectors' centre, those terms cancel the least.
            centre = vectors.mean(axis=0)
            vectors = vectors - centre
            x = graph.add("Sub", x, floats(centre))
            products = _affine(graph, x, 2 * gamma * vectors, -gamma * np.square(vectors).sum(axis=1))
            own = graph.add("Mul", graph.along("ReduceSumSquare", x, 1), floats(gamma))
            kernels = graph.add("Exp", graph.add("Sub", products, own))
        case other:
            raise CannotRepairError(f'it has the unknown kernel "{other}". Export the model again')
    return _affine(graph, kernels, coefficients, rho)


def _features(graph: TypedGraph) -> str:
    return graph.cast(graph.as_rows(graph.node.input[0]), np.float32)


def _transform(graph: TypedGraph) -> str:
    return str(graph.attribute("post_transform", "NONE"))


def _matrix(graph: TypedGraph, name: str, rows: int) -> Array:
    values = np.array(graph.attribute(name, []), np.float64)
    if rows < 1 or not values.size or values.size % rows:
        raise CannotRepairError(f"its {values.size} {name} do not make {rows} rows. Export the model again")
    return values.reshape(rows, -1)


def _affine(graph: TypedGraph, x: str, weights: Array, bias: Array | list[float] | float) -> str:
    if graph.width(x) not in (None, weights.shape[1]):
        raise CannotRepairError(f"it takes {weights.shape[1]} features, but gets {graph.width(x)}. Export it again")
    return graph.add("Gemm", x, floats(weights), floats(np.broadcast_to(bias, len(weights))), transB=1)
