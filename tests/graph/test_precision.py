"""Models whose inputs, weights and outputs are floats of another width."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import qonnx_tools
from qonnx_tools.errors import QonnxError
from tests.users import assert_near, converted, normal, parsed, predicted

TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16, "double": TensorProto.DOUBLE}
FIRST = normal(8, 6, seed=2) / 3
SECOND = normal(6, 3, seed=3) / 3


def dense(kind):
    dtype = helper.tensor_dtype_to_np_dtype(TYPES[kind])
    text = f"net ({kind}[N,8] x) => ({kind}[N,3] y) {{ a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }}"
    return parsed(text, w=FIRST.astype(dtype), v=SECOND.astype(dtype)), dtype


@pytest.mark.parametrize("target", ["portable", "onnx"])
@pytest.mark.parametrize("kind", TYPES)
def test_a_run_with_values_whose_squares_outgrow_float16(tmp_path, kind, target):
    model, _ = dense(kind)
    x = normal(64, 8) * 300
    outcome, written = converted(tmp_path, model, {"x": x}, passes="auto", target=target, self_check=False)
    assert {value.type.tensor_type.elem_type for value in (*written.graph.input, *written.graph.output)} == {
        TYPES[kind]
    }
    assert written.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "N"
    assert outcome.report.evaluation.worst.sqnr_db > 25
    if target != "onnx":
        assert_near(np.maximum(x @ FIRST, 0) @ SECOND, predicted(written, {"x": x})["y"])


@pytest.mark.parametrize("kind", TYPES)
def test_data_may_have_the_type_of_the_model(kind):
    model, dtype = dense(kind)
    x = normal(32, 8).astype(dtype)
    assert qonnx_tools.evaluate(model, qonnx_tools.quantize(model, x, passes="fast"), x).worst.sqnr_db > 25


def test_a_value_that_the_input_cannot_hold_is_refused():
    with pytest.raises(QonnxError, match='input "x", sample 0 contains a value too large'):
        qonnx_tools.quantize(dense("float16")[0], np.full((4, 8), 1e6))


@pytest.mark.parametrize("passes", ["fast", "float"])
@pytest.mark.parametrize("to", [TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E4M3FN, TensorProto.INT4])
def test_a_cast_to_a_type_that_c_lacks_is_refused(to, passes):
    model = parsed(f"net (float[1,8] x) => (float[1,8] y) {{ [narrow] a = Cast<to={to}>(x) y = Cast<to=1>(a) }}", 21)
    with pytest.raises(QonnxError, match='Cast "narrow": C has no type'):
        qonnx_tools.quantize(model, normal(8, 8), passes=passes)
