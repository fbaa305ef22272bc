from collections.abc import Callable
from typing import ClassVar

import numpy as np
import pytest

from qonnx_tools.data import ArraySamples
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, constant_of
from qonnx_tools.ops import Function
from qonnx_tools.passes.base import Context, Pass, run_passes
from qonnx_tools.passes.equivalence import Reference
from qonnx_tools.passes.fold_rescaling import FoldRescaling
from qonnx_tools.passes.fuse_batchnorm import FuseBatchnorm
from qonnx_tools.passes.rules.layers import LinearLayer
from qonnx_tools.passes.unify_recurrence import UnifyRecurrence
from tests.builder import Builder
from tests.plugins import registered
from tests.rewriting import ops, rewritten


def confirm_after_change(proto, change):
    model = Model.from_proto(proto)
    reference = Reference(model, None)
    (layer,) = [node for node in model.nodes if node.op == "Gemm"]
    layer.inputs[2] = model.constant(change(constant_of(layer.inputs[2])), "changed")
    reference.confirm(model, "culprit")


ENDINGS = {
    "plain": (lambda b, y: y, 1e-3),
    "confident softmax": (lambda b, y: b.Softmax(b.Add(y, [40.0, 0.0, 0.0, 0.0])), 0.01),
    "quantized": (lambda b, y: b.qdq(y, 0.05), 0.1),
    "arg max": (lambda b, y: b.ArgMax(y, axis=1), 5),
    "undefined in places": (lambda b, y: b.Sqrt(y), 0.01),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_wrong_bias_names_the_pass_and_rounding_does_not(name):
    ending, error = ENDINGS[name]
    b = Builder()
    proto = b.model(ending(b, b.Gemm(b.input(1, 8), b.weights(4, 8), b.weights(4), transB=1)))
    confirm_after_change(proto, lambda bias: np.nextafter(bias, np.float32(9)))
    with pytest.raises(QonnxError, match='the pass "culprit" changed the output "value'):
        confirm_after_change(proto, lambda bias: bias + np.float32([0, 0, error, 0]))


def test_a_pass_that_breaks_the_model_is_named():
    b = Builder()
    with pytest.raises(QonnxError, match='the pass "culprit" broke the model'):
        confirm_after_change(b.model(b.Gemm(b.input(1, 8), b.weights(8, 4), b.weights(4))), lambda bias: bias[:3])


def test_cancellation_in_the_model_is_no_fault_of_the_pass():
    b = Builder()
    data = {"input0": b.random.normal(10_000, 0.1, (4, 16)).astype(np.float32)}
    model = Model.from_proto(b.model(b.MatMul(b.Sub(b.input(1, 16), 10_000.0), b.weights(16, 4))))
    context = Context(ArraySamples(data))
    run_passes(model, [FoldRescaling(max_loss_db=200)], context)
    assert ops(model.to_proto()) == "Gemm"


class SilentStep(Function):
    domain = "com.example"
    types = ("Step",)

    def compute(self, inputs, attributes):
        return [(inputs[0] > inputs[1]).astype(np.float32)]


class Step(SilentStep):
    def is_discontinuous(self, node):
        return True


class SilentDifference(SilentStep):
    types = ("Difference",)

    def compute(self, inputs, attributes):
        return [inputs[0] - inputs[1]]


class Difference(SilentDifference):
    def has_coefficients(self, node):
        return True


def confirm_one_rounding(family, limits):
    """The operator's constant moves from 10,000 to the next float below. One real sample is clipped to just there."""
    b = Builder()
    proto = b.model(b.node(*family.types, b.Clip(b.input(1, 4), *limits), 10_000.0, domain=family.domain))
    with registered(family):
        model = Model.from_proto(proto)
        reference = Reference(model, ArraySamples({"input0": np.full((1, 4), 20_000, np.float32)}))
        model.nodes[-1].inputs[1] = model.constant(np.nextafter(np.float32(10_000), np.float32(0)), "rounded")
        reference.confirm(model, "culprit")


@pytest.mark.parametrize(
    ("described", "silent", "limits"),
    [(Step, SilentStep, (0.0, 1e4)), (Difference, SilentDifference, (10_001.0, 10_001.0))],
)
def test_rounding_is_excused_where_a_users_operator_says_that_it_magnifies_it(described, silent, limits):
    confirm_one_rounding(described, limits)
    with pytest.raises(QonnxError, match='the pass "culprit" changed the output'):
        confirm_one_rounding(silent, limits)


def test_a_fold_that_forgets_the_shift_stops_the_run(monkeypatch):
    correct = LinearLayer.scale_outputs
    monkeypatch.setattr(
        LinearLayer, "scale_outputs", lambda self, model, scale, shift: correct(self, model, scale, 0 * shift)
    )
    b = Builder()
    with pytest.raises(QonnxError, match='"fuse_batchnorm" changed'):
        rewritten(b.model(b.Add(b.Conv(b.input(1, 2, 5), b.weights(3, 2, 2)), 0.01)), FuseBatchnorm())


class Silent(Pass):
    edit: Callable

    def apply(self, model, context):
        self.edit(model, {node.op: node for node in model.nodes})


class SilentInexact(Silent):
    exact: ClassVar[bool] = False


def small_model():
    b = Builder()
    y = b.LeakyRelu(b.Gemm(b.input(1, 8), b.weights(8, 12), b.weights(12)), alpha=0.1)
    return Model.from_proto(b.model(b.Reshape(y, [1, 3, 4])))


def double_weights(model, nodes):
    nodes["Gemm"].inputs[1] = model.constant(2 * constant_of(nodes["Gemm"].inputs[1]), "doubled")


def double_weights_in_place(model, nodes):
    nodes["Gemm"].inputs[1].values *= 2


def change_attribute(model, nodes):
    nodes["LeakyRelu"].attrs["alpha"] = 0.2


def change_operator(model, nodes):
    nodes["LeakyRelu"].op = "Elu"


def change_reshape_target(model, nodes):
    nodes["Reshape"].inputs[1].values[1:] = [4, 3]


def add_output(model, nodes):
    model.graph.outputs.append(nodes["Gemm"].outputs[0])


@pytest.mark.parametrize(
    "edit",
    [double_weights, double_weights_in_place, change_attribute, change_operator, change_reshape_target, add_output],
)
@pytest.mark.parametrize("earlier", [[], [Silent(edit=lambda model, nodes: None)]])
def test_an_exact_pass_is_checked_though_it_logs_nothing(edit, earlier):
    with pytest.raises(QonnxError, match='the pass "silent" changed'):
        run_passes(small_model(), [*earlier, Silent(edit=edit)], Context())


def test_an_edit_inside_a_loop_is_noticed():
    def edit(model, nodes):
        (body,) = model.bodies(nodes["Scan"])
        for node in body.nodes:
            if node.op == "Tanh":
                node.op = "Sigmoid"

    b = Builder()
    proto = b.model(b.RNN(b.input(5, 1, 3), b.weights(1, 4, 3), b.weights(1, 4, 4), hidden_size=4))
    with pytest.raises(QonnxError, match='the pass "silent" changed the output'):
        run_passes(Model.from_proto(proto), [UnifyRecurrence(), Silent(edit=edit)], Context())


def test_shapes_follow_a_pass_that_logs_nothing():
    model = small_model()
    run_passes(model, [SilentInexact(edit=change_reshape_target)], Context())
    assert model.outputs[0].shape == [1, 4, 3]


def test_an_edit_in_place_reaches_no_earlier_copy():
    model = small_model()
    run_passes(model, [SilentInexact(edit=double_weights)], Context())
    earlier = model.copy()
    before = earlier.to_proto()
    run_passes(model, [SilentInexact(edit=double_weights_in_place)], Context())
    assert earlier.to_proto() == before != model.to_proto()


def test_a_pass_that_changes_nothing_is_not_run_in_onnxruntime(monkeypatch):
    confirmed = []
    monkeypatch.setattr(Reference, "confirm", lambda self, model, culprit: confirmed.append(culprit))
    run_passes(small_model(), [Silent(edit=lambda model, nodes: None)], Context())
    assert confirmed == []
