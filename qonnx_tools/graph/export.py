"""From the model that is worked on to the one that users get."""

from typing import TYPE_CHECKING

import onnx

from qonnx_tools.graph.batch import MixesAxis, restore_batch
from qonnx_tools.graph.lowest_opset import declare_opset, lower_opset

if TYPE_CHECKING:
    from qonnx_tools.graph.model import Model


def export_model(pinned: "Model", mixes_axis: MixesAxis | None, opset: int | None) -> onnx.ModelProto:
    """`pinned` has fixed shapes and only standard nodes."""
    pinned.refresh()
    dynamic = pinned.copy()
    return write_for_users(dynamic if restore_batch(dynamic, pinned.interface, mixes_axis) else pinned, opset)


def write_for_users(model: "Model", opset: int | None) -> onnx.ModelProto:
    """With the types and the inputs that the original had. The model is used up."""
    model.interface.restore_types(model)
    opset = lower_opset(model, opset)
    proto = model.to_proto()
    declare_opset(proto, opset)
    model.interface.restore_ports(proto)
    return proto
