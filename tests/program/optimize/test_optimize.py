from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.program import MemorySpace, Tensor
from qonnx_tools.program.ops import Rearrange
from tests.networks import Network, optimized, optimized_kinds, random_program


@pytest.mark.parametrize("seed", range(40))
def test_no_output_byte_changes(seed):
    optimized(random_program(seed), signed=bool(seed % 2), channel_multiple=1 + seed % 3)


def test_ops_and_loops_that_nothing_needs_are_removed():
    net = Network()
    x = net.input(4, 2, 4)
    net.recur(net.conv(x, 4))
    net.sometimes(x)
    assert len(optimized(net.program(net.table(x))).steps) == 1


def test_a_write_to_state_is_not_dead():
    net = Network()
    x = net.input(4, 2, 4)
    net.remember(x)
    assert optimized_kinds(net.program(net.table(x))) == ["Add", "Lookup"]


def test_a_chain_of_functions_is_one_table():
    net = Network()
    assert optimized_kinds(net.program(net.table(net.affine(net.table(net.table(net.input(4, 2, 4))), (1,))))) == [
        "Lookup"
    ]


def test_a_table_with_two_readers_stays():
    net = Network()
    first = net.table(net.input(4, 2, 4))
    assert optimized_kinds(net.program(net.add(first, net.table(first)))) == ["Lookup", "Lookup", "Add"]


def test_layers_write_straight_into_a_concatenation():
    net = Network()
    x = net.input(4, 2, 4)
    assert optimized_kinds(net.program(net.stack(x, net.like(net.conv(x, 4), x), net.like(net.table(x), x)))) == [
        "Conv",
        "Lookup",
    ]


def test_a_part_that_would_lie_off_a_word_boundary_is_copied():
    net = Network()
    x = net.input(3, 1, 3)
    assert optimized_kinds(net.program(net.stack(x, net.like(net.conv(x, 3), x)))) == ["Conv", "Rearrange"]


def test_a_copy_of_a_slice_is_read_where_it_lies():
    net = Network()
    x = net.input(4, 2, 4)
    assert optimized_kinds(net.program(net.table(net.stack(x.part(8, (2, 2, 4)))))) == ["Lookup"]


def test_a_copy_that_clamps_stays():
    net = Network()
    x = net.conv(net.input(4, 2, 4), 4)
    narrower = replace(x.encoding, low=-20, high=20)
    assert optimized_kinds(net.program(net.copy(x, Tensor.new("y", x.shape, narrower)))) == ["Conv", "Rearrange"]


def test_a_loop_updates_what_it_carries_in_place():
    net = Network()
    assert optimized_kinds(net.program(net.recur(net.input(5, 2, 4)))).count("Rearrange") == 1


def test_state_is_updated_in_place_only_by_elementwise_ops():
    net = Network()
    assert optimized_kinds(net.program(net.table(net.remember(net.input(4, 2, 4))))) == ["Add", "Lookup"]
    state = net.steps[0].inputs[0]
    net.steps[1:] = []
    net.copy(net.like(net.conv(state, 4, size=3), state), state)
    assert optimized_kinds(net.program(net.steps[0].output)) == ["Add", "Conv", "Rearrange"]


def test_old_state_that_is_still_needed_is_not_overwritten_early():
    net = Network()
    new = net.remember(net.input(4, 2, 4))
    update = net.steps.pop()
    old = net.table(update.output)
    net.steps.append(update)
    assert optimized_kinds(net.program(net.add(new, old))) == ["Add", "Lookup", "Rearrange", "Add"]


def test_an_output_that_may_be_fed_back_never_lies_in_an_input():
    net = Network()
    x, state = net.input(1, 1, 4), net.input(3, 1, 4)
    net.inputs[0] = x = replace(x, type=state.encoding)
    program = optimized(net.program(net.stack(state, x), state.part(4, (4,))))
    assert not {port.tensor.buffer for port in program.inputs} & {port.tensor.buffer for port in program.outputs}


def test_inner_16_bit_tensors_and_constants_become_signed():
    net = Network()
    wide = Encoding.of(0.01, 40_000, np.uint16)
    constant = Tensor.holding("c", np.array([[[0, 39_990, 40_100, 65_535]]]), wide)
    total = net.add(net.like(net.affine(net.input(4, 2, 4)), constant), constant)
    last = optimized(net.program(total), signed=False).steps[-1]
    assert [x.encoding.dtype for x in last.inputs] == [np.int16, np.int16]


def test_inner_tensors_change_sign_and_ports_do_not():
    net = Network()
    moved = net.move(net.input(4, 2, 4), lambda a: a[::-1])
    program = optimized(net.program(net.conv(net.table(net.remember(net.conv(moved, 4))), 4)), signed=False)
    assert [op.output.encoding.dtype for op in program.steps] == [np.int8, np.uint8, np.uint8, np.uint8, np.int8]
    assert isinstance(program.steps[0], Rearrange)
    assert program.buffers(MemorySpace.STATE)[0].data.dtype == np.uint8
