"""Exporting a SavedModel, a frozen graph or a concrete function."""

from pathlib import Path
from typing import Any

import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.usage import Usage


def export_tensorflow_file(path: Path, usage: Usage) -> onnx.ModelProto:
    raise QonnxError(f"{path}: TensorFlow graphs are not read. Convert the model with: python -m tf2onnx.convert")


def export_concrete_function(function: Any, place: str, usage: Usage) -> onnx.ModelProto:
    raise QonnxError(f"{place}: TensorFlow graphs are not read. Convert the model with: python -m tf2onnx.convert")
