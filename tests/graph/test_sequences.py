"""Outputs that are no tensors, and sequences whose lengths follow from shapes."""

import json
import re

import numpy as np
import onnx
import pytest

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.passes.simplify import Simplify
from tests.rewriting import run_plainly
from tests.users import assert_near, converted, normal, parsed, predicted

X = normal(16, 6)
NUMBERS = "<int64 zero = {0}, int64 one = {1}, int64 four = {4}, int64 last = {-1}, int64[3] parts = {2, 0, 4}>"
SEQUENCES = {
    "constructed": "s = SequenceConstruct(t, x, t)",
    "split evenly": "s = SplitToSequence<axis=1>(t, four)",
    "split into rows": "s = SplitToSequence<axis=1, keepdims=0>(t)",
    "with an empty item": "s = SplitToSequence<axis=1>(t, parts)",
    "edited": "a = SequenceEmpty() b = SequenceInsert(a, x) c = SequenceInsert(b, t, zero) n = Neg(t)"
    " d = SequenceInsert(c, n, last) e = SequenceErase(d, last) s = Identity(e)",
    "made from another": "a = SplitToSequence<axis=1>(t, four) n = SequenceLength(a) i = Sub(n, one)"
    " b = SequenceAt(a, i) c = ConcatFromSequence<axis=1>(a) d = Concat<axis=1>(b, c)"
    " s = SplitToSequence<axis=1>(d, four)",
}


def giving(nodes, kind="seq(float)", opset=18):
    outputs = f"({kind} s, float[N,6] y)"
    model = parsed(f"net (float[N,6] x) => {outputs} {NUMBERS} {{ t = Tanh(x) {nodes} y = Abs(x) }}", opset)
    if kind == "seq(float)":
        model.graph.output[0].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("nodes", SEQUENCES.values(), ids=SEQUENCES)
def test_a_sequence_is_an_output_for_each_item_in_c_and_stays_one_in_the_file(nodes):
    model = giving(nodes)
    written = qonnx_tools.quantize(model, X, passes="fast")
    onnx.checker.check_model(written, full_check=True)
    wanted, last = run_plainly(model, {"x": X})
    in_file, _ = run_plainly(written, {"x": X[:1]})
    in_c = predicted(written, {"x": X})

    assert list(in_c) == [*(f"s[{index}]" for index in range(len(wanted))), "y"]
    assert [item.shape for item in in_file] == [item[:1].shape for item in wanted]
    assert_near(np.hstack([item[0] for item in wanted]), np.hstack([item[0] for item in in_file]))
    for own, got in zip([*wanted, last], in_c.values(), strict=True):
        if own.size:
            assert_near(own, got)


@pytest.mark.parametrize("target", ["portable", "onnx"])
def test_a_run_measures_each_item(tmp_path, target):
    outcome, _ = converted(tmp_path, giving(SEQUENCES["split evenly"]), {"x": X}, target=target)
    assert [output.name for output in outcome.report.evaluation.outputs] == ["s[0]", "s[1]", "y"]


def appending(nodes, start="SequenceEmpty()"):
    """As TorchScript writes a cell that is run step by step."""
    model = parsed(
        f"net (float[N,6] x) => (float y) {NUMBERS} {{ none = {start} last_h, list = Loop<body = step (int64 i,"
        " bool go, float[N,6] h, seq(float[N,6]) old) => (bool on, float[N,6] g, seq(float[N,6]) new)"
        " { on = Identity(go) a = Add(x, h) g = Tanh(a) new = SequenceInsert(old, g) }>(four, yes, x, none)"
        f" {nodes} }}",
        yes=np.array(True),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConcatFromSequence<axis=1, new_axis=1>(list)",
        "y = ConcatFromSequence<axis=-1, new_axis=1>(list)",
        "y = ConcatFromSequence<axis=1>(list)",
        "second = SequenceAt(list, one) y = Sub(last_h, second)",
    ],
)
def test_a_list_that_a_loop_appends_to(nodes):
    model = appending(nodes)
    (wanted,) = run_plainly(model, {"x": X})
    assert_near(wanted, predicted(qonnx_tools.quantize(model, passes="float"), {"x": X})["y"], 100)
    assert_near(wanted[:1], run_plainly(qonnx_tools.quantize(model, X, target="onnx"), {"x": X[:1]})[0])


def test_a_list_that_starts_with_an_item_is_refused():
    with pytest.raises(QonnxError, match='Loop "Loop"'):
        qonnx_tools.quantize(appending("y = ConcatFromSequence<axis=1>(list)", "SequenceConstruct(x)"), X)


OTHERS = {
    "of computed length": ("m = ArgMax<axis=1>(t) n = Add(m, one) i = Squeeze(n) s = SplitToSequence<axis=1>(t, i)",),
    "without items": ("s = SequenceEmpty()",),
    "optional": ("s = Optional(t)", "optional(float[N,6])"),
    "text": ("s = Cast<to=8>(t)", "string[N,6]"),
}


@pytest.mark.parametrize("passes", ["auto", "float"])
@pytest.mark.parametrize("case", OTHERS.values(), ids=OTHERS)
def test_any_other_kind_of_output_is_refused_with_a_cut_that_works(case, passes):
    with pytest.raises(QonnxError, match=r'^\w+ "\w+": .* `outputs: \["y"') as refusal:
        qonnx_tools.compile(qonnx_tools.quantize(giving(*case), X, passes=passes))
    cut = json.loads(re.search(r"`outputs: (.*)`", str(refusal.value))[1])
    written = qonnx_tools.quantize(giving(*case), X, outputs=cut, passes=passes)
    assert_near(np.abs(X), predicted(written, {"x": X})["y"])


def test_a_map_keeps_its_place_in_a_model_that_a_pass_rewrites():
    model = giving("s = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3,4,5]>(t)", "seq(map(int64, float))")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    feed = {"x": X[:1]}
    assert run_plainly(Simplify()(model), feed)[0] == run_plainly(model, feed)[0]
