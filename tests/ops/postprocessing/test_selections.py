"""Given the same boxes and scores, the simulator and the C select exactly what onnxruntime does."""

import numpy as np
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Session
from qonnx_tools.lower import lower
from qonnx_tools.pipeline.compiled import portable_c
from qonnx_tools.program import all_ops
from qonnx_tools.verify import Host, compare, random_inputs
from tests.builder import Builder, random_data
from tests.detectors import (
    END,
    SPELLINGS,
    assert_as_onnxruntime,
    candidates,
    first,
    in_use,
    nms,
    one_by_one,
    selecting,
    where,
)
from tests.programs import SANITIZERS

DATA = candidates(6)
SANITIZED = Host(flags=("-O0", *SANITIZERS))


def check_c(program, data):
    real = [port.encode(data[port.name].reshape(-1, *port.tensor.shape)) for port in program.inputs]
    inputs = [np.concatenate(pair) for pair in zip(real, random_inputs(program, 2), strict=True)]
    compare(program, portable_c(program), SANITIZED, inputs)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, None])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_exporters_spelling_gives_onnxruntimes_results(name, dtype):
    model = selecting(SPELLINGS[name], dtype, max_detections=1000)
    assert_as_onnxruntime(model, lower(model), DATA)


@pytest.mark.parametrize("dtype", [np.int8, None])
def test_the_c_of_all_spellings_gives_the_simulators_bytes(dtype):
    def all_of_them(b, boxes, scores):
        return [result for spelling in SPELLINGS.values() for result in spelling(b, boxes, scores)]

    check_c(lower(selecting(all_of_them, dtype, max_detections=20)), DATA)


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize(
    "settings", [([4], [0.5], [0.25]), ([END], [1 / 3]), ([3],), (), ([2], None, [0.5]), ([-1], [0.5]), ([50], [1.0])]
)
def test_suppression_over_images_and_classes_with_flipped_and_empty_boxes(settings, center_point_box):
    b = Builder()
    boxes, scores = b.qdq(b.input(1, 2, 40, 4), 0.3), b.qdq(b.input(1, 2, 3, 40), 0.25)
    given = b.Squeeze(boxes, [0]), b.Squeeze(scores, [0])
    model = b.model(b.NonMaxSuppression(*given, *settings, center_point_box=center_point_box))
    model.metadata_props.add(key="qonnx_tools.max_detections", value="240")
    assert_as_onnxruntime(model, lower(model), random_data(model, 8))


def test_more_candidates_than_are_sorted_at_once_all_get_their_turn():
    model = selecting(lambda b, boxes, scores: [nms(b, boxes, b.Squeeze(scores, [1]), 0.2)], anchors=700, classes=1)
    data = candidates(4, anchors=700, classes=1)
    program = lower(model)
    assert_as_onnxruntime(model, program, data)
    check_c(program, data)


def test_thresholds_and_limits_may_be_inputs_and_are_not_rounded():
    b = Builder()
    boxes, scores = b.qdq(b.input(1, 150, 4, name="boxes"), 0.01), b.qdq(b.input(1, 150, 3, name="scores"), 0.01)
    limits = b.input(1, name="most", dtype=np.int64), b.input(1, name="overlap"), b.input(1, name="least")
    model = b.model(b.NonMaxSuppression(boxes, b.Transpose(scores, perm=[0, 2, 1]), *limits))
    least = np.float32([-1, 0.5, np.float32(0.01) * 30, 0.2999, 2, 0])
    data = DATA | {"most": np.array([3, 9, 99, 30, 5, 0]), "overlap": np.float32([0.5, 0.3, 0.1, 0.7, 0, 1])}
    program = lower(model)
    assert_as_onnxruntime(model, program, data | {"least": least})
    check_c(program, data | {"least": least})


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("axis, k", [(1, 1), (1, 5), (2, 3), (-1, 9), (-1, 70)])
def test_top_k_breaks_ties_as_onnxruntime_does_and_needs_no_float(axis, k, largest):
    b = Builder()
    model = b.model(*b.TopK(b.qdq(b.input(1, 5, 4, 70), 0.5), [k], axis=axis, largest=largest, outputs=2))
    program = lower(model)
    assert_as_onnxruntime(model, program, random_data(model, 3))
    assert not any(op.has_floats for op, _ in all_ops(program.steps))


def test_top_k_of_integers():
    b = Builder()
    model = b.model(*b.TopK(b.input(1, 30, dtype=np.int32), [4], largest=0, outputs=2))
    data = {"input0": np.random.default_rng(0).integers(-9, 9, (4, 30), np.int32) << 20}
    program = lower(model)
    assert_as_onnxruntime(model, program, data)
    check_c(program, data)


def test_a_threshold_alone_needs_no_float():
    assert not any(op.has_floats for op, _ in all_ops(lower(selecting(SPELLINGS["thresholded"])).steps))


def suppressed(most, cut=None):
    def spelling(b, boxes, scores):
        rows = b.NonMaxSuppression(b.Unsqueeze(boxes, [0]), b.Unsqueeze(b.Transpose(scores), [0]), [most], [0.9])
        return [first(b, rows, cut) if cut else rows]

    return spelling


@pytest.mark.parametrize(
    "spelling, classes, max_detections, capacity, may_truncate",
    [
        (suppressed(7), 3, None, 21, False),
        (suppressed(7), 3, 10, 10, True),
        (suppressed(END), 1, None, 100, True),
        (suppressed(END), 1, 500, 150, False),
        (suppressed(END, cut=120), 1, None, 120, False),
        (suppressed(120), 9, None, 120, True),
        (SPELLINGS["thresholded"], 3, None, 150, False),
    ],
)
def test_the_capacity_is_what_the_model_or_the_config_states(spelling, classes, max_detections, capacity, may_truncate):
    program = lower(selecting(spelling, classes=classes, max_detections=max_detections))
    assert program.outputs[0].tensor.shape[0] == capacity
    assert (program.truncation_output is not None) == may_truncate


def test_what_does_not_fit_is_the_worst_of_all_classes_and_is_flagged():
    model = selecting(SPELLINGS["plain"], np.uint16, max_detections=6)
    session = Session(model)
    for feed, got in zip(one_by_one(DATA), in_use(lower(model), DATA), strict=True):
        _, scores, rows = session.run(feed).values()
        np.testing.assert_array_equal(got[session.outputs[2]], rows[np.sort(np.argsort(-scores, kind="stable")[:6])])
        assert got["is_truncated"] == (len(rows) > 6)


@pytest.mark.parametrize("op, sign", [("Greater", 1), ("LessOrEqual", -1)])
def test_a_threshold_that_passes_too_many_keeps_the_best_in_their_order(op, sign):
    def spelling(b, boxes, scores):
        return [b.GatherND(scores, where(b, b.node(op, scores, 0.5)))]

    model = selecting(spelling, np.uint16, max_detections=9)
    session = Session(model)
    for feed, got in zip(one_by_one(DATA), in_use(lower(model), DATA), strict=True):
        ((name, scores),) = session.run(feed).items()
        np.testing.assert_array_equal(got[name], scores[np.sort(np.argsort(-sign * scores, kind="stable")[:9])])
        assert got["is_truncated"] == (len(scores) > 9)


@pytest.mark.parametrize("text", ["0", "many", "-3"])
def test_a_damaged_limit_in_the_metadata_is_refused(text):
    with pytest.raises(QonnxError, match="whole number above zero"):
        lower(selecting(SPELLINGS["plain"], max_detections=text))
