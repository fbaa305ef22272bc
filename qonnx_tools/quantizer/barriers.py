"""Keeping onnxruntime from fusing nodes into integer kernels that would be wrong or slow, or would not run.

A default session fuses whatever it finds between quantizers, and moves quantizers across reshaping to find more. It
does neither across a Sum of one tensor, which is a copy.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np

from qonnx_tools.graph import Model, Node, Value, is_op, producer, shape_of
from qonnx_tools.graph.bodies import captured
from qonnx_tools.graph.editor import redirect
from qonnx_tools.graph.nodes import has_open_sizes, subgraphs, walk
from qonnx_tools.ops import Role, is_constant
from qonnx_tools.ops.affine import is_affine
from qonnx_tools.ops.elementwise import clamp_of
from qonnx_tools.ops.operator import activations, is_float
from qonnx_tools.ops.quantizers import codes_of, encoding_of
from qonnx_tools.ops.registry import operator_for
from qonnx_tools.ops.runtime_kernels import MAX_POOL_MULTIPLIER, has_faulty_kernel

_HARMFUL_TO_FUSE = ("AveragePool", "Conv", "ConvTranspose", "Gemm", "Softmax")
"""Of nodes that are meant to run in float. onnxruntime would round the weights itself, or take a slower kernel."""


def add_barriers(model: Model, in_float: Collection[str]) -> None:
    """`in_float` names the nodes that are meant to run in float."""
    for scope, node in model.walk():
        if is_op(node, "QuantizeLinear") and _would_fuse(node, in_float):
            _copy_input(scope, node, 0)
        elif multiplies_by_signed_bytes(node):
            _copy_input(scope, node, 1)
        elif node.name in in_float and _moves(node) and _is_signed(producer(node.inputs[0]), "DequantizeLinear"):
            # A session that moves a signed quantizer gives it two types, and fails to load.
            _copy_input(scope, node, 0)
        elif node.name in in_float:
            _copy_captured(scope, node)


def multiplies_by_signed_bytes(node: Node) -> bool:
    """Whether it is a product with int8 activations in the place of weights, where no bound keeps pairs small."""
    if not is_op(node, "Conv", "Gemm", "MatMul") or is_constant(node.inputs[1]):
        return False
    return _is_signed(_dequantizer_of(node.inputs[1]), "DequantizeLinear")


def _would_fuse(quantizer: Node, in_float: Collection[str]) -> bool:
    for node in _leading_to(quantizer.inputs[0]):
        stays_float = node.name in in_float
        if stays_float and (is_op(node, "MaxPool") or (_moves(node) and _is_signed(quantizer, "QuantizeLinear"))):
            return True
        if has_faulty_kernel(node) or (stays_float and is_op(node, *_HARMFUL_TO_FUSE)):
            return _dequantizer_of(node.inputs[0]) is not None
        if is_op(node, "AveragePool", "GlobalAveragePool"):
            return _pool_multiplier(node, quantizer) > MAX_POOL_MULTIPLIER
    return False


def _pool_multiplier(pool: Node, quantizer: Node) -> float:
    """From the sum of a whole image's codes to the codes of its mean. It is large where that mean is all but zero."""
    dequantizer = _dequantizer_of(pool.inputs[0])
    source = encoding_of(dequantizer) if dequantizer else None
    target = encoding_of(quantizer)
    if source is None or target is None:
        return 0
    fewest_cells = 1 if has_open_sizes(pool) else math.prod(shape_of(pool.inputs[0])[2:])
    return source.scale / target.scale / fewest_cells


def _is_signed(node: Node | None, op: str) -> bool:
    return node is not None and is_op(node, op) and codes_of(node).dtype == np.int8


def _moves(node: Node) -> bool:
    operator = operator_for(node)
    return operator is not None and operator.role is Role.MOVE and not is_op(node, "DequantizeLinear")


def _dequantizer_of(value: Value) -> Node | None:
    return next((node for node in _leading_to(value) if is_op(node, "DequantizeLinear")), None)


def _leading_to(value: Value) -> Iterator[Node]:
    """Backwards, the nodes on the way to a value that a session may fold or step over, and the one before them."""
    while node := producer(value):
        yield node
        sources = activations(node)
        if not sources or not (_moves(node) or clamp_of(node) or is_affine(node)):
            return
        value = sources[0]


def _copy_captured(scope: Model, node: Node) -> None:
    """A session aborts the process when it moves a quantizer onto a value that a body reads from outside."""
    inner = [each for body in subgraphs(node) for each in walk(body)]
    for value in captured(node):
        if is_float(value) and not is_constant(value) and _dequantizer_of(value):
            redirect(inner, value, scope.add("Sum", [value], f"{value.name}_unfused"))


def _copy_input(scope: Model, node: Node, index: int) -> None:
    value = node.inputs[index]
    node.inputs[index] = scope.add("Sum", [value], f"{value.name}_unfused")
