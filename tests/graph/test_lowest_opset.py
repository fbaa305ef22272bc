import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from tests.builder import Builder, random_data
from tests.rewriting import assert_same, ops


def opset_of(proto):
    return next(entry.version for entry in proto.opset_import if not entry.domain)


def built(make):
    b = Builder()
    made = make(b, b.input("batch", 4, 5, 6))
    return b.model(*([made] if isinstance(made, str) else made))


def exported(proto, opset=None):
    result = Model.from_proto(proto).export(opset=opset)
    assert_same(proto, result)
    return result


def grid(b, x):
    return b.Tanh(b.Slice(x, [0], [2], [3]))


LOWEST = {
    "mean": (13, lambda b, x: b.ReduceMean(x, [-1, 1], keepdims=0, noop_with_empty_axes=1)),
    "norm": (13, lambda b, x: b.ReduceL2(x, [2], noop_with_empty_axes=0)),
    "sum": (13, lambda b, x: b.ReduceSum(x, [2])),
    "even split": (13, lambda b, x: b.Split(x, axis=1, num_outputs=2, outputs=2)),
    "uneven split": (13, lambda b, x: b.Split(x, axis=2, num_outputs=3, outputs=3)),
    "pad of some axes": (13, lambda b, x: b.Pad(x, [1, 2, 3, 0], 0.5, [-1, 1])),
    "pad with no value": (13, lambda b, x: b.Pad(x, [1, 2], None, [2], mode="reflect")),
    "resize by scales": (13, lambda b, x: b.Resize(x, None, [2.0, 3.0], axes=[3, 2], antialias=0)),
    "resize to sizes": (13, lambda b, x: b.Resize(x, None, None, [7, 9], axes=[2, 3], mode="linear")),
    "reshape": (13, lambda b, x: b.Reshape(x, [-1, 20, 6], allowzero=1)),
    "dense pool": (13, lambda b, x: b.AveragePool(x, kernel_shape=[2, 2], dilations=[1, 1])),
    "cast": (13, lambda b, x: b.Cast(x, to=TensorProto.INT32, saturate=1)),
    "cast like": (13, lambda b, x: b.CastLike(x, 1)),
    "quantizer": (13, lambda b, x: b.QuantizeLinear(x, 0.1, output_dtype=TensorProto.INT8, saturate=1)),
    "class token": (13, lambda b, x: b.Concat(x, b.Expand(b.weights(1, 1, 5, 6), b.Shape(x)), axis=1)),
    "scatter": (13, lambda b, x: b.ScatterElements(x, b.ArgMax(x, axis=1), b.ReduceMin(x, [1]), axis=1)),
    "hard swish": (14, lambda b, x: b.HardSwish(x)),
    "sum of bytes": (14, lambda b, x: b.Add(b.Cast(b.Greater(x, 0.0), to=TensorProto.UINT8), np.uint8(1))),
    "grid sample": (16, lambda b, x: b.GridSample(x, grid(b, x), mode="cubic")),
    "layer normalization": (17, lambda b, x: b.LayerNormalization(x, b.weights(6))),
    "fourier transform": (17, lambda b, x: b.DFT(grid(b, x))),
    "mean of nothing": (18, lambda b, x: b.ReduceMean(x, noop_with_empty_axes=1)),
    "antialias": (18, lambda b, x: b.Resize(x, None, [1.0, 1.0, 0.6, 0.5], mode="linear", antialias=1)),
    "dilated pool": (19, lambda b, x: b.AveragePool(x, kernel_shape=[2, 2], dilations=[2, 2])),
    "wrapping pad": (19, lambda b, x: b.Pad(x, [1, 1], None, [3], mode="wrap")),
    "gelu": (20, lambda b, x: b.Gelu(x)),
    "int16": (21, lambda b, x: b.qdq(x, 0.001, dtype=np.int16)),
}
IR_VERSIONS = {13: 7, 14: 7, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9, 21: 10}


@pytest.mark.parametrize("name", LOWEST)
def test_the_lowest_opset_is_written_and_gives_the_same_results(name):
    opset, make = LOWEST[name]
    result = exported(built(make))
    assert (opset_of(result), result.ir_version) == (opset, IR_VERSIONS[opset])
    assert result.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize("name", LOWEST)
def test_every_later_opset_can_be_asked_for(name):
    lowest, make = LOWEST[name]
    proto = built(make)
    for opset in range(lowest, 22):
        assert opset_of(exported(proto, opset)) == opset


SPELLED_OUT = {
    "hard swish": lambda b, x: b.HardSwish(x, name="subject"),
    "mish": lambda b, x: b.Mish(x, name="subject"),
    "gelu": lambda b, x: b.Gelu(x, name="subject"),
    "approximate gelu": lambda b, x: b.Gelu(x, approximate="tanh", name="subject"),
    "layer normalization": lambda b, x: b.LayerNormalization(x, b.weights(6), epsilon=0.1, name="subject"),
    "of two axes": lambda b, x: b.LayerNormalization(x, b.weights(5, 6), b.weights(5, 6), axis=2, name="subject"),
    "of groups": lambda b, x: b.GroupNormalization(x, b.weights(4), b.weights(4), num_groups=2, name="subject"),
}


@pytest.mark.parametrize("name", SPELLED_OUT)
def test_a_newer_operator_is_spelled_out_for_an_opset_that_lacks_it(name):
    proto = built(SPELLED_OUT[name])
    result = exported(proto, 13)
    assert opset_of(result) == 13
    assert result.graph.node[-1].name == "subject"
    feed = random_data(proto, 2)
    wanted, got = (ReferenceEvaluator(each).run(None, feed)[0] for each in (proto, result))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_only_what_the_opset_lacks_is_spelled_out():
    proto = built(lambda b, x: b.Mish(b.HardSwish(x)))
    assert ops(exported(proto, 17)) == "HardSwish Softplus Tanh Mul"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("sum of bytes", 'Add "add2": its type uint8 came with opset 14'),
        ("grid sample", 'GridSample "gridsample2": this operator came with opset 16'),
        ("dilated pool", 'AveragePool "averagepool0": its attribute "dilations" came with opset 19'),
        ("wrapping pad", 'Pad "pad0": its mode "wrap" came with opset 19'),
        ("int16", 'QuantizeLinear "quantizelinear0": its type int16 came with opset 21'),
    ],
)
def test_what_an_opset_cannot_hold_is_refused_by_name(name, cause):
    lowest, make = LOWEST[name]
    with pytest.raises(QonnxError, match=f"`opset: 13` cannot hold {cause}. Set `opset: {lowest}`"):
        exported(built(make), 13)


def test_the_refusal_names_the_opset_that_holds_every_node():
    proto = built(lambda b, x: b.qdq(b.Trilu(x), 0.001, dtype=np.int16))
    with pytest.raises(QonnxError, match="Set `opset: 21`"):
        exported(proto, 13)


def test_the_nodes_of_a_body_are_written_for_the_opset_too():
    def branch(b, x, op):
        node = helper.make_node(op, [x, b.constant([2])], [op])
        return helper.make_graph([node], op, [], [helper.make_tensor_value_info(op, TensorProto.FLOAT, None)])

    b = Builder()
    x = b.input(1, 4, 5)
    condition = b.Less(b.ReduceSum(x), 0.0)
    proto = b.model(b.If(condition, then_branch=branch(b, x, "ReduceMax"), else_branch=branch(b, x, "ReduceMean")))
    assert opset_of(exported(proto)) == 13


def test_the_nodes_of_another_domain_stay_as_they_are():
    b = Builder()
    scaled = b.Scaler(b.input("batch", 2), offset=[1.0, 2.0], scale=[3.0, 4.0], domain="ai.onnx.ml")
    proto = b.model(b.ReduceMax(scaled, [1]))
    result = exported(proto)
    assert {entry.domain: entry.version for entry in result.opset_import} == {"": 13, "ai.onnx.ml": 1}
    assert result.graph.node[0] == proto.graph.node[0]
    onnx.checker.check_model(result, full_check=True)
