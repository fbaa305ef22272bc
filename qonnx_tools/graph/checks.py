"""Faults of a model that are found before any work is done on it."""

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.limits import MAX_NESTING, MAX_NODES, MAX_WEIGHT
from qonnx_tools.graph.nodes import Node, Value, constant_of, describe, walk
from qonnx_tools.graph.reader import bodies_of
from qonnx_tools.graph.shapes import check_size

_DIVERGED = "Training has probably diverged: export an earlier checkpoint."
_STORED_GAPS = "A KNNImputer keeps such samples, which is not supported: train with a SimpleImputer."
_NEED_FINITE_WEIGHTS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul", "RNN")


def check_structure(proto: onnx.ModelProto) -> None:
    if not proto.graph.output:
        raise QonnxError("the model has no outputs. Export it again.")
    if _NodeCounter(proto).count(proto.graph, depth=0) > MAX_NODES:
        raise QonnxError(f"the model has more than {MAX_NODES:,} nodes, which is the limit.")


class _NodeCounter:
    """Counts nodes as they will be once functions are inlined, without inlining them."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._functions = {
            (function.domain, function.name, function.overload): function for function in proto.functions
        }
        self._counts: dict[tuple[int, int], int] = {}
        """By function and depth. Functions that call each other many times would otherwise take exponential time."""

    def count(self, graph: onnx.GraphProto | onnx.FunctionProto, depth: int) -> int:
        if depth > MAX_NESTING:
            raise QonnxError(
                f'"{graph.name}" lies within more than {MAX_NESTING} loops, branches or functions, which is the limit.'
            )
        total = len(graph.node)
        for node in graph.node:
            total += sum(self.count(body, depth + 1) for body in bodies_of(node))
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                key = id(function), depth
                if key not in self._counts:
                    self._counts[key] = self.count(function, depth + 1)
                total += self._counts[key]
        return total


def check_constants(model: Editor) -> None:
    """Infinities are fine as masks and bounds, but not as weights."""
    max_abs: dict[int, float] = {}
    for node in walk(model.graph):
        for value in node.inputs:
            array = constant_of(value)
            if array is None or array.dtype.kind != "f":
                continue
            if id(value) not in max_abs:
                check_size(value)
                max_abs[id(value)] = float(np.abs(array).max(initial=0))
            if fault := _fault(node, value, max_abs[id(value)]):
                advice = _STORED_GAPS if node.op == "IsNaN" else _DIVERGED
                raise QonnxError(f'{describe(node)}: its constant "{value.name}" contains {fault}. {advice}')


def _fault(node: Node, value: Value, max_abs: float) -> str | None:
    if np.isnan(max_abs):
        return "NaN"
    if node.op not in _NEED_FINITE_WEIGHTS:
        return None
    if np.isinf(max_abs):
        return "an infinity"
    if max_abs > MAX_WEIGHT and value is node.inputs[1]:
        return f"a weight of {max_abs:.3g}"
    return None
