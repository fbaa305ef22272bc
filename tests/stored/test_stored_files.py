"""What users stored with a release opens whole in every later one. Each folder here holds a release's files.

Never write them again: if one stops opening, add a migration.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest

from qonnx_tools import compile, quantize
from qonnx_tools.lower import lower
from qonnx_tools.program import MemorySpace
from tests.builder import run_onnx

DIGITS = Path(__file__).parents[2] / "models/digits"
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/digits.qdq.onnx"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def accuracy(predict):
    data = np.load(DIGITS / "evaluation.npz")
    scores = predict({"image": data["image"].astype(np.float32)})
    return np.mean(scores.reshape(-1, 10).argmax(axis=1) == data["labels"])


@each_release
def test_statistics_still_quantize_their_model_without_data(release):
    calibrate = {"calibrate": {"load": release / "digits.statistics.json"}}
    qdq = quantize(DIGITS / "digits.onnx", passes=["simplify", "fuse_batchnorm", calibrate, "insert_qdq"])
    assert accuracy(lambda feed: run_onnx(qdq, feed)[0]) > 0.97


@each_release
def test_a_quantized_model_still_compiles(release):
    compiled = compile(release / "digits.qdq.onnx", self_check=False)
    assert accuracy(lambda feed: compiled.predict(feed)["digit"]) > 0.97


@each_release
def test_a_streamed_model_keeps_its_state(release):
    program = lower(onnx.load(release / "gestures.qdq.onnx"))
    assert program.buffers(MemorySpace.STATE)
    assert (len(program.inputs), len(program.outputs)) == (1, 1)
