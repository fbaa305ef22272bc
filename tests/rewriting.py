"""Running passes and comparing the result with the original in plain onnxruntime."""

import numpy as np
import onnx
import onnxruntime as ort

from qonnx_tools.data import ArraySamples
from qonnx_tools.graph import Model
from qonnx_tools.graph.saturation import with_unsigned_weights
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.passes.base import Context, run_passes
from tests.builder import random_data


def run_plainly(proto, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(with_unsigned_weights(proto).SerializeToString(), options).run(None, feed)


def has_dynamic_batch(proto):
    return not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value


def assert_same(original, rewritten, feed=None, tolerance=2e-4):
    """With three samples at once, if the rewritten model takes them."""
    onnx.checker.check_model(rewritten, full_check=True)
    feed = feed or random_data(rewritten, 3 if has_dynamic_batch(rewritten) else 1)
    assert [value.name for value in rewritten.graph.output] == [value.name for value in original.graph.output]
    for wanted, got in zip(run_plainly(original, feed), run_plainly(rewritten, feed), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        wanted, got = wanted.astype(np.float64), got.astype(np.float64)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(initial=0), 1))


def rewritten(original, *passes, data=None):
    """The exported result, once it is known to equal the original, and the log of the last pass."""
    model, context = Model.from_proto(original), Context(data and ArraySamples(data))
    run_passes(model, passes, context)
    result = model.export(mixes_axis)
    assert_same(original, result, data and {name: array[:1] for name, array in data.items()})
    return result, context.logs[-1] if passes else None


def ops(proto):
    return " ".join(node.op_type for node in getattr(proto, "graph", proto).node)


def constant_input(proto, node, index):
    return next(onnx.numpy_helper.to_array(t) for t in proto.graph.initializer if t.name == node.input[index])


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
