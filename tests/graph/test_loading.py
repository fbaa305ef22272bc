import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, Session, checks, custom, has_shape, load_onnx, shape_of
from tests.builder import Builder
from tests.rewriting import assert_same, ops, rewritten, run_plainly


def dense(*shape):
    b = Builder()
    return b.model(b.Relu(b.MatMul(b.input(*shape, name="x"), b.weights(4, 3), name="layer")))


def refusal(proto, *arguments):
    with pytest.raises(QonnxError) as caught:
        Model.from_proto(proto, *arguments)
    return str(caught.value)


def with_external_data(folder, **entries):
    folder.mkdir()
    onnx.save(dense(1, 4), folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    proto = onnx.load(folder / "m.onnx", load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"<html>", "not an ONNX"),
    ],
)
def test_a_file_that_holds_no_model_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(QonnxError, match=f"m.onnx: .*{message}"):
        load_onnx(tmp_path / "m.onnx")


def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path):
    whole = dense(1, 4).SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(QonnxError, match="truncated"):
            load_onnx(tmp_path / "m.onnx")


def test_damaged_bytes_give_a_model_or_one_clear_error(tmp_path):
    whole = dense(1, 4).SerializeToString()
    random = np.random.default_rng(0)
    refused = 0
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] = random.integers(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            Model.from_proto(load_onnx(tmp_path / "m.onnx")).export()
        except QonnxError:
            refused += 1
    assert refused > len(whole) // 4


def test_external_data_is_loaded(tmp_path):
    assert_same(dense(1, 4), load_onnx(with_external_data(tmp_path / "model")))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "missing"),
        ({"location": "../other.bin"}, "outside the model's folder"),
        ({"length": "4800"}, "truncated"),
        ({"offset": "-1"}, "truncated"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, message):
    (tmp_path / "other.bin").write_bytes(bytes(48))
    with pytest.raises(QonnxError, match=message):
        load_onnx(with_external_data(tmp_path / "model", **entries))


def test_external_data_that_was_not_loaded_is_not_looked_for(tmp_path):
    proto = onnx.load(with_external_data(tmp_path / "model"), load_external_data=False)
    assert "by its path" in refusal(proto)


def test_a_cycle_is_refused():
    proto = dense(1, 4)
    proto.graph.node[0].input[0] = proto.graph.node[1].output[0]
    assert "cycle" in refusal(proto)


def test_a_value_that_nothing_computes_is_named():
    proto = dense(1, 4)
    proto.graph.node[0].input[0] = "ghost"
    assert 'MatMul "layer" reads "ghost"' in refusal(proto)


def test_shapes_that_do_not_fit_name_the_node():
    assert 'MatMul "layer" is not valid for inputs of shape [1, 5], [4, 3]' in refusal(dense(1, 5))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "an infinity"), (-1e37, "a weight of 1e+37")])
def test_weights_that_are_not_finite_name_their_layer(value, word):
    b = Builder()
    proto = b.model(b.MatMul(b.input(1, 2), [[1.0], [value]], name="layer"))
    assert f'MatMul "layer": its constant "constant0" contains {word}' in refusal(proto)


def test_an_infinite_mask_is_taken():
    b = Builder()
    rewritten(b.model(b.Softmax(b.Add(b.input(1, 2), [0.0, -np.inf]))))


def test_dynamic_sizes_must_be_fixed_and_must_fit():
    proto = dense("batch", "time", 4)
    assert "[batch, time, 4]. Fix its sizes with `inputs:`" in refusal(proto)
    assert "cannot be [1, 7, 5]" in refusal(proto, {"x": [1, 7, 5]})
    assert 'Did you mean "x"?' in refusal(proto, {"X": [1, 7, 4]})
    assert shape_of(Model.from_proto(proto, {"x": [1, 7, 4]}).outputs[0]) == (1, 7, 3)


def test_a_huge_tensor_is_refused_before_it_is_made():
    b = Builder()
    assert "at most" in refusal(b.model(b.Add(b.input(1, 1), b.ConstantOfShape([2**20, 2**20]))))
    assert "at most" in refusal(dense(1, 2**40, 4))


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(checks, "MAX_NODES", 1)
    assert "more than 1 nodes" in refusal(dense(1, 4))


def calling(*functions):
    b = Builder()
    result = b.node("f0", b.input(1, 4), domain="local")
    proto = helper.make_model(
        helper.make_graph(
            b.nodes, "test", b.inputs, [helper.make_tensor_value_info(result, TensorProto.FLOAT, [1, 4])]
        ),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("local", 1)],
        ir_version=10,
    )
    for index, calls in enumerate(functions):
        nodes = [
            helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain="local" * op.islower()) for i, op in enumerate(calls)
        ]
        proto.functions.append(
            helper.make_function("local", f"f{index}", ["v0"], [f"v{len(calls)}"], nodes, proto.opset_import)
        )
    return proto


def test_functions_are_inlined():
    result, _ = rewritten(calling(["f1", "Tanh", "f1"], ["Exp"]))
    assert ops(result) == "Exp Tanh Exp"


def test_functions_that_never_end_or_multiply_are_refused_without_inlining_them():
    assert "within more than" in refusal(calling(["f0"]))
    assert "nodes, which is the limit" in refusal(calling(*([f"f{depth + 1}"] * 50 for depth in range(6)), ["Exp"]))


def test_a_long_chain_in_reverse_order_is_sorted():
    b = Builder()
    value = b.input(1, 4)
    for _ in range(2000):
        value = b.Tanh(value)
    b.nodes.reverse()
    model = Model.from_proto(b.model(value)).copy()
    assert [node.name for node in model.nodes] == [node.name for node in reversed(b.nodes)]


def test_shape_arithmetic_becomes_constant():
    b = Builder()
    x = b.input("batch", 3, 4)
    sizes = b.Concat(b.Shape(x, end=1), b.ReduceProd(b.Shape(x, start=-2)), axis=0)
    model = Model.from_proto(b.model(b.Reshape(x, sizes)))
    assert [(node.op, shape_of(node.outputs[0])) for node in model.nodes] == [("Reshape", (1, 12))]


def test_a_shape_that_depends_on_the_data_stays_open():
    b = Builder()
    proto = b.model(b.Cast(b.NonZero(b.Relu(b.input(1, 9))), to=TensorProto.FLOAT))
    assert not has_shape(Model.from_proto(proto).outputs[0])
    rewritten(proto)


def test_cutting_drops_what_follows_and_the_inputs_that_only_it_reads():
    b = Builder()
    scores = b.Tanh(b.input(1, 4))
    proto = b.model(b.Add(b.Relu(scores), b.input(1, "unfixed")))
    model = Model.from_proto(proto, outputs=[scores])
    assert (ops(model.export()), [value.name for value in (*model.inputs, *model.outputs)]) == (
        "Tanh",
        ["input0", scores],
    )
    assert f'Did you mean "{scores}"?' in refusal(proto, None, [scores + "x"])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats_are_float32_inside_and_themselves_outside(dtype):
    b = Builder()
    proto = b.model(b.MatMul(b.input(1, 4, dtype=dtype), b.weights(4, 3).astype(dtype)))
    model = Model.from_proto(proto)
    assert {value.dtype for node in model.nodes for value in (*node.inputs, *node.outputs)} == {np.dtype(np.float32)}
    assert_same(proto, model.export(), tolerance=2e-3)
    assert ops(Model.from_proto(model.export()).to_proto()) == "MatMul"


def test_sequences_become_tensors():
    b = Builder()
    x = b.input(1, 6, 2)
    halves = b.SplitToSequence(x, 3, axis=1)
    uneven = b.SplitToSequence(x, [1, 2, 3], axis=1)
    rows = b.SplitToSequence(x, axis=1, keepdims=0)
    stack = b.SequenceInsert(b.SequenceConstruct(b.SequenceAt(halves, 1)), b.SequenceAt(uneven, -1))
    result, _ = rewritten(b.model(b.ConcatFromSequence(stack, axis=1, new_axis=1), b.SequenceAt(rows, 4)))
    assert "Sequence" not in ops(result)


def test_four_bit_weights_survive():
    b = Builder()
    weights = np.array([[-8, 7, 3]], helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
    result, _ = rewritten(b.model(b.Mul(b.input(1, 3), b.DequantizeLinear(weights, 0.5))))
    assert result.graph.initializer[0].data_type == TensorProto.INT4


def with_custom_operator():
    b = Builder()
    doubled = b.node("Twice", b.Tanh(b.input("batch", 3)), [1.0], name="mine", domain="user", axis=1)
    graph = helper.make_graph(b.nodes, "test", b.inputs, [], b.initializers)
    graph.node.append(helper.make_node("Neg", [doubled], ["y"]))
    graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 6]))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13), helper.make_opsetid("user", 2)])


def test_a_registered_operator_has_shapes_and_runs(monkeypatch):
    def twice(inputs, attributes):
        return [np.concatenate([inputs[0], inputs[0] + inputs[1]], attributes["axis"])]

    monkeypatch.setitem(custom.CUSTOM_OPERATORS, ("user", "Twice"), twice)
    model = Model.from_proto(with_custom_operator())
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert shape_of(model.nodes[1].outputs[0]) == (1, 6)
    got = Session(model.export()).run({"input0": x})["y"]
    np.testing.assert_allclose(got, -np.hstack([np.tanh(x), np.tanh(x) + 1]), rtol=1e-5)


def test_an_unknown_operator_survives_and_is_named_when_it_must_run():
    result = Model.from_proto(with_custom_operator()).export()
    assert ops(result) == "Tanh Twice Neg"
    assert [(entry.domain, entry.version) for entry in result.opset_import] == [("", 13), ("user", 2)]
    with pytest.raises(QonnxError, match='does not know Twice "mine"'):
        Session(result)


def test_an_output_that_is_a_constant_or_an_input_keeps_its_name():
    b = Builder()
    x = b.input(1, 2)
    proto = b.model(x, b.Neg([1.0, 2.0]), b.Shape(x))
    result, _ = rewritten(proto)
    assert run_plainly(result, {x: np.ones((1, 2), np.float32)})[2].tolist() == [1, 2]
