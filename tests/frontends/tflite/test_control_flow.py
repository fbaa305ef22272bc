import numpy as np
import pytest

from qonnx_tools.errors import QonnxError
from tests.frontends.tflite.agreement import assert_agrees
from tests.frontends.tflite.files import Tensor, built, constant, in_litert, in_micro, translated
from tests.frontends.tflite.test_state import encoding, handle

pytestmark = pytest.mark.frameworks

STEPS = 5
INTEGER = {"dtype": np.int32}
FLAG = {"dtype": bool}


def op(b, kind, *inputs, shape=(), like=None, **options):
    return b.operator(kind, *inputs, results=[Tensor(shape=shape, **like or {"dtype": np.float32})], **options)


def branching(b, like, condition):
    def branch(kind):
        return lambda inner: op(inner, kind, inner.input(2, 3, **like), inner.input(3, **like), shape=(2, 3), like=like)

    indices = {"thenSubgraphIndex": b.body(branch("MAXIMUM")), "elseSubgraphIndex": b.body(branch("MINIMUM"))}
    return op(
        b, "IF", condition, b.input(2, 3, **like), b.input(3, **like), shape=(2, 3), like=like, table="If", **indices
    )


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int16])
def test_the_data_chooses_a_branch(dtype):
    assert_agrees(built(lambda b: branching(b, encoding(dtype, 2, 5), b.input(1, dtype=bool))), in_micro, steps=0)


def test_a_constant_condition_leaves_one_branch():
    graph = built(lambda b: branching(b, {"dtype": np.float32}, constant([False])))
    assert [node.op_type for node in translated(graph).graph.node] == ["Min"]
    assert_agrees(graph, in_micro)


def test_a_variable_changes_only_if_its_branch_is_taken():
    def store(inner):
        x = inner.input(3)
        inner.ASSIGN_VARIABLE(handle(inner, "last"), x, results=[])
        return op(inner, "NEG", x, shape=(3,))

    def build(b):
        indices = {"thenSubgraphIndex": b.body(store)}
        indices["elseSubgraphIndex"] = b.body(lambda inner: op(inner, "ABS", inner.input(3), shape=(3,)))
        before = op(b, "READ_VARIABLE", handle(b, "last"), shape=(3,))
        chosen = op(b, "IF", b.input(1, dtype=bool), b.input(3), shape=(3,), table="If", **indices)
        return op(b, "ADD", before, chosen, shape=(3,), table="Add")

    assert_agrees(built(build), in_micro)


def test_a_composite_is_its_decomposition():
    def build(b):
        index = b.body(lambda inner: op(inner, "TANH", inner.input(4), shape=(4,)))
        options = {"name": "example.squash", "decompositionSubgraphIndex": index, "compositeAttributes": [0]}
        return op(b, "STABLEHLO_COMPOSITE", b.input(4), shape=(4,), table="StableHLOComposite", **options)

    assert_agrees(built(build), in_litert)


def joined_round_row(b, rows, row, counter, like):
    """How converters without DYNAMIC_UPDATE_SLICE set a row of a list."""

    def vector(first, rest):
        return op(b, "PACK", first, rest, shape=(2,), like=INTEGER, table="Pack", valuesCount=2)

    following = op(b, "ADD", counter, 1, like=INTEGER, table="Add")
    dynamic = like | {"signature": (-1, 3)}
    head = op(b, "SLICE", rows, [0, 0], vector(counter, -1), shape=(1, 3), like=dynamic)
    tail = op(b, "SLICE", rows, vector(following, 0), [-1, -1], shape=(1, 3), like=dynamic)
    return op(b, "CONCATENATION", head, row, tail, shape=rows.shape, like=like, table="Concatenation")


def updated_at_row(b, rows, row, counter, like):
    start = op(b, "PACK", counter, 0, shape=(2,), like=INTEGER, table="Pack", valuesCount=2)
    return op(b, "DYNAMIC_UPDATE_SLICE", rows, row, start, shape=rows.shape, like=like)


def running_peaks(b, like, write, first=0, limit=STEPS):
    """For each frame from the `first`, the largest value so far. Earlier rows keep what the list started with."""

    def variables(inner):
        shapes = (1, 3), (STEPS, 3), (STEPS, 1, 3)
        return [inner.input(**INTEGER), inner.input(**INTEGER), *(inner.input(*shape, **like) for shape in shapes)]

    def condition(inner):
        return op(inner, "LESS", *variables(inner)[:2], like=FLAG)

    def body(inner):
        counter, last, peak, rows, frames = variables(inner)
        frame = op(inner, "GATHER", frames, counter, shape=(1, 3), like=like, table="Gather")
        peak = op(inner, "MAXIMUM", peak, frame, shape=(1, 3), like=like)
        following = op(inner, "ADD", counter, 1, like=INTEGER, table="Add")
        return following, last, peak, write(inner, rows, peak, counter, like), frames

    given = [constant(first), constant(limit) if isinstance(limit, int) else limit]
    given += [b.input(*shape, **like) for shape in ((1, 3), (STEPS, 3), (STEPS, 1, 3))]
    results = [Tensor(shape=each.shape, **(INTEGER if each.dtype is np.int32 else like)) for each in given]
    indices = {"condSubgraphIndex": b.body(condition), "bodySubgraphIndex": b.body(body)}
    return b.WHILE(*given, table="While", results=results, **indices)[2:4]


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize(("write", "oracle"), [(updated_at_row, in_micro), (joined_round_row, in_litert)])
@pytest.mark.parametrize("first", [0, 2, STEPS])
def test_a_counted_loop_that_fills_a_list_is_a_scan_without_computed_indices(dtype, write, oracle, first):
    graph = built(lambda b: running_peaks(b, encoding(dtype, 2, 5), write, first))
    scans = [node for node in translated(graph).graph.node if node.op_type == "Scan"]
    assert len(scans) == (first < STEPS)
    inner = {node.op_type for scan in scans for attribute in scan.attribute for node in attribute.g.node}
    assert inner <= {"Max", "Identity", "QuantizeLinear", "DequantizeLinear"}
    assert_agrees(graph, oracle, steps=0)


def test_a_loop_whose_length_is_an_input_is_refused():
    graph = built(lambda b: running_peaks(b, {"dtype": np.float32}, updated_at_row, limit=b.input(**INTEGER)))
    with pytest.raises(QonnxError, match=r"\(WHILE\): the data or a dynamic size decides its number of steps"):
        translated(graph)
