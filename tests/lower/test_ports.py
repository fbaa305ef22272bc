"""The scale and zero point of an integer port follow its codes, and none is stated that is not true."""

import json

import numpy as np
import onnx
import pytest

from qonnx_tools.graph.state import STATE_KEY
from qonnx_tools.lower import lower
from qonnx_tools.program.scaling import input_scaling, output_scaling
from tests.builder import Builder, random_data
from tests.quantized import steps_from_onnxruntime

GRID = 0.25, 12
OTHER_GRID = 0.5, -3


def quantize(b, value, grid=GRID):
    return b.QuantizeLinear(value, np.float32(grid[0]), np.int8(grid[1]))


def dequantize(b, codes, grid=GRID):
    return b.DequantizeLinear(codes, np.float32(grid[0]), np.int8(grid[1]))


def convolved(b, x):
    return b.Conv(x, b.weights(2, 2, 1, 1))


def features(b):
    return b.qdq(b.input(1, 2, 4, 4), 0.03)


def grid_of(encoding):
    return encoding and (encoding.scale, encoding.zero_point)


def scanned(b, codes):
    row, copy = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT8, [1, 4, 4]) for name in ("row", "copy"))
    body = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["row"], ["copy"])], "body", [row], [copy])
    return b.Scan(codes, body=body, num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1])


KEEPING = {
    "identity": lambda b, x: b.Identity(x),
    "transpose": lambda b, x: b.Transpose(x, perm=[0, 1, 3, 2]),
    "strided slice": lambda b, x: b.Slice(x, [0], [4], [3], [2]),
    "concat": lambda b, x: b.Concat(x, x, axis=2),
    "pad": lambda b, x: b.Pad(x, [0, 0, 1, 1] * 2, np.int8(12)),
    "max pool": lambda b, x: b.MaxPool(x, kernel_shape=[2, 2]),
    "padded max pool": lambda b, x: b.MaxPool(b.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[3, 3]),
    "reduce max": lambda b, x: b.ReduceMax(x, [3]),
    "clip": lambda b, x: b.Clip(b.Transpose(x, perm=[0, 1, 3, 2]), np.int8(12), np.int8(36)),
    "maximum": lambda b, x: b.Max(x, np.int8(12)),
    "scan": scanned,
}


@pytest.mark.parametrize("name", KEEPING)
def test_an_output_has_the_grid_of_its_quantizer_wherever_its_codes_went(name):
    b = Builder()
    (port,) = lower(b.model(KEEPING[name](b, quantize(b, convolved(b, features(b)))))).outputs
    assert grid_of(output_scaling(port)) == GRID


@pytest.mark.parametrize("name", KEEPING)
def test_an_input_has_the_grid_of_its_dequantizer_wherever_its_codes_went(name):
    b = Builder()
    moved = KEEPING[name](b, b.input(1, 2, 4, 4, dtype=np.int8))
    program = lower(b.model(b.qdq(convolved(b, dequantize(b, moved)), 0.1), moved))
    assert grid_of(input_scaling(program.inputs[0])) == grid_of(output_scaling(program.outputs[1])) == GRID


def test_a_wider_type_keeps_the_grid_and_arithmetic_on_codes_gives_plain_integers():
    b = Builder()
    codes = quantize(b, convolved(b, features(b)))
    ports = lower(b.model(b.Cast(codes, to=onnx.TensorProto.INT32), b.Abs(codes), b.ArgMax(codes))).outputs
    assert [grid_of(output_scaling(port)) for port in ports] == [GRID, (1, 0), (1, 0)]


def test_an_output_of_unlike_parts_has_no_scale_and_each_part_has_its_own():
    b = Builder()
    x = features(b)
    joined = b.Concat(quantize(b, convolved(b, x)), quantize(b, convolved(b, x), OTHER_GRID), axis=1)
    parts = b.Split(joined, axis=1, num_outputs=2, outputs=2)
    ports = lower(b.model(joined, *parts, b.ReduceMax(joined, [1]))).outputs
    assert [grid_of(output_scaling(port)) for port in ports] == [None, GRID, OTHER_GRID, None]


def test_an_input_of_unlike_parts_has_no_scale():
    b = Builder()
    first, second = b.Split(b.input(1, 4, dtype=np.int8), axis=1, num_outputs=2, outputs=2)
    total = b.Add(dequantize(b, first), dequantize(b, second, OTHER_GRID))
    assert input_scaling(lower(b.model(b.qdq(total, 0.5))).inputs[0]) is None


def test_outputs_that_share_their_bytes_keep_their_own_grids():
    b = Builder()
    codes = quantize(b, convolved(b, features(b)))
    doubled = quantize(b, b.Mul(dequantize(b, codes), 2.0), (0.5, 12))
    assert [grid_of(output_scaling(port)) for port in lower(b.model(codes, doubled)).outputs] == [GRID, (0.5, 12)]


def test_grids_pass_through_state_in_both_directions():
    b = Builder()
    x, last_input, last_result = (b.input(1, 2, 4, 4, name=name, dtype=np.int8) for name in ("x", "a", "b"))
    following = {"a": b.Identity(x), "b": quantize(b, convolved(b, dequantize(b, last_input)), OTHER_GRID)}
    model = b.model(b.Identity(last_result), *following.values())
    onnx.helper.set_model_props(model, {STATE_KEY: json.dumps(following)})
    program = lower(model)
    assert grid_of(input_scaling(program.inputs[0])) == GRID
    assert grid_of(output_scaling(program.outputs[0])) == OTHER_GRID


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_scale_for_each_channel_of_joined_heads_costs_no_further_op(channels_last):
    b = Builder()
    x = features(b)
    joined = b.Concat(*(b.qdq(convolved(b, x), 0.05) for _ in range(2)), axis=1)
    gains = np.float32([1, 20, 300, 4000]).reshape(4, 1, 1)
    if channels_last:
        joined = b.Transpose(joined, perm=[0, 2, 3, 1])
        gains = gains.ravel()
    plain = lower(b.model(joined))
    model = b.model(b.Add(b.Mul(joined, gains), gains / 7))
    program = lower(model)
    assert len(program.steps) == len(plain.steps)
    assert steps_from_onnxruntime(model, random_data(model, 2), program) <= 1.01
