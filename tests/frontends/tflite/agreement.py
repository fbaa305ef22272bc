"""Holding a translated file against a runtime's own kernels."""

import numpy as np

import qonnx_tools
from qonnx_tools.frontends.comparison import run_export
from qonnx_tools.graph import Model
from qonnx_tools.graph.state import recorded_state
from qonnx_tools.lower import lower
from qonnx_tools.program import Simulator
from tests.frontends.tflite.files import samples, translated


def in_onnxruntime(proto, inputs):
    calls = run_export(proto, list(zip(*inputs, strict=True)), "test")
    return [np.stack(column) for column in zip(*calls, strict=True)]


def in_simulator(proto, inputs):
    """What the C gives. A float model stays in float."""
    is_quantized = Model.from_proto(proto).is_quantized
    names = [value.name for value in proto.graph.input if value.name not in recorded_state(proto)]
    program = lower(qonnx_tools.quantize(proto, passes="auto" if is_quantized else "float"))
    return list(Simulator(program).predict(dict(zip(names, inputs, strict=True))).values())


def assert_agrees(graph, oracle, steps=1, inputs=None):
    """Both onnxruntime and the simulator, to within `steps` of a quantized output."""
    inputs = inputs or samples(graph)
    proto = translated(graph)
    wanted = oracle(graph, inputs)
    for engine in (in_onnxruntime, in_simulator):
        for tensor, expected, got in zip(graph.outputs, wanted, engine(proto, inputs), strict=True):
            assert got.shape == expected.shape or engine is in_simulator
            allowed = 2e-5 * np.abs(expected).max() if tensor.dtype is np.float32 else steps if tensor.scale else 0
            difference = np.abs(got.reshape(expected.shape).astype(float) - expected).max()
            assert difference <= allowed, f"{engine.__name__} is off by {difference}"
