"""An example of a pass of your own. With this folder on PYTHONPATH, list it in `passes.yaml`:

passes:
  - simplify
  - prune_small_weights:PruneSmallWeights: {share: 0.02}
  - calibrate
  - insert_qdq
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from qonnx_tools.graph import Model, constant_of, is_op
from qonnx_tools.passes.base import Context, Pass


class PruneSmallWeights(Pass):
    """Set the smallest weights of each Conv and Gemm to zero."""

    # An exact pass would be compared with its input, and stopped for changing the outputs.
    exact: ClassVar[bool] = False
    # It reads no size of an activation, so a file for `target: onnx` can keep its dynamic ones.
    for_any_size: ClassVar[bool] = True

    share: float = Field(default=0.01, gt=0, lt=1)
    """Weights below this share of the layer's largest become zero."""

    def apply(self, model: Model, context: Context) -> None:
        for node in model.nodes:
            if not is_op(node, "Conv", "Gemm"):
                continue
            if (weights := constant_of(node.inputs[1])) is None:
                context.log.kept(node, "its weights are computed at run time")
                continue
            small = np.abs(weights) < self.share * np.abs(weights).max()
            # A new constant, as other nodes may share the old one.
            node.inputs[1] = model.constant(np.where(small, 0, weights), f"{node.name}_pruned")
            context.log.changed(node, f"{small.sum()} of {small.size} weights set to zero")
