"""Rules that several passes share."""

from qonnx_tools.passes.rules import cleanup, folding, layers, padding, products
from qonnx_tools.passes.rules.driver import Rule

FIND_LAYERS: tuple[Rule, ...] = (
    cleanup.inline_decided_branch,
    cleanup.fold_constants,
    cleanup.skip_widening_cast,
    cleanup.eliminate_no_op,
    products.einsum_to_matmul,
    products.weights_to_the_right,
    layers.matmul_to_gemm,
    layers.plain_gemm,
    padding.explicit_pads,
    folding.fold_bias,
)
"""What it takes to see a linear layer and its constants as such. It lets each pass work without `simplify`."""
