"""Operators that work along axes: reductions, running sums and normalizations."""

import numpy as np

from qonnx_tools.frontends.rewriter import Operand, floats, integers
from qonnx_tools.frontends.tflite.layer import IMAGE_RANK, Layer, Stored, translates

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}
_GLOBAL_POOLS = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}


@translates(*_REDUCTIONS)
def reduction(layer: Layer) -> Operand:
    op = _REDUCTIONS[layer.kind]
    rank = layer.input(0).rank
    keeps_axes = int(layer.option("keepDims"))
    is_spatial = rank == IMAGE_RANK and {axis % rank for axis in layer.numbers(1)} == {1, 2}
    if keeps_axes or is_spatial:
        layer.follow_layout(0)
    axes = integers(sorted({layer.axis(axis, rank) for axis in layer.numbers(1)} if rank else ()))
    source = layer.moved(0) if op in ("ReduceMax", "ReduceMin") else layer.real(0)
    if not axes.size:
        return source
    if op in _GLOBAL_POOLS and is_spatial and layer.is_channels_first and layer.output.dtype.kind == "f":
        pooled = layer.add(_GLOBAL_POOLS[op], source)
        return pooled if keeps_axes else layer.add("Squeeze", pooled, axes)
    return layer.add(op, source, axes, keepdims=keeps_axes)


@translates("ARG_MAX", "ARG_MIN")
def position_of_extreme(layer: Layer) -> Stored:
    (axis,) = layer.numbers(1)
    op = "ArgMax" if layer.kind == "ARG_MAX" else "ArgMin"
    return Stored(layer.graph.cast(layer.add(op, layer.real(0), axis=axis, keepdims=0), layer.output.dtype))


@translates("CUMSUM")
def running_sum(layer: Layer) -> Operand:
    (axis,) = layer.numbers(1)
    exclusive = int(layer.option("exclusive"))
    return layer.add("CumSum", layer.real(0), integers(axis), exclusive=exclusive, reverse=int(layer.option("reverse")))


@translates("SOFTMAX")
def softmax(layer: Layer) -> Operand:
    beta = layer.option("beta")
    scores = layer.real(0)
    return layer.add("Softmax", scores if beta == 1 else layer.add("Mul", scores, floats(beta)))


@translates("LOG_SOFTMAX")
def log_softmax(layer: Layer) -> Operand:
    return layer.add("LogSoftmax", layer.real(0))


@translates("L2_NORMALIZATION")
def unit_length(layer: Layer) -> Operand:
    return layer.add("LpNormalization", layer.real(0), axis=-1, p=2)


@translates("LOCAL_RESPONSE_NORMALIZATION")
def local_response(layer: Layer) -> Operand:
    """ONNX divides alpha by the size of the window."""
    layer.is_channels_first = True
    size = 2 * layer.option("radius") + 1
    alpha, beta, bias = (float(np.float32(layer.option(key))) for key in ("alpha", "beta", "bias"))
    return layer.add("LRN", layer.real(0), size=size, alpha=alpha * size, beta=beta, bias=bias)
