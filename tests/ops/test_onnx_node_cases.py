"""ONNX's own test cases, for each operator that we claim: right within quantization error, or a listed refusal.

Every operator must have a case that is compared closely. Where ONNX has none that a trained model would hold, its cases
are adapted.
"""

import re
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Session
from qonnx_tools.lower import lower
from qonnx_tools.ops import Role
from qonnx_tools.ops.registry import operators
from tests.builder import Builder
from tests.detectors import in_use
from tests.quantized import quantized, simulated

OF_VARYING_LENGTH = ("NonMaxSuppression", "NonZero")
CLAIMED = sorted(
    op
    for (domain, op), families in operators().items()
    if not domain and "Linear" not in op and op not in ("If", *OF_VARYING_LENGTH) and families[0].role is not Role.LOOP
)
SEVERAL_TENSORS = ("Add", "Concat", "Div", "MatMul", "Max", "Mean", "Min", "Mul", "Sub", "Sum")

REFUSALS = {
    "AveragePool": "disagree on whether it counts the overhang",
    "BatchNormalization": "in training mode",
    "ConvTranspose": "it has 3 spatial axes",
    "Dropout": "in training mode",
    "GridSample": "it has 3 spatial axes",
    "MaxUnpool": "Unsupported pooling size",
    "Pow": "Could not find an implementation for Pow",
    "Resize": "tf_crop_and_resize is not supported",
    "ScatterElements": r"multiplies old and new values|opset 21 has no reduction|unsupported type: tensor\(int32\)",
    "ScatterND": "multiplies old and new values|opset 21 has no reduction",
    "SpaceToDepth": 'opset 21 has no attribute "mode"',
}
"""What the message may say where some of an operator's cases are refused."""


@dataclass
class Case:
    model: onnx.ModelProto
    feed: dict
    wanted: list


@cache
def published_cases():
    """Less their twins in which a function is expanded, as loading does that itself."""
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if "_expanded" not in case.name]


@cache
def all_cases():
    return [case for case in published_cases() if len(case.model.graph.node) == 1]


def as_arrays(items):
    """None if any is a sequence or is left out."""
    arrays = [numpy_helper.to_array(item) if isinstance(item, TensorProto) else item for item in items]
    if all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        return [np.asarray(array) for array in arrays]
    return None


def as_trained_model(original, inputs, outputs):
    """With its parameters as initializers, or None if it does not take finite float32 tensors."""
    model = onnx.ModelProto.FromString(original.SerializeToString())
    (node,) = model.graph.node
    node.name = "subject"
    given = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    if node.op_type in SEVERAL_TENSORS:
        feed = given
    else:
        name = node.input[1 if node.op_type == "Where" else 0]
        feed = {name: given[name]}
    if not all(x.dtype == np.float32 and x.size and x.ndim and np.isfinite(x).all() for x in feed.values()):
        return None
    if not all(array.size and array.dtype.kind in "fib" and np.isfinite(array).all() for array in outputs):
        return None
    for value in list(model.graph.input):
        if value.name not in feed:
            model.graph.input.remove(value)
            model.graph.initializer.append(numpy_helper.from_array(given[value.name], value.name))
    return Case(model, feed, [array.astype(np.float64) for array in outputs])


def with_first_output(original, inputs, outputs):
    """The others are statistics for training."""
    case = as_trained_model(original, inputs, outputs[:1])
    del case.model.graph.node[0].output[1:]
    del case.model.graph.output[1:]
    return case


def function_of(values, build, wanted=None):
    """A chain of nodes from one float tensor to another. By default, ONNX's reference says what it should give."""
    b = Builder()
    model = b.model(b.Cast(build(b, b.input(*values.shape, name="x")), to=TensorProto.FLOAT))
    feed = {"x": values.astype(np.float32)}
    if wanted is None:
        (wanted,) = ReferenceEvaluator(model).run(None, feed)
    return Case(model, feed, [wanted.astype(np.float64)])


def compared_with_zero(original, inputs, outputs):
    """Only scalars can be compared with. Zero has an exact code, so whole numbers tell `<` from `<=`."""
    if inputs[0].dtype.kind not in "fi":
        return None
    op = original.graph.node[0].op_type
    return function_of(np.rint(inputs[0]), lambda b, x: b.node(op, x, 0.0, name="subject"))


def on_bits_of_one_tensor(original, inputs, outputs):
    """Truth values exist only within a function of one tensor, so the operands become the bits of a number."""
    op = original.graph.node[0].op_type

    def build(b, x):
        bits = [b.Greater(b.Mod(b.Add(x, 0.5), 2.0, fmod=1), 1.0), b.Greater(x, 1.5)]
        return b.node(op, *bits[: len(inputs)], name="subject")

    numbers = sum(operand * 2**place for place, operand in enumerate(inputs))
    return function_of(numbers, build, wanted=outputs[0])


def by_one_divisor(original, inputs, outputs):
    (node,) = original.graph.node
    is_c_remainder = any(attribute.name == "fmod" and attribute.i for attribute in node.attribute)
    if inputs[0].dtype.kind != "f" or not is_c_remainder:  # The only kind that opset 21 has for floats.
        return None
    return function_of(inputs[0], lambda b, x: b.Mod(x, float(inputs[1].flat[0]), fmod=1, name="subject"))


def through_whole_numbers(original, inputs, outputs):
    """ONNX's cases are about types that no integer model holds, so their finite values go to int32 and back."""
    if inputs[0].dtype != np.float32:
        return None
    # Halfway between whole numbers, quantizing the input cannot change what it is cut to.
    values = np.floor(np.nan_to_num(inputs[0]).clip(-20, 20)) + 0.5
    return function_of(values, lambda b, x: b.Cast(x, to=TensorProto.INT32, name="subject"))


def off_the_ties(original, inputs, outputs):
    """ONNX's case is mostly halves, which quantizing the input tips either way."""
    values = np.where(inputs[0] % 1 == 0.5, inputs[0] + 0.25, inputs[0])
    return function_of(values, lambda b, x: b.Round(x, name="subject"))


def on_quotients(original, inputs, outputs):
    """No code stands for NaN or infinity, so a division makes them."""
    (node,) = original.graph.node
    attributes = {each.name: each.i for each in node.attribute}
    values = np.where(np.isfinite(inputs[0]), 2, 1) * np.sign(np.nan_to_num(inputs[0]))

    def build(b, x):
        return b.node(node.op_type, b.Div(x, b.Floor(b.Abs(b.Mul(x, 0.7)))), name="subject", **attributes)

    return function_of(values, build, wanted=outputs[0])


def on_integers(original, inputs, outputs):
    """The first input holds integers, and the others are constants."""
    (node,) = original.graph.node
    values = inputs[0] if inputs[0].dtype.kind in "iu" else np.rint(inputs[0] / 3).astype(np.int64)
    is_too_wide = values.dtype.kind == "u" and values.dtype.itemsize > 2 and node.op_type == "BitwiseNot"
    if is_too_wide or not (values.size and values.ndim) or (node.op_type == "BitShift" and values.dtype.kind == "i"):
        return None
    b = Builder()
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    x = b.input(*values.shape, name="x", dtype=values.dtype)
    model = b.model(b.node(node.op_type, x, *inputs[1:], name="subject", **attributes))
    (wanted,) = ReferenceEvaluator(model).run(None, {"x": values})
    return Case(model, {"x": values}, [wanted.astype(np.float64)])


ADAPTERS = {
    **dict.fromkeys(("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), on_integers),
    **dict.fromkeys(("CumSum", "OneHot", "Trilu"), on_integers),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), compared_with_zero),
    **dict.fromkeys(("And", "Not", "Or", "Xor"), on_bits_of_one_tensor),
    **dict.fromkeys(("IsInf", "IsNaN"), on_quotients),
    "Cast": through_whole_numbers,
    "LayerNormalization": with_first_output,
    "Mod": by_one_divisor,
    "Round": off_the_ties,
}


def cases_of(op):
    adapt = ADAPTERS.get(op, as_trained_model)
    for original in all_cases():
        if original.model.graph.node[0].op_type == op:
            inputs, outputs = map(as_arrays, original.data_sets[0])
            if inputs and outputs and (case := adapt(original.model, inputs, outputs)):
                yield original.name, case


def effect_of_input_noise(case, index):
    """The most that a step of noise on every input does to an output."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = 10
    model.opset_import[0].version = min(model.opset_import[0].version, 22)
    session = Session(model)
    random = np.random.default_rng(0)
    largest = 0
    for _ in range(8):
        noisy = {name: x + np.abs(x).max() / 127 * random.choice([-1, 1], x.shape) for name, x in case.feed.items()}
        moved = session.run(noisy)[session.outputs[index]].astype(np.float64)
        largest = max(largest, np.nan_to_num(np.abs(moved - case.wanted[index]), nan=0).max())
    return largest


@pytest.mark.parametrize("op", CLAIMED)
def test_node_cases(op):
    close_comparisons = 0
    for name, case in cases_of(op):
        try:
            program = lower(quantized(case.model, [case.feed], "fast"))
        except QonnxError as error:
            assert op in REFUSALS, f"{name}: {error}"
            assert "subject" in str(error) and re.search(REFUSALS[op], str(error)), f"{name}: {error}"
            continue
        for index, (wanted, got) in enumerate(zip(case.wanted, simulated(program, case.feed), strict=True)):
            assert got.shape == (1, *wanted.shape), name
            error = np.abs(got[0] - wanted).max()
            allowed = np.abs(wanted).max() / 64
            if error > allowed:
                allowed += effect_of_input_noise(case, index)
            assert error <= allowed, name
            # Where the output is constant, or noise can tip it from end to end, a wrong result would pass too.
            if allowed < np.ptp(wanted) / 8:
                close_comparisons += 1
    assert close_comparisons


@pytest.mark.parametrize("op", [*OF_VARYING_LENGTH, "Compress", "TopK"])
def test_selections_are_exact_with_every_input_given_at_run_time(op):
    cases = [case for case in all_cases() if case.model.graph.node[0].op_type == op]
    assert cases
    for case in cases:
        inputs, outputs = map(as_arrays, case.data_sets[0])
        feed = {value.name: array[None] for value, array in zip(case.model.graph.input, inputs, strict=True)}
        (got,) = in_use(lower(case.model), feed)
        for value, wanted in zip(case.model.graph.output, outputs, strict=True):
            np.testing.assert_array_equal(got[value.name], wanted, case.name)


@pytest.mark.parametrize("op", CLAIMED)
def test_node_cases_as_float_steps(op):
    for name, case in cases_of(op):
        try:
            program = lower(quantized(case.model, None, ["simplify", "keep_float"]))
        except QonnxError as error:
            assert re.search(REFUSALS[op], str(error)), f"{name}: {error}"
            continue
        for wanted, got in zip(case.wanted, simulated(program, case.feed), strict=True):
            np.testing.assert_allclose(got[0], wanted, rtol=1e-3, atol=1e-4 * np.abs(wanted).max(), err_msg=name)
