"""What a file keeps from one call to the next, as pairs of an input and an output."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.rewriter import Operand
from qonnx_tools.frontends.tflite.codes import dequantized, quantized, real_type
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, Tensor
from qonnx_tools.frontends.tflite.graph import Graph

_STARTED = Tensor("started", np.dtype(bool), (1,), (1,))


@dataclass
class State:
    """A variable is known by any key. Its port holds real values, so that a reset gives it the code of zero."""

    graph: Graph | None
    """The outermost one. None within a loop, where no variable may be used."""
    initial: dict[Hashable, Array] = field(default_factory=dict)
    current: dict[Hashable, Operand] = field(default_factory=dict)
    tensors: dict[Hashable, Tensor] = field(default_factory=dict)
    """For each variable that was used, a tensor like it."""
    ports: dict[Hashable, str] = field(default_factory=dict)

    def read(self, key: Hashable, like: Tensor) -> Operand:
        self.tensors.setdefault(key, like)
        return self.current[key] if key in self.current else self._carried(key)

    def write(self, key: Hashable, stored: Operand, like: Tensor) -> None:
        self._outermost()
        self.tensors.setdefault(key, like)
        self.current[key] = stored

    def branch(self) -> "State":
        """One whose writes this one does not see."""
        return replace(self, current=dict(self.current))

    def finish(self) -> list[str]:
        """Adds an output for each input that was added, and returns the names of their variables."""
        graph = self._outermost()
        for key in self.ports:
            tensor = self.tensors[key]
            following = np.ones(1, bool) if key is _STARTED else self.read(key, tensor)
            graph.output(dequantized(graph, following, tensor), real_type(tensor), tensor.shape)
        return [key if isinstance(key, str) else self.tensors[key].name for key in self.ports]

    def _carried(self, key: Hashable) -> Operand:
        """The value that the last call left."""
        graph = self._outermost()
        tensor = self.tensors[key]
        if key not in self.ports:
            self.ports[key] = graph.input(real_type(tensor), tensor.shape)
        stored = quantized(graph, self.ports[key], tensor)
        initial = self.initial.get(key)
        zero = tensor.quantization.zero_point if tensor.quantization else 0
        if initial is None or (initial == zero).all():
            return stored
        # State is zeros after a reset, so a flag tells the first call to take the initial values.
        carried, first = (dequantized(graph, each, tensor) for each in (stored, initial))
        return quantized(graph, graph.select(self.read(_STARTED, _STARTED), carried, first, real_type(tensor)), tensor)

    def _outermost(self) -> Graph:
        if self.graph is None:
            raise CannotReadError("it keeps state inside a loop. Unroll the loop when you convert the model")
        return self.graph
