"""The `fuse_batchnorm` pass."""

from qonnx_tools.graph import Model
from qonnx_tools.passes.base import Context, Pass
from qonnx_tools.passes.rules import activations, folding
from qonnx_tools.passes.rules.driver import rewrite
from qonnx_tools.passes.rules.sets import FIND_LAYERS


class FuseBatchnorm(Pass):
    """Fold BatchNormalization, and any other constant scale or shift per channel, into a linear layer."""

    def apply(self, model: Model, context: Context) -> None:
        rules = [*FIND_LAYERS, folding.fold_backward]
        # These move values past nodes, which in a quantized model would change the encoding that applies to them.
        if not model.is_quantized:
            rules += [folding.fold_forward, folding.merge_affines, activations.hoist_clamp]
        rewrite(model, rules, context.log)
