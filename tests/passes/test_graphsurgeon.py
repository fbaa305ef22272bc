"""Passes written in GraphSurgeon's own API, as its users write them."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from qonnx_tools.errors import QonnxError
from qonnx_tools.lower import lower
from qonnx_tools.passes.base import Pass
from tests.builder import Builder, random_data, run_onnx, sqnr
from tests.quantized import quantized, run, simulated
from tests.rewriting import assert_same, ops


class Surgery(Pass):
    edit: Callable

    def apply(self, model, context):
        if (graph := self.edit(model.graph)) is not None:
            model.graph = graph


class InexactSurgery(Surgery):
    exact: ClassVar[bool] = False


def network(batch=1):
    b = Builder()
    x = b.input(batch, 2, 6, 6)
    x = b.Conv(x, b.weights(4, 2, 3, 3), b.weights(4), pads=[1] * 4, name="first")
    x = b.Conv(b.Relu(x, name="relu"), b.weights(4, 4, 3, 3), b.weights(4), name="second")
    x = b.Flatten(b.HardSwish(x, name="swish"), name="flatten")
    return b.model(b.Softmax(b.Gemm(x, b.weights(5, 64), b.weights(5), transB=1, name="dense"), name="softmax"))


def named(graph, name):
    (node,) = (node for node in graph.nodes if node.name == name)
    return node


def detached(node):
    """Takes a node out, and returns its first input and its output."""
    ends = node.inputs[0], node.outputs[0]
    node.inputs.clear()
    node.outputs.clear()
    return ends


def with_layer(graph):
    x, y = detached(named(graph, "swish"))
    (gate,) = graph.layer(op="HardSigmoid", inputs=[x], outputs=["gate"], attrs={"alpha": 1 / 6})
    graph.layer(op="Mul", inputs=[x, gate], outputs=[y])
    graph.cleanup().toposort()


@gs.Graph.register()
def scaled_for_tests(self, x, factor):
    return self.layer(op="Mul", inputs=[x, factor], outputs=["scaled"])[0]


@gs.Graph.register(opsets=[21])
def clipped_for_tests(self, x, output):
    return self.layer(op="Clip", inputs=[x, 0.0, gs.Variable.empty()], outputs=[output])[0]


def with_registered_functions(graph):
    x, y = detached(named(graph, "relu"))
    graph.clipped_for_tests(graph.scaled_for_tests(graph.scaled_for_tests(x, 4.0), 0.25), y)
    graph.cleanup().toposort()


def with_fold_constants(graph):
    dense = named(graph, "dense")
    (stacked,) = graph.layer(op="Unsqueeze", inputs=[dense.inputs[1].values / 2, [0]], outputs=["stacked"])
    (twice,) = graph.layer(op="Concat", inputs=[stacked, stacked], outputs=["twice"], attrs={"axis": 0})
    (dense.inputs[1],) = graph.layer(op="ReduceSum", inputs=[twice, [0]], outputs=["summed"], attrs={"keepdims": 0})
    graph.toposort().fold_constants(error_ok=False).cleanup()
    assert isinstance(dense.inputs[1], gs.Constant)


def with_folded_shapes(graph):
    x, y = detached(named(graph, "flatten"))
    (shape,) = graph.layer(op="Shape", inputs=[x], outputs=["shape"])
    (batch,) = graph.layer(op="Gather", inputs=[shape, [0]], outputs=["batch"])
    (sizes,) = graph.layer(op="Concat", inputs=[batch, [-1]], outputs=["sizes"], attrs={"axis": 0})
    graph.layer(op="Reshape", inputs=[x, sizes], outputs=[y])
    graph.cleanup().toposort().fold_constants(error_ok=False).cleanup()


def with_nameless_nodes_out_of_order(graph):
    for name in ("first", "second"):
        old = named(graph, name)
        inputs = list(old.inputs)
        outputs = list(old.outputs)
        detached(old)
        negated = gs.Variable(f"{name}_negated")
        weights = gs.Constant(f"{name}_weights", -inputs[1].values)
        bias = gs.Constant(f"{name}_bias", -inputs[2].values)
        graph.nodes.insert(0, gs.Node("Conv", attrs=old.attrs, inputs=[inputs[0], weights, bias], outputs=[negated]))
        graph.nodes.insert(0, gs.Node("Neg", inputs=[negated], outputs=outputs))


def with_clashing_names(graph):
    for name, factor in (("relu", 2.0), ("swish", 4.0)):
        reader = named(graph, name)
        for number in (factor, 1 / factor):
            result = gs.Variable(graph.outputs[0].name)
            constant = gs.Constant("factor", np.array(number, np.float32))
            graph.nodes.append(gs.Node("Mul", "scale", inputs=[reader.inputs[0], constant], outputs=[result]))
            reader.inputs[0] = result


def with_values_edited(graph):
    first = named(graph, "first")
    second = named(graph, "second")
    first.inputs[1].values *= 2
    first.inputs[2].values[:] = first.inputs[2].values * 2
    second.inputs[1].values = second.inputs[1].values / 2


def with_transposed_view(graph):
    dense = named(graph, "dense")
    dense.inputs[1].values = dense.inputs[1].values.T
    dense.attrs["transB"] = False


def with_scalar_values(graph):
    relu = named(graph, "relu")
    one = gs.Constant("one", np.array(0.5, np.float32))
    one.values = one.values * 2
    (relu.inputs[0],) = graph.layer(op="Mul", inputs=[relu.inputs[0], one], outputs=["same"])


def with_numpy_attributes(graph):
    named(graph, "first").attrs.update(pads=np.ones(4, np.int64), strides=(1, 1), group=np.int64(1))
    relu = named(graph, "relu")
    (relu.inputs[0],) = graph.layer(op="Cast", inputs=[relu.inputs[0]], outputs=["cast"], attrs={"to": np.float32})


def with_constant_node(graph):
    dense = named(graph, "dense")
    value = gs.Constant("value", dense.inputs[2].values)
    (dense.inputs[2],) = graph.layer(op="Constant", outputs=["bias"], attrs={"value": value})


def with_to_constant(graph):
    dense = named(graph, "dense")
    bias = dense.inputs[2].values
    (dense.inputs[2],) = graph.layer(op="Neg", inputs=[-bias], outputs=["bias"])
    dense.inputs[2].to_constant(bias)


def with_new_output_of_the_same_name(graph):
    softmax = named(graph, "softmax")
    output = gs.Variable(graph.outputs[0].name, np.float32)
    graph.outputs = graph.layer(op="Softmax", inputs=[softmax.inputs[0]], outputs=[output])


def with_node_dropped_from_the_list(graph):
    old = named(graph, "relu")
    (named(graph, "second").inputs[0],) = graph.layer(op="Relu", inputs=[old.inputs[0]], outputs=["rectified"])
    graph.nodes.remove(old)


def with_copy(graph):
    return graph.copy()


def with_export_and_import(graph):
    proto = gs.export_onnx(graph)
    onnx.checker.check_model(proto, full_check=True)
    return gs.import_onnx(proto)


EXACT_EDITS = [
    with_layer,
    with_registered_functions,
    with_fold_constants,
    with_folded_shapes,
    with_nameless_nodes_out_of_order,
    with_clashing_names,
    with_values_edited,
    with_transposed_view,
    with_scalar_values,
    with_numpy_attributes,
    with_constant_node,
    with_to_constant,
    with_new_output_of_the_same_name,
    with_node_dropped_from_the_list,
    with_copy,
    with_export_and_import,
]


def assert_quantizes(original, passes, wanted=None):
    """To integers that follow onnxruntime, and the float model or the outputs that are `wanted`."""
    data = random_data(original, 32)
    qdq = quantized(original, data, passes)
    (got,) = simulated(lower(qdq), data)
    assert sqnr(run_onnx(qdq, data)[0], got) > 40
    assert sqnr(run_onnx(original, data)[0] if wanted is None else wanted(data), got) > 25


@pytest.mark.parametrize("edit", EXACT_EDITS)
@pytest.mark.parametrize("batch", [1, "N"])
def test_the_float_model_computes_the_same(edit, batch):
    original = network(batch)
    result = Surgery(edit=edit)(original)
    assert_same(original, result)
    assert len({node.name for node in result.graph.node} - {""}) == len(result.graph.node)
    assert original == network(batch)


@pytest.mark.parametrize("edit", EXACT_EDITS)
def test_the_default_recipe_follows(edit):
    assert_quantizes(network(), [Surgery(edit=edit), "int8"])


@pytest.mark.parametrize("edit", [with_layer, with_nameless_nodes_out_of_order, with_clashing_names, with_copy])
def test_quantizing_follows_with_no_rewrite_between(edit):
    assert_quantizes(network(), ["calibrate", Surgery(edit=edit), "round_weights", "insert_qdq"])


def test_old_values_keep_their_names_in_a_clash():
    def edit(graph):
        first = named(graph, "first")
        taken = named(graph, "dense").outputs[0].name
        (first.inputs[0],) = graph.layer(op="Identity", name="dense", inputs=graph.inputs, outputs=[gs.Variable(taken)])

    before, after = (
        {node.name: node for node in proto.graph.node} for proto in (network(), Surgery(edit=edit)(network()))
    )
    assert (after["dense"].op_type, after["dense"].output) == ("Gemm", before["dense"].output)


def test_a_removed_reader_does_not_stop_a_fold():
    def edit(graph):
        relu = named(graph, "relu")
        (unused,) = graph.layer(op="Tanh", inputs=[relu.inputs[0]], outputs=["unused"])
        graph.nodes.remove(unused.inputs[0])
        relu.inputs[0] = graph.scaled_for_tests(graph.scaled_for_tests(relu.inputs[0], 4.0), 0.25)

    assert "Mul" not in ops(run(network(), None, [Surgery(edit=edit), "optimize"])[0])


def test_the_graph_can_be_cut():
    def drop_softmax(graph):
        graph.outputs = [named(graph, "softmax").inputs[0]]
        graph.cleanup()

    cut = InexactSurgery(edit=drop_softmax)
    assert ops(cut(network())).endswith("Gemm")
    assert_quantizes(network(), [cut, "int8"], wanted=lambda data: run_onnx(cut(network()), data)[0])


def tidy_up(graph):
    graph.toposort().fold_constants(error_ok=False).cleanup().toposort()


def test_loop_bodies_can_be_edited():
    def edit(graph):
        (body,) = graph.subgraphs()
        (tanh,) = (node for node in body.nodes if node.op == "Tanh")
        (one,) = body.layer(op="ReduceSum", inputs=[[0.5, 0.5], [0]], outputs=["one"])
        tanh.inputs[0] = body.scaled_for_tests(tanh.inputs[0], one)
        # GraphSurgeon numbers each graph's names apart, so these are those of the body again.
        (one,) = graph.layer(op="ReduceSum", inputs=[[0.25, 0.75], [0]], outputs=["one"])
        (reader,) = graph.inputs[0].outputs
        reader.inputs[0] = graph.scaled_for_tests(graph.inputs[0], one)
        tidy_up(graph)

    b = Builder()
    steps = b.Transpose(b.input(1, 5, 3), perm=[1, 0, 2])
    original = b.model(b.RNN(steps, b.weights(1, 4, 3), b.weights(1, 4, 4), hidden_size=4))
    assert_same(original, run(original, None, ["unify_recurrence", Surgery(edit=edit)])[0])
    assert_quantizes(original, ["unify_recurrence", Surgery(edit=edit), "int8"])


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_a_quantized_model_survives_tidying(recipe):
    data = random_data(network(), 16)
    plain, tidied = (quantized(network(), data, [recipe, *more]) for more in ([], [Surgery(edit=tidy_up)]))
    assert np.array_equal(simulated(lower(plain), data), simulated(lower(tidied), data))


def forgets_to_append(graph):
    relu = named(graph, "relu")
    result = gs.Variable("result")
    gs.Node("Identity", inputs=[relu.inputs[0]], outputs=[result])
    relu.inputs[0] = result


def forgets_to_detach(graph):
    relu = named(graph, "relu")
    graph.layer(op="Relu", name="new", inputs=relu.inputs, outputs=relu.outputs)


def loses_the_output(graph):
    named(graph, "softmax").outputs.clear()


def uses_float64(graph):
    relu = named(graph, "relu")
    relu.inputs[0] = graph.scaled_for_tests(relu.inputs[0], np.ones(1))


def makes_a_cycle(graph):
    named(graph, "relu").inputs[0] = named(graph, "second").outputs[0]


def renames_the_input(graph):
    graph.inputs[0].name = "image"


@pytest.mark.parametrize("kind", [Surgery, InexactSurgery])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (forgets_to_append, 'Relu "relu" reads "result", which no node of the graph computes'),
        (forgets_to_detach, 'both Relu "relu" and Relu "new" compute'),
        (loses_the_output, "no node of the graph computes the output"),
        (uses_float64, "Mul .* is not valid"),
        (makes_a_cycle, "depends on its own output"),
        (renames_the_input, 'the input "image"'),
    ],
)
def test_a_mistake_names_the_pass_and_the_place(kind, edit, message):
    with pytest.raises(QonnxError, match=f'the pass "{kind.name()}" .*{message}'):
        quantized(network(), random_data(network()), [kind(edit=edit), "fast"])
