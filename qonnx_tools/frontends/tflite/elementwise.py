"""Arithmetic, functions of one value, comparisons and changes of type."""

import numpy as np

from qonnx_tools.frontends.rewriter import Operand, floats, integers
from qonnx_tools.frontends.tflite.codes import real_type
from qonnx_tools.frontends.tflite.graph import as_array, is_constant
from qonnx_tools.frontends.tflite.layer import Layer, Result, Stored, translates

_SAME_IN_ONNX = {
    "ABS": "Abs",
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SUB": "Sub",
    "TANH": "Tanh",
}


def _operands(layer: Layer) -> list[Operand]:
    layer.follow_layout(*layer.indices)
    return [layer.real(index) for index in layer.indices]


@translates(*_SAME_IN_ONNX)
def same_in_onnx(layer: Layer) -> Operand:
    return layer.add(_SAME_IN_ONNX[layer.kind], *_operands(layer))


@translates("MAXIMUM", "MINIMUM")
def extreme(layer: Layer) -> Operand:
    layer.follow_layout(0, 1)
    op = "Max" if layer.kind == "MAXIMUM" else "Min"
    operands = layer.moved(0), layer.moved(1)
    if real_type(layer.output) != np.int16:
        return layer.add(op, *operands)
    # onnxruntime has neither for this one type.
    return layer.graph.cast(layer.add(op, *(layer.graph.cast(each, np.int32) for each in operands)), np.int16)


@translates("ADD_N")
def total(layer: Layer) -> Operand:
    result, *others = _operands(layer)
    if real_type(layer.output).kind == "f":
        return layer.add("Sum", result, *others)
    for other in others:
        result = layer.add("Add", result, other)
    return result


@translates("NOT_EQUAL")
def not_equal(layer: Layer) -> Operand:
    return layer.add("Not", layer.add("Equal", *_operands(layer)))


@translates("SQUARE", "SQUARED_DIFFERENCE")
def square(layer: Layer) -> Operand:
    operands = _operands(layer)
    base = layer.add("Sub", *operands) if layer.kind == "SQUARED_DIFFERENCE" else operands[0]
    return layer.add("Mul", base, base)


@translates("RSQRT")
def reciprocal_root(layer: Layer) -> Operand:
    return layer.add("Reciprocal", layer.add("Sqrt", *_operands(layer)))


@translates("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def clamp(layer: Layer) -> Operand:
    return layer.clamped(_operands(layer)[0], layer.kind)


@translates("LEAKY_RELU")
def leaky_relu(layer: Layer) -> Operand:
    return layer.add("LeakyRelu", *_operands(layer), alpha=float(layer.option("alpha")))


@translates("GELU")
def gelu(layer: Layer) -> Operand:
    return layer.add("Gelu", *_operands(layer), approximate="tanh" if layer.option("approximate") else "none")


@translates("FLOOR_DIV", "FLOOR_MOD")
def floored_division(layer: Layer) -> Operand:
    dividend, divisor = _operands(layer)
    if real_type(layer.output).kind == "f":
        quotient = layer.add("Floor", layer.add("Div", dividend, divisor))
        return (
            quotient if layer.kind == "FLOOR_DIV" else layer.add("Sub", dividend, layer.add("Mul", quotient, divisor))
        )
    remainder = layer.add("Mod", dividend, divisor)
    return remainder if layer.kind == "FLOOR_MOD" else layer.add("Div", layer.add("Sub", dividend, remainder), divisor)


@translates("ATAN2")
def angle(layer: Layer) -> Operand:
    y, x = _operands(layer)
    zero = floats(0)
    # At the origin any divisor gives an angle of zero.
    is_origin = layer.add("And", layer.add("Equal", x, zero), layer.add("Equal", y, zero))
    principal = layer.add("Atan", layer.add("Div", y, layer.add("Where", is_origin, floats(1), x)))
    half_turn = layer.add("Where", layer.add("Less", y, zero), floats(-np.pi), floats(np.pi))
    return layer.add("Where", layer.add("Less", x, zero), layer.add("Add", principal, half_turn), principal)


@translates("SELECT", "SELECT_V2")
def select(layer: Layer) -> Operand:
    condition = layer.stored(0)
    if layer.kind == "SELECT" and layer.input(0).rank == 1 and layer.output.rank > 1:  # It chooses whole rows.
        condition = layer.add("Unsqueeze", condition, integers(range(1, layer.output.rank)))
    return layer.graph.select(condition, layer.moved(1), layer.moved(2), real_type(layer.output))


@translates("CAST")
def cast(layer: Layer) -> Stored:
    layer.follow_layout(0)
    return Stored(layer.graph.cast(layer.stored(0), layer.output.dtype))


@translates("DEQUANTIZE")
def dequantize(layer: Layer) -> Operand:
    (real,) = _operands(layer)
    return real if layer.input(0).quantization else layer.graph.cast(real, np.float32)


@translates("QUANTIZE")
def quantize(layer: Layer) -> Result:
    """Only here may codes have 32 bits, which ONNX's quantizers do not give."""
    (real,) = _operands(layer)
    source = layer.input(0)
    if source.dtype == np.int32 and (given := source.stated_quantization):
        real = layer.add(
            "Mul", layer.add("Sub", layer.graph.cast(real, np.float32), floats(given.zero_point)), given.scale
        )
    if layer.output.dtype == np.int32 and (wanted := layer.output.stated_quantization):
        steps = layer.add("Add", layer.add("Round", layer.add("Div", real, wanted.scale)), floats(wanted.zero_point))
        return Stored(layer.graph.cast(steps, np.int32))
    return real


@translates("FAKE_QUANT")
def fake_quantize(layer: Layer) -> Operand:
    """The range is nudged until it has a code for zero."""
    (real,) = _operands(layer)
    least = int(layer.option("narrowRange"))
    greatest = 2 ** layer.option("numBits") - 1
    step = floats(layer.option("max") - layer.option("min")) / floats(greatest - least)
    zero = np.clip(np.floor(least - layer.option("min") / step + 0.5), least, greatest)
    clipped = layer.add("Clip", real, floats((least - zero) * step), floats((greatest - zero) * step))
    return layer.add("Mul", layer.add("Round", layer.add("Div", clipped, floats(step))), floats(step))


@translates("DENSIFY")
def densify(layer: Layer) -> Stored:
    """Sparse constants are dense once they are read."""
    return Stored(layer.constant(0))


@translates("ZEROS_LIKE")
def zeros_like(layer: Layer) -> Stored:
    return Stored(layer.add("Expand", np.zeros((), layer.output.dtype), layer.shape(0)))


@translates("FILL")
def fill(layer: Layer) -> Result:
    value = layer.stored(1)
    if is_constant(value):
        return Stored(layer.add("Expand", as_array(value), layer.sizes(0)))
    return layer.add("Expand", layer.moved(1), layer.sizes(0))
