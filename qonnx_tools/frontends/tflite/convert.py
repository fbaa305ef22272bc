"""From a .tflite file to a float or QDQ model."""

from pathlib import Path

import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.frameworks import explained, require
from qonnx_tools.frontends.tflite.check import confirm_translation
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, read_file
from qonnx_tools.frontends.tflite.model import translate
from qonnx_tools.frontends.usage import Usage


def convert_tflite(path: Path, usage: Usage) -> onnx.ModelProto:
    place = str(path)
    require(place, "tflite", "ai_edge_litert")
    with explained(place, "is damaged or cut short", "Copy it again, as a binary file."):
        try:
            file = read_file(path.read_bytes())
        except CannotReadError as error:
            raise QonnxError(f"{place}: {error}.") from error
    proto = translate(file, place)
    if usage.compare_rewrites:
        confirm_translation(file, path)
    return proto
