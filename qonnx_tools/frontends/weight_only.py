"""TFLite's dynamic-range quantization stores weights as int8 and computes in float. That is a float model."""

import onnx
from onnx import numpy_helper

from qonnx_tools.graph import Session


def expand_quantized_weights(proto: onnx.ModelProto) -> None:
    """Take the quantization out of a model that has no fixed encodings for its activations, to be calibrated."""
    graph = proto.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    dynamic = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    readers = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    if any(node.input[0] not in weights and node.input[0] not in dynamic for node in readers):
        return
    for node in readers:
        if node.input[0] in dynamic:
            plain = onnx.helper.make_node("Identity", [dynamic[node.input[0]]], node.output, node.name)
        else:
            alone = onnx.helper.make_graph(
                [node], "weight", inputs=[], outputs=[], initializer=[weights[name] for name in node.input]
            )
            model = onnx.helper.make_model(alone, opset_imports=proto.opset_import, ir_version=proto.ir_version)
            value = numpy_helper.from_array(Session(model, node.output).run({})[node.output[0]])
            plain = onnx.helper.make_node("Constant", [], node.output, node.name, value=value)
        node.CopyFrom(plain)
