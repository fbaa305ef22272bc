"""Between a tensor as the file stores it and the real values that it stands for."""

from dataclasses import replace
from typing import Any

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.rewriter import Operand, floats
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, Quantization, Tensor
from qonnx_tools.frontends.tflite.graph import Graph


def real_type(tensor: Tensor) -> np.dtype[np.generic]:
    return np.dtype(np.float32) if tensor.quantization else tensor.dtype


def dequantized(graph: Graph, stored: Operand, tensor: Tensor, quantization: Quantization | None = None) -> Operand:
    """`quantization` takes the place of the tensor's own. Constants stay codes behind a DequantizeLinear."""
    quantization = quantization or tensor.quantization
    if quantization is None:
        return stored
    axis: dict[str, Any] = {"axis": quantization.axis} if quantization.scale.ndim else {}
    return graph.add_node("DequantizeLinear", 1, stored, *_parameters(quantization, tensor), **axis)[0]


def quantized(graph: Graph, real: Operand, tensor: Tensor) -> Operand:
    quantization = tensor.quantization
    if quantization is None:
        return real
    if quantization.scale.ndim:
        raise CannotReadError(f'its result "{tensor.name}" has several scales. Convert the model again')
    return graph.add("QuantizeLinear", real, *_parameters(quantization, tensor))


def rounded(graph: Graph, real: Operand, tensor: Tensor) -> Operand:
    """The real values that are left once they were stored in the tensor."""
    return dequantized(graph, quantized(graph, real, tensor), tensor)


def summand(graph: Graph, bias: Array, source: Tensor, weights: Tensor) -> Operand:
    """The real values of a bias. Kernels add its codes to their sums, whatever scale the file states for it."""
    if source.quantization is None or weights.quantization is None:
        raise CannotReadError("it has an integer bias, but no scales. Convert the model again")
    scale = floats(source.quantization.scale * weights.quantization.scale)
    quantization = Quantization(scale, np.zeros(scale.shape, np.int64))
    narrow = bias.astype(np.int32).ravel()
    if (narrow != bias.ravel()).any():  # ONNX has no codes of 64 bits.
        return quantization.dequantize(bias.ravel())
    return dequantized(graph, narrow, replace(weights, dtype=narrow.dtype), quantization)


def real_limits(tensor: Tensor) -> tuple[float, float]:
    """The values beyond which all round to its least or its greatest code."""
    if tensor.quantization is None:
        return -np.inf, np.inf
    codes = np.iinfo(tensor.dtype)
    low, high = (
        floats([codes.min + 0.49, codes.max - 0.49]) - tensor.quantization.zero_point
    ) * tensor.quantization.scale
    return float(low), float(high)


def _parameters(quantization: Quantization, tensor: Tensor) -> tuple[Array, Array]:
    return quantization.scale, quantization.zero_point.astype(tensor.dtype)
