"""Exporting a float model that a later call takes up."""

import onnx

from qonnx_tools.calibrate.fingerprint import fingerprint
from qonnx_tools.graph import Model
from qonnx_tools.graph.open_sizes import OpenModel, input_shapes
from qonnx_tools.graph.writer import OPSET
from qonnx_tools.ops.traits import mixes_axis


def export_unchanged(model: Model) -> onnx.ModelProto:
    """In the lowest opset only if that reloads node for node: statistics carry a digest of every attribute."""
    lowest = model.export(mixes_axis)
    kind = OpenModel if model.has_open_sizes else Model
    if fingerprint(kind.from_proto(lowest, input_shapes(model))) == fingerprint(model):
        return lowest
    return model.export(mixes_axis, OPSET)
