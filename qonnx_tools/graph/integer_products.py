"""Writing MatMulInteger, ConvInteger and their kin as float operators.

With static scales the operands come through DequantizeLinear. Dynamic quantization finds a scale in every call, so its
models become float ones with the rounded weights, which are then calibrated like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, constant_of, input_at, is_op, producer, walk
from qonnx_tools.graph.qoperator import RUNTIME_DOMAIN

_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_FUSED_PRODUCTS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_LSTM = "DynamicQuantizeLSTM"
_MOVES = ("Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def is_integer_product(node: Node) -> bool:
    return is_op(node, *_PRODUCTS) or (node.domain == RUNTIME_DOMAIN and node.op in (*_FUSED_PRODUCTS, _LSTM))


def write_integer_products(model: Editor, found: Sequence[tuple[Editor, Node]]) -> None:
    is_dynamic = any(node.op.startswith("DynamicQuantize") for node in walk(model.graph))
    for scope, node in found:
        if node.op == _LSTM:
            _write_lstm(scope, node)
        elif node.op in _FUSED_PRODUCTS:
            _write_product(scope, _split(scope, node))
        else:
            _write_product(scope, node)
    model.tidy()
    if is_dynamic and not any(is_op(node, "QuantizeLinear", "DynamicQuantizeLinear") for node in walk(model.graph)):
        for scope, node in model.walk():
            if is_op(node, "DequantizeLinear"):
                _fold_dequantizer(scope, node)


def _split(scope: Editor, node: Node) -> Node:
    """Into the standard nodes that onnxruntime fused. Returns the product among them."""
    name = node.name
    given = [input_at(node, index) for index in range(7)]
    if node.op == "DynamicQuantizeMatMul":
        source, weights, weight_scale, weight_zero, bias = given[:5]
        codes, scale, zero = (scope.variable(f"{name}_{role}") for role in ("codes", "scale", "zero_point"))
        scope.add_node("DynamicQuantizeLinear", [source], [codes, scale, zero], name)
        codes.shape = source.shape if source else None
    else:
        codes, weights, scale, weight_scale, zero, weight_zero, bias = given
    sums = scope.add("MatMulInteger", [codes, weights, zero, weight_zero], name, node_name=name)
    result = scope.add("Cast", [sums], f"{name}_cast", to=onnx.TensorProto.FLOAT)
    for op, operand in (("Mul", scale), ("Mul", weight_scale), ("Add", bias)):
        if operand is not None:
            result = scope.add(op, [result, operand], f"{name}_{op}")
    scope.compute_as(node.outputs[0], result)
    return sums.inputs[0]


@dataclass
class _Tail:
    """What turns the sums into real values: `(sums + bias) * factors`."""

    result: Value
    factors: list[Value]
    bias: Array | None = None


def _tail(scope: Editor, sums: Value) -> _Tail | None:
    reader = scope.only_reader(sums)
    bias = None
    if is_op(reader, "Add"):
        assert reader is not None
        bias = constant_of(_other(reader, sums))
        reader = None if bias is None else scope.only_reader(reader.outputs[0])
    if reader is None:
        return None
    if is_op(reader, "DequantizeLinear") and (scale := constant_of(reader.inputs[1])) is not None:
        zero_point = input_at(reader, 2)
        zeros = np.zeros(()) if zero_point is None else constant_of(zero_point)
        if zeros is None or zeros.any() or reader.attrs.get("block_size") or (scale.size > 1 and sums.shape is None):
            return None
        return _Tail(reader.outputs[0], [scope.constant(_along_axis(scale, reader), reader.name)], bias)
    if not is_op(reader, "Cast") or reader.attrs["to"] != onnx.TensorProto.FLOAT:
        return None
    tail = _Tail(reader.outputs[0], [], bias)
    while (following := scope.only_reader(tail.result)) and is_op(following, "Mul"):
        factors = _factors(_other(following, tail.result))
        if not all(constant_of(each) is not None or is_op(producer(each), "DynamicQuantizeLinear") for each in factors):
            break
        tail.factors += factors
        tail.result = following.outputs[0]
    return tail


def _other(node: Node, value: Value) -> Value:
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def _factors(value: Value) -> list[Value]:
    source = producer(value)
    if source is not None and is_op(source, "Mul"):
        return [factor for operand in source.inputs for factor in _factors(operand)]
    return [value]


def _along_axis(parameter: Array, dequantizer: Node) -> Array:
    """In the shape in which it broadcasts to the node's input."""
    if parameter.size == 1:
        return parameter.reshape(())
    rank = len(dequantizer.inputs[0].shape)
    return parameter.reshape(-1, *[1] * (rank - 1 - dequantizer.attrs.get("axis", 1) % rank))


def _write_product(scope: Editor, node: Node) -> None:
    """It stays as it is if a scale that is found in each call cannot be accounted for."""
    sums = node.outputs[0]
    tail = _tail(scope, sums)
    factors = list(tail.factors) if tail else []
    sources = [_dynamic_source(node, index, factors) for index in (0, 1)]
    arrays = [array for array in map(constant_of, factors) if array is not None]
    is_dynamic = [is_op(producer(value), "DynamicQuantizeLinear") for value in node.inputs[:2]]
    if len(arrays) < len(factors) or is_dynamic != [source is not None for source in sources]:
        return
    if any(is_dynamic) and tail and tail.bias is not None:
        return
    factor = np.ones(())
    for array in arrays:
        factor = factor * array

    # Codes are read with the scale that they were written with, and the second operand takes the rest of the factor.
    scales = [np.ones(()), np.ones(())]
    remainder = factor
    if tail:
        scales = [_written_scale(value) for value in node.inputs[:2]]
        remainder = factor / (scales[0] * scales[1])
        if constant_of(node.inputs[1]) is not None and _is_per_channel(node, remainder) and (remainder > 0).all():
            scales[1] = np.squeeze(remainder)
            remainder = np.ones(())
    # Bare sums must be exact, and only a layer with weights keeps them in 32 bits.
    is_layer = constant_of(node.inputs[1]) is not None and _stated_zero_points(node, 0) is not None
    read = _dequantized if tail or is_layer else _cast
    operands = [source or read(scope, node, index, scales[index]) for index, source in enumerate(sources)]
    result = scope.add(_PRODUCTS[node.op], operands, node.name, node_name=node.name, **node.attrs)
    if tail is None:
        whole = scope.add("Round", [result], f"{node.name}_whole")  # A Cast alone would cut 6.9999 down to 6.
        scope.compute_as(sums, scope.add("Cast", [whole], f"{node.name}_sums", to=onnx.TensorProto.INT32))
        return
    if not np.allclose(remainder, 1, rtol=1e-6, atol=0):
        result = scope.add("Mul", [result, _floats(scope, remainder, node)], f"{node.name}_scale")
    if tail.bias is not None:
        result = scope.add("Add", [result, _floats(scope, tail.bias * factor, node)], f"{node.name}_bias")
    scope.compute_as(tail.result, result)


def _dynamic_source(node: Node, index: int, factors: list[Value]) -> Value | None:
    """The floats that an operand was dynamically quantized from. Their scale is taken out of the factors."""
    quantizer = producer(node.inputs[index])
    if quantizer is None or not is_op(quantizer, "DynamicQuantizeLinear"):
        return None
    _, scale, zero_point = quantizer.outputs
    position = next((position for position, factor in enumerate(factors) if factor is scale), None)
    if position is None or input_at(node, index + 2) is not zero_point:
        return None
    del factors[position]
    return quantizer.inputs[0]


def _written_scale(codes: Value) -> Array:
    source = producer(codes)
    while source is not None and is_op(source, *_MOVES, "Clip", "Flatten", "MaxPool"):
        source = producer(source.inputs[0])
    scale = constant_of(source.inputs[1]) if source is not None and is_op(source, "QuantizeLinear") else None
    return np.ones(()) if scale is None or scale.size > 1 else scale.astype(np.float64).reshape(())


def _is_per_channel(node: Node, factor: Array) -> bool:
    """Whether it varies along no axis of the result but that of the output channels."""
    weights = node.inputs[1].shape
    if factor.ndim > len(node.outputs[0].shape or weights):
        return False
    axis, channels = (1 - len(weights), weights[0]) if node.op == "ConvInteger" else (-1, weights[-1])
    return factor.size == 1 or (
        len(weights) > 1 and factor.ndim >= -axis and factor.shape[axis] == factor.size == channels
    )


def _stated_zero_points(node: Node, index: int) -> Array | None:
    """Those of an operand, if DequantizeLinear can state them: not those that are inputs, nor one for each row."""
    zero_point = input_at(node, index + 2)
    zeros = np.zeros((), node.inputs[index].dtype) if zero_point is None else constant_of(zero_point)
    if zeros is None or (zeros.size > 1 and (zeros.ndim > 1 or index == 0)):
        return None
    return zeros


def _dequantized(scope: Editor, node: Node, index: int, scale: Array) -> Value:
    zeros = _stated_zero_points(node, index)
    if zeros is None:
        return _cast(scope, node, index, scale)
    codes = node.inputs[index]
    scale, zeros = np.broadcast_arrays(scale, np.squeeze(zeros))
    attributes: dict[str, Any] = {"axis": 0 if node.op == "ConvInteger" else len(codes.shape) - 1} if scale.ndim else {}
    inputs = [codes, _floats(scope, scale, node), scope.constant(zeros, f"{node.name}_zero_point")]
    return scope.add("DequantizeLinear", inputs, f"{node.name}_dequantize", **attributes)


def _cast(scope: Editor, node: Node, index: int, scale: Array) -> Value:
    """The operand's real values, by float arithmetic."""
    codes = node.inputs[index]
    hint = f"{node.name}_dequantize"
    result = scope.add("Cast", [codes], hint, to=onnx.TensorProto.FLOAT)
    is_convolution = node.op == "ConvInteger"
    trailing = [1] * (len(codes.shape) - 1) if is_convolution else [1]
    if (zero_point := input_at(node, index + 2)) is not None:
        zeros = scope.add("Cast", [zero_point], hint, to=onnx.TensorProto.FLOAT)
        if len(zero_point.shape or ()) == 1 and (index == 0 or is_convolution):
            zeros = scope.add("Reshape", [zeros, scope.integers([-1, *trailing], hint)], hint)
        result = scope.add("Sub", [result, zeros], hint)
    if is_convolution and scale.ndim:
        scale = scale.reshape(-1, *trailing)
    return scope.add("Mul", [result, _floats(scope, scale, node)], hint)


def _floats(scope: Editor, values: Array, node: Node) -> Value:
    return scope.constant(np.asarray(values, np.float32), f"{node.name}_constant")


def _write_lstm(scope: Editor, node: Node) -> None:
    """Its weights are transposed, with a scale for each direction or for each of its columns."""
    inputs = [input_at(node, index) for index in range(8)]
    for index, first in ((1, 8), (2, 10)):
        codes, scale, zero_point = (constant_of(input_at(node, each)) for each in (index, first, first + 1))
        if codes is None or scale is None or zero_point is None:
            return
        shape = (len(codes), 1, -1)
        weights = (codes.astype(np.float32) - zero_point.reshape(shape)) * scale.reshape(shape)
        inputs[index] = _floats(scope, weights.transpose(0, 2, 1), node)
    scope.rewire(node, inputs)
    node.op = "LSTM"
    node.domain = None


def _fold_dequantizer(scope: Editor, node: Node) -> None:
    """Of weights, or of the rows that an embedding has picked from them."""
    scale = constant_of(node.inputs[1])
    zero_point = constant_of(input_at(node, 2)) if input_at(node, 2) else np.zeros(())
    moves = []
    codes = node.inputs[0]
    while (source := producer(codes)) is not None and is_op(source, *_MOVES):
        moves.append(source)
        codes = source.inputs[0]
    table = constant_of(codes)
    if (
        table is None
        or scale is None
        or zero_point is None
        or node.attrs.get("block_size")
        or (moves and scale.size > 1)
    ):
        return
    centred = table.astype(np.float32) - _along_axis(zero_point, node)
    result = scope.constant((centred * _along_axis(scale, node)).astype(np.float32), f"{codes.name}_dequantized")
    for move in reversed(moves):
        result = scope.add(move.op, [result, *move.inputs[1:]], move.name, **move.attrs)
    scope.replace(node.outputs[0], result)
