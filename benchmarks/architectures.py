"""Float models of common architectures and sizes, with random weights."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx

from tests.builder import Builder


class _Network(Builder):
    """Knows the channels of the tensors that it makes."""

    def __init__(self) -> None:
        super().__init__()
        self.channels: dict[str, int] = {}

    def sized(self, value: str, channels: int) -> str:
        self.channels[value] = channels
        return value

    def image(self, channels: int, *sizes: int) -> str:
        return self.sized(self.input(1, channels, *sizes), channels)

    def conv(self, x: str, channels: int, size: int = 3, stride: int = 1, group: int = 1, axes: int = 2) -> str:
        weights = self.weights(channels, self.channels[x] // group, *[size] * axes) * np.float32(1.4)
        window = {"strides": [stride] * axes, "pads": [size // 2] * 2 * axes}
        return self.sized(self.Conv(x, weights, self.weights(channels) / 8, group=group, **window), channels)

    def same(self, op: str, x: str, *others: object, **attributes: object) -> str:
        """An operator that keeps the channels."""
        return self.sized(self.node(op, x, *others, **attributes), self.channels[x])

    def relu(self, x: str) -> str:
        return self.same("Relu", x)

    def pool(self, x: str, op: str = "MaxPool", axes: int = 2) -> str:
        return self.same(op, x, kernel_shape=[2] * axes, strides=[2] * axes)

    def dense(self, x: str, channels: int) -> str:
        product = self.MatMul(x, self.weights(channels, self.channels[x]).T)
        return self.sized(self.Add(product, self.weights(channels) / 8), channels)

    def classifier(self, x: str) -> onnx.ModelProto:
        return self.model(self.dense(self.same("Flatten", self.same("GlobalAveragePool", x)), 10))


def resnet(size: int, width: int, group: int = 1) -> onnx.ModelProto:
    b = _Network()
    x = b.same("Sub", b.image(3, size, size), np.float32([0.48, 0.45, 0.4]).reshape(3, 1, 1))
    x = b.same("Div", x, np.float32([0.23, 0.22, 0.22]).reshape(3, 1, 1))
    x = b.pool(b.relu(b.conv(x, width, size=7, stride=2)))
    for channels in (width, 2 * width, 4 * width):
        stride = channels // b.channels[x]
        branch = b.conv(b.relu(b.conv(x, channels, stride=stride)), channels, group=group)
        x = b.relu(b.same("Add", branch, x if stride == 1 else b.conv(x, channels, size=1, stride=stride)))
    return b.classifier(x)


def mobilenet(size: int, widths: Sequence[int], is_v3: bool = False) -> onnx.ModelProto:
    b = _Network()

    def activate(x: str) -> str:
        return b.same("HardSwish", x) if is_v3 else b.same("Clip", x, 0.0, 6.0)

    x = activate(b.conv(b.image(3, size, size), 16, stride=2))
    for width in widths:
        for stride in (2, 1):
            inner = 6 * b.channels[x]
            y = activate(b.conv(activate(b.conv(x, inner, size=1)), inner, stride=stride, group=inner))
            if is_v3:
                squeezed = b.relu(b.conv(b.same("GlobalAveragePool", y), width, size=1))
                y = b.same("Mul", y, b.Sigmoid(b.conv(squeezed, inner, size=1)))
            y = b.conv(y, width, size=1)
            x = y if stride == 2 else b.same("Add", x, y)
    return b.classifier(x)


def separable(width: int) -> onnx.ModelProto:
    b = _Network()
    x = b.relu(b.conv(b.image(1, 49, 10), width, size=5, stride=2))
    for _ in range(4):
        x = b.relu(b.conv(b.relu(b.conv(x, width, group=width)), width, size=1))
    return b.classifier(x)


def plain(sizes: Sequence[int], widths: Sequence[int], pool: str = "MaxPool") -> onnx.ModelProto:
    b = _Network()
    x = b.image(*sizes)
    axes = len(sizes) - 1
    for width in widths:
        x = b.pool(b.relu(b.conv(x, width, axes=axes)), pool, axes)
    return b.classifier(x)


def unet() -> onnx.ModelProto:
    b = _Network()
    x = b.image(1, 96, 96)
    skipped = []
    for width in (16, 32):
        skipped.append(b.relu(b.conv(b.relu(b.conv(x, width)), width)))
        x = b.pool(skipped[-1])
    x = b.relu(b.conv(x, 64))
    for skip in reversed(skipped):
        width = b.channels[skip]
        raised = b.ConvTranspose(x, b.weights(2 * width, width, 2, 2), b.weights(width) / 8, strides=[2, 2])
        x = b.relu(b.conv(b.sized(b.Concat(raised, skip, axis=1), 2 * width), width))
    return b.model(b.Sigmoid(b.conv(x, 1, size=1)))


def detector() -> onnx.ModelProto:
    b = _Network()

    def block(x: str, width: int, stride: int = 1) -> str:
        y = b.conv(x, width, stride=stride)
        return b.same("Mul", y, b.Sigmoid(y))

    fine = block(block(block(b.image(3, 160, 160), 16, 2), 32, 2), 64, 2)
    coarse = block(block(fine, 128, 2), 128)
    joined = b.sized(b.Concat(b.Resize(coarse, None, np.float32([1, 1, 2, 2])), fine, axis=1), 192)
    return b.model(b.conv(block(joined, 64), 18, size=1), b.conv(coarse, 18, size=1))


def perceptron(*widths: int) -> onnx.ModelProto:
    b = _Network()
    x = b.image(widths[0])
    for width in widths[1:]:
        x = b.relu(b.dense(x, width))
    return b.model(b.Softmax(b.dense(x, 10)))


def transformer(tokens: int, width: int) -> onnx.ModelProto:
    b = _Network()
    x = b.sized(b.input(1, tokens, width), width)
    for _ in range(2):
        y = b.same("LayerNormalization", x, np.ones(width, np.float32))
        query, key, value = (
            b.Transpose(b.Reshape(b.dense(y, width), [1, tokens, 4, -1]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = b.MatMul(b.Softmax(b.Mul(b.MatMul(query, key), 2 / width**0.5)), value)
        y = b.sized(b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), [1, tokens, width]), width)
        x = b.same("Add", x, b.dense(y, width))
        y = b.same("LayerNormalization", x, np.ones(width, np.float32))
        x = b.same("Add", x, b.dense(b.same("Gelu", b.dense(y, 4 * width)), width))
    return b.model(x)


def recurrent(op: str, gates: int) -> onnx.ModelProto:
    b = _Network()
    x = b.relu(b.conv(b.relu(b.conv(b.image(40, 100), 128, size=5, axes=1)), 128, size=5, stride=2, axes=1))
    matrices = (b.weights(gates * 96, inputs)[None] for inputs in (128, 96))
    _, last = b.node(op, b.Transpose(x, perm=[2, 0, 1]), *matrices, hidden_size=96, outputs=2)
    return b.model(b.dense(b.sized(b.Squeeze(last, [0]), 96), 12))


ARCHITECTURES: dict[str, Callable[[], onnx.ModelProto]] = {
    "ResNet, 128 px": partial(resnet, 128, 64),
    "ResNet, 64 px, narrow": partial(resnet, 64, 12),
    "ResNeXt": partial(resnet, 96, 64, group=16),
    "MobileNetV2": partial(mobilenet, 160, (24, 32, 64, 96)),
    "MobileNetV2, narrow": partial(mobilenet, 96, (8, 12, 20)),
    "MobileNetV3": partial(mobilenet, 160, (24, 40, 80), is_v3=True),
    "DS-CNN, 64 channels": partial(separable, 64),
    "DS-CNN, 172 channels": partial(separable, 172),
    "VGG": partial(plain, (3, 64, 64), (32, 64, 128)),
    "LeNet": partial(plain, (1, 32, 32), (6, 16, 120), pool="AveragePool"),
    "1D CNN": partial(plain, (6, 512), (32, 64, 64)),
    "U-Net": unet,
    "detector": detector,
    "perceptron": partial(perceptron, 784, 512, 256),
    "perceptron, small": partial(perceptron, 64, 128, 128),
    "transformer": partial(transformer, 64, 256),
    "transformer, small": partial(transformer, 32, 64),
    "CNN and GRU": partial(recurrent, "GRU", gates=3),
    "CNN and LSTM": partial(recurrent, "LSTM", gates=4),
}
