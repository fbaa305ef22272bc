import numpy as np
import pytest
from onnx import TensorProto, helper

from qonnx_tools.graph import Model, shape_of
from qonnx_tools.passes.simplify import Simplify
from tests.builder import Builder
from tests.rewriting import has_dynamic_batch, ops, rewritten


def body(nodes, inputs, outputs):
    """`inputs` and `outputs` map names to types."""
    inputs, outputs = (
        [helper.make_tensor_value_info(name, kind, None) for name, kind in side.items()] for side in (inputs, outputs)
    )
    return helper.make_graph(nodes, "body", inputs, outputs)


def cell(b):
    """From `state` and `step` to `next`, with a copy in `shown`."""
    return [
        helper.make_node("MatMul", ["step", b.constant(b.weights(4, 2))], ["product"]),
        helper.make_node("Add", ["product", b.constant([1.0, 2.0])], ["biased"]),
        helper.make_node("Add", ["biased", "state"], ["next"]),
        helper.make_node("Identity", ["next"], ["shown"]),
    ]


def zeros(b, x, *sizes):
    """None stands for the batch."""
    return b.ConstantOfShape(b.Concat(*(b.Shape(x, end=1) if size is None else [size] for size in sizes), axis=0))


def scan(b, x):
    real = TensorProto.FLOAT
    graph = body(cell(b), {"state": real, "step": real}, {"next": real, "shown": real})
    return b.Scan(
        zeros(b, x, None, 2), x, body=graph, num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], outputs=2
    )[1]


def loop(b, x):
    real = TensorProto.FLOAT
    whole = TensorProto.INT64
    truth = TensorProto.BOOL
    nodes = [
        helper.make_node("Gather", [x, "count"], ["step"], axis=1),
        helper.make_node("Add", ["count", b.constant(1)], ["counted"]),
        helper.make_node("Less", ["counted", b.constant(3)], ["again"]),
    ]
    inputs = {"trip": whole, "going": truth, "count": whole, "state": real}
    graph = body(nodes + cell(b), inputs, {"again": truth, "counted": whole, "next": real, "shown": real})
    for value in graph.input[:3]:
        value.type.tensor_type.shape.SetInParent()
    return b.Transpose(b.Loop(2**31, True, 0, zeros(b, x, None, 2), body=graph, outputs=3)[2], perm=[1, 0, 2])


def lstm(b, x):
    start = zeros(b, x, 1, None, 2)
    steps = b.LSTM(
        b.Transpose(x, perm=[1, 0, 2]), b.weights(1, 8, 4), b.weights(1, 8, 2), None, None, start, start, hidden_size=2
    )
    return b.Transpose(b.Squeeze(steps, [1]), perm=[1, 0, 2])


KEEP_SAMPLES_APART = {
    "flatten": lambda b, x: b.Reshape(x, b.Concat(b.Shape(x, end=1), [20], axis=0)),
    "dense on a sequence": lambda b, x: b.MatMul(x, b.weights(4, 2)),
    "dense with time first": lambda b, x: b.Transpose(
        b.MatMul(b.Transpose(x, perm=[1, 0, 2]), b.weights(4, 2)), perm=[1, 0, 2]
    ),
    "class token": lambda b, x: b.Concat(b.Add(zeros(b, x, None, 1, 4), b.weights(4)), x, axis=1),
    "slice of the batch": lambda b, x: b.Slice(x, [0, 1], b.Concat(b.Shape(x, end=1), [3], axis=0)),
    "resize to sizes": lambda b, x: b.Resize(x, None, None, b.Mul(b.Shape(x), [1, 1, 2])),
    "scan": scan,
    "loop": loop,
    "lstm": lstm,
}


@pytest.mark.parametrize("name", KEEP_SAMPLES_APART)
def test_the_dynamic_batch_comes_back(name):
    b = Builder()
    result, _ = rewritten(b.model(KEEP_SAMPLES_APART[name](b, b.input("rows", 5, 4))), Simplify())
    assert [value.type.tensor_type.shape.dim[0].dim_param for value in (*result.graph.input, *result.graph.output)] == [
        "rows"
    ] * 2
    assert "Expand" not in ops(Model.from_proto(result).to_proto())


MIX_SAMPLES = {
    "mean": lambda b, x: b.Sub(x, b.ReduceMean(x, [0])),
    "softmax": lambda b, x: b.Softmax(x, axis=0),
    "running sum": lambda b, x: b.CumSum(x, 0),
    "fixed reshape then rows": lambda b, x: b.MatMul(b.weights(1, 5), b.Reshape(x, [5, 4])),
}


@pytest.mark.parametrize("name", MIX_SAMPLES)
def test_a_graph_that_mixes_samples_stays_at_one(name):
    b = Builder()
    assert not has_dynamic_batch(rewritten(b.model(MIX_SAMPLES[name](b, b.input("rows", 5, 4))))[0])


@pytest.mark.parametrize(("make", "steps"), [(scan, 5), (loop, 3)])
def test_values_inside_a_body_have_shapes_and_are_simplified(make, steps):
    b = Builder()
    proto = b.model(make(b, b.input("batch", 5, 4)))
    model = Model.from_proto(proto)
    assert shape_of(model.outputs[0]) == (1, steps, 2)
    assert [shape_of(node.outputs[0]) for _, node in model.walk() if node.op == "MatMul"] == [(1, 2)]
    simplified = Model.from_proto(Simplify()(proto))
    assert [len(node.inputs) for _, node in simplified.walk() if node.op in ("Gemm", "MatMul")] == [3]


def test_bodies_may_reuse_names():
    b = Builder()
    x = b.input(1, 5, 4)
    rewritten(b.model(b.Add(scan(b, x), scan(b, b.Tanh(x)))), Simplify())


@pytest.mark.parametrize("is_decided", [True, False])
def test_a_branch_is_inlined_when_shapes_decide_it(is_decided):
    b = Builder()
    x = b.input(1, 3)
    branches = [body([helper.make_node(op, [x], ["y"])], {}, {"y": TensorProto.FLOAT}) for op in ("Exp", "Tanh")]
    condition = b.Equal(b.Size(x), 4) if is_decided else b.Less(b.ReduceSum(x), 0.0)
    result, _ = rewritten(
        b.model(b.Relu(b.If(condition, then_branch=branches[0], else_branch=branches[1]))), Simplify()
    )
    assert ops(result) == ("Tanh Relu" if is_decided else "ReduceSum Less If Relu")


def test_metadata_doc_strings_and_names_survive():
    b = Builder()
    first = b.input("batch", 2, name="b")
    second = b.input("batch", 2, name="a")
    proto = b.model(b.Identity(b.Add(first, second, name="sum", doc_string="node")), b.Tanh(second))
    proto.doc_string = "model"
    proto.model_version = 7
    proto.producer_name = "exporter"
    proto.graph.doc_string = "graph"
    proto.graph.input[0].doc_string = "input"
    helper.set_model_props(proto, {"classes": "yes,no"})
    result, _ = rewritten(proto, Simplify())
    for field in ("doc_string", "model_version", "producer_name", "metadata_props"):
        assert getattr(result, field) == getattr(proto, field)
    assert (result.graph.input, result.graph.output) == (proto.graph.input, proto.graph.output)
    assert (result.graph.doc_string, result.graph.node[0].name, result.graph.node[0].doc_string) == (
        "graph",
        "sum",
        "node",
    )


def test_a_copy_has_the_same_names_and_its_own_nodes():
    b = Builder()
    model = Model.from_proto(b.model(scan(b, b.Tanh(b.input("batch", 5, 4)))))
    before = model.to_proto()
    twin = model.copy()
    assert twin.to_proto() == before
    tanhs = [node for node in twin.nodes if node.op == "Tanh"]
    twin.bypass(tanhs[0])
    model.export()
    assert model.to_proto() == before != twin.to_proto()


def test_an_integer_is_written_as_a_float_where_the_operator_wants_one():
    b = Builder()
    model = Model.from_proto(b.model(b.LeakyRelu(b.input(1, 2))))
    model.nodes[0].attrs["alpha"] = 1
    assert model.to_proto().graph.node[0].attribute[0].f == np.float32(1)
