"""What layers take in onnxruntime, in float and in 8-bit integers, as nanoseconds on one thread.

The figures were fitted to the profiles of a thousand random layers, in onnxruntime 1.32 on an x86 with AVX-512 and
VNNI, where its float kernels are at their best. They are constants, so that a model is quantized alike on any machine.
`benchmarks.runtime` shows how well they choose.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from qonnx_tools.fixedpoint import round_up
from qonnx_tools.graph import Value, is_op, shape_of
from qonnx_tools.ops.layers import Layer
from qonnx_tools.ops.operator import Role
from qonnx_tools.ops.runtime_kernels import has_integer_kernel

INTEGER_MARGIN = 1.05
"""The fits are good to about a fifth, and a layer that stays in float at least adds no noise."""
LANES = 16
"""Kernels work on this many channels at once."""
DOT_LENGTH = 4
"""An integer lane multiplies this many bytes at once."""


class _Rates(NamedTuple):
    """What a kernel for a convolution or a matrix product takes for each of these."""

    call: float
    product: float
    output: float
    weight: float = 0
    pixel: float = 0
    """An output position of one group."""
    tap: float = 0
    """A place in the window of a pixel."""
    gathered: float = 0
    """An input that is copied for a pixel, by im2col or by packing."""


_FLOAT_GEMM = _Rates(call=400, product=0.009, output=0.09, weight=0.034)
_FLOAT_BLOCKED = _Rates(call=500, product=0.0082, output=0.05)
_FLOAT_IM2COL = _Rates(call=1200, product=0.0099, output=0.09, weight=0.09, gathered=0.16)
_INTEGER_GEMM = _Rates(call=900, product=0.0019, output=0.23, weight=0.011, pixel=3.5, gathered=0.033)
_INTEGER_ALIGNED = _Rates(call=800, product=0.0021, output=0.04, weight=0.011, pixel=1.3, tap=0.77)
_INTEGER_IM2COL = _Rates(call=1200, product=0.0019, output=0.25, weight=0.02, pixel=4, tap=1.5, gathered=0.046)
_INTEGER_DEPTHWISE_ALIGNED = _Rates(call=800, product=0.014, output=0.066, pixel=1, tap=0.56)
_INTEGER_DEPTHWISE = _Rates(call=800, product=0.054, output=0.16, pixel=4.9, tap=2)

_FLOAT_MATMUL = 0.01
_INTEGER_MATMUL = 0.0065
_INTEGER_MATMUL_OUTPUT = 0.2
"""For each product, and each output, of two activations."""

_EXTRA_CALL = 300
_EXTRA_PER_INPUT = {
    "Add": 0.0,
    "AveragePool": 0.15,
    "Concat": -0.05,
    "GlobalAveragePool": 0.0,
    "LeakyRelu": 0.2,
    "MaxPool": 0.03,
    "Mul": 0.05,
    "Resize": 0.3,
    "Sigmoid": 0.0,
}
"""What the integer kernels of other operators take beyond the float ones, for a call and for each value read."""

_QUANTIZER_CALL = 350
_QUANTIZER_VALUE = 0.09
_LAYOUT_CALL = 700
_LAYOUT_VALUE = 0.13
"""Integer convolutions want their channels last, and float ones in blocks."""


def integer_saving(layer: Layer) -> float:
    """How much less the layer takes between quantizers than in float. Negative where it takes more."""
    if not has_integer_kernel(layer):
        return -sum(map(conversion_time, (*layer.inputs, *layer.outputs)))
    if layer.role is Role.LINEAR:
        product = _Product.of(layer)
        return product.float_time - INTEGER_MARGIN * product.integer_time
    if is_op(layer.head, "MatMul"):
        depth = shape_of(layer.inputs[0])[-1]
        per_output = depth * (_FLOAT_MATMUL - INTEGER_MARGIN * _INTEGER_MATMUL) - _INTEGER_MATMUL_OUTPUT
        return _size(layer.outputs[0]) * per_output - _EXTRA_CALL
    if layer.head.op in _EXTRA_PER_INPUT:
        return -_EXTRA_CALL - _EXTRA_PER_INPUT[layer.head.op] * sum(map(_size, layer.inputs))
    return 0


def conversion_time(value: Value) -> float:
    """That of a QuantizeLinear or a DequantizeLinear."""
    return _QUANTIZER_CALL + _QUANTIZER_VALUE * _size(value)


def layout_time(value: Value) -> float:
    """What it adds to that if the tensor is an image on its way to or from integer convolutions."""
    _, channels, *positions = shape_of(value)
    return _LAYOUT_CALL + _LAYOUT_VALUE * _size(value) * (min(channels, math.prod(positions)) > 1)


def _size(value: Value) -> int:
    return math.prod(shape_of(value))


@dataclass(frozen=True)
class _Product:
    """The sizes of a linear layer. `inputs` and `outputs` are the channels of one group."""

    spatial_axes: int
    pixels: int
    groups: int
    inputs: int
    outputs: int
    taps: int
    inner_taps: int
    """As many of the taps as fit the image. The blocked float kernels skip the padding."""

    @classmethod
    def of(cls, layer: Layer) -> Self:
        weights = layer.weights
        kernel = weights.window.kernel if weights.window else []
        taps = math.prod(kernel)
        return cls(
            spatial_axes=len(kernel),
            pixels=_size(layer.outputs[0]) // weights.channels,
            groups=weights.groups,
            inputs=_size(weights.value) // (weights.channels * taps),
            outputs=weights.channels // weights.groups,
            taps=taps,
            inner_taps=math.prod(map(min, kernel, shape_of(layer.inputs[0])[2:])),
        )

    @property
    def _is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.outputs == 1

    @property
    def _lanes(self) -> int:
        """The output channels, with the unused lanes of the last vector."""
        return round_up(self.groups, LANES) if self._is_depthwise else self.groups * round_up(self.outputs, LANES)

    @property
    def _is_blocked(self) -> bool:
        """Whether the float layer runs on blocks of channels (NCHWc)."""
        if self.spatial_axes != 2:
            return False
        if self._is_depthwise:
            return self.groups % 4 == 0
        if self.groups == 1:
            return self.inputs < LANES or self.inputs % 4 == 0
        return self.inputs % LANES == self.outputs % LANES == 0

    @property
    def float_time(self) -> float:
        if not self.spatial_axes:
            return self._time(_FLOAT_GEMM, self._lanes, self.inputs)
        if self._is_blocked:
            return self._time(_FLOAT_BLOCKED, self._lanes, self.inputs * self.inner_taps)
        rates = _FLOAT_IM2COL if self.taps > 1 else _FLOAT_IM2COL._replace(gathered=0)
        return self._time(rates, self.groups * self.outputs, self.inputs * self.taps)

    @property
    def integer_time(self) -> float:
        depth = round_up(self.inputs * self.taps, DOT_LENGTH)
        if not self.spatial_axes:
            return self._time(_INTEGER_GEMM, self._lanes, depth)
        if self._is_depthwise:
            rates = _INTEGER_DEPTHWISE if self.groups % LANES else _INTEGER_DEPTHWISE_ALIGNED
            return self._time(rates, self.groups, self.taps)
        is_aligned = self.groups == 1 and self.inputs % DOT_LENGTH == self.outputs % LANES == 0
        return self._time(_INTEGER_ALIGNED if is_aligned else _INTEGER_IM2COL, self._lanes, depth)

    def _time(self, rates: _Rates, lanes: int, depth: int) -> float:
        """For a kernel that makes `depth` products in each of `lanes` for a pixel."""
        runs = 1 if self._is_depthwise else self.groups
        per_pixel = (
            rates.product * lanes * depth
            + rates.output * self.groups * self.outputs
            + runs * (rates.pixel + rates.tap * self.taps)
            + rates.gathered * self.groups * self.inputs * self.taps
        )
        return rates.call + rates.weight * lanes * depth + self.pixels * per_pixel
