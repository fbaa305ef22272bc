"""How the splits and the leaves of a tree ensemble lie in flash.

A split is two words, so that one read of flash brings all of it:

    threshold                   the key of `program.float_order`
    left | right | slot         from the high bits to the low ones

A child above zero is the distance to a later split. Any other is the negated place of a leaf. Where the three fields
do not fit a word, the right child has a third word to itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.float_order import keys_of
from qonnx_tools.program.ops import Tree, TreeEnsemble

_LOWEST_KEY = -(1 << 31)
"""That of a NaN which goes left. It is below every number's."""
_BYTE_BITS = 8


class LeafForm(Enum):
    VOTE = auto()
    """Its place is the target that it votes for, or one past the last for none."""
    WEIGHT = auto()
    """One float, for the target of its tree."""
    LIST = auto()
    """A run of floats, each with twice its target, plus one if another follows."""


class _Entry(NamedTuple):
    weight: float
    target: int


class _LeafTable:
    """Equal leaves are stored once."""

    def __init__(self, form: LeafForm) -> None:
        self.entries: list[_Entry] = []
        self._form = form
        self._places: dict[tuple[_Entry, ...], int] = {}

    def places_of(self, tree: Tree) -> Array:
        if self._form is LeafForm.VOTE:
            for_nobody = ~tree.leaves.any(axis=1, keepdims=True)
            return np.asarray(np.hstack([tree.leaves != 0, for_nobody]).argmax(axis=1))
        return np.array([self._place(leaf) for leaf in tree.leaves])

    def _place(self, leaf: Array) -> int:
        targets = np.flatnonzero(leaf).tolist() or [0]
        if self._form is LeafForm.WEIGHT:
            run: tuple[_Entry, ...] = (_Entry(leaf[targets[0]], 0),)
        else:
            run = tuple(_Entry(leaf[target], 2 * target + (target != targets[-1])) for target in targets)
        if run not in self._places:
            self._places[run] = len(self.entries)
            self.entries += run
        return self._places[run]


def leaf_form(op: TreeEnsemble) -> LeafForm:
    if op.vote is not None:
        return LeafForm.VOTE
    has_one_target_a_tree = all(np.count_nonzero(tree.leaves.any(axis=0)) <= 1 for tree in op.trees)
    return LeafForm.WEIGHT if has_one_target_a_tree else LeafForm.LIST


def sources_of(tree: Tree) -> Array:
    """What each split reads: twice its feature, plus one if a NaN goes left."""
    return np.asarray(2 * tree.features + tree.nan_goes_left)


@dataclass(frozen=True)
class TreeTables:
    arrays: dict[str, Array]
    slot_bits: int
    child_bits: int
    words: int
    """Of a split."""

    @classmethod
    def of(cls, op: TreeEnsemble, slots: Array) -> Self:
        """`slots` holds what the slot of each split is to be, for all the trees in order."""
        form = leaf_form(op)
        slot_bits = max(int(slots.max()).bit_length(), _BYTE_BITS)  # A whole byte is the cheapest to cut out.
        child_bits = (32 - slot_bits) // 2

        tables = [_LeafTable(form)]
        children = np.concatenate([_children(tree, tables[0]) for tree in op.trees])
        if form is not LeafForm.VOTE and not _fits(children, child_bits):  # Places then count from the tree's own.
            tables = [_LeafTable(form) for _ in op.trees]
            children = np.concatenate([_children(tree, table) for tree, table in zip(op.trees, tables, strict=True)])

        thresholds = np.concatenate([tree.thresholds for tree in op.trees])
        words = [np.where(np.isnan(thresholds), _LOWEST_KEY, keys_of(thresholds))]
        left, right = children.T
        if _fits(children, child_bits):
            right_field = right % (1 << child_bits) << (32 - 2 * child_bits)
            words.append(left << (32 - child_bits) | right_field | slots)
        else:
            child_bits = 32 - slot_bits
            words += [left << slot_bits | slots, right << slot_bits]
        arrays = {
            "splits": np.stack(words, axis=1).astype(np.int32),
            "split_counts": narrowest([len(tree.features) for tree in op.trees]),
        }
        return cls(arrays | _leaf_arrays(op, form, tables), slot_bits, child_bits, len(words))


def _children(tree: Tree, table: _LeafTable) -> Array:
    distances = tree.children - np.arange(len(tree.children))[:, None]
    places = table.places_of(tree)[np.maximum(~tree.children, 0)]
    return np.where(tree.children < 0, -places, distances).astype(np.int64)


def _fits(children: Array, bits: int) -> bool:
    return bool(np.abs(children).max() < 1 << (bits - 1))


def _leaf_arrays(op: TreeEnsemble, form: LeafForm, tables: Sequence[_LeafTable]) -> dict[str, Array]:
    if op.vote is not None:  # Added one by one, so that each sum is rounded as the op says.
        with np.errstate(over="ignore"):
            return {"totals": np.cumsum(np.array([0, *[op.vote] * len(op.trees)], np.float32))}
    entries = [entry for table in tables for entry in table.entries]
    arrays = {"weights": np.array([entry.weight for entry in entries], np.float32)}
    if form is LeafForm.LIST:
        arrays["targets"] = narrowest([entry.target for entry in entries])
    elif op.output.channels > 1:
        arrays["tree_targets"] = narrowest([int(tree.leaves.any(axis=0).argmax()) for tree in op.trees])
    if len(tables) > 1:
        arrays["weight_counts"] = narrowest([len(table.entries) for table in tables])
    return arrays


def narrowest(counts: Sequence[int]) -> Array:
    return np.array(counts, np.min_scalar_type(max(counts)))
