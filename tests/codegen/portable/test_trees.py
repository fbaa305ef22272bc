from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen.kernel import kernels_for
from qonnx_tools.program import Float, Tensor
from qonnx_tools.targets import CORES, PORTABLE
from qonnx_tools.verify import Host
from tests.floats import EDGES
from tests.programs import check_kernels, lint, machine_for
from tests.trees import LEAVES, random_ensemble


def on_edge_values(leaves):
    """Zeros of both signs, subnormal numbers, infinities and NaNs of both signs, as features and as thresholds."""
    random = np.random.default_rng(1)
    edges = np.concatenate([EDGES, -EDGES])
    op = random_ensemble(random, leaves, rows=40, thresholds=edges)
    return replace(op, inputs=(Tensor.holding("x", random.choice(edges, op.inputs[0].shape), Float()),))


@pytest.mark.parametrize(
    "target", ["portable", *(pytest.param(t, marks=pytest.mark.cross) for t in ("rv32", "rp2040"))]
)
def test_integer_keys_are_ordered_as_floats_are(target):
    kernels = check_kernels(list(map(on_edge_values, LEAVES)), "portable", machine_for(target))
    assert len({kernel.method for kernel in kernels}) == 2 * len(LEAVES)


def test_ensembles_that_outgrow_the_fields_of_a_split():
    random = np.random.default_rng(2)
    many_leaves = random_ensemble(random, "one target a tree", trees=9, depth=8, targets=1, rows=8)
    many_lists = random_ensemble(random, "several targets", trees=5, depth=8, rows=8)
    deep = random_ensemble(random, "votes", trees=1, depth=13, rows=8)
    wide = random_ensemble(random, "several targets", depth=7, features=700, targets=140, trees=3, rows=2)
    kernels = check_kernels([many_leaves, many_lists, deep, wide], "portable")
    assert {"weight_counts" in kernel.tables for kernel in kernels} == {False, True}
    assert {kernel.tables["splits"].shape[1] for kernel in kernels} == {2, 3}


def test_a_forest_of_votes_takes_eight_bytes_a_split_and_no_float_arithmetic():
    op = random_ensemble(np.random.default_rng(3), "votes", trees=50, depth=6)
    assert not op.computes_in_float
    for kernel in kernels_for(op, CORES["cortex-m0plus"]):
        assert kernel.cost.flash < 8 * 50 * 63 + 600


def test_the_walk_is_clean_under_clang_and_cppcheck():
    class Linted(Host):
        def execute(self, folder, source):
            lint(folder, source)
            super().execute(folder, source)

    random = np.random.default_rng(4)
    assert check_kernels([random_ensemble(random, leaves) for leaves in LEAVES], PORTABLE.name, Linted(flags=("-O0",)))
