"""What users stored with a release opens whole in every later one. Each folder here holds a release's files.

Never write them again: if one stops opening, add a migration.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest

from qonnx_tools import compile, quantize
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Session
from qonnx_tools.lower import lower
from qonnx_tools.passes.simplify import Simplify
from qonnx_tools.program import MemorySpace
from tests.builder import random_data, run_onnx, sqnr
from tests.plugins import Ripple, registered
from tests.quantized import simulated
from tests.rewriting import ops
from tests.users import assert_near, normal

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


OLD = Path(__file__).parent / "0.1.0"
SMALL_MODELS = ["atan", "mask", "plugin"]
"""Today's rewrites or thresholds treat these otherwise. Their statistics are of `calibration_data` after `optimize`."""


def calibration_data(model):
    return random_data(model, 32)


def with_statistics(model, *files, before=("optimize",)):
    return quantize(model, passes=[*before, {"calibrate": {"load": files}}, "insert_qdq"])


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_statistics_from_before_a_new_rewrite_still_quantize_their_model(name):
    with registered(Ripple):
        model = onnx.load(OLD / f"{name}.onnx")
        data = calibration_data(model)
        program = lower(with_statistics(model, OLD / f"{name}.statistics.json"))
        assert sqnr(run_onnx(model, data)[0], simulated(program, data)[0]) > 25


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_old_statistics_of_other_weights_are_refused(name):
    model = onnx.load(OLD / f"{name}.onnx")
    weights = model.graph.initializer[0]
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * 2, weights.name))
    with registered(Ripple), pytest.raises(QonnxError, match="of another model"):
        with_statistics(model, OLD / f"{name}.statistics.json")


def test_old_statistics_stay_usable_once_merged_with_new_ones_and_saved(tmp_path):
    model = onnx.load(OLD / "atan.onnx")
    old = OLD / "atan.statistics.json"
    new = tmp_path / "new.json"
    merged = tmp_path / "merged.json"
    rewrites = [{"simplify": {"revision": 1}}, "fold_rescaling", "fuse_batchnorm"]
    quantize(model, random_data(model, 8, seed=1), passes=[*rewrites, {"calibrate": {"save": new}}, "insert_qdq"])
    quantize(model, passes=["optimize", {"calibrate": {"load": [old, new], "save": merged}}, "insert_qdq"])
    assert {tensor.extremes.samples for tensor in Statistics.load(merged).tensors.values()} == {40}
    assert "Transpose" in ops(with_statistics(model, merged))


def test_a_model_that_is_simplified_apart_is_told_which_revision_it_needs():
    model = onnx.load(OLD / "atan.onnx")
    with pytest.raises(QonnxError, match="revision: 1"):
        with_statistics(Simplify()(model), OLD / "atan.statistics.json", before=())
    assert "Atan" in ops(with_statistics(Simplify(revision=1)(model), OLD / "atan.statistics.json", before=()))


def test_new_statistics_keep_the_new_rewrites(tmp_path):
    model = onnx.load(OLD / "atan.onnx")
    saving = {"calibrate": {"save": tmp_path / "new.json"}}
    quantize(model, calibration_data(model), passes=["optimize", saving, "insert_qdq"])
    assert "Transpose" not in ops(with_statistics(model, tmp_path / "new.json"))


def test_statistics_of_a_model_that_the_release_equalized_otherwise_give_way_to_their_data():
    passes = [
        "optimize",
        "snap_inputs",
        "shift_means",
        "align_scales",
        {"calibrate": {"load": OLD / "equalized.statistics.json"}},
    ]
    with pytest.warns(UserWarning) as caught:
        qdq = quantize(
            DIGITS / "digits.onnx", DIGITS / "calibration.npz", passes=[*passes, "insert_qdq"], target="onnx"
        )
    assert accuracy(lambda feed: run_onnx(qdq, feed)[0]) > 0.97
    assert any("calibrated anew" in str(each.message) for each in caught)


LOADED_OTHERWISE = {
    "dynamic_length": {"x": (2, 12)},
    "empty_value": {"x": (6,)},
    "fixed_batch": {"x": (4, 2, 9)},
    "float16": {"x": (6,)},
    "functions": {"x": (6,)},
    "sequence": {"x": (6,)},
    "unused_input": {"x": (6,), "u": (2,)},
}
"""Models that today's loading treats otherwise, with the shapes of the 16 `normal` samples behind their statistics."""
EVERY_LAYER = {"insert_qdq": {"only_faster": False}}


@pytest.mark.filterwarnings("ignore", "error:.*calibrated anew")
@pytest.mark.parametrize("has_data", [False, True], ids=["alone", "with data"])
@pytest.mark.parametrize("target", ["portable", "onnx"])
@pytest.mark.parametrize("name", LOADED_OTHERWISE)
def test_statistics_from_before_a_new_step_of_loading_still_quantize_their_model(name, target, has_data):
    model = onnx.load(OLD / f"{name}.onnx")
    data = {key: normal(16, *shape) for key, shape in LOADED_OTHERWISE[name].items()}
    passes = ["optimize", {"calibrate": {"load": OLD / f"{name}.statistics.json"}}, EVERY_LAYER]
    inputs = {"x": [1, 2, 12]} if name == "dynamic_length" and not has_data else {}
    qdq = quantize(model, data if has_data else None, passes=passes, target=target, inputs=inputs)
    feed = {key: x[0] if name == "fixed_batch" else x[:1] for key, x in data.items()}
    assert "QuantizeLinear" in ops(qdq)
    assert_near(Session(model).run(feed)["y"], Session(qdq).run(feed)["y"])


def test_statistics_of_a_model_that_the_release_misread_give_way_to_their_data():
    model = onnx.load(OLD / "default_attribute.onnx")
    path = OLD / "default_attribute.statistics.json"
    with pytest.raises(QonnxError, match="of another model"):
        with_statistics(model, path)
    with pytest.warns(UserWarning, match="calibrated anew"):
        quantize(model, normal(16, 6), passes=["optimize", {"calibrate": {"load": path}}, "insert_qdq"])


@pytest.mark.filterwarnings("ignore:the fixed batch")
@pytest.mark.parametrize(("inputs", "shape"), [({}, (1, 2, 9)), ({"x": [4, 2, 9]}, (4, 2, 9))])
def test_a_quantized_model_with_a_fixed_batch_still_compiles(inputs, shape):
    compiled = compile(OLD / "fixed_batch.qdq.onnx", inputs=inputs, self_check=False)
    feed = {"x": normal(4, 2, 9)}
    assert compiled.program.inputs[0].tensor.shape == shape
    assert_near(Session(onnx.load(OLD / "fixed_batch.onnx")).run(feed)["y"], compiled.predict(feed)["y"])
