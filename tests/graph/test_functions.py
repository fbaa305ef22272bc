"""Local functions mean what their calls, their defaults and their own opsets say."""

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.graph import Model, Session, custom
from tests.users import assert_near, normal, parsed, predicted

X = normal(8, 3, 4)


def function(text, opset=18):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {text}'


def calling(nodes, *functions, opset=18):
    return parsed(f"net (float[1,3,4] x) => (float[1,3,4] y) {{ {nodes} }} {' '.join(functions)}", opset)


def assert_gives(model, wanted):
    written = qonnx_tools.quantize(model, passes="float")
    assert_near(wanted, predicted(written, {"x": X})["y"], 100)


def leaky(slope, x=X):
    return np.where(x > 0, x, slope * x)


LEAKY = function("Leaky <slope: float = 0.3> (p) => (r) { r = LeakyRelu <alpha: float = @slope> (p) }")
PASSES_ON = "(p) => (r) { r = local.Leaky <slope: float = @outer> (p) }"
BRANCH = "g () => (float[1,3,4] b) { b = LeakyRelu <alpha: float = @slope> (p) }"
DEFAULTS = {
    "left out": ("y = local.Leaky(x)", 0.3),
    "given": ("y = local.Leaky <slope = 0.6> (x)", 0.6),
    "both ways": ("a = local.Leaky <slope = 0.5> (x) y = local.Leaky(a)", 0.15),
    "of an inner call": ("y = local.F(x)", 0.3, "F (p) => (r) { r = local.Leaky(p) }"),
    "passed on": ("y = local.F(x)", 0.7, f"F <outer: float = 0.7> {PASSES_ON}"),
    "passed on, but never given": ("y = local.F(x)", 0.3, f"F <outer> {PASSES_ON}"),
    "passed on in one call of two": ("a = local.F <outer = 0.5> (x) y = local.F(a)", 0.15, f"F <outer> {PASSES_ON}"),
    "the operator's own": ("y = local.F(x)", 0.01, "F <a> (p) => (r) { r = LeakyRelu <alpha: float = @a> (p) }"),
    "a tensor": (
        "y = local.F(x)",
        0.25,
        "F <a: tensor = float[1] {0.25}> (p) => (r) { s = Constant <value: tensor = @a> () r = PRelu(p, s) }",
    ),
    "read in a branch": (
        "y = local.F(x)",
        0.4,
        "F <slope: float = 0.4> (p) => (r)"
        f"{{ c = Constant <value = bool {{1}}> () r = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (c) }}",
    ),
    "called in a branch": (
        "c = Constant <value = bool {0}> () y = If <then_branch = g () => (float[1,3,4] a) { a = Neg(x) },"
        " else_branch = h () => (float[1,3,4] b) { b = local.Leaky(x) }> (c)",
        0.3,
    ),
}


@pytest.mark.parametrize("case", DEFAULTS.values(), ids=DEFAULTS)
def test_default_attributes(case):
    nodes, slope, *others = case
    assert_gives(calling(nodes, LEAKY, *map(function, others)), leaky(slope))


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


CENTRED = X - X.mean(1, keepdims=True)
OPSETS = {
    "older and the same": (17, 18, "r = Relu(p)", leaky(0)),
    "newer and the same": (20, 18, "r = Relu(p)", leaky(0)),
    "axes as an attribute": (17, 18, "m = ReduceMean <axes = [1]> (p) r = Sub(p, m)", CENTRED),
    "axes as an input": (18, 13, "a = Constant <value_ints = [1]> () m = ReduceMean(p, a) r = Sub(p, m)", CENTRED),
    "another meaning": (11, 18, "r = Softmax(p)", softmax(X, (1, 2))),
    "an operator that the model's lacks": (24, 17, "r = Swish(p)", X / (1 + np.exp(-X))),
    "in a model beyond ours": (12, 23, "r = Softmax(p)", softmax(X, (1, 2))),
}


@pytest.mark.parametrize(("own", "outer", "nodes", "wanted"), OPSETS.values(), ids=OPSETS)
def test_a_function_keeps_its_own_opset(own, outer, nodes, wanted):
    assert_gives(calling("y = local.F(x)", function(f"F (p) => (r) {{ {nodes} }}", own), opset=outer), wanted)


def test_the_model_keeps_its_own_opset_beside_a_newer_function():
    model = calling("a = local.F(x) y = Softmax(a)", function("F (p) => (r) { r = Softmax(p) }"), opset=11)
    assert_gives(model, softmax(softmax(X, 2), (1, 2)))


def test_a_model_may_import_only_its_functions():
    model = calling("y = local.F(x)", function("F (p) => (r) { r = Softmax(p) }", 11))
    del model.opset_import[0]
    assert_gives(model, softmax(X, (1, 2)))


def test_a_function_that_is_registered_as_an_operator_gets_its_defaults(monkeypatch):
    monkeypatch.setitem(custom.CUSTOM_OPERATORS, ("local", "Leaky"), lambda x, given: [leaky(given["slope"], x[0])])
    proto = Model.from_proto(calling("y = local.Leaky(x)", LEAKY)).to_proto()
    assert [node.op_type for node in proto.graph.node] == ["Leaky"]
    assert_near(leaky(0.3, X[:1]), Session(proto).run({"x": X[:1]})["y"], 100)
