"""The ONNX file that a run writes."""

import onnx

from qonnx_tools.config import Settings
from qonnx_tools.graph import Model
from qonnx_tools.ops.traits import mixes_axis


def exported(model: Model, settings: Settings) -> onnx.ModelProto:
    return model.export(mixes_axis)
