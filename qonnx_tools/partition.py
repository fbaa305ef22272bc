"""Union-find: for any hashable items, and for whole arrays of integer labels."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item", bound=Hashable)


class Partition(Generic[Item]):
    """Disjoint sets. An item that was never joined is a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """The item that represents its set."""
        while (parent := self._parents.get(item, item)) != item:
            # Path halving keeps long chains of joins cheap.
            grandparent = self._parents.get(parent, parent)
            self._parents[item] = grandparent
            item = grandparent
        return item

    def join(self, first: Item, *others: Item) -> None:
        """Merges the sets of all the items. The representative of `first` stays."""
        for other in others:
            self._parents[self.find(other)] = self.find(first)

    def sets(self, items: Iterable[Item]) -> list[list[Item]]:
        """The items, grouped by set. Both the groups and their members keep the order given."""
        found: dict[Item, list[Item]] = {}
        for item in items:
            found.setdefault(self.find(item), []).append(item)
        return list(found.values())


def connected_components(count: int, pairs: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each label below `count`, the lowest that it is connected to. Each column of `pairs` joins two labels.

    There can be a pair for every element of a tensor, which is too many to hand to a `Partition` one by one.
    """
    roots = np.arange(count)
    while True:
        ends = roots[pairs]
        pairs = ends[:, ends[0] != ends[1]]
        if not pairs.size:
            return roots
        np.minimum.at(roots, pairs.max(axis=0), pairs.min(axis=0))
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]
