from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.memory import Needs, OverlapError, check_plan, plan_arena
from qonnx_tools.memory.schedule import schedule
from qonnx_tools.program import Loop, all_ops
from tests.networks import Network, assert_same_outputs, needs_of, planned, random_program


def chain(length):
    """Of tensors of 1024 bytes."""
    net = Network()
    x = net.input(8, 8, 16)
    for _ in range(length):
        x = net.table(x)
    return net.program(x)


@pytest.mark.parametrize(
    ("length", "needs", "size"),
    [
        (6, {}, 2048),
        (6, {"overlap_offset": 0}, 1024),
        (6, {"overlap_offset": 0, "scratch": 96}, 1120),
        (4, {"overlap_offset": 64}, 1024 + 4 * 64),
        (4, {"overlap_offset": 64, "scratch": 128}, 1024 + 4 * 64),
        (60, {"overlap_offset": 64}, 2048),
    ],
)
def test_a_chain_takes_the_least_room_that_its_kernels_allow(length, needs, size):
    slack = 16 if length > 6 else 0
    assert size <= planned(chain(length), **needs).size <= size + slack


def test_an_input_that_is_read_again_is_not_overlapped():
    net = Network()
    x = net.input(8, 8, 16)
    assert planned(net.program(net.add(x, net.table(net.table(x)))), overlap_offset=0).size == 2048


def test_a_buffer_that_is_written_in_parts_leaves_its_rest_to_others():
    net = Network()
    x = net.input(8, 8, 16)
    result = net.stack(x, x, x, x)
    late = net.steps[1:]
    net.steps[1:] = []
    net.copy(net.like(net.table(net.table(x)), x), late[0].output)
    net.steps += late[1:]
    assert planned(net.program(result)).size == 5 * 1024


def test_a_loop_too_long_to_follow_is_still_planned_safely():
    net = Network()
    program = net.program(net.recur(net.input(1000, 1, 4)))
    assert 8000 < planned(program, overlap_offset=0, scratch=8).size < 8100


def test_several_inputs_are_clear_of_each_other_and_of_the_outputs():
    net = Network()
    net.input(4, 4, 4)
    net.input(4, 4, 4)
    assert planned(net.program(net.table(net.input(4, 4, 4))), overlap_offset=0).size == 256


@pytest.mark.parametrize("seed", range(30))
def test_plans_of_random_programs_pass_the_check(seed):
    program = schedule(random_program(seed))
    random = np.random.default_rng(seed)
    needs = {
        op: Needs(int(random.choice([0, 0, 6, 200])), tuple(random.choice([None, 0, 5, 64]) for _ in op.inputs))
        for op, _ in all_ops(program.steps)
    }
    check_plan(program, needs, plan_arena(program, needs))


def test_the_schedule_finishes_one_branch_before_it_starts_the_next():
    net = Network()
    x = net.input(8, 8, 2)
    wide = [net.conv(x, 16) for _ in range(12)]
    total = net.conv(wide[0], 2)
    for branch in wide[1:]:
        total = net.add(total, net.conv(branch, 2))
    program = net.program(total)
    assert_same_outputs(program, schedule(program))
    assert planned(schedule(program)).size < 1500 < 12 * 1024 < planned(program).size


@pytest.mark.parametrize("seed", range(20))
def test_the_schedule_changes_no_output(seed):
    program = random_program(seed)
    assert_same_outputs(program, schedule(program))


def moved(arena, tensor, offset):
    return replace(arena, size=arena.size + 4096, offsets={**arena.offsets, tensor.buffer: offset})


class TestTheCheckCatches:
    def test_an_overlap_beyond_the_overlap_offset(self):
        program = chain(1)
        arena = planned(program, overlap_offset=64)
        with pytest.raises(OverlapError, match="further than its kernel allows"):
            check_plan(program, needs_of(program, overlap_offset=68), arena)

    def test_a_live_tensor_that_is_overwritten(self):
        net = Network()
        x = net.input(8, 8, 16)
        second = net.table(net.table(x))
        program = net.program(net.add(x, second))
        arena = planned(program, overlap_offset=0)
        with pytest.raises(OverlapError, match="overwritten before it is read"):
            check_plan(program, needs_of(program, overlap_offset=0), moved(arena, second, arena.offsets[x.buffer]))

    @pytest.mark.parametrize("side", ["inputs", "outputs"])
    def test_scratch_on_an_operand(self, side):
        program = chain(1)
        arena = planned(program, scratch=4)
        scratch = {program.steps[0]: arena.offsets[getattr(program, side)[0].tensor.buffer] + 1020}
        with pytest.raises(OverlapError):
            check_plan(program, needs_of(program, scratch=4), replace(arena, scratch=scratch))

    def test_a_clash_that_only_a_late_iteration_has(self):
        net = Network()
        x = net.input(9, 1, 4)
        result = net.recur(x)
        program = net.program(result)
        arena = moved(moved(planned(program), x, 1000), result, 1000)
        check_plan(program, needs_of(program), arena)
        (loop,) = [step for step in program.steps if isinstance(step, Loop)]
        with pytest.raises(OverlapError, match="overwritten"):
            check_plan(program, needs_of(program), moved(moved(arena, result, 2000), loop.body[0].output, 1032))

    def test_a_value_that_is_lost_only_if_a_body_is_skipped(self):
        net = Network()
        x = net.input(4, 4, 4)
        result = net.sometimes(x)
        other = net.table(x)
        net.steps.insert(2, net.steps.pop())
        program = net.program(result)
        arena = moved(planned(program), result, 1000)
        check_plan(program, needs_of(program), arena)
        with pytest.raises(OverlapError, match="overwritten"):
            check_plan(program, needs_of(program), moved(arena, other, 1000))

    @pytest.mark.parametrize("offset", [-4, 2050, 6000])
    def test_a_buffer_outside_the_arena_or_off_a_word(self, offset):
        program = chain(1)
        with pytest.raises(OverlapError, match="outside the arena, or off a word"):
            check_plan(program, needs_of(program), moved(planned(program), program.outputs[0].tensor, offset))
