"""Which integer kernels onnxruntime has. That matters to a model for it, and says nothing of the operators."""

from qonnx_tools.graph import is_op
from qonnx_tools.ops import traits
from qonnx_tools.ops.description import Motion
from qonnx_tools.ops.layers import Layer
from qonnx_tools.ops.operator import Role

_INTEGER_TABLES = ("Add", "Clip", "LeakyRelu", "Mul", "Relu", "Sigmoid")


def lacks_integer_kernel(layer: Layer) -> bool:
    if layer.role is Role.TABLE:
        is_one_kernel = len(layer.nodes) == 1 and is_op(layer.head, *_INTEGER_TABLES)
        return not is_one_kernel and not is_op(layer.head, "Cast")
    if layer.role is not Role.COMPUTE:
        return False
    return layer.mask is not None or is_op(layer.head, "LayerNormalization", "LogSoftmax")


def is_cheap_in_float(layer: Layer) -> bool:
    """Whether an integer kernel would gain too little to be worth a quantizer."""
    if layer.role is Role.COMPUTE:
        return is_op(layer.head, "Add", "Div", "Mul", "Sub")
    if layer.role is Role.MOVE:
        return traits.moves(layer.head, Motion.RESHAPE, Motion.TRANSPOSE)
    return layer.role is Role.TABLE


def can_give_floats(layer: Layer) -> bool:
    """Whether its integer kernel needs no quantizer behind it."""
    return len(layer.nodes) == 1 and is_op(layer.head, "Gemm", "MatMul")
