"""Cutting an op by rows, columns and output channels."""

from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.fixedpoint import Multipliers
from qonnx_tools.program import Float, Window, all_ops, map_ops
from qonnx_tools.program.cutting import Cutter, has_channel_groups
from qonnx_tools.program.ops import FloatConv, FloatMatMul, FloatPool, MatMul
from qonnx_tools.program.ops.float_sums import Reduction
from tests.memory.test_fusion import LAYERS
from tests.networks import Network, assert_same_outputs


def float_conv(net, x, channels, groups):
    weights = net.random.normal(size=(channels, 3, 3, x.channels // groups)).astype(np.float32)
    fields = Window((3, 3), padding=(1, 1)), groups, weights, weights[:, 0, 0, 0] + 5
    return net.op(FloatConv, (net.to_float(x),), (*x.shape[:2], channels), *fields, output_type=Float())


def float_pool(net, x):
    fields = Window(x.shape[:2]), Reduction.SUM
    return net.op(FloatPool, (net.to_float(x),), (1, 1, x.channels), *fields, output_type=Float())


def product(net, x, count):
    right = x.part(0, (count, 6, x.channels))
    return net.op(MatMul, (x, right), (*x.shape[:2], 6), Multipliers.at_shift(1 / 500, 24))


def float_product(net, x):
    floats = net.to_float(x)
    return net.op(FloatMatMul, (floats, floats), (*x.shape[:2], x.shape[1]), output_type=Float())


def in_place(net, x, layer):
    """The layer's result takes the place of its input."""
    y = net.table(x)
    layer(net, y)
    net.steps[-1] = replace(net.steps[-1], output=y)
    return y


CASES = LAYERS | {
    "wide": lambda net, x: net.conv(x, 10, size=3, fill=True),
    "dense": lambda net, x: net.dense(x, 10),
    "signal": lambda net, x: net.conv(x.part(0, (1, 60, 5)), 10, size=3, stride=2, padded=False),
    "global mean": lambda net, x: net.pool(x, mean=True),
    "global maximum": lambda net, x: net.pool(x),
    "vector": lambda net, x: net.affine(x.part(0, (1, 1, x.size))),
    "transpose": lambda net, x: net.move(x, lambda a: a.transpose(1, 2, 0)),
    "depthwise": lambda net, x: net.conv(x, size=3, fill=True),
    "float": lambda net, x: float_conv(net, x, 10, groups=1),
    "float depthwise": lambda net, x: float_conv(net, x, 5, groups=5),
    "float pool": float_pool,
    "products": lambda net, x: product(net, x, x.shape[0]),
    "products with one matrix": lambda net, x: product(net, x, 1),
    "float products": float_product,
    "convolution in place": lambda net, x: in_place(net, x, lambda net, y: net.conv(y, 5, size=3)),
    "flip in place": lambda net, x: in_place(net, x, LAYERS["flip"]),
    "gains in place": lambda net, x: in_place(net, x, LAYERS["gains by row"]),
}


def cut(program, tiles, channels):
    def pieces(op):
        cutter = Cutter(channels if has_channel_groups(op) else None)
        return [piece for band in cutter.bands(op, tiles) for piece in band]

    return replace(program, steps=map_ops(program.steps, pieces))


@pytest.mark.parametrize(("tiles", "channels"), [(3, None), (2, 4), (20, None), (150, 4)])
@pytest.mark.parametrize("layer", CASES)
def test_pieces_give_the_same_bytes_and_compute_nothing_twice(layer, tiles, channels):
    net = Network()
    program = net.program(CASES[layer](net, net.input(7, 9, 5)))
    result = cut(program, tiles, channels)
    assert_same_outputs(program, result)
    assert result.macs == program.macs
    assert len(result.steps) > len(program.steps) or (layer == "dense" and not channels)


def test_the_finest_pieces_are_a_pixel_of_a_channel_group_and_share_its_weights():
    net = Network()
    result = cut(net.program(net.conv(net.input(7, 9, 5), 10, size=3)), 63, 4)
    convolutions = [op for op, _ in all_ops(result.steps) if op.macs]
    assert {op.output.shape for op in convolutions} == {(1, 1, 4), (1, 1, 2)}
    assert len({id(op.weights) for op in convolutions}) == 3
