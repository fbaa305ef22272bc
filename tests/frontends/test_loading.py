"""What needs no framework."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.frontends.comparison import confirm_export, probes, run_export
from qonnx_tools.frontends.exported import tidy
from qonnx_tools.frontends.frameworks import REPLACE_LAYER
from tests.builder import Builder, random_data, run_onnx


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.keras", b"PK..", r'pip install "\.\[keras\]"'),
        ("a.H5", b"HDF", r'pip install "\.\[keras\]"'),
        ("a.tflite", b"TFL3", r'pip install "\.\[tflite\]"'),
        ("a.pt2", b"PK..", r'pip install "\.\[torch\]"'),
        ("a.pth", b"PK..", r"torch\.export\.save"),
        ("a.keras", b"", "empty"),
        ("a.tflite", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_file_that_cannot_be_read_says_what_to_do(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QonnxError, match=message):
        load_model(tmp_path / name)


def test_no_framework_is_imported_until_needed():
    script = "import sys, qonnx_tools.frontends; assert not {'keras', 'tensorflow', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda x: np.tanh(x) * 1.01, "is off by"),
        (lambda x: np.tanh(x).T, r"has the shape \[1, 8\], not \[8, 1\]"),
        (lambda x: x * np.nan, "NaN for every input"),
    ],
)
def test_an_export_that_differs_from_its_source_is_refused(source, message):
    b = Builder()
    model, steps = b.model(b.Tanh(b.input(1, 8))), probes([(1, 8)], [np.float32])
    confirm_export(model, steps, [[np.tanh(x)] for (x,) in steps], "model")
    with pytest.raises(QonnxError, match=message):
        confirm_export(model, steps, [[source(x)] for (x,) in steps], "model")


def test_new_names_may_be_ones_already_in_the_graph():
    b = Builder()
    inner = b.Neg(b.input(1, 4))
    model = b.model(b.Relu(inner), b.Abs(inner))
    wanted = run_onnx(model, data := random_data(model))
    tidy(model, [inner], ["y", "y"], "model")
    assert [value.name for value in model.graph.output] == ["y", "y_1"]
    np.testing.assert_array_equal(run_onnx(model, {inner: data["input0"]}), wanted)


def test_an_export_that_onnxruntime_refuses_is_reported_by_its_layer_and_not_in_its_words():
    b = Builder()
    model = b.model(b.Gather(b.weights(3, 2), b.input(1, 2, dtype=np.int64), name="words/lookup"))
    with pytest.raises(QonnxError) as caught:
        run_export(model, [[np.int64([[0, 7]])]], "net.keras")
    wanted = f'net.keras: the exporter writes invalid ONNX for Gather "words/lookup". {REPLACE_LAYER}'
    assert str(caught.value) == wanted
