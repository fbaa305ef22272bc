"""Running `ai.onnx.ml` models as they are, and converted."""

import numpy as np
import onnxruntime as ort

import qonnx_tools


def in_onnxruntime(model, x):
    """Each output with a row for each sample, and a ZipMap's as a matrix. One thread sums the trees in order."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    results = session.run(None, {model.graph.input[0].name: x})
    matrices = [[list(row.values()) for row in each] if isinstance(each, list) else each for each in results]
    return [np.reshape(each, (len(x), -1)) for each in matrices]


def converted(model, calibration=None, **keys):
    return qonnx_tools.compile(qonnx_tools.quantize(model, calibration, **keys), self_check=False)


def predicted(compiled, x):
    outputs = compiled.predict({compiled.program.inputs[0].name: x})
    return [each.reshape(len(x), -1) for each in outputs.values()]
