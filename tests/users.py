"""Models written as text, and a whole run on one as a user would start it."""

import json
import warnings

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import qonnx_tools
from tests.builder import sqnr
from tests.rewriting import run_plainly


def parsed(text, opset=18, **weights):
    """Each keyword is an initializer: an array, or the shape of random floats. Functions are in the domain `local`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    random = np.random.default_rng(0)
    for name, given in weights.items():
        array = given if isinstance(given, np.ndarray) else (random.normal(size=given) * 0.4).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def converted(folder, model, data=None, **keys):
    """The outcome of a run, with its self-check, and the ONNX file that it wrote."""
    onnx.save(model, folder / "net.onnx")
    if data is not None:
        np.savez(folder / "data.npz", **data)
        keys = {"calibration": "data.npz"} | keys
    (folder / "passes.yaml").write_text(json.dumps({"model": "net.onnx", "passes": "fast"} | keys), "utf-8")
    with warnings.catch_warnings(action="ignore"):
        outcome = qonnx_tools.convert(folder / "passes.yaml")
    return outcome, onnx.load(outcome.folder / outcome.files[0])


def predicted(written, data):
    """What the C gives, for each of its outputs."""
    return qonnx_tools.compile(written, self_check=False).predict(data)


def row_by_row(model, data, rows=1):
    """What onnxruntime gives for each output, when it is fed so many rows at a time."""
    count = len(next(iter(data.values())))
    feeds = [{name: x[start : start + rows] for name, x in data.items()} for start in range(0, count, rows)]
    return [np.concatenate(parts) for parts in zip(*(run_plainly(model, feed) for feed in feeds), strict=True)]


def assert_near(wanted, got, decibels=25):
    assert np.size(wanted) == np.size(got)
    assert sqnr(np.ravel(wanted), np.ravel(got)) > decibels
