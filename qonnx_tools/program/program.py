"""A whole program, and how floats enter and leave it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.program.steps import Step, all_ops, map_tensors
from qonnx_tools.program.tensor import Buffer, MemorySpace, Tensor

IMAGE_RANK = 4
MOST_COLOURS = 4
PCM_FULL_SCALE = 2**15


class Length(NamedTuple):
    """How far an output is in use along one axis. Zeros fill the rest."""

    axis: int
    output: int
    """The number of the output that holds it."""


class IntegerSamples(NamedTuple):
    """An input as a sensor gives it. The model takes `sample * gain + offset`, whose arrays broadcast to the input."""

    types: tuple[np.dtype[Any], ...]
    """Those that firmware may have them in."""
    gain: Array
    offset: Array


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output, laid out row-major in its ONNX shape unless it is interleaved.

    `gain` and `offset` are float32 arrays that broadcast to its tensor. They apply to an input before it is
    quantized, and to an output after it is dequantized. A port of floats has neither.
    """

    name: str
    tensor: Tensor
    is_integer: bool = False
    """Whether the ONNX model itself takes or gives the codes."""
    gain: Array = field(default_factory=lambda: np.ones((), np.float32))
    offset: Array = field(default_factory=lambda: np.zeros((), np.float32))
    gain_encoding: Encoding | None = None
    """One whose codes give exactly `gain`, if C is to hold those in place of floats. The next is for `offset`."""
    offset_encoding: Encoding | None = None
    has_several_scales: bool = False
    """Whether the model quantizes parts of an integer port differently, so that no one scale is true of it."""
    truncates: bool = False
    """Whether it is a float input that the model casts to integers, which drops any fraction."""
    length: Length | None = None
    """If the data sets one size of an output. Its tensor has the greatest shape that it can have."""
    interleaved_axis: int | None = None
    """An axis of an input's ONNX shape that is the last of its tensor."""
    samples: IntegerSamples | None = None
    """If an input's data was made from integers."""

    @property
    def shape(self) -> tuple[int, ...]:
        """In the ONNX model."""
        return self.in_onnx_order(np.broadcast_to(0, self.tensor.shape)).shape

    def in_stored_order(self, array: Array) -> Array:
        """Its last axes are those of the ONNX shape."""
        if self.interleaved_axis is None:
            return array
        return np.moveaxis(array, self.interleaved_axis - len(self.tensor.shape), -1)

    def in_onnx_order(self, array: Array) -> Array:
        """Undoes `in_stored_order`."""
        if self.interleaved_axis is None:
            return array
        return np.moveaxis(array, -1, self.interleaved_axis - len(self.tensor.shape))

    @property
    def is_scaled(self) -> bool:
        return bool((self.gain != 1).any() or self.offset.any())

    @property
    def conversion(self) -> Encoding:
        """The encoding between the ONNX model's own values and the codes."""
        encoding = self.tensor.encoding
        return replace(encoding, scale=1.0, zero_point=0) if self.is_integer else encoding

    def encode(self, values: ArrayLike) -> Array:
        """What `net_set_input` stores. Integers keep the bits that its floats lack, as when firmware writes them."""
        values = self.in_stored_order(np.asarray(values))
        if self.is_integer:
            return self.conversion.quantize(np.trunc(values) if self.truncates else values)
        if self.tensor.is_float:
            return self.tensor.type.quantize(values)
        return self.conversion.quantize(np.asarray(values, np.float32) * self.gain + self.offset)

    def decode(self, codes: Array) -> NDArray[np.float32]:
        """What `net_get_output` gives."""
        if self.tensor.is_float:
            return codes
        return np.asarray(self.conversion.dequantize(codes) * self.gain + self.offset, np.float32)


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    truncation_output: int | None = None
    """The number of the output that says whether a selection found more than it has room for, if one can."""

    @property
    def macs(self) -> int:
        return sum(op.macs * runs for op, runs in all_ops(self.steps))

    @property
    def keeps_inputs(self) -> bool:
        """Whether the inputs stay in the caller's memory. Either all do, or none."""
        return any(port.tensor.buffer.space is MemorySpace.INPUT for port in self.inputs)

    @property
    def kept_input_bytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers(MemorySpace.INPUT))

    def buffers(self, space: MemorySpace | None = None) -> list[Buffer]:
        """In order of first use."""
        tensors = [port.tensor for port in self.inputs]
        tensors += [tensor for op, _ in all_ops(self.steps) for tensor in op.operands]
        tensors += [port.tensor for port in self.outputs]
        buffers = dict.fromkeys(tensor.buffer for tensor in tensors)
        return [buffer for buffer in buffers if space is None or buffer.space is space]

    def with_tensors(self, rewrite: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            inputs=tuple(replace(port, tensor=rewrite(port.tensor)) for port in self.inputs),
            outputs=tuple(replace(port, tensor=rewrite(port.tensor)) for port in self.outputs),
            steps=map_tensors(self.steps, rewrite),
        )
