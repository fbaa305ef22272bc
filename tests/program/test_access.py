"""Ops from outside the package get what their `access` promises, and nothing that it does not."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from qonnx_tools.codegen import Options, build, generate
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.fixedpoint import Multipliers
from qonnx_tools.program import Elementwise, Gather, MemorySpace, Op, Rowwise, Tensor, Window, Windowed, all_ops
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare
from tests.networks import (
    Network,
    fused,
    hard_inputs,
    ignore_inputs,
    optimized_kinds,
    pruned_widths,
)
from tests.programs import machine_for


@dataclass(frozen=True, eq=False)
class RunningSum(Op):
    multipliers: Multipliers

    access = Rowwise()

    def evaluate(self, x):
        return self.multipliers.apply(np.cumsum(x, axis=-1))


@implements(RunningSum)
class RunningSumKernel(Portable):
    title = "running sum"
    cycles = 1000
    template = """
        % set multiplier = op.multipliers.values.item()
        for (int32_t row = 0; row < {{x.shape[0]}}; row++) {
            int32_t sum = 0;
            for (int32_t i = 0; i < {{x.shape[1]}}; i++) {
                sum += {{centred(x, "*x++")}};
                *y++ = {{requantized("sum", multiplier, op.multipliers.shift, 255 * x.shape[1] * multiplier)}};
            }
        }
    """


@dataclass(frozen=True, eq=False)
class Undeclared(Op):
    def evaluate(self, x):
        return x // 2


class Halve(Undeclared):
    access = Elementwise()


class HalveInPlace(Halve):
    pass


@implements(Halve)
class HalveKernel(Portable):
    title = "halve"
    cycles = 1000
    template = """
        for (int32_t i = 0; i < {{y.size}}; i++) {
            const int32_t value = {{centred(x, "x[i]")}};
            y[i] = {{saturated("(value + 512) / 2 - 256", "int32_t")}};
        }
    """


@implements(HalveInPlace)
class HalveInPlaceKernel(HalveKernel):
    def overlap_offset(self, index):
        return 0


@dataclass(frozen=True, eq=False)
class Offset(Op):
    offsets: np.ndarray

    access = Elementwise(per_position=("offsets",))

    def evaluate(self, x):
        return x + self.offsets


class ForgetfulOffset(Offset):
    """It does not say how its constant is indexed."""

    access = Elementwise()


@dataclass(frozen=True, eq=False)
class Closure(Op):
    function: Callable

    access = Elementwise()

    def evaluate(self, x):
        return self.function(x)


@dataclass(frozen=True, eq=False)
class Median(Op):
    window: Window

    @property
    def access(self):
        return Windowed(self.window, per_channel=True)

    def evaluate(self, x):
        taps = np.sort(list(self.window.taps(x, self.output.shape, fill=0)), axis=0)
        return taps[len(taps) // 2]


@dataclass(frozen=True, eq=False)
class Shuffle(Op):
    index: np.ndarray

    @property
    def access(self):
        return Gather(self.index)

    def evaluate(self, x):
        return x.reshape(len(x), -1)[:, self.index]


def unary(net, kind, x, *fields):
    return net.op(kind, (x,), x.shape, *fields, output_type=x.type)


def running_sum(net, x):
    pixels = x.part(0, (x.size // x.channels, x.channels))
    return net.op(RunningSum, (pixels,), pixels.shape, Multipliers.at_shift(0.1, 12)).part(0, x.shape)


def offset(net, x, shape, kind=Offset):
    return unary(net, kind, x, net.random.integers(-20, 20, shape))


CHANNELWISE = {
    "plain": lambda net, x: unary(net, Halve, x),
    "constants by channel": lambda net, x: offset(net, x, x.shape[2:]),
    "constants by row": lambda net, x: offset(net, x, (x.shape[0], 1, 1)),
    "constants by element": lambda net, x: offset(net, x, x.shape),
    "one unnamed constant": lambda net, x: offset(net, x, (1,), ForgetfulOffset),
    "window": lambda net, x: unary(net, Median, x, Window((3, 3), padding=(1, 1))),
    "gather": lambda net, x: unary(net, Shuffle, x, np.arange(x.size).reshape(x.shape)[:, ::-1]),
}
LEFT_WHOLE = {
    "no access": lambda net, x: unary(net, Undeclared, x),
    "unnamed array": lambda net, x: offset(net, x, x.shape, ForgetfulOffset),
    "unnamed tuple": lambda net, x: unary(net, ForgetfulOffset, x, tuple(range(x.channels))),
    "named tuple": lambda net, x: unary(net, Offset, x, tuple(range(x.channels))),
    "function": lambda net, x: unary(net, Closure, x, lambda values: values + np.arange(x.channels)),
}


def between_convolutions(layer, dead=()):
    net = Network()
    middle = layer(net, net.conv(net.input(13, 4, 3), 8, size=3, dead=dead))
    net.conv(middle, 2, size=3, padded=False)
    return net


def program_of(net):
    return net.program(net.steps[-1].output)


@pytest.mark.parametrize("height", [1, 2, 5])
@pytest.mark.parametrize("layer", [running_sum, *CHANNELWISE.values()], ids=["rows", *CHANNELWISE])
def test_a_declared_op_fuses(layer, height):
    program = program_of(between_convolutions(layer))
    tiles = [runs for op, runs in all_ops(fused(program, height).steps) if type(op) is type(program.steps[1])]
    assert sum(tiles) > 1


def test_a_build_fuses_a_rowwise_op_and_its_c_is_right():
    net = Network()
    wide = running_sum(net, net.conv(net.input(32, 16, 1), 32, size=3))
    program = net.program(net.conv(wide, 1, size=3))
    built = build(program, CORES["portable"], Options("ram"))
    assert built.arena.size < wide.nbytes / 2
    compare(program, generate("net", built), machine_for("portable"), hard_inputs(program))


@pytest.mark.parametrize("layer", CHANNELWISE)
def test_a_dead_channel_is_pruned_through_a_channelwise_op(layer):
    net = between_convolutions(CHANNELWISE[layer])
    ignore_inputs(net, [2, 5])
    assert pruned_widths(program_of(net)) == [6, 6, 2]


@pytest.mark.parametrize(("layer", "left"), [("plain", 6), ("constants by channel", 6), ("constants by row", 8)])
def test_a_constant_channel_is_pruned_if_an_elementwise_op_keeps_it_constant(layer, left):
    net = between_convolutions(CHANNELWISE[layer], dead=[2, 5])
    assert pruned_widths(program_of(net)) == [left, left, 2]


def test_a_rowwise_op_keeps_its_channels():
    net = between_convolutions(running_sum)
    ignore_inputs(net, [2, 5])
    assert pruned_widths(program_of(net)) == [8, 8, 2]


@pytest.mark.parametrize("layer", LEFT_WHOLE)
def test_an_op_that_may_hide_constants_is_left_whole(layer):
    net = between_convolutions(LEFT_WHOLE[layer], dead=[1])
    ignore_inputs(net, [2, 5])
    assert net.steps[1].row_tiling() is None
    assert pruned_widths(program_of(net)) == [8, 8, 2]


def test_an_op_whose_operands_do_not_fit_its_access_is_left_whole():
    net = Network()
    x = net.input(6, 2, 4)
    net.op(Halve, (x,), (12, 4))
    net.op(RunningSum, (x,), (12, 4), Multipliers.at_shift(1, 0))
    assert [op.row_tiling() for op in net.steps] == [None, None]


@pytest.mark.parametrize(
    ("layer", "kinds"),
    [
        (CHANNELWISE["plain"], ["Lookup"]),
        (CHANNELWISE["constants by channel"], ["Lookup", "Offset"]),
        (LEFT_WHOLE["function"], ["Lookup", "Closure"]),
    ],
)
def test_only_a_function_of_one_value_joins_the_table_before_it(layer, kinds):
    net = Network()
    assert optimized_kinds(net.program(layer(net, net.table(net.input(4, 2, 4))))) == kinds


@pytest.mark.parametrize(("kind", "is_in_place"), [(HalveInPlace, True), (Halve, False)])
def test_state_is_updated_in_place_if_a_kernel_allows_it(kind, is_in_place):
    net = Network()
    x = net.input(4, 2, 4)
    state = Tensor.holding("state", net.random.integers(-128, 128, x.shape), x.encoding, MemorySpace.STATE)
    result = net.add(state, x)
    net.copy(unary(net, kind, state), state)
    program = net.program(result)
    built = build(program, CORES["portable"])
    (update,) = [op for op in built.program.steps if isinstance(op, kind)]
    assert (update.output.buffer is update.inputs[0].buffer) == is_in_place
    compare(program, generate("net", built), machine_for("portable"), hard_inputs(program))
