"""With `target: onnx`, the file takes every size that the original takes. Plain onnxruntime on that is the oracle."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import qonnx_tools
from passes.prune_small_weights import PruneSmallWeights
from qonnx_tools.config import make_settings
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import shape_of
from qonnx_tools.graph.reader import declared_shape
from qonnx_tools.passes.base import Pass
from qonnx_tools.passes.rules import padding
from qonnx_tools.pipeline.convert import prepare
from qonnx_tools.pipeline.size_check import check_dynamic_sizes
from tests.builder import Builder, sqnr
from tests.graph.test_export import body, loop, zeros
from tests.rewriting import ops, run_plainly
from tests.users import parsed

EVERY_LAYER = ["int8", {"insert_qdq": {"only_faster": False}}]
SIGNAL = ("batch", 4, "length")
IMAGE = ("batch", 4, "height", "width")
EXAMPLES = {SIGNAL: (4, 16), IMAGE: (4, 8, 8)}
OTHERS = {SIGNAL: [(2, 4, 37), (1, 4, 11), (1, 4, 150)], IMAGE: [(2, 4, 13, 10), (1, 4, 8, 35)]}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def conv(b, x, *kernel, **attributes):
    return b.Conv(x, b.weights(4, 4, *kernel), b.weights(4), **attributes)


def dense(b, x):
    return b.Add(b.MatMul(x, b.weights(4, 4).T), b.weights(4))


def size(b, x, axis):
    """As exporters write it."""
    return b.Unsqueeze(b.Gather(b.Shape(x), axis), [0])


def batch_norm(b, x):
    return b.BatchNormalization(x, 1 + b.weights(4) / 4, b.weights(4), b.weights(4), 1 + b.weights(4) ** 2)


def same_padding(b, x):
    """At the calibrated length, neither node pads anything."""
    x = conv(b, b.Add(b.Mul(x, 0.5), 1.0), 2, strides=[2], auto_pad="SAME_UPPER")
    return b.MaxPool(b.Relu(batch_norm(b, x)), kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER")


def channels_last(b, x):
    """A Conv1D of Keras."""
    x = b.Transpose(b.Unsqueeze(b.Transpose(x, perm=[0, 2, 1]), [1]), perm=[0, 3, 1, 2])
    x = b.Squeeze(b.Transpose(b.Conv(x, b.weights(4, 4, 1, 3), auto_pad="SAME_UPPER"), perm=[0, 2, 3, 1]), [1])
    return b.Relu(b.Add(x, b.weights(4)))


def pooled_head(b, x):
    x = b.GlobalAveragePool(b.Relu(conv(b, x, 3, 3)))
    return dense(b, b.Reshape(x, b.Concat(size(b, x, 0), b.Cast(np.array([4], np.int32), to=7), axis=0)))


def skip_connection(b, x):
    x = b.Relu(conv(b, x, 3, 3, pads=[1] * 4))
    small = conv(b, b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1), 1, 1)
    return conv(b, b.Add(x, b.Resize(small, None, None, b.Shape(x, start=2), axes=[2, 3], mode="linear")), 1, 1)


def resize_through_floats(b, x):
    """PyTorch's older exporter scales sizes in float."""
    x = conv(b, x, 1, 1)
    scaled = b.Floor(b.Mul(b.Cast(b.Shape(x), to=TensorProto.FLOAT), [1.0, 1.0, 1.5, 1.5]))
    return conv(b, b.Resize(x, None, None, b.Cast(scaled, to=TensorProto.INT64)), 1, 1)


def detection_head(b, x):
    x = b.Transpose(conv(b, x, 3, 3), perm=[0, 2, 3, 1])
    return b.Sigmoid(b.Reshape(x, b.Concat(size(b, x, 0), [-1, 2], axis=0)))


def padded_to_a_multiple(b, x):
    missing = b.Mod(b.Neg(size(b, x, 2)), [8])
    return conv(b, b.Pad(x, b.Concat([0] * 5, missing, axis=0)), 8, strides=[8])


def normalized_input(b, x):
    x = b.Div(b.Sub(x, b.weights(4).reshape(4, 1, 1)), np.array([0.9, 1, 1.1, 1.2], np.float32).reshape(4, 1, 1))
    return conv(b, x, 3, 3, pads=[1] * 4)


def attention(b, x):
    x = dense(b, b.Transpose(x, perm=[0, 2, 1]))
    scores = b.Mul(b.MatMul(dense(b, x), b.Transpose(dense(b, x), perm=[0, 2, 1])), 0.25)
    return dense(b, b.Add(x, b.MatMul(b.Softmax(scores), x)))


def positions(b, x):
    steps = b.Cast(b.Range(0, b.Gather(b.Shape(x), 2), 1), to=TensorProto.FLOAT)
    return conv(b, b.Add(conv(b, x, 1), b.Mul(steps, 0.1)), 1)


def lstm(b, x):
    start = zeros(b, x, 1, None, 4)
    steps = b.Transpose(b.Relu(conv(b, x, 3)), perm=[2, 0, 1])
    states = b.LSTM(steps, b.weights(1, 16, 4), b.weights(1, 16, 4), None, None, start, start, hidden_size=4)
    return dense(b, b.Squeeze(states, [1]))


def counted_loop(b, x):
    """A GRU of Keras, whose body reads the sequence from outside."""
    steps = b.Transpose(conv(b, x, 3), perm=[2, 0, 1])
    nodes = [
        helper.make_node("Gather", [steps, "trip"], ["step"]),
        helper.make_node("Add", ["step", "state"], ["sum"]),
        helper.make_node("Tanh", ["sum"], ["next"]),
        helper.make_node("Identity", ["going"], ["again"]),
    ]
    real, truth = TensorProto.FLOAT, TensorProto.BOOL
    graph = body(nodes, {"trip": TensorProto.INT64, "going": truth, "state": real}, {"again": truth, "next": real})
    for value in graph.input[:2]:
        value.type.tensor_type.shape.SetInParent()
    return dense(b, b.Loop(b.Gather(b.Shape(steps), 0), True, zeros(b, x, None, 4), body=graph))


def branch_by_length(b, x):
    x = conv(b, x, 1)
    long, short = (body([helper.make_node(op, [x], ["y"])], {}, {"y": TensorProto.FLOAT}) for op in ("Neg", "Abs"))
    return b.If(b.Greater(size(b, x, 2), [100]), then_branch=long, else_branch=short)


def total(b, x):
    return b.ReduceSum(b.Relu(conv(b, x, 3)), [2], keepdims=0)


MODELS = {
    "same padding": (SIGNAL, same_padding),
    "channels last": (SIGNAL, channels_last),
    "pooled head": (IMAGE, pooled_head),
    "skip connection": (IMAGE, skip_connection),
    "resize through floats": (IMAGE, resize_through_floats),
    "resize to one size": (IMAGE, lambda b, x: conv(b, b.Resize(conv(b, x, 1, 1), None, None, [8], axes=[3]), 1, 1)),
    "detection head": (IMAGE, detection_head),
    "padded to a multiple": (SIGNAL, padded_to_a_multiple),
    "normalized input": (IMAGE, normalized_input),
    "crop far out": (SIGNAL, lambda b, x: b.Slice(conv(b, x, 1), [0], [100], [2])),
    "attention": (SIGNAL, attention),
    "positions": (SIGNAL, positions),
    "lstm": (SIGNAL, lstm),
    "counted loop": (SIGNAL, counted_loop),
    "branch by length": (SIGNAL, branch_by_length),
    "sum": (SIGNAL, lambda b, x: dense(b, total(b, x))),
    "sum over length": (SIGNAL, lambda b, x: dense(b, b.Div(total(b, x), b.Cast(size(b, x, 2), to=1)))),
    "instance norm": (SIGNAL, lambda b, x: b.InstanceNormalization(conv(b, x, 3), b.weights(4), b.weights(4))),
}


def built(shape, make, opset=21):
    b = Builder(opset=opset)
    return b.model(make(b, b.input(*shape, name="x")))


def converted(model, data, passes, **keys):
    settings, steps = make_settings({"passes": passes, "target": "onnx", **keys})
    conversion = prepare(model, settings, data, passes=steps)
    conversion.run(steps)
    return conversion


def level_at(model, result, shape):
    """In a session with default settings."""
    feed = {"x": noise(*shape, seed=1)}
    (wanted,) = run_plainly(model, feed)
    (got,) = ort.InferenceSession(result.SerializeToString()).run(None, feed)
    assert got.shape == wanted.shape
    return sqnr(wanted, got)


def input_shape(proto):
    return tuple(declared_shape(proto.graph.input[0]))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("passes", "least"), [("optimize", 100), (EVERY_LAYER, 22)], ids=["float", "int8"])
def test_the_file_takes_other_sizes(name, passes, least):
    shape, make = MODELS[name]
    model = built(shape, make)
    conversion = converted(model, noise(32, *EXAMPLES[shape]), passes)
    result = conversion.reloaded()
    onnx.checker.check_model(result, full_check=True)
    assert input_shape(result) == shape
    assert min(level_at(model, result, other) for other in OTHERS[shape]) > least
    assert ("QuantizeLinear" in ops(result)) == (passes == EVERY_LAYER)
    assert not [line for log in conversion.context.logs for line in log.refusals if "would not hold" in line]
    assert all("stay in float" in warning for warning in conversion.warnings)


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("same padding", "Mul Add Conv Relu MaxPool"),
        ("channels last", "Unsqueeze Conv Relu Transpose Squeeze"),
        ("pooled head", "Conv Relu GlobalAveragePool Shape Gather Unsqueeze Concat Reshape Gemm"),
    ],
)
def test_layers_are_still_fused(name, left):
    shape, make = MODELS[name]
    assert ops(converted(built(shape, make), noise(4, *EXAMPLES[shape]), "optimize").reloaded()) == left


@pytest.mark.parametrize("name", ["pooled head", "skip connection", "attention"])
def test_the_reference_evaluator_takes_other_sizes(name):
    shape, make = MODELS[name]
    model = built(shape, make)
    result = converted(model, noise(32, *EXAMPLES[shape]), EVERY_LAYER, opset=19).reloaded()
    feed = {"x": noise(*OTHERS[shape][0])}
    assert sqnr(run_plainly(model, feed)[0], ReferenceEvaluator(result).run(None, feed)[0]) > 22


def test_forms_that_loading_rewrites_by_their_shapes_stay_dynamic():
    def make(b, x):
        start = b.Expand(b.weights(1, 4, 1), b.Shape(x))
        return b.Softmax(b.Add(b.Expand(conv(b, x, 1), b.Shape(x)), start), axis=1)

    model = built(SIGNAL, make, opset=11)
    result = converted(model, noise(4, 4, 16), "optimize").reloaded()
    assert result.opset_import[0].version == 13
    assert level_at(model, result, (2, 4, 7)) > 100


def test_sizes_that_must_be_equal_may_have_unlike_names():
    b = Builder()
    first, second = b.input("a", 4, "b", name="x"), b.input("c", 4, "d", name="y")
    model = b.model(b.Concat(conv(b, first, 1), second, axis=1))
    conversion = converted(model, {"x": noise(8, 4, 16), "y": noise(8, 4, 16)}, "optimize")
    feed = {"x": noise(2, 4, 9), "y": noise(2, 4, 9, seed=1)}
    assert sqnr(run_plainly(model, feed)[0], run_plainly(conversion.reloaded(), feed)[0]) > 100
    assert not conversion.warnings


def test_a_model_that_takes_no_shorter_input_stays_dynamic():
    model = built(SIGNAL, lambda b, x: b.Relu(conv(b, conv(b, x, 8), 2)))
    assert level_at(model, converted(model, noise(4, 4, 9), "optimize").reloaded(), (2, 4, 30)) > 100


def test_a_float_rewrite_needs_no_data():
    model = built(IMAGE, pooled_head)
    assert level_at(model, qonnx_tools.quantize(model, passes="optimize", target="onnx"), (2, 4, 5, 9)) > 100


def test_a_quantized_model_stays_dynamic_and_compiles_for_one_size():
    model = built(IMAGE, pooled_head)
    result = converted(model, noise(32, 4, 8, 8), EVERY_LAYER).reloaded()
    assert level_at(result, qonnx_tools.quantize(result, target="onnx"), (2, 4, 5, 9)) > 30
    feed = {"x": noise(4, 4, 6, 7)}
    (got,) = qonnx_tools.compile(result, inputs={"x": [1, 4, 6, 7]}, self_check=False).predict(feed).values()
    assert sqnr(run_plainly(model, feed)[0], got) > 25


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.Sub(x, b.ReduceMean(x, [0])),
        lambda b, x: b.Div(dense(b, x), b.Cast(size(b, x, 0), to=TensorProto.FLOAT)),
    ],
    ids=["mixed samples", "batch as a number"],
)
def test_a_batch_that_cannot_be_put_back_stays_open(make):
    model = built(("batch", 4), make)
    assert level_at(model, converted(model, noise(8, 4), "optimize").reloaded(), (5, 4)) > 100


def test_a_model_with_only_a_dynamic_batch_gets_every_rewrite():
    model = built(("batch", 4, 7), lstm)
    result = converted(model, noise(16, 4, 7), EVERY_LAYER).reloaded()
    assert "Scan" in ops(result)
    assert level_at(model, result, (3, 4, 7)) > 25


def test_a_batch_that_a_rewrite_would_lose_stays_open():
    model = built(("batch", 5, 4), loop)
    assert level_at(model, converted(model, noise(16, 5, 4), EVERY_LAYER).reloaded(), (3, 5, 4)) > 25


def test_the_inputs_key_fixes_all_but_the_batch():
    conversion = converted(built(SIGNAL, same_padding), None, "optimize", inputs={"x": [1, 4, 16]})
    assert (input_shape(conversion.reloaded()), conversion.warnings) == (("batch", 4, 16), [])


def test_a_start_inside_the_model_fixes_the_sizes_with_a_warning():
    model = built(SIGNAL, total)
    conversion = converted(model, {"x": noise(4, 4, 16)}, "optimize", start=[model.graph.node[0].output[0]])
    assert "sizes are fixed in the ONNX file, as `start:` needs that" in conversion.warnings[0]


def test_a_fixed_batch_stays_beside_a_dynamic_length():
    model = built((2, 4, "length"), same_padding)
    assert level_at(model, converted(model, noise(4, 2, 4, 16), "optimize").reloaded(), (2, 4, 21)) > 100


def test_data_that_fills_no_fixed_batch_fixes_the_length_with_a_way_out():
    model = built((2, 4, "length"), same_padding)
    assert "give data that fills whole batches" in converted(model, noise(7, 4, 16), "optimize").warnings[-1]
    assert input_shape(converted(model, noise(6, 4, 16), "optimize").reloaded()) == (2, 4, "length")


def test_an_axis_that_the_original_takes_at_one_size_only_is_reported():
    model = built(SIGNAL, lambda b, x: b.MatMul(b.Flatten(x), b.weights(64, 3)))
    conversion = converted(model, noise(4, 4, 16), "optimize")
    assert input_shape(conversion.reloaded()) == SIGNAL
    assert 'axis 2 of "x" stays dynamic, but is checked only at the size 16' in conversion.warnings[0]


def test_a_pass_of_ours_that_leans_on_the_example_is_undone(monkeypatch):
    monkeypatch.setattr(padding, "pads_by_size", lambda node: False)
    model = built(SIGNAL, same_padding)
    conversion = converted(model, noise(4, 4, 16), ["simplify"])
    (log,) = conversion.context.logs
    assert not log.changes
    assert 'would not hold for "x" of the shape [1, 4, 17]' in log.refusals[-1]
    assert level_at(model, conversion.reloaded(), (1, 4, 21)) > 100


class FlattenAndBack(Pass):
    def apply(self, model, context):
        node = model.nodes[0]
        x = node.inputs[0]
        node.inputs[0] = model.reshape(model.reshape(x, [1, 64], "flat"), shape_of(x), "back")


def test_a_users_pass_that_needs_fixed_sizes_gets_them_with_a_warning():
    model = built(SIGNAL, same_padding)
    conversion = converted(model, noise(4, 4, 16), [FlattenAndBack(), "optimize"])
    assert 'sizes are fixed in the ONNX file, as the pass "flatten_and_back"' in conversion.warnings[0]
    assert input_shape(conversion.reloaded()) == ("batch", 4, 16)
    assert level_at(model, conversion.reloaded(), (2, 4, 16)) > 100


def test_a_users_pass_that_wrongly_claims_any_size_is_refused():
    class Claiming(FlattenAndBack):
        for_any_size = True

    with pytest.raises(
        QonnxError, match=r'"claiming" does not hold for "x" of the shape .* Take out its `for_any_size`'
    ):
        converted(built(SIGNAL, same_padding), noise(4, 4, 16), [Claiming()])


def test_a_users_pass_for_any_size_keeps_the_sizes():
    model = built(SIGNAL, same_padding)
    conversion = converted(model, noise(4, 4, 16), [PruneSmallWeights(share=0.05), "optimize"])
    assert conversion.context.logs[0].changes
    assert not conversion.warnings
    assert level_at(model, conversion.reloaded(), (2, 4, 21)) > 20


def test_a_list_that_a_loop_appends_to_keeps_a_dynamic_length():
    model = parsed(
        "net (float[N,T,4] x) => (float[N,T,4] y) <int64 zero = {0}, int64 one = {1}> { sizes = Shape(x)"
        " steps = Gather(sizes, one) first = Gather<axis=1>(x, zero) none = SequenceEmpty() last, list = Loop<body ="
        " step (int64 i, bool go, float[N,4] h, seq(float[N,4]) old) => (bool on, float[N,4] g, seq(float[N,4]) new)"
        " { on = Identity(go) f = Gather<axis=1>(x, i) a = Gemm(h, w, f) g = Tanh(a) new = SequenceInsert(old, g) }>"
        "(steps, yes, first, none) y = ConcatFromSequence<axis=1, new_axis=1>(list) }",
        w=(4, 4),
        yes=np.array(True),
    )
    assert level_at(model, converted(model, noise(8, 6, 4), EVERY_LAYER).reloaded(), (2, 11, 4)) > 25


def test_ranges_that_do_not_hold_at_another_size_are_reported():
    """Only the cells at the border, all that a short input has, sum so little."""

    def make(b, x):
        return conv(b, b.Conv(b.Abs(x), np.ones((4, 4, 33), np.float32), pads=[16, 16]), 1)

    conversion = converted(built(SIGNAL, make), noise(32, 4, 8), EVERY_LAYER)
    assert any("dB at the calibrated size" in warning for warning in conversion.warnings)


def test_a_file_that_lost_its_sizes_is_refused():
    model = built(SIGNAL, same_padding)
    conversion = converted(model, noise(4, 4, 16), "optimize")
    frozen = qonnx_tools.quantize(model, noise(4, 4, 16), passes="optimize")
    with pytest.raises(QonnxError, match=r'not hold for "x" of the shape \[1, 4, 17\].*Fix the sizes with `inputs:`'):
        check_dynamic_sizes(conversion.original, conversion.model, frozen, conversion.samples)


def test_saved_statistics_suit_the_runs_that_treat_sizes_alike(tmp_path):
    model = built(SIGNAL, same_padding)

    def run(key, name, target, data=None):
        passes = ["optimize", {"calibrate": {key: str(tmp_path / name)}}, {"insert_qdq": {"only_faster": False}}]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = qonnx_tools.quantize(model, data, passes=passes, target=target)
        return result, " ".join(str(each.message) for each in caught)

    saving, _ = run("save", "open.json", "onnx", noise(16, 4, 16))
    assert run("load", "open.json", "onnx")[0] == saving
    with pytest.raises(QonnxError, match="gathered with dynamic sizes"):
        run("load", "open.json", "portable")
    run("save", "fixed.json", "portable", noise(16, 4, 16))
    result, said = run("load", "fixed.json", "onnx")
    assert input_shape(result) == ("batch", 4, 16)
    assert "the saved statistics are of the model at one size" in said
