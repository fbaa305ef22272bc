"""An ensemble of decision trees."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.access import Rowwise
from qonnx_tools.program.op import Op


class Tree(NamedTuple):
    """Each array but `leaves` has a row for each split. The first split is the root."""

    features: Array
    thresholds: Array
    """Float32. A number goes left if it is at most this, so none does where this is NaN."""
    nan_goes_left: Array
    children: Array
    """Left and right: the number of a later split, or the complement of the number of a leaf."""
    leaves: Array
    """(leaves, targets) of float32."""


@dataclass(frozen=True, eq=False)
class TreeEnsemble(Op):
    """From (rows, features) to (rows, targets): the leaves that a row reaches, summed in the order of the trees.

    That is onnxruntime's order, so sums that tie there tie here.
    """

    trees: tuple[Tree, ...]

    access = Rowwise()

    @cached_property
    def vote(self) -> np.float32 | None:
        """The weight of a vote, if each leaf gives that to one target or nothing to any, as fully grown trees do."""
        leaves = np.concatenate([tree.leaves for tree in self.trees])
        weights = np.unique(leaves[leaves != 0])
        if len(weights) > 1 or np.count_nonzero(leaves, axis=1).max() > 1:
            return None
        return np.float32(weights.sum())

    @property
    def computes_in_float(self) -> bool:
        """Floats are compared by their bits, and votes are counted."""
        return self.vote is None

    def evaluate(self, *inputs: Array) -> Array:
        rows = inputs[0].reshape(-1, self.inputs[0].channels)
        sums = np.zeros((len(rows), self.output.channels), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for tree in self.trees:
                sums += tree.leaves[_reached_leaves(tree, rows)]
        return sums.reshape(len(inputs[0]), *self.output.shape)


def _reached_leaves(tree: Tree, rows: Array) -> Array:
    places = np.zeros(len(rows), np.int64)
    walking = np.arange(len(rows))
    while len(walking):
        splits = places[walking]
        values = rows[walking, tree.features[splits]]
        goes_left = np.where(np.isnan(values), tree.nan_goes_left[splits], values <= tree.thresholds[splits])
        places[walking] = np.where(goes_left, tree.children[splits, 0], tree.children[splits, 1])
        walking = walking[places[walking] >= 0]
    return ~places
