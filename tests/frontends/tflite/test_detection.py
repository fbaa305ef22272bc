import numpy as np
import pytest

from tests.frontends.tflite.agreement import assert_agrees, in_onnxruntime, in_simulator
from tests.frontends.tflite.files import Tensor, built, constant, in_litert, in_micro, samples, translated

pytestmark = pytest.mark.frameworks

ANCHORS = 30
MOST = 6


def ssd(b, is_quantized, threshold, **options):
    def head(columns, low, high, dtype):
        if not is_quantized:
            return b.input(1, ANCHORS, columns, range=(low, high))
        codes = b.input(1, ANCHORS, columns, range=(low, high), dtype=dtype, scale=high / np.iinfo(dtype).max)
        return b.DEQUANTIZE(codes, results=[Tensor(np.float32, codes.shape)])

    # Scores of 16 bits do not tie, and the kernel orders ties as it likes.
    operands = head(4, -3, 3, np.int8), head(4, 0, 1, np.int16), b.values(ANCHORS, 4, low=0.2, high=0.7)
    scales = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    limits = {"max_detections": MOST, "max_classes_per_detection": 1, "num_classes": 3}
    thresholds = {"nms_score_threshold": threshold, "nms_iou_threshold": 0.3}
    results = [Tensor(np.float32, shape) for shape in ((1, MOST, 4), (1, MOST), (1, MOST), (1,))]
    return b.operator(
        "TFLite_Detection_PostProcess", *operands, results=results, **scales, **limits, **thresholds, **options
    )


def assert_same_rows(graph, proto, inputs, oracle):
    """The last output counts the rows of the others. The kernels leave those beyond it undefined."""
    *wanted, counts = oracle(graph, inputs)
    for engine in (in_onnxruntime, in_simulator):
        *got, found = engine(proto, inputs)
        np.testing.assert_array_equal(found.ravel(), counts.ravel())
        for expected, table in zip(wanted, got, strict=True):
            rows = expected.reshape(len(counts), MOST, -1)
            is_used = np.arange(MOST)[:, None] < counts.reshape(-1, 1, 1)
            np.testing.assert_allclose(table.reshape(rows.shape), np.where(is_used, rows, 0), atol=1e-5)
    return counts


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("threshold", [0.2, 0.97])
@pytest.mark.parametrize("options", [{}, {"use_regular_nms": True, "detections_per_class": 3}], ids=["fast", "regular"])
def test_ssd_post_processing_gives_the_kernels_detections(is_quantized, threshold, options):
    graph = built(lambda b: ssd(b, is_quantized, threshold, **options))
    counts = assert_same_rows(graph, translated(graph), samples(graph), in_micro)
    assert counts.any()
    assert (counts.min() < MOST) or threshold < 0.5


def test_a_score_at_the_threshold_counts_and_outputs_need_no_shapes():
    graph = built(lambda b: ssd(b, False, 0.5))
    for tensor in graph.outputs:
        tensor.shape = ()
    offsets, scores = samples(graph)
    scores *= 0.4
    scores[:, 0, 7, 2] = 0.5
    assert (assert_same_rows(graph, translated(graph), [offsets, scores], in_litert) == 1).all()


@pytest.mark.parametrize("version", [4, 5])
def test_suppression_fills_its_outputs_up(version):
    def build(b):
        corner = b.input(ANCHORS, 2, range=(0, 1))
        far = b.ADD(corner, 0.5, table="Add", results=[Tensor(np.float32, (ANCHORS, 2))])
        boxes = b.CONCATENATION(corner, far, table="Concatenation", axis=1, results=[Tensor(np.float32, (ANCHORS, 4))])
        has_scores = version == 5
        results = [Tensor(np.int32, (MOST,)), *[Tensor(np.float32, (MOST,))] * has_scores, Tensor(np.int32)]
        limits = [MOST, 0.2, 1.2, *[0.0] * has_scores]
        return b.operator(f"NON_MAX_SUPPRESSION_V{version}", boxes, b.input(ANCHORS), *limits, results=results)

    graph = built(build)
    assert assert_same_rows(graph, translated(graph), samples(graph), in_litert).min() < MOST


def test_the_positions_of_true_values_can_be_gathered():
    def build(b):
        x = b.input(9)
        is_high = b.GREATER(x, constant(0.0), results=[Tensor(bool, (9,))])
        positions = b.WHERE(is_high, results=[Tensor(np.int64, (1, 1), signature=(-1, 1))])
        high = b.GATHER_ND(x, positions, results=[Tensor(np.float32, (1,), signature=(-1,))])
        return b.SUM(high, [0], table="Reducer", keepDims=True, results=[Tensor(np.float32, (1,))])

    assert_agrees(built(build), in_litert)
