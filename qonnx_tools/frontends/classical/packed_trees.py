"""The `TreeEnsemble` of opset 5, which lists splits and leaves apart, and can test for membership of a set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.ops.ensembles import COMPARISONS, LEAF, Ensemble, InvalidEnsembleError, listed, require_one_length

_MODES = list(COMPARISONS)
_MEMBERSHIP = len(_MODES)
_MAX_NODES = 1 << 22
"""A split that several others lead to is written out for each. This also ends a walk that goes round in a circle."""


@dataclass
class _Node:
    tree: int
    mode: str
    source: int
    """The number of its split or its leaf."""
    threshold: float = 0
    if_true: int = 0
    if_false: int = 0


def unpacked(attributes: Mapping[str, Any]) -> Ensemble:
    features = listed(attributes, "nodes_featureids", np.int64)
    missing_is_true = listed(attributes, "nodes_missing_value_tracks_true", bool)
    if not len(missing_is_true):
        missing_is_true = np.zeros(len(features), bool)
    targets = listed(attributes, "leaf_targetids", np.int64)
    values = listed(attributes, "leaf_weights", np.float64)
    require_one_length(features, missing_is_true)
    require_one_length(targets, values)

    nodes = _nodes(attributes)
    trees, modes, sources, thresholds, if_true, if_false = map(
        np.array, zip(*(vars(node).values() for node in nodes), strict=True)
    )
    leaves = np.flatnonzero(modes == LEAF)
    splits = np.where(modes == LEAF, 0, sources)
    has_weight = np.zeros((len(nodes), attributes.get("n_targets", 1)), bool)
    has_weight[leaves, targets[sources[leaves]]] = True
    weights = np.zeros(has_weight.shape)
    weights[has_weight] = values[sources[leaves]]
    return Ensemble(
        trees, modes, features[splits], thresholds, if_true, if_false, missing_is_true[splits], weights, has_weight
    )


def _nodes(attributes: Mapping[str, Any]) -> list[_Node]:
    """Depth first. A set becomes a chain of tests for equality, which share the child that they lead to if true."""
    keys = "modes", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"
    modes, true_ids, true_leaves, false_ids, false_leaves = (listed(attributes, f"nodes_{key}", int) for key in keys)
    thresholds = listed(attributes, "nodes_splits", np.float64)
    require_one_length(modes, true_ids, true_leaves, false_ids, false_leaves, thresholds)
    sets = _sets(attributes, modes)
    nodes: list[_Node] = []
    for tree, root in enumerate(listed(attributes, "tree_roots", np.int64).tolist()):
        waiting: list[tuple[int, bool, list[_Node]]] = [(root, False, [])]
        while waiting:
            source, is_leaf, true_parents = waiting.pop()
            for parent in true_parents:
                parent.if_true = len(nodes)
            if is_leaf:
                nodes.append(_Node(tree, LEAF, source))
                continue
            mode = "BRANCH_EQ" if source in sets else _MODES[modes[source]]
            tested = sets.get(source, [thresholds[source]])
            chain = [_Node(tree, mode, source, value, if_false=len(nodes) + n + 1) for n, value in enumerate(tested)]
            nodes += chain
            waiting.append((true_ids[source], true_leaves[source], chain))
            waiting.append((false_ids[source], false_leaves[source], []))
            if len(nodes) > _MAX_NODES:
                raise InvalidEnsembleError(f"its trees have over {_MAX_NODES:,} nodes, or a walk that never ends")
    return nodes


def _sets(attributes: Mapping[str, Any], modes: Array) -> dict[int, list[float]]:
    """By split. In the attribute, a NaN ends each. An empty one keeps that, which nothing equals."""
    members = listed(attributes, "membership_values", np.float64)
    runs = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    splits = np.flatnonzero(modes == _MEMBERSHIP).tolist()
    return {split: run[~np.isnan(run)].tolist() or [np.nan] for split, run in zip(splits, runs, strict=False)}
