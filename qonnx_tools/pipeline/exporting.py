"""The ONNX file that a run writes."""

import onnx

from qonnx_tools.config import Settings
from qonnx_tools.graph import Model
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.passes.handing_on import export_unchanged
from qonnx_tools.quantizer.plan import PLAN_KEY


def exported(model: Model, settings: Settings) -> onnx.ModelProto:
    if PLAN_KEY in model.metadata and settings.opset is None:
        return export_unchanged(model)
    return model.export(mixes_axis, settings.opset)
