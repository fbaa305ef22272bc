import numpy as np
import pytest

from qonnx_tools.fixedpoint import Multipliers
from qonnx_tools.program import Simulator
from qonnx_tools.program.ops import Divide, Interpolate
from qonnx_tools.program.optimize.intervals import Intervals
from qonnx_tools.program.optimize.uses import Uses
from tests.networks import Network, hard_inputs, ignore_inputs, pruned_widths, random_program

BETWEEN = {
    "depthwise": lambda net, x: net.conv(x, size=3, padded=False),
    "max pool": lambda net, x: net.pool(x, 2),
    "mean": lambda net, x: net.pool(x, mean=True),
    "table": lambda net, x: net.table(x),
    "affine": lambda net, x: net.affine(x),
    "square": lambda net, x: net.multiply(x, x),
    "quotient": lambda net, x: net.op(Divide, (x, x), x.shape, Multipliers.at_shift(20, 8)),
    "interpolated table": lambda net, x: net.op(Interpolate, (x,), x.shape, net.random.integers(0, 4000, 17), 4, 4),
    "flip": lambda net, x: net.move(x, lambda a: a[::-1]),
}


@pytest.mark.parametrize("layer", BETWEEN)
def test_a_constant_channel_goes_into_the_bias_of_a_later_layer(layer):
    net = Network()
    between = BETWEEN[layer](net, net.conv(net.input(6, 6, 3), 8, dead=[1, 4, 5]))
    assert pruned_widths(net.program(net.conv(between, 4))) == [5, 5, 4]


@pytest.mark.parametrize("layer", ["pad", "blend", "depthwise"])
def test_a_channel_that_nothing_reads_goes_all_the_way_back(layer):
    net = Network()
    x = net.conv(net.input(6, 6, 3), 8)
    layers = {
        "pad": lambda: net.move(x, lambda a: np.pad(a, ((1, 1), (1, 1), (0, 0)), constant_values=-1)),
        "blend": lambda: net.blend(x),
        "depthwise": lambda: net.conv(x, size=3),
    }
    y = net.conv(layers[layer](), 4)
    ignore_inputs(net, [0, 7])
    assert pruned_widths(net.program(y)) == [6, 6, 4]


def test_a_constant_that_differs_from_the_padding_stays():
    net = Network()
    x = net.conv(net.input(6, 6, 3), 8, dead=[2])
    assert Intervals(Uses(net.program(x))).of(x).low[2] != 0
    assert pruned_widths(net.program(net.conv(x, 4, size=3))) == [8, 4]


def test_a_sum_loses_only_the_channels_that_both_branches_lose():
    net = Network()
    x = net.input(4, 4, 3)
    total = net.add(net.conv(x, 8, dead=[0, 1, 2]), net.conv(x, 8, dead=[1, 2, 3]))
    assert pruned_widths(net.program(net.conv(total, 4))) == [6, 6, 6, 4]


def test_channels_are_followed_through_a_flatten():
    net = Network()
    assert pruned_widths(net.program(net.dense(net.conv(net.input(3, 2, 3), 8, dead=[3]), 4))) == [7, 4]


def test_outputs_keep_their_channels():
    net = Network()
    assert pruned_widths(net.program(net.table(net.conv(net.input(3, 2, 3), 8, dead=[3])))) == [8, 8]


@pytest.mark.parametrize(("dead", "left"), [(1, 10), (2, 8), (5, 8), (6, 4), (10, 4)])
def test_what_is_left_is_filled_up_to_a_multiple(dead, left):
    net = Network()
    x = net.conv(net.input(3, 2, 3), 10, dead=range(dead))
    assert pruned_widths(net.program(net.conv(x, 2)), multiple=4) == [left, 2]


@pytest.mark.parametrize("seed", range(15))
def test_every_value_lies_in_its_interval(seed):
    program = random_program(seed)
    intervals = Intervals(Uses(program))

    def observe(op, codes):
        low, high = intervals.of(op.output)
        values = op.output.encoding.centre(codes)
        assert ((low <= values) & (values <= high)).all(), op

    Simulator(program).run(hard_inputs(program), observe)
