"""Walking decision trees. Floats are compared as integers, so a walk needs no FPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from qonnx_tools.codegen.kernel import Cost, Method, implements
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import CALL
from qonnx_tools.codegen.portable.tree_tables import LeafForm, TreeTables, leaf_form, narrowest, sources_of
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Float
from qonnx_tools.program.ops import Tree, TreeEnsemble
from qonnx_tools.targets import Core, Traffic, Work, passes_over

_KEY = """int32_t NAME(const float *x, uint32_t source) {
    union { float value; int32_t bits; } both;
    both.value = x[source >> 1];
    const int32_t magnitude = both.bits & INT32_MAX;
    if (magnitude > 0x7f800000) return source & 1 ? INT32_MIN : INT32_MAX; /* A NaN goes the way that the split says. */
    return both.bits < 0 ? -magnitude : magnitude;
}"""

_SPLIT_BYTES = 8
_LIBRARY_ADD_BYTES = 400
"""The part of libgcc's float addition that a sum runs through on a Cortex-M0+."""

_EACH_KEY = Work(loads=1, operations=6.5, jumps=0.5, spills=1)
_EACH_STORED_KEY = _EACH_KEY + Work(loads=1, stores=1, iterations=1)
_EACH_SPLIT = Work(loads=2, operations=7, jumps=1.3)
_EACH_TREE = Work(loads=1, operations=5, jumps=0.5, spills=2)
_EACH_VOTE = Work(loads=1, operations=2, stores=1)
_EACH_WEIGHT = Work(loads=2, operations=2, stores=1, float_operations=1, spills=2)
_EACH_LISTED_TARGET = Work(loads=1, operations=4, jumps=0.5, spills=2)
_EACH_TARGET = Work(stores=1, iterations=0.5)
_EACH_TOTAL = Work(loads=2, operations=1, stores=1, iterations=0.5)


@implements(TreeEnsemble)
@dataclass(frozen=True, eq=False)
class PortableTrees(Portable[TreeEnsemble]):
    """`tree_tables` has the layout. A slot is the source of a key, or its place among those that are stored."""

    stores_keys: bool
    """Whether each feature becomes a key once, which pays if the walks pass more splits than there are features."""

    tensor_types = (Float,)
    title = "tree walk"
    code_bytes = 200
    template = """
        % set key = unit.function("ordered_key", key_function, inline=True)
        % set is_vote = "totals" in tables
        % set slot = "word & " ~ (2 ** layout.slot_bits - 1)
        % if kernel.stores_keys
        int32_t *const keys = (int32_t *)scratch;
        % endif
        % if is_vote
        int32_t *const votes = (int32_t *)scratch{{plus(kernel.stored_keys)}};
        % endif
        for (int32_t row = 0; row < {{x.size // x.channels}}; row++, x += {{x.channels}}, y += {{y.channels}}) {
        % if kernel.stores_keys
            for (int32_t i = 0; i < {{kernel.stored_keys}}; i++) keys[i] = {{key}}(x, sources[i]);
        % endif
            /* The hint keeps a compiler from calling memset. */
        % if is_vote
            for (int32_t i = 0; i <= {{y.channels}}; i++) { votes[i] = 0; QONNX_KEEP(i); }
        % else
            for (int32_t i = 0; i < {{y.channels}}; i++) { y[i] = 0.0f; QONNX_KEEP(i); }
            int32_t first = 0; /* The first weight that the tree's leaves count from. */
        % endif
            const int32_t *root = splits;
            QONNX_PRAGMA(GCC unroll 1)
            for (int32_t tree = 0; tree < {{op.trees|length}}; root += {{layout.words}} * split_counts[tree++]) {
                const int32_t *split = root;
                int32_t child;
                for (;;) {
                    uint32_t word = (uint32_t)split[1];
                    const int32_t key = {{"keys[" ~ slot ~ "]" if kernel.stores_keys else key ~ "(x, " ~ slot ~ ")"}};
        % if layout.words == 2
                    if (key > split[0]) word <<= {{layout.child_bits}};
        % else
                    if (key > split[0]) word = (uint32_t)split[2];
        % endif
                    child = (int32_t)word >> {{32 - layout.child_bits}};
                    if (child <= 0) break;
                    split += {{layout.words}} * child;
                    QONNX_KEEP(split);
                }
        % if is_vote
                votes[-child]++;
        % elif "targets" in tables
                int32_t entry = first - child;
                uint32_t target;
                do {
                    target = targets[entry];
                    y[target >> 1] = qonnx_rounded(y[target >> 1] + weights[entry++]);
                } while (target & 1);
        % else
                float *const sum = y{{" + tree_targets[tree]" if "tree_targets" in tables}};
                *sum = qonnx_rounded(*sum + weights[first - child]);
        % endif
        % if "weight_counts" in tables
                first += (int32_t)weight_counts[tree];
        % endif
            }
        % if is_vote
            for (int32_t i = 0; i < {{y.channels}}; i++) y[i] = totals[votes[i]];
        % endif
        }
    """

    @classmethod
    def candidates(cls, op: TreeEnsemble, core: Core) -> Iterator[Self]:
        yield cls(op, core, stores_keys=True)
        yield cls(op, core, stores_keys=False)

    @property
    def method(self) -> Method:
        leaves = {LeafForm.VOTE: "votes", LeafForm.WEIGHT: "a weight a leaf", LeafForm.LIST: "lists of weights"}
        return Method(self.title, variant="stored keys" if self.stores_keys else "", weights=leaves[self._form])

    @cached_property
    def _form(self) -> LeafForm:
        return leaf_form(self.op)

    @cached_property
    def _sources(self) -> Array:
        return np.concatenate([sources_of(tree) for tree in self.op.trees])

    @cached_property
    def _layout(self) -> TreeTables:
        slots = np.unique(self._sources, return_inverse=True)[1] if self.stores_keys else self._sources
        return TreeTables.of(self.op, slots)

    @cached_property
    def tables(self) -> dict[str, Array]:
        sources = {"sources": narrowest(np.unique(self._sources).tolist())} if self.stores_keys else {}
        return self._layout.arrays | sources

    @property
    def stored_keys(self) -> int:
        return len(self.tables.get("sources", ()))

    @property
    def scratch(self) -> int:
        votes = self.op.output.channels + 1 if self._form is LeafForm.VOTE else 0
        return 4 * (self.stored_keys + votes)

    def values(self) -> dict[str, Any]:
        return {"layout": self._layout, "key_function": _KEY}

    @cached_property
    def cost(self) -> Cost:
        """Typically every leaf is as likely as another. At worst, each walk is the longest of its tree."""
        worst = self._cost_of(_longest_walk, np.max)
        return replace(self._cost_of(_mean_walk, np.mean), worst=worst.cycles)

    def _cost_of(self, walk_of: Callable[[Tree], float], summary: Callable[[Array], Any]) -> Cost:
        op = self.op
        rows = op.output.size // op.output.channels
        splits = sum(map(walk_of, op.trees))
        weights = sum(float(summary(np.count_nonzero(tree.leaves, axis=1).clip(1))) for tree in op.trees)
        work = self._row_work(splits, weights) * rows + CALL

        # A walk jumps about, and so each split and each leaf takes a read of flash to itself.
        line = max(self.core.memory.read_width, _SPLIT_BYTES)
        jumped_in = {"splits": splits, "weights": len(op.trees), "targets": len(op.trees), "totals": op.output.channels}
        read = sum(min(table.nbytes, line * jumped_in.get(name, table.size)) for name, table in self.tables.items())
        calls_library = op.computes_in_float and not self.core.timing.has_fpu
        code_bytes = self.code_bytes + (_LIBRARY_ADD_BYTES if calls_library else 0)
        code = passes_over(code_bytes, work.compiled_bytes / self.code_bytes)
        traffic = Traffic(code=code, constants=passes_over(round(read), rows))
        flash = self.code_bytes + sum(table.nbytes for table in self.tables.values())
        return Cost.of(self.core, work, traffic, flash=flash, scratch=self.scratch)

    def _row_work(self, splits: float, weights: float) -> Work:
        trees = len(self.op.trees)
        targets = self.op.output.channels
        work = _EACH_SPLIT * splits + _EACH_TREE * trees + _EACH_TARGET * targets
        if self.stores_keys:
            work += _EACH_STORED_KEY * self.stored_keys + Work(loads=splits)
        else:
            work += _EACH_KEY * splits
        if self._form is LeafForm.VOTE:
            return work + _EACH_VOTE * trees + _EACH_TOTAL * targets
        if self._form is LeafForm.LIST:
            work += _EACH_LISTED_TARGET * weights
        return work + _EACH_WEIGHT * weights


def _longest_walk(tree: Tree) -> float:
    """In splits."""
    lengths = [0] * len(tree.children)
    for split, children in reversed(list(enumerate(tree.children.tolist()))):
        lengths[split] = 1 + max(lengths[child] if child >= 0 else 0 for child in children)
    return lengths[0]


def _mean_walk(tree: Tree) -> float:
    """Over all the ways from the root to a leaf."""
    ways = [0] * len(tree.children)
    total_lengths = [0] * len(tree.children)
    for split, children in reversed(list(enumerate(tree.children.tolist()))):
        ways[split] = sum(ways[child] if child >= 0 else 1 for child in children)
        total_lengths[split] = ways[split] + sum(total_lengths[child] for child in children if child >= 0)
    return total_lengths[0] / ways[0]
