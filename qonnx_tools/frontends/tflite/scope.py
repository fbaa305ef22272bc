"""Translating the operators of a subgraph in order, and what each of its tensors holds."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.frameworks import explained
from qonnx_tools.frontends.rewriter import Operand, integers
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, File, Operator, Subgraph, Tensor
from qonnx_tools.frontends.tflite.graph import Graph, as_array, is_constant
from qonnx_tools.frontends.tflite.layer import (
    IMAGE_RANK,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    TRANSLATIONS,
    Layer,
    Stored,
)
from qonnx_tools.frontends.tflite.state import State
from qonnx_tools.frontends.tflite.unknown import keep_as_node
from qonnx_tools.graph.limits import MAX_NESTING


class Held(NamedTuple):
    operand: Operand
    is_channels_first: bool = False


class Scope:
    def __init__(self, file: File, place: str, graph: Graph, state: State, depth: int = 0) -> None:
        self.file = file
        self.place = place
        self.graph = graph
        self.state = state
        self._depth = depth
        self._values: dict[Tensor, Held] = {}

    def inner(self, graph: Graph | None = None, state: State | None = None) -> "Scope":
        """For a body. By default its nodes join this scope's."""
        if self._depth >= MAX_NESTING:
            raise CannotReadError(f"it nests more than {MAX_NESTING} subgraphs. Simplify the model")
        return Scope(self.file, self.place, graph or self.graph, state or self.state, self._depth + 1)

    def bind(self, tensor: Tensor, operand: Operand, is_channels_first: bool = False) -> None:
        self._values[tensor] = Held(operand, is_channels_first)

    def bind_all(self, tensors: Iterable[Tensor], operands: Iterable[Operand]) -> None:
        for tensor, operand in zip(tensors, operands, strict=True):
            self.bind(tensor, operand)

    def held(self, tensor: Tensor) -> Held:
        if tensor in self._values:
            return self._values[tensor]
        if tensor.data is None:
            raise CannotReadError(f'it reads "{tensor.name}", which nothing computes. Convert the model again')
        return Held(tensor.data)

    def read(self, tensor: Tensor, channels_first: bool = False) -> Operand:
        """In that layout. What has fewer axes than an image is made to broadcast with one."""
        operand, is_channels_first = self.held(tensor)
        if is_channels_first == channels_first or (tensor.rank < IMAGE_RANK and math.prod(tensor.shape) == 1):
            return operand
        sizes = (1,) * (IMAGE_RANK - tensor.rank) + tensor.sizes
        if is_channels_first:
            return self._transposed(operand, [sizes[axis] for axis in TO_CHANNELS_FIRST], TO_CHANNELS_LAST)
        if tensor.rank < IMAGE_RANK:
            operand = self.graph.add("Unsqueeze", operand, integers(range(IMAGE_RANK - tensor.rank)))
        return self._transposed(operand, sizes, TO_CHANNELS_FIRST)

    def read_flat(self, tensor: Tensor) -> Operand:
        """With its elements in the file's order, but in any shape."""
        operand, is_channels_first = self.held(tensor)
        return operand if is_channels_first and _keeps_order(tensor.sizes, TO_CHANNELS_FIRST) else self.read(tensor)

    def _transposed(self, operand: Operand, sizes: Sequence[int | None], order: list[int]) -> Operand:
        if is_constant(operand):
            return np.ascontiguousarray(as_array(operand).transpose(order))
        if _keeps_order(sizes, order) and sizes.count(None) <= 1:
            return self.graph.add("Reshape", operand, integers([sizes[axis] or -1 for axis in order]))
        return self.graph.add("Transpose", operand, perm=order)

    def call(self, subgraph: Subgraph, arguments: Iterable[Operand]) -> list[Operand]:
        self.bind_all(subgraph.inputs, arguments)
        self.translate(subgraph.operators)
        return [self.read(tensor) for tensor in subgraph.outputs]

    def translate(self, operators: Iterable[Operator]) -> None:
        for operator in operators:
            described = f'{self.place}: "{operator.name}" ({operator.kind})'
            self.graph.layer = operator.name
            with explained(described, "does not fit its inputs", "Convert the model again."):
                try:
                    self._translate(Layer(operator, self))
                except CannotReadError as error:
                    raise QonnxError(f"{described}: {error}.") from error

    def _translate(self, layer: Layer) -> None:
        found = TRANSLATIONS.get(layer.kind, keep_as_node)(layer)
        results = [found] if isinstance(found, Stored | str | np.ndarray | np.generic) else list(found)
        self.graph.layer = layer.operator.name
        for tensor, result in zip(layer.operator.outputs, results, strict=True):
            self.bind(tensor, layer.finish(result, tensor), layer.is_channels_first and tensor.rank == IMAGE_RANK)


def _keeps_order(sizes: Sequence[int | None], order: list[int]) -> bool:
    """Whether the transpose moves only axes of size 1."""
    moving = [axis for axis in order if sizes[axis] != 1]
    return moving == sorted(moving)
