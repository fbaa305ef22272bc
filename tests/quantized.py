"""Quantizing a test graph, and holding its integer program against onnxruntime."""

from functools import cache

import numpy as np

from qonnx_tools.data import open_samples
from qonnx_tools.graph import Model
from qonnx_tools.lower import lower
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.passes.base import Context, run_passes
from qonnx_tools.passes.registry import load_passes
from qonnx_tools.program import Simulator
from tests.builder import Builder, random_data, run_onnx

FORMATS = {"int8": {}, "uint8": {"signed": False}, "int16": {"activation_bits": 16}}


def run(model, data, passes, **settings):
    """The model after the passes, and their context."""
    samples = None if data is None else open_samples(data, model)
    working, context = Model.from_proto(model, samples and samples.shapes), Context(samples, **settings)
    run_passes(working, load_passes(passes), context)
    return working.export(mixes_axis), context


def quantized(model, data, passes=("calibrate", "insert_qdq")):
    """By default with no rewrite, so that lowering sees each node as it was written."""
    return run(model, data, passes)[0]


def converter(cases):
    """Gives the model, data, QDQ model and program of a case, which is its inputs' shapes and its builder."""

    @cache
    def converted(name, kind):
        shapes, build = cases[name]
        b = Builder()
        outputs = build(b, *(b.input(*shape) for shape in shapes))
        model = b.model(*([outputs] if isinstance(outputs, str) else outputs))
        data = random_data(model, 8)
        qdq = quantized(model, data, ["calibrate", {"insert_qdq": FORMATS[kind]}])
        return model, data, qdq, lower(qdq)

    return converted


def simulated(program, data):
    return list(Simulator(program).predict(data).values())


def steps_from_onnxruntime(qdq, data, program=None):
    """The largest difference between the simulator and onnxruntime in any output, in steps of that output."""
    program = program or lower(qdq)
    results = zip(program.outputs, run_onnx(qdq, data), simulated(program, data), strict=True)
    return max(float(np.abs((wanted - got) / port.gain).max()) / port.conversion.scale for port, wanted, got in results)
