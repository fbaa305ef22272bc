"""Nodes that were exported in training mode."""

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, constant_of, describe, input_at, is_op, walk


def why_not_for_inference(node: Node) -> str | None:
    drops_values = is_op(node, "Dropout") and constant_of(input_at(node, 2))
    uses_batch_statistics = is_op(node, "BatchNormalization") and node.attrs.get("training_mode")
    if drops_values or uses_batch_statistics:
        return "it is in training mode. Export the model for inference, which in PyTorch is after model.eval()"
    return None


def require_inference_mode(model: Editor) -> None:
    """For every target: where such nodes could stay in float, the result would pass for the model at inference."""
    for node in walk(model.graph):
        if reason := why_not_for_inference(node):
            raise QonnxError(f"{describe(node)}: {reason}.")
