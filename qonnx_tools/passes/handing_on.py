"""Exporting a float model that a later call takes up."""

import onnx

from qonnx_tools.calibrate.fingerprint import fingerprint
from qonnx_tools.graph import Model, shape_of
from qonnx_tools.graph.writer import OPSET
from qonnx_tools.ops.traits import mixes_axis


def export_unchanged(model: Model) -> onnx.ModelProto:
    """In the lowest opset only if that reloads node for node: statistics carry a digest of every attribute."""
    lowest = model.export(mixes_axis)
    shapes = {value.name: shape_of(value) for value in model.inputs}
    if fingerprint(type(model).from_proto(lowest, shapes)) == fingerprint(model):
        return lowest
    return model.export(mixes_axis, OPSET)
