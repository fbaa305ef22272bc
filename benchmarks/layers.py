"""One ONNX graph for each kind of layer, at a size drawn at random. Inputs and outputs are channels-last."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qonnx_tools.fixedpoint import round_up
from tests.builder import Builder


@dataclass(frozen=True)
class Size:
    rows: int
    columns: int
    channels: int
    outputs: int

    def aligned(self) -> "Size":
        """Its neighbour with channels in multiples of eight."""
        return replace(self, channels=round_up(self.channels, 8), outputs=round_up(self.outputs, 8))


Layer = Callable[[Builder, Size], str]


def on_images(
    layer: Callable[[Builder, str, Size], str], *, channels: int | None = None, groups: int = 1, is_1d: bool = False
) -> Layer:
    """Wraps a channels-first layer. `channels` overrides the size's own, and a 1D input is one long column."""

    def graph(b: Builder, size: Size) -> str:
        height_and_width = (size.rows * 4, 1) if is_1d else (size.rows, size.columns)
        x = b.input(1, *height_and_width, channels or size.channels * groups)
        y = layer(b, b.Transpose(x, perm=[0, 3, 1, 2]), size)
        return str(b.Transpose(y, perm=[0, 2, 3, 1]))

    return graph


def convolution(
    rows: int, columns: int, *, stride: int = 1, dilation: int = 1, channels: int | None = None, groups: int = 1
) -> Layer:
    def layer(b: Builder, x: str, size: Size) -> str:
        weights = b.weights(size.outputs * groups, channels or size.channels, rows, columns)
        pads = [dilation * (rows // 2), dilation * (columns // 2)] * 2
        return str(b.Relu(b.Conv(x, weights, strides=[stride] * 2, dilations=[dilation] * 2, pads=pads, group=groups)))

    return on_images(layer, channels=channels, groups=groups, is_1d=rows > 1 and columns == 1)


def depthwise(rows: int, columns: int, *, stride: int = 1, multiplier: int = 1) -> Layer:
    def layer(b: Builder, x: str, size: Size) -> str:
        weights = b.weights(size.channels * multiplier, 1, rows, columns)
        pads = [rows // 2, columns // 2] * 2
        return str(b.Relu(b.Conv(x, weights, strides=[stride] * 2, pads=pads, group=size.channels)))

    return on_images(layer, is_1d=columns == 1)


def binary(operator: str, broadcast: bool = False) -> Layer:
    def graph(b: Builder, size: Size) -> str:
        other = b.input(1, 1, 1, size.channels) if broadcast else image(b, size)
        return str(b.node(operator, image(b, size), other))

    return graph


def image(b: Builder, size: Size) -> str:
    return str(b.input(1, size.rows, size.columns, size.channels))


def sequence(b: Builder, size: Size) -> str:
    return str(b.input(1, size.rows, size.channels))


def resize(mode: str) -> Layer:
    return on_images(lambda b, x, size: b.Resize(x, None, np.array([1, 1, 2, 2], np.float32), mode=mode))


WITH_WEIGHTS: dict[str, Layer] = {
    "pointwise": convolution(1, 1),
    "pointwise /2": convolution(1, 1, stride=2),
    "3x3": convolution(3, 3),
    "3x3 /2": convolution(3, 3, stride=2),
    "3x3 dilated": convolution(3, 3, dilation=2),
    "3x3 in 2 groups": convolution(3, 3, groups=2),
    "5x1": convolution(5, 1),
    "first 3x3 /2, RGB": convolution(3, 3, stride=2, channels=3),
    "first 5x5, grey": convolution(5, 5, channels=1),
    "transposed 2x2": on_images(
        lambda b, x, s: b.ConvTranspose(x, b.weights(s.channels, s.outputs, 2, 2), strides=[2, 2])
    ),
    "depthwise 3x3": depthwise(3, 3),
    "depthwise 3x3 /2": depthwise(3, 3, stride=2),
    "depthwise 3x3 twice": depthwise(3, 3, multiplier=2),
    "depthwise 5x5": depthwise(5, 5),
    "depthwise 7x1": depthwise(7, 1),
    "dense": lambda b, s: b.Gemm(b.input(1, 5 * s.channels), b.weights(3 * s.outputs, 5 * s.channels), transB=1),
}
WITHOUT_WEIGHTS: dict[str, Layer] = {
    "matrix product": lambda b, s: b.MatMul(sequence(b, s), b.Transpose(sequence(b, s), perm=[0, 2, 1])),
    "add": binary("Add"),
    "add, broadcast": binary("Add", broadcast=True),
    "multiply": binary("Mul"),
    "multiply, broadcast": binary("Mul", broadcast=True),
    "maximum": binary("Max"),
    "divide": binary("Div"),
    "table": lambda b, s: b.Sigmoid(image(b, s)),
    "PRelu": lambda b, s: b.PRelu(image(b, s), b.weights(s.channels)),
    "max pool 2x2": on_images(lambda b, x, s: b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])),
    "max pool 3x3 /2": on_images(lambda b, x, s: b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)),
    "average pool 2x2": on_images(lambda b, x, s: b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])),
    "global average pool": on_images(lambda b, x, s: b.GlobalAveragePool(x)),
    "resize, nearest": resize("nearest"),
    "resize, linear": resize("linear"),
    "concatenate channels": lambda b, s: b.Concat(image(b, s), image(b, s), axis=3),
    "pad": lambda b, s: b.Pad(image(b, s), [0, 1, 1, 0] * 2),
    "transpose": lambda b, s: b.Transpose(image(b, s), perm=[0, 3, 1, 2]),
    "softmax": lambda b, s: b.Softmax(sequence(b, s)),
    "log softmax": lambda b, s: b.LogSoftmax(sequence(b, s)),
    "layer normalization": lambda b, s: b.LayerNormalization(sequence(b, s), b.weights(s.channels)),
    "arg max": lambda b, s: b.ArgMax(sequence(b, s), axis=2),
}
