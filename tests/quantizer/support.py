"""Small models, and ways to look at what the quantizer made of them."""

import numpy as np
from onnx import numpy_helper

from tests.builder import Builder, run_onnx, sqnr


def small_cnn(imbalance=1.0, seed=0):
    """Conv, depthwise Conv, pool and dense. `imbalance` is the ratio between the first layer's channel ranges."""
    b = Builder(seed)
    factors = np.geomspace(1, imbalance, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    x = b.input(1, 3, 8, 8, name="x")
    x = b.Relu(b.Conv(x, b.weights(8, 3, 3, 3) * factors, b.weights(8) * factors.ravel() / 4, name="first"))
    x = b.Relu(b.Conv(x, b.weights(8, 1, 3, 3) / factors, b.weights(8) / 4, group=8, pads=[1] * 4, name="depthwise"))
    x = b.Flatten(b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    return b.model(b.Gemm(x, b.weights(10, 72), b.weights(10), transB=1, name="dense"))


def level(model, result, data):
    """The SQNR of the worst output."""
    return min(map(sqnr, run_onnx(model, data), run_onnx(result, data)))


def constants(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def maker(model, name):
    (found,) = [node for node in model.graph.node if name in node.output]
    return found


def node_named(model, name):
    (found,) = [node for node in model.graph.node if node.name == name]
    return found


def stored(model, name):
    """The constant inputs of the DequantizeLinear that makes a tensor: codes if constant, scale and zero point."""
    return [array for each in maker(model, name).input if (array := constants(model).get(each)) is not None]


def activation_encodings(model):
    known = constants(model)
    quantizers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    return [(known[node.input[1]], known[node.input[2]]) for node in quantizers]


def output_encoding(model, layer):
    """The scale and zero point of the first quantizer after a node."""
    node = node_named(model, layer)
    while node.op_type != "QuantizeLinear":
        readers = [each for each in model.graph.node if node.output[0] in each.input]
        node = readers[0]
    return [constants(model)[name] for name in node.input[1:]]


def multipliers(model, layer):
    source, weights = node_named(model, layer).input[:2]
    return stored(model, weights)[1].astype(float) * stored(model, source)[0] / output_encoding(model, layer)[0]


def changes(context, name):
    return " ".join(line for log in context.logs if log.name == name for line in log.changes)


def warnings_of(context):
    return " ".join(line for log in context.logs for line in log.warnings)
