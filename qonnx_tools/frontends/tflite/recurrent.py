"""The fused LSTM and SVDF. Their variable tensors are state, which no call resets."""

from dataclasses import replace
from typing import Any

import numpy as np

from qonnx_tools.frontends.rewriter import Operand, floats, integers
from qonnx_tools.frontends.tflite.codes import dequantized, quantized, rounded, summand
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, Quantization, Tensor
from qonnx_tools.frontends.tflite.graph import Graph
from qonnx_tools.frontends.tflite.layer import FROM_SOURCE, Layer, Result, Stored, translates

_INPUT_WEIGHTS = (1, 2, 4, 3)
_RECURRENT_WEIGHTS = (5, 6, 8, 7)
_BIASES = (12, 13, 15, 14)
"""The inputs of the input, forget and output gates, which share their function, and then those of the candidate."""
_HIDDEN, _CELL = 18, 19
_VARIANTS = {"peepholes": 10, "a projection": 16, "layer normalization": 21}
_GATE_SCALE = 2.0**-12
_ACTIVATED_SCALE = 2.0**-15
"""The integer kernel's steps before and after the function of a gate."""


def _activated(layer: Layer, graph: Graph, real: Operand) -> Operand:
    """Unlike convolutions, these kernels apply any fused activation."""
    match layer.option("activation", "NONE"):
        case "TANH":
            return graph.add("Tanh", real)
        case "SIGN_BIT":
            return graph.cast(graph.add("Less", real, floats(0)), np.float32)
        case "RELU":
            return graph.add("Relu", real)
        case "RELU6":
            return graph.add("Clip", real, floats(0), floats(6))
        case "RELU_N1_TO_1":
            return graph.add("Clip", real, floats(-1), floats(1))
    return real


class _Cell:
    """One step of an LSTM. With integers, it rounds wherever the kernel does."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.graph = Graph(layer.graph)
        self.source, self.hidden, self.cell = (layer.input(index) for index in (0, _HIDDEN, _CELL))
        self.is_quantized = self.source.quantization is not None

    def step(self, frame: Operand, hidden: Operand, cell: Operand) -> tuple[Operand, Operand]:
        """From and to values as they are stored."""
        add = self.graph.add
        from_input = self._product(frame, self.source, _INPUT_WEIGHTS, with_bias=True)
        from_hidden = self._product(hidden, self.hidden, _RECURRENT_WEIGHTS, with_bias=False)
        sums = self._rounded(add("Add", from_input, from_hidden), _GATE_SCALE)
        units = self.cell.shape[-1]
        gates, candidate = self.graph.add_several("Split", 2, sums, integers([3 * units, units]), axis=1)
        gates = self._rounded(add("Sigmoid", gates), _ACTIVATED_SCALE)
        admit, keep, show = self.graph.add_several("Split", 3, gates, axis=1, num_outputs=3)
        kept = rounded(self.graph, add("Mul", keep, dequantized(self.graph, cell, self.cell)), self.cell)
        admitted = rounded(self.graph, add("Mul", admit, self._squashed(candidate)), self.cell)
        total = add("Add", kept, admitted)
        if (limit := self.layer.option("cellClip")) > 0:
            total = add("Clip", total, floats(-limit), floats(limit))
        cell = quantized(self.graph, total, self.cell)
        shown = add("Mul", show, self._squashed(dequantized(self.graph, cell, self.cell)))
        return quantized(self.graph, shown, self.hidden), cell

    def _squashed(self, real: Operand) -> Operand:
        if self.is_quantized:
            return self._rounded(self.graph.add("Tanh", real), _ACTIVATED_SCALE)
        return _activated(self.layer, self.graph, real)

    def _rounded(self, real: Operand, scale: float) -> Operand:
        if not self.is_quantized:
            return real
        like = replace(
            self.cell, dtype=np.dtype(np.int16), stated_quantization=Quantization(floats(scale), integers(0))
        )
        return rounded(self.graph, real, like)

    def _product(self, stored: Operand, source: Tensor, indices: tuple[int, ...], with_bias: bool) -> Operand:
        """Of all four gates at once."""
        layer = self.layer
        bias = np.concatenate([layer.constant(index) for index in _BIASES])
        if not self.is_quantized:
            weights = np.concatenate([np.asarray(layer.weights(index)) for index in indices])
            return self.graph.add("Gemm", stored, weights, *[bias] * with_bias, transB=1)
        parts = [layer.input(index) for index in indices]
        scales = [np.broadcast_to(part.quantization.scale, part.shape[:1]) for part in parts if part.quantization]
        scale = np.concatenate(scales)
        joined = replace(parts[0], stated_quantization=Quantization(scale, np.zeros(scale.shape, np.int64)))
        codes = np.concatenate([layer.constant(index) for index in indices])
        operands = [dequantized(self.graph, stored, source), dequantized(self.graph, codes, joined)]
        if with_bias:
            operands.append(summand(self.graph, bias, source, joined))
        return self._rounded(self.graph.add("Gemm", *operands, transB=1), _GATE_SCALE)


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(layer: Layer) -> Stored:
    variants = [name for name, index in _VARIANTS.items() if layer.has(index)]
    if not layer.has(_INPUT_WEIGHTS[0]):
        variants.append("coupled gates")
    if layer.option("diagonalRecurrentTensors"):
        variants.append("diagonal weights")
    if variants:
        raise CannotReadError(f"an LSTM with {variants[0]} is not read. {FROM_SOURCE}")
    cell = _Cell(layer)
    state = layer.scope.state
    body = cell.graph
    hidden, memory, frame = (body.input(tensor.dtype) for tensor in (cell.hidden, cell.cell, cell.source))
    following = cell.step(frame, hidden, memory)
    for value, tensor in zip((*following, following[0]), (cell.hidden, cell.cell, cell.hidden), strict=True):
        body.output(value, tensor.dtype)
    axes = [0 if layer.option("timeMajor") else 1]
    carried = [state.read(tensor, tensor) for tensor in (cell.hidden, cell.cell)]
    form: dict[str, Any] = {"num_scan_inputs": 1, "scan_input_axes": axes, "scan_output_axes": axes}
    *finals, sequence = layer.graph.add_node("Scan", 3, *carried, layer.stored(0), body=body.proto, **form)
    for tensor, final in zip((cell.hidden, cell.cell), finals, strict=True):
        state.write(tensor, final, tensor)
    return Stored(sequence)


@translates("SVDF")
def svdf(layer: Layer) -> Result:
    """A dense layer gives features, and a filter over their last frames gives each unit."""
    graph = layer.graph
    variable = layer.input(4)
    filters, frames = layer.input(2).shape
    rank = layer.option("rank")
    newest = rounded(graph, layer.add("Gemm", layer.real(0), layer.weights(1), transB=1), variable)
    window = layer.add("Unsqueeze", newest, integers([1]))
    if frames > 1:
        # The oldest frame is never read again. With frames outermost, the history needs no copy to be filtered.
        shape = (variable.shape[0], frames - 1, filters)
        history = replace(variable, shape=shape, sizes=shape)
        past = dequantized(graph, layer.scope.state.read(variable, history), variable)
        window = rounded(graph, layer.add("Concat", past, window, axis=1), variable)
        kept = layer.add("Slice", window, integers([1]), integers([frames]), integers([1]))
        layer.scope.state.write(variable, quantized(graph, kept, variable), history)
    window = rounded(graph, layer.add("Transpose", window, perm=[0, 2, 1]), variable)
    taps = layer.constant(2).reshape(filters // rank, rank, frames)
    quantization = layer.input(2).quantization
    weights = quantization.dequantize(taps) if quantization and not variable.quantization else taps
    operands = [window, dequantized(graph, taps, layer.input(2)) if variable.quantization else weights]
    result = layer.add("Conv", *operands, layer.bias(3, variable, layer.input(2)), group=filters // rank)
    result = layer.add("Flatten", rounded(graph, result, layer.output))
    return Stored(quantized(graph, result, layer.output) if variable.quantization else _activated(layer, graph, result))
