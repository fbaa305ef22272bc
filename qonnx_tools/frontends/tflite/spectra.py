"""Fourier transforms and audio operators. They become TensorFlow's own nodes, which `repairs` spells out."""

from qonnx_tools.frontends.rewriter import Operand
from qonnx_tools.frontends.tflite.layer import Layer, translates

_IN_TENSORFLOW = {
    "AudioSpectrogram": "AudioSpectrogram",
    "COMPLEX_ABS": "ComplexAbs",
    "IMAG": "Imag",
    "Mfcc": "Mfcc",
    "REAL": "Real",
    "RFFT2D": "RFFT2D",
}


@translates(*_IN_TENSORFLOW)
def as_in_tensorflow(layer: Layer) -> Operand:
    operands = map(layer.real, layer.indices)
    return layer.graph.add_node(_IN_TENSORFLOW[layer.kind], 1, *operands, **layer.custom_options())[0]
