"""TFLite files as ONNX, read from their flatbuffer. Importing a module of translations registers them."""

from qonnx_tools.frontends.tflite import (  # noqa: F401
    control_flow,
    detection,
    elementwise,
    indexing,
    layers,
    loops,
    moves,
    recurrent,
    reductions,
    spectra,
    variables,
)
from qonnx_tools.frontends.tflite.convert import convert_tflite

__all__ = ["convert_tflite"]
