"""Each operator against the kernels of TensorFlow Lite Micro, or of LiteRT where only that has them."""

import re

import numpy as np
import pytest

from docs.generate import PAGES
from qonnx_tools.frontends.tflite.layer import TRANSLATIONS
from tests.frontends.tflite.agreement import assert_agrees
from tests.frontends.tflite.cases import CASES, IMAGE, TYPES, conv, transposed
from tests.frontends.tflite.files import Tensor, built, finished, in_litert, in_micro

pytestmark = pytest.mark.frameworks

RUNS = [
    pytest.param(case, TYPES[kind], oracle, id=f"{name}-{kind}")
    for name, case in CASES.items()
    for kinds, oracle in ((case.micro, in_micro), (case.litert, in_litert))
    for kind in kinds.split()
]
IN_OTHER_TESTS = """ASSIGN_VARIABLE AudioSpectrogram CALL_ONCE DENSIFY DEQUANTIZE IF Mfcc NON_MAX_SUPPRESSION_V4
NON_MAX_SUPPRESSION_V5 QUANTIZE READ_VARIABLE STABLEHLO_COMPOSITE SVDF TFLite_Detection_PostProcess
UNIDIRECTIONAL_SEQUENCE_LSTM VAR_HANDLE WHERE WHILE"""


@pytest.mark.parametrize(("case", "dtype", "oracle"), RUNS)
def test_an_operator_computes_what_its_kernel_does(case, dtype, oracle):
    assert_agrees(finished(case.build, dtype), oracle, case.wide_steps if dtype is np.int16 else case.steps)


def test_every_operator_that_is_read_has_a_case():
    covered = {operator.kind for case in CASES.values() for operator in built(case.build).operators}
    assert covered | set(IN_OTHER_TESTS.split()) == set(TRANSLATIONS)


def test_the_manual_lists_the_operators_that_are_read():
    table = (PAGES / "tflite.md").read_text("utf-8").partition("| kind | operators |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(TRANSLATIONS)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        *((np.float32, each) for each in (np.int8, np.int16)),
        *((np.int8, each) for each in (np.int8, np.uint8, np.int16, np.int32, np.float32)),
        *((np.int16, each) for each in (np.int8, np.int16, np.int32, np.float32)),
        *((np.uint8, each) for each in (np.int8, np.float32)),
        *((np.int32, each) for each in (np.int8, np.int16)),
    ],
)
def test_codes_change_their_type_and_scale(given, wanted):
    def encoding(dtype, peak):
        if dtype is np.float32:
            return {}
        zero_point = {np.int8: -9, np.uint8: 120}.get(dtype, 0)
        return {"scale": peak / min(np.iinfo(dtype).max - zero_point, 50_000), "zero_point": zero_point}

    def build(b):
        source = b.input(3, 7, dtype=given, **encoding(given, 2))
        kind = "DEQUANTIZE" if wanted is np.float32 else "QUANTIZE"
        return b.operator(kind, source, results=[Tensor(wanted, (3, 7), **encoding(wanted, 1.7))])

    assert_agrees(built(build), in_micro)


def test_a_maximum_compares_codes_whatever_their_scales():
    graph = finished(CASES["maximum"].build, np.int8)
    graph.outputs[0].scale *= 2
    assert_agrees(graph, in_micro, steps=0)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("kind", ["NEG", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "BITWISE_XOR"])
def test_narrow_integers_without_a_scale_are_whole_numbers(kind, dtype):
    def build(b):
        second = [] if kind == "NEG" else [b.input(4, dtype=dtype, range=(1, 9))]
        return b.operator(kind, b.input(3, 4, dtype=dtype, range=(-99, 99)), *second, results=[dtype])

    assert_agrees(finished(build), in_litert)


def test_uint8_parts_are_rescaled_when_they_are_joined():
    graph = finished(lambda b: b.CONCATENATION(b.input(2, 3), b.input(2, 3), table="Concatenation"), np.uint8)
    graph.inputs[1].scale /= 3
    assert_agrees(graph, in_litert)


def test_a_bias_of_more_than_32_bits_keeps_its_value():
    graph = finished(conv, np.int16)
    graph.operators[0].inputs[2].data[0] = 2**33
    graph.outputs[0].scale *= 400
    assert_agrees(graph, in_micro)


def test_a_bias_of_32_bits_serves_16_bit_activations():
    graph = finished(conv, np.int16)
    bias = graph.operators[0].inputs[2]
    bias.dtype, bias.data = np.int32, bias.data.astype(np.int32)
    assert_agrees(graph, in_micro, steps=2)


@pytest.mark.parametrize("name", ["conv", "depthwise", "dense"])
def test_weights_of_four_bits_are_unpacked(name):
    graph = finished(CASES[name].build, np.int8)
    _, weights, bias = graph.operators[0].inputs
    weights.dtype = np.dtype("int4").type
    weights.data = (weights.data // 18).clip(-7, 7).astype(weights.dtype)
    weights.scale *= 18
    bias.data //= 18
    bias.scale *= 18
    assert_agrees(graph, in_micro)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("result", [(14, 18), (13, 16)])
def test_a_transposed_convolution_follows_a_shape_that_is_computed(dtype, result):
    def build(b):
        y = transposed(b, result, (4, 3), stride=(2, 3))
        convolution = b.operators.pop()
        shape = b.SHAPE(b.inputs[0], table="Shape", outType=2, results=[np.int32])
        growth = np.subtract([1, *result, 5], IMAGE).tolist()
        convolution.inputs[0] = b.ADD(shape, growth, table="Add", results=[np.int32])
        b.operators.append(convolution)
        return y

    graph = finished(build, dtype)
    graph.inputs[0].signature = (-1, *IMAGE[1:])
    graph.outputs[0].signature = (-1, -1, -1, 5)
    assert_agrees(graph, in_litert)
