"""Looking at what an onnxruntime session with default settings makes of a model."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort

from qonnx_tools.graph.reader import all_graphs
from tests.builder import sqnr
from tests.quantized import run

WEIGHT_INPUTS = {"ConvInteger": 1, "MatMulIntegerToFloat": 1, "QGemm": 3, "QLinearConv": 3, "QLinearMatMul": 3}
"""For each integer product, the input that its kernels take as weights. Its zero point comes two inputs later."""


def for_runtime(model, data, passes=("calibrate",), **options):
    return run(model, data, [*passes, {"insert_qdq": options}], float_fallback=True)[0]


def fused(model):
    """The graph that a session runs, short of the layouts that depend on the processor."""
    with TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(folder) / "fused.onnx")
        ort.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath).graph


def kernels(model):
    return Counter(node.op_type for graph in all_graphs(fused(model)) for node in graph.node)


def worst_pair_sum(model):
    """The largest magnitude that two products can add up to in any kernel that multiplies bytes by signed bytes."""
    graphs = list(all_graphs(fused(model)))
    known = {tensor.name: onnx.numpy_helper.to_array(tensor) for graph in graphs for tensor in graph.initializer}
    worst = 0
    for node in (node for graph in graphs for node in graph.node if node.op_type in WEIGHT_INPUTS):
        index = WEIGHT_INPUTS[node.op_type]
        zero_point = node.input[5 if node.op_type == "MatMulIntegerToFloat" else index + 2]
        if known[zero_point].dtype != np.int8:
            continue
        if node.input[index] not in known:
            return 2 * 255 * 128
        weights = known[node.input[index]].astype(int)
        has_rows = weights.ndim > 2 or any(each.name == "transB" and each.i for each in node.attribute)
        rows = weights.reshape(len(weights), -1) if has_rows else weights.T
        worst = max(worst, 255 * np.sort(np.abs(rows))[:, -2:].sum(1).max())
    return worst


def default_level(model, result, data):
    """The SQNR of the worst output of `result` in a default session."""
    count = len(next(iter(data.values())))
    feeds = [{name: array[index : index + 1] for name, array in data.items()} for index in range(count)]
    sessions = (ort.InferenceSession(each.SerializeToString()) for each in (model, result))
    wanted, got = (zip(*(session.run(None, feed) for feed in feeds), strict=True) for session in sessions)
    return min(map(sqnr, wanted, got))
