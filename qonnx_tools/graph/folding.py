"""Which nodes may be computed in advance."""

import math

import numpy as np

from qonnx_tools.graph.nodes import Node, has_shape, present, subgraphs
from qonnx_tools.graph.writer import schema_of

_MAX_GROWTH = 2**20
"""How many elements folding one node may add to the model."""

_RANDOM_OPS = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def is_pure(node: Node) -> bool:
    """Whether the node's results follow from its inputs alone, and onnxruntime can work them out."""
    if node.domain or node.op in _RANDOM_OPS or subgraphs(node) or not schema_of(node.op):
        return False
    values = present([*node.inputs, *node.outputs])
    return all(value.dtype is not None and np.dtype(value.dtype).kind in "biuf" for value in values)


def is_foldable(node: Node) -> bool:
    """Whether a node with constant inputs is better replaced by its results. Quantized weights must stay integers."""
    if node.op == "DequantizeLinear" or not all(map(has_shape, present([*node.inputs, *node.outputs]))):
        return False
    before = sum(math.prod(value.shape) for value in present(node.inputs))
    after = sum(math.prod(value.shape) for value in present(node.outputs))
    return after <= before + _MAX_GROWTH and is_pure(node)
