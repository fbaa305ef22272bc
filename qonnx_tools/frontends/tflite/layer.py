"""One operator of the file while it is translated, and the table of translations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.rewriter import Operand, floats, integers
from qonnx_tools.frontends.tflite.codes import dequantized, quantized, real_limits, real_type, summand
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, Operator, Quantization, Tensor
from qonnx_tools.frontends.tflite.graph import as_array, is_constant

if TYPE_CHECKING:
    from qonnx_tools.frontends.tflite.scope import Scope

FROM_SOURCE = "Start from the Keras or PyTorch model instead"
TO_CHANNELS_FIRST = [0, 3, 1, 2]
TO_CHANNELS_LAST = [0, 2, 3, 1]
IMAGE_RANK = 4

_CLAMPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_CLAMP_NAMES = {"RELU": "Relu", "RELU6": "Relu6", "RELU_N1_TO_1": "Relu1"}


class Stored(NamedTuple):
    """A result that is in its tensor's own type already."""

    operand: Operand


Result = Operand | Stored
Translation = Callable[["Layer"], Result | Sequence[Result]]

TRANSLATIONS: dict[str, Translation] = {}


def translates(*kinds: str) -> Callable[[Translation], Translation]:
    """The function returns the real values of each result. They are then activated and quantized as the file says."""

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(kinds, translation))
        return translation

    return register


class Layer:
    """Inputs are asked for by their position."""

    def __init__(self, operator: Operator, scope: "Scope") -> None:
        self.operator = operator
        self.scope = scope
        self.graph = scope.graph
        self.add = scope.graph.add
        self.kind = operator.kind
        self.is_channels_first = False
        """Whether its inputs come, and its results go, in ONNX's layout of images."""

    def option(self, name: str, default: Any = 0) -> Any:
        found = self.operator.options.get(name)
        return default if found is None else found

    def custom_options(self) -> dict[str, Any]:
        from flatbuffers import flexbuffers

        packed = self.option("custom", b"")
        return dict(flexbuffers.Loads(packed)) if packed else {}

    def has(self, index: int) -> bool:
        return index < len(self.operator.inputs) and self.operator.inputs[index] is not None

    def input(self, index: int) -> Tensor:
        if not self.has(index):
            raise CannotReadError(f"it lacks its input {index}. Convert the model again")
        tensor = self.operator.inputs[index]
        assert tensor
        return tensor

    @property
    def indices(self) -> range:
        return range(len(self.operator.inputs))

    @property
    def output(self) -> Tensor:
        return self.operator.outputs[0]

    def follow_layout(self, *indices: int) -> None:
        """For an operator that works in either layout: it takes that of these inputs, which saves two transposes."""
        tensors = [self.input(index) for index in indices]
        if all(tensor.rank <= IMAGE_RANK for tensor in tensors):
            self.is_channels_first = any(self.scope.held(tensor).is_channels_first for tensor in tensors)

    def axis(self, axis: int, rank: int) -> int:
        """Where an axis of the file lies in this layer's layout."""
        if not -rank <= axis < rank:
            raise CannotReadError(f"it works on axis {axis} of {rank}. Convert the model again")
        return TO_CHANNELS_FIRST.index(axis % rank) if self.is_channels_first else axis % rank

    def stored(self, index: int) -> Operand:
        """Codes, if the input is quantized."""
        return self.scope.read(self.input(index), self.is_channels_first)

    def real(self, index: int) -> Operand:
        tensor = self.input(index)
        quantization = tensor.quantization
        if quantization and quantization.scale.ndim and self.is_channels_first:
            quantization = replace(quantization, axis=self.axis(quantization.axis - tensor.rank, IMAGE_RANK))
        return self._real(self.stored(index), tensor, quantization)

    def moved(self, index: int) -> Operand:
        """For kernels that copy or compare codes, and never look at the scale of their input."""
        tensor = self.input(index)
        if tensor.dtype != self.output.dtype:
            return self.real(index)
        return dequantized(self.graph, self.stored(index), self.output)

    def weights(self, index: int, order: list[int] | None = None) -> Operand:
        """Real values, with their axes in that order whatever the layout."""
        tensor = self.input(index)
        stored = self.scope.read(tensor)
        quantization = tensor.quantization
        if order:
            stored = (
                as_array(stored).transpose(order) if is_constant(stored) else self.add("Transpose", stored, perm=order)
            )
            quantization = quantization and quantization.transposed(order)
        return self._real(stored, tensor, quantization)

    def bias(self, index: int, source: Tensor, weights: Tensor) -> Operand | None:
        if not self.has(index):
            return None
        tensor = self.input(index)
        if tensor.dtype.kind == "f":
            return self.scope.read(tensor)
        return summand(self.graph, self.constant(index), source, weights)

    def constant(self, index: int) -> Array:
        found = self.scope.read(self.input(index))
        if not is_constant(found):
            raise CannotReadError(
                f'"{self.input(index).name}" is computed, and must be constant. Convert the model with fixed sizes'
            )
        return as_array(found)

    def numbers(self, index: int) -> list[int]:
        return list(self.constant(index).ravel().tolist())

    def require_fixed(self, index: int, axes: Iterable[int]) -> None:
        tensor = self.input(index)
        if any(tensor.sizes[axis] is None for axis in axes):
            raise CannotReadError(f'"{tensor.name}" has a dynamic size. Convert the model with fixed sizes')

    def sizes(self, index: int) -> Operand:
        """An input that holds sizes or positions, as the int64 that ONNX wants. It may be computed."""
        return self.graph.cast(self.scope.read(self.input(index)), np.int64)

    def shape(self, index: int) -> Operand:
        """That of an input, in the file's layout."""
        tensor = self.input(index)
        if None not in tensor.sizes:
            return integers(tensor.shape)
        held = self.scope.held(tensor)
        shape = self.add("Shape", held.operand)
        return self.add("Gather", shape, integers(TO_CHANNELS_LAST)) if held.is_channels_first else shape

    def clamped(self, real: Operand, activation: str, name: str = "") -> Operand:
        low, high = _CLAMPS[activation]
        least, greatest = real_limits(self.output)
        if low <= least and high >= greatest:  # The quantizer behind it does the same.
            return real
        dtype = real_type(self.output)
        if high == np.inf:
            return (
                self.add("Relu", real, name=name) if dtype.kind == "f" else self.add("Max", real, np.zeros((), dtype))
            )
        return self.add("Clip", real, np.array(low, dtype), np.array(high, dtype), name=name)

    def finish(self, result: Result, tensor: Tensor) -> Operand:
        """What the tensor holds."""
        if isinstance(result, Stored):
            return result.operand
        activation = self.option("activation", "NONE")
        if activation in _CLAMP_NAMES:  # These kernels only clamp, so TANH and SIGN_BIT do nothing.
            result = self.clamped(result, activation, _CLAMP_NAMES[activation])
        return quantized(self.graph, result, tensor)

    def _real(self, stored: Operand, tensor: Tensor, quantization: Quantization | None) -> Operand:
        """Quantized weights of a layer that computes in float ("dynamic range") are floats, to be quantized anew."""
        if quantization and is_constant(stored) and self.output.dtype.kind == "f":
            return quantization.dequantize(as_array(stored))
        if not quantization and self.output.quantization and tensor.dtype == self.output.dtype:
            # Converters give a tensor of zeros the scale zero.
            return self.add("Mul", self.graph.cast(stored, np.float32), floats(0))
        return dequantized(self.graph, stored, tensor, quantization)
