"""Non-maximum suppression, and the post-processing of SSD detectors. Their results have fixed sizes."""

from typing import Any, NamedTuple

import numpy as np

from qonnx_tools.frontends.rewriter import Operand, floats, integers
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError
from qonnx_tools.frontends.tflite.layer import FROM_SOURCE, Layer, Stored, translates
from qonnx_tools.frontends.tflite.moves import END

_DETECTIONS_PER_CLASS = 100
"""Where the file states none."""


class _Found(NamedTuple):
    """A row for each detection."""

    anchors: Operand
    classes: Operand
    scores: Operand


def _columns(layer: Layer, table: Operand, start: int, end: int) -> Operand:
    return layer.add("Slice", table, integers([start]), integers([end]), integers([-1]))


def _suppressed(layer: Layer, boxes: Operand, scores: Operand, *limits: Operand) -> tuple[Operand, Operand]:
    """The class and the anchor of each survivor. `scores` is [classes, anchors]."""
    batched = (layer.add("Unsqueeze", each, integers([0])) for each in (boxes, scores))
    rows = layer.add("NonMaxSuppression", *batched, *limits)
    return layer.add("Gather", rows, integers(1), axis=1), layer.add("Gather", rows, integers(2), axis=1)


def _count(layer: Layer, rows: Operand) -> Operand:
    return layer.add("Gather", layer.add("Shape", rows), integers([0]))


def _filled_up(layer: Layer, rows: Operand, shape: list[int], dtype: Any = np.float32) -> Operand:
    """With rows of zeros behind them."""
    positions = layer.add("Range", integers(0), layer.add("Squeeze", _count(layer, rows)), integers(1))
    return layer.add("ScatterND", np.zeros(shape, dtype), layer.add("Unsqueeze", positions, integers([1])), rows)


@translates("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppression(layer: Layer) -> list[Stored]:
    if layer.has(5) and layer.constant(5).any():
        raise CannotReadError(f"soft suppression is not supported. Set its sigma to 0. {FROM_SOURCE}")
    (most,) = layer.numbers(2)
    scores = layer.real(1)
    limits = integers([most]), layer.real(3), layer.real(4)
    _, anchors = _suppressed(layer, layer.real(0), layer.add("Unsqueeze", scores, integers([0])), *limits)
    results = [_filled_up(layer, layer.graph.cast(anchors, np.int32), [most], np.int32)]
    if layer.has(5):
        results.append(_filled_up(layer, layer.add("Gather", scores, anchors), [most]))
    results.append(layer.graph.cast(layer.add("Squeeze", _count(layer, anchors)), np.int32))
    return [*map(Stored, results)]


def _decoded(layer: Layer, options: dict[str, Any]) -> Operand:
    """Corners, from offsets to anchors that are given by their centre and size. Further columns hold keypoints."""
    add = layer.add
    offsets = add("Squeeze", layer.real(0), integers([0]))
    anchors = layer.real(2)
    sizes = _columns(layer, anchors, 2, 4)
    shift = add("Div", _columns(layer, offsets, 0, 2), floats([options["y_scale"], options["x_scale"]]))
    growth = add("Div", _columns(layer, offsets, 2, 4), floats([options["h_scale"], options["w_scale"]]))
    centres = add("Add", add("Mul", shift, sizes), _columns(layer, anchors, 0, 2))
    halves = add("Mul", add("Exp", growth), add("Mul", sizes, floats(0.5)))
    return add("Concat", add("Sub", centres, halves), add("Add", centres, halves), axis=1)


def _within_classes(layer: Layer, boxes: Operand, scores: Operand, options: dict[str, Any], *limits: Operand) -> _Found:
    """The "regular" way: each class suppresses its own boxes, and the best of all classes are kept."""
    add = layer.add
    most = options["max_detections"]
    each = min(options.get("detections_per_class", _DETECTIONS_PER_CLASS), most)
    classes, anchors = _suppressed(layer, boxes, add("Transpose", scores), integers([each]), *limits)
    pairs = add("Concat", *(add("Unsqueeze", column, integers([1])) for column in (anchors, classes)), axis=1)
    found = add("GatherND", scores, pairs)
    best, order = layer.graph.add_several("TopK", 2, found, add("Min", _count(layer, found), integers([most])))
    return _Found(add("Gather", anchors, order), add("Gather", classes, order), best)


def _across_classes(layer: Layer, boxes: Operand, scores: Operand, options: dict[str, Any], *limits: Operand) -> _Found:
    """The "fast" way: each anchor competes with the score of its best class."""
    add = layer.add
    best = add("ReduceMax", scores, integers([1]), keepdims=0)
    most = integers([options["max_detections"]])
    _, anchors = _suppressed(layer, boxes, add("Unsqueeze", best, integers([0])), most, *limits)
    candidates = add("Gather", scores, anchors)
    if options["max_classes_per_detection"] != 1:
        raise CannotReadError("it gives several classes for one box. Export it with max_classes_per_detection: 1")
    return _Found(anchors, add("ArgMax", candidates, axis=1, keepdims=0), add("Gather", best, anchors))


@translates("TFLite_Detection_PostProcess")
def detections(layer: Layer) -> list[Stored]:
    """Boxes, classes, scores and their count."""
    add = layer.add
    options = layer.custom_options()
    boxes = _decoded(layer, options)
    # A first column beyond the classes is the background.
    scores = _columns(layer, add("Squeeze", layer.real(1), integers([0])), -options["num_classes"], END)
    # ONNX keeps scores above the threshold, and this operator those at it too.
    threshold = np.nextafter(floats([options["nms_score_threshold"]]), floats(-np.inf))
    select = _within_classes if options.get("use_regular_nms") else _across_classes
    found = select(layer, boxes, scores, options, floats([options["nms_iou_threshold"]]), threshold)
    rows = options["max_detections"] * options["max_classes_per_detection"]
    tables = [
        _filled_up(layer, add("Gather", boxes, found.anchors), [rows, 4]),
        _filled_up(layer, layer.graph.cast(found.classes, np.float32), [rows]),
        _filled_up(layer, found.scores, [rows]),
    ]
    count = layer.graph.cast(_count(layer, found.anchors), np.float32)
    return [*(Stored(add("Unsqueeze", table, integers([0]))) for table in tables), Stored(count)]
