"""Random tree ensembles, as ops."""

import numpy as np

from qonnx_tools.program.ops import Tree, TreeEnsemble
from tests.floats import floats

LEAVES = ("votes", "one target a tree", "several targets")


def random_ensemble(random, leaves, trees=5, depth=3, features=12, targets=3, rows=1, thresholds=None):
    """Every walk passes `depth` splits."""
    count = 2**depth - 1
    children = 2 * np.arange(count)[:, None] + [1, 2]
    children = np.where(children < count, children, ~(children - count))

    def tree(number):
        weights = random.normal(size=(count + 1, targets))
        if leaves == "votes":
            weights = np.eye(targets + 1, targets)[random.integers(0, targets + 1, count + 1)] / trees
        elif leaves == "one target a tree":
            weights *= np.arange(targets) == number % targets
        else:
            weights[np.arange(count + 1), random.integers(0, targets, count + 1)] = 0
        limits = random.normal(size=count) if thresholds is None else random.choice(thresholds, count)
        read = random.integers(0, features, count)
        return Tree(read, np.float32(limits), random.random(count) < 0.3, children, np.float32(weights))

    return TreeEnsemble("trees", (floats(rows, features),), floats(rows, targets), tuple(map(tree, range(trees))))
