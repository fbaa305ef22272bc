import numpy as np
import onnx
import pytest
from onnx import helper

from qonnx_tools.graph import Model
from tests.builder import Builder, random_data
from tests.rewriting import ops, run_plainly

IN = (0.05, np.uint8(120))
OUT = (0.04, np.uint8(100))
RUNTIME = {"domain": "com.microsoft"}
PER_CHANNEL = [0.002, 0.001, 0.003], np.zeros(3, np.int8)
BIAS = np.array([900, -4000, 20], np.int32)


def weights(*shape):
    return np.random.default_rng(0).integers(-127, 127, shape, np.int8)


FORMS = {
    "Conv": lambda b, x: b.QLinearConv(x, *IN, weights(3, 2, 3, 3), *PER_CHANNEL, *OUT, BIAS, pads=[1] * 4),
    "Conv per tensor": lambda b, x: b.QLinearConv(x, *IN, weights(3, 2, 1, 1), [0.01], np.int8([0]), *OUT, BIAS),
    "MatMul": lambda b, x: b.QLinearMatMul(x, *IN, weights(4, 3), *PER_CHANNEL, *OUT),
    "Gemm": lambda b, x: b.QGemm(
        b.Flatten(x), *IN, weights(3, 32), *PER_CHANNEL, BIAS, *OUT, transB=1, alpha=0.5, **RUNTIME
    ),
    "Gemm plain": lambda b, x: b.QGemm(b.Flatten(x), *IN, weights(32, 3), *PER_CHANNEL, None, *OUT, **RUNTIME),
    "Add": lambda b, x: b.QLinearAdd(x, *IN, np.uint8([1, 2, 30, 4]), 0.01, np.uint8(7), *OUT, **RUNTIME),
    "Mul": lambda b, x: b.QLinearMul(x, *IN, x, *IN, 0.2, np.uint8(0), **RUNTIME),
    "Sigmoid": lambda b, x: b.QLinearSigmoid(x, *IN, 1 / 256, np.uint8(0), **RUNTIME),
    "LeakyRelu": lambda b, x: b.QLinearLeakyRelu(x, *IN, *OUT, alpha=0.3, **RUNTIME),
    "AveragePool": lambda b, x: b.QLinearAveragePool(x, *IN, *OUT, kernel_shape=[2, 2], **RUNTIME),
    "AveragePool channels last": lambda b, x: b.QLinearAveragePool(
        x, *IN, *OUT, kernel_shape=[2, 2], channels_last=1, **RUNTIME
    ),
    "GlobalAveragePool": lambda b, x: b.QLinearGlobalAveragePool(x, *IN, *OUT, channels_last=0, **RUNTIME),
    "Concat": lambda b, x: b.QLinearConcat(*OUT, x, *IN, x, *OUT, axis=1, **RUNTIME),
    "Softmax": lambda b, x: b.QLinearSoftmax(x, *IN, 1 / 256, np.uint8(0), axis=1, opset=13, **RUNTIME),
    "Softmax over all trailing axes": lambda b, x: b.QLinearSoftmax(
        x, *IN, 1 / 256, np.uint8(0), axis=2, opset=11, **RUNTIME
    ),
    "Where": lambda b, x: b.QLinearWhere([True, False, False, True], x, *IN, x, *OUT, *OUT, **RUNTIME),
    "QuantizeLinear": lambda b, x: b.QuantizeLinear(
        b.DequantizeLinear(x, *IN, **RUNTIME), 0.01, np.int16(3), **RUNTIME
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_integer_operator_becomes_qdq_within_one_step(name):
    b = Builder(opset=17)
    result = onnx.ValueInfoProto(name=FORMS[name](b, b.input(1, 2, 4, 4, dtype=np.uint8)))
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(b.nodes, "test", b.inputs, [result], b.initializers)
    original = helper.make_model(graph, opset_imports=imports, ir_version=10)
    qdq = Model.from_proto(original).export()
    feed = random_data(original, 1)
    onnx.checker.check_model(qdq, full_check=True)
    assert [entry.domain for entry in qdq.opset_import] == [""]
    assert name.split()[0] in ops(qdq).split()
    (wanted,) = run_plainly(original, feed)
    (got,) = run_plainly(qdq, feed)
    assert got.dtype == wanted.dtype
    assert np.ptp(wanted) > 2
    np.testing.assert_allclose(got.astype(int), wanted.astype(int), atol=1)
