import numpy as np
import pytest

from qonnx_tools.graph import Model
from qonnx_tools.passes.base import Context, run_passes
from qonnx_tools.passes.fold_rescaling import FoldRescaling
from qonnx_tools.passes.fuse_batchnorm import FuseBatchnorm
from qonnx_tools.passes.simplify import Simplify
from tests.random_graphs import random_graph
from tests.rewriting import has_dynamic_batch, rewritten

PASSES = [Simplify(), FuseBatchnorm(), FoldRescaling(), FoldRescaling(max_loss_db=100)]


@pytest.mark.parametrize("seed", range(150))
def test_any_order_of_passes_keeps_the_outputs_and_the_batch(seed):
    original = random_graph(seed)
    random = np.random.default_rng(seed)
    result, _ = rewritten(original, *(PASSES[index] for index in random.integers(4, size=random.integers(1, 5))))
    assert has_dynamic_batch(result) == has_dynamic_batch(original)


@pytest.mark.parametrize("seed", range(60))
def test_a_second_run_of_a_pass_has_nothing_left_to_do(seed):
    step = PASSES[seed % 3]
    context = Context(compare_rewrites=False)
    run_passes(Model.from_proto(random_graph(seed)), [step, step], context)
    assert context.logs[1].changes == []
