"""The nodes of a tree ensemble, which `ai.onnx.ml` keeps in parallel lists of attributes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import constant_of

ML_DOMAIN = "ai.onnx.ml"
LEAF = "LEAF"
COMPARISONS = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
"""In the order in which `TreeEnsemble` numbers them."""
EQUALITIES = ("BRANCH_EQ", "BRANCH_NEQ")


class InvalidEnsembleError(Exception):
    """Its argument says what is wrong."""


def listed(attributes: Mapping[str, Any], name: str, dtype: Any) -> Array:
    """An attribute that may be a list, a tensor, or a tensor under the name with `_as_tensor`. Empty if absent."""
    given = attributes.get(f"{name}_as_tensor", attributes.get(name, []))
    tensor = constant_of(given)
    return np.asarray(given if tensor is None else tensor, dtype).ravel()


@dataclass(frozen=True)
class Ensemble:
    """Each array has a row for each node. A tree's nodes lie together, with its root first."""

    trees: Array
    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    """The rows of a split's children."""
    missing_is_true: Array
    """Whether a NaN passes the test, even if the comparison fails."""
    weights: Array
    """(nodes, targets)."""
    has_weight: Array
    """Likewise. A minimum or a maximum passes over a weight that is not given."""

    @classmethod
    def of(cls, attributes: Mapping[str, Any], prefix: str, targets: int) -> Self:
        """`prefix` starts the names of the lists of weights: "class" or "target"."""
        keys = "treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"
        trees, ids, features, true_ids, false_ids = (listed(attributes, f"nodes_{key}", np.int64) for key in keys)
        modes = listed(attributes, "nodes_modes", str)
        thresholds = listed(attributes, "nodes_values", np.float64)
        missing_is_true = listed(attributes, "nodes_missing_value_tracks_true", bool)
        if not len(missing_is_true):
            missing_is_true = np.zeros(len(modes), bool)
        require_one_length(trees, ids, features, true_ids, false_ids, modes, thresholds, missing_is_true)
        rows = {key: row for row, key in enumerate(zip(trees.tolist(), ids.tolist(), strict=True))}

        is_split = modes != LEAF
        if_true = np.zeros(len(modes), np.int64)
        if_true[is_split] = _rows_of(rows, trees[is_split], true_ids[is_split])
        if_false = np.zeros(len(modes), np.int64)
        if_false[is_split] = _rows_of(rows, trees[is_split], false_ids[is_split])

        weights, has_weight = _weights(attributes, prefix, rows, (len(modes), targets))
        return cls(trees, modes, features, thresholds, if_true, if_false, missing_is_true, weights, has_weight)

    @property
    def is_split(self) -> Array:
        return np.asarray(self.modes != LEAF)

    def check(self, width: int | None) -> None:
        """`width` is the number of features, if that is known."""
        if unknown := set(self.modes.tolist()) - {LEAF, *COMPARISONS}:
            raise InvalidEnsembleError(f'it has a node of the mode "{min(unknown)}"')
        read = self.features[self.is_split]
        if (read < 0).any() or (width is not None and (read >= width).any()):
            raise InvalidEnsembleError("it reads a feature that its input does not have")
        if not (np.abs(self.weights) <= np.finfo(np.float32).max).all():
            raise InvalidEnsembleError("a leaf has a weight that is not finite")
        self.orders()

    def orders(self) -> list[list[int]]:
        """For each tree, the rows that can be reached, depth first. A child that splits share follows them all."""
        is_split = self.is_split.tolist()
        children = np.stack([self.if_true, self.if_false], axis=1).tolist()
        is_finished: dict[int, bool] = {}
        orders = []
        for root in np.flatnonzero(np.append(True, np.diff(self.trees) != 0)).tolist():
            order = []
            waiting = [(root, False)]
            while waiting:
                row, is_leaving = waiting.pop()
                if is_leaving:
                    is_finished[row] = True
                    order.append(row)
                elif row not in is_finished:
                    is_finished[row] = False
                    waiting.append((row, True))
                    waiting += [(child, False) for child in children[row] if is_split[row]]
                elif not is_finished[row]:
                    raise InvalidEnsembleError("a walk through one of its trees never ends")
            if not order:
                raise InvalidEnsembleError("the nodes of a tree do not lie together")
            orders.append(order[::-1])
        return orders

    def attributes(self) -> dict[str, Any]:
        """Those of a TreeEnsembleRegressor that sums the leaves."""
        is_split = self.is_split
        starts = np.append(True, np.diff(self.trees) != 0)
        trees = np.cumsum(starts) - 1
        ids = np.arange(len(trees)) - np.flatnonzero(starts)[trees]
        is_written = self.weights != 0
        is_written[:, 0] |= ~is_written.any(axis=1)  # onnxruntime wants a weight for each leaf.
        leaves, targets = np.nonzero(is_written & ~is_split[:, None])
        lists = {
            "nodes_treeids": trees,
            "nodes_nodeids": ids,
            "nodes_modes": self.modes,
            "nodes_featureids": np.where(is_split, self.features, 0),
            "nodes_values": np.where(is_split, self.thresholds, 0.0),
            "nodes_truenodeids": np.where(is_split, ids[self.if_true], 0),
            "nodes_falsenodeids": np.where(is_split, ids[self.if_false], 0),
            "nodes_missing_value_tracks_true": self.missing_is_true.astype(np.int64),
            "target_treeids": trees[leaves],
            "target_nodeids": ids[leaves],
            "target_ids": targets,
            "target_weights": self.weights[leaves, targets],
        }
        return {name: values.tolist() for name, values in lists.items()} | {"n_targets": self.weights.shape[1]}


def require_one_length(*lists: Array) -> None:
    if len({len(each) for each in lists}) > 1 or not len(lists[0]):
        raise InvalidEnsembleError("its lists of nodes or of weights are empty, or differ in length")


def _rows_of(rows: Mapping[tuple[int, int], int], trees: Array, ids: Array) -> list[int]:
    try:
        return [rows[key] for key in zip(trees.tolist(), ids.tolist(), strict=True)]
    except KeyError as error:
        tree, node = error.args[0]
        raise InvalidEnsembleError(f"its tree {tree} has no node {node}") from error


def _weights(
    attributes: Mapping[str, Any], prefix: str, rows: Mapping[tuple[int, int], int], shape: tuple[int, int]
) -> tuple[Array, Array]:
    trees, ids, targets = (listed(attributes, f"{prefix}_{key}", np.int64) for key in ("treeids", "nodeids", "ids"))
    values = listed(attributes, f"{prefix}_weights", np.float64)
    require_one_length(trees, ids, targets, values)
    if targets.min() < 0 or targets.max() >= shape[1]:
        raise InvalidEnsembleError(f"a leaf has a weight for a {prefix} that it does not have")
    places = np.array(_rows_of(rows, trees, ids)), targets
    weights = np.zeros(shape)
    if shape[1] == 1:  # onnxruntime then reads only a leaf's first weight, and skl2onnx's leaf numbers rely on that.
        leaves, firsts = np.unique(places[0], return_index=True)
        weights[leaves, 0] = values[firsts]
    else:
        np.add.at(weights, places, values)
    has_weight = np.zeros(shape, bool)
    has_weight[places] = True
    return weights, has_weight
