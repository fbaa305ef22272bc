import numpy as np
import pytest

from qonnx_tools.codegen import Options, build
from qonnx_tools.memory import Needs, check_plan, plan_arena
from qonnx_tools.memory.liveness import program_points
from qonnx_tools.memory.reversed_tiles import with_reversed_tiles
from qonnx_tools.program import Loop, all_ops
from qonnx_tools.targets import CORES
from tests.networks import Network, assert_same_outputs, fused

LAYERS = {
    "same": lambda net, x: net.conv(x, 4, size=3, fill=True),
    "valid": lambda net, x: net.conv(x, size=3, padded=False),
    "strided": lambda net, x: net.conv(x, 4, size=4, stride=2),
    "skipping": lambda net, x: net.conv(x, 4, stride=3),
    "dilated": lambda net, x: net.conv(x, size=3, dilation=3),
    "max pool": lambda net, x: net.pool(x, 3),
    "mean pool": lambda net, x: net.pool(x, 3, 1, mean=True),
    "residual": lambda net, x: net.add(x, net.conv(net.conv(x, 7, size=3), 5, size=5)),
    "gains by row": lambda net, x: net.affine(x, (x.shape[0], 1, 1)),
    "broadcast": lambda net, x: net.multiply(x, net.input(1, 1, 5)),
    "blend": lambda net, x: net.blend(x),
    "repeat": lambda net, x: net.move(x, lambda a: a.repeat(3, axis=0)),
    "pad": lambda net, x: net.move(x, lambda a: np.pad(a, ((5, 4), (1, 0), (0, 0)), constant_values=-1)),
    "flip": lambda net, x: net.move(x, lambda a: a[::-1]),
}


@pytest.mark.parametrize("height", [1, 2, 5])
@pytest.mark.parametrize("layer", LAYERS)
def test_tiles_give_the_same_bytes_and_compute_nothing_twice(layer, height):
    net = Network()
    program = net.program(net.conv(LAYERS[layer](net, net.conv(net.input(23, 5, 3), 5, size=3)), 2, size=3))
    assert fused(program, height).macs <= program.macs


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_a_global_pool_accumulates_over_tiles(mean, flat):
    net = Network()
    wide = net.conv(net.input(21, 6, 1), 8, size=3)
    result = fused(net.program(net.pool(wide.part(0, (1, 126, 8)) if flat else wide, mean=mean)), 2)
    assert max(buffer.size for buffer in result.buffers()) <= wide.nbytes // 8


def test_the_length_of_the_program_does_not_grow_with_the_image():
    def length(rows):
        net = Network()
        result = fused(net.program(LAYERS["residual"](net, net.conv(net.input(rows, 4, 3), 5))), 2)
        assert any(isinstance(step, Loop) for step in result.steps)
        return len(list(all_ops(result.steps)))

    assert length(32) == length(128)


def test_line_buffers_of_a_deep_chain_hold_a_few_rows():
    net = Network()
    x = net.conv(net.input(40, 4, 1), 16)
    for _ in range(8):
        x = net.conv(x, size=3)
    buffers = fused(net.program(net.conv(x, 1)), 1).buffers()
    assert max(buffer.size for buffer in buffers) == 3 * 4 * 16


def test_a_residual_block_needs_little_more_than_one_of_its_tensors():
    net = Network()
    x = net.input(64, 16, 16)
    program = net.program(net.add(x, net.conv(net.conv(x, 16, size=3), 16, size=3)))
    built = build(program, CORES["portable"])
    assert_same_outputs(program, built.program)
    assert built.arena.size < 1.25 * x.nbytes


def test_a_long_chain_needs_no_more_than_a_short_one():
    def arena(length):
        net = Network()
        x = net.input(48, 16, 16)
        for _ in range(length):
            x = net.conv(x, size=3)
        program = net.program(x)
        needs = {op: Needs(0, (1024,)) for op in program.steps}
        result = with_reversed_tiles(program, program_points(program), needs, x.nbytes + 2304)
        assert_same_outputs(program, result)
        needs = {op: Needs(0, (1024,)) for op, _ in all_ops(result.steps)}
        check_plan(result, needs, plan := plan_arena(result, needs))
        return plan.size

    assert arena(2) <= arena(20) <= 48 * 16 * 16 + 2304


def test_a_huge_intermediate_never_exists():
    net = Network()
    large = net.move(net.input(8, 8, 1), lambda a: a.repeat(16, axis=0).repeat(16, axis=1))
    program = net.program(net.pool(net.conv(net.conv(large, 32), size=3), mean=True))
    assert build(program, CORES["portable"], Options("ram")).arena.size < 20_000
