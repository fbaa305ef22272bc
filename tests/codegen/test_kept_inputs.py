"""Inputs that stay the caller's: `keep_inputs` and `net_run_from`."""

import re
from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen import Options, build, generate
from qonnx_tools.errors import QonnxError
from qonnx_tools.memory import OverlapError, check_plan
from qonnx_tools.program import Loop, MemorySpace, Port
from qonnx_tools.program.optimize.ports import with_inputs_kept
from qonnx_tools.targets import CORES, PORTABLE
from qonnx_tools.verify import compare
from tests.fenced import compare_fenced, run_fenced
from tests.networks import Network, assert_same_outputs, hard_inputs, needs_of, planned, random_program
from tests.programs import machine_for, random_tensor

KEPT = Options(keep_inputs=True)
CROSS = [pytest.param(core, marks=pytest.mark.cross) for core in ("cortex-m0plus", "cortex-m4", "cortex-m55", "rv32")]


def every_use():
    """Without the key, each of these layers would overwrite an input, or have it lie in a tensor of its own."""
    net = Network()
    image = net.input(9, 7, 3)  # It ends off a word boundary.
    frame = net.input(4, 2, 8)
    floats = net.to_float(net.input(1, 1, 5))
    late = net.add(net.conv(net.conv(image, 8, size=3), 3), image)
    stacked = net.stack(frame, net.like(net.conv(frame, size=3), frame))
    padded = net.move(frame, lambda a: np.pad(a, ((1, 1), (1, 0), (0, 0)), constant_values=-1))
    results = net.table(stacked), padded, net.remember(frame), net.recur(frame), net.pool(image, 2)
    return net.program(late, *results, net.dense(image, 4), floats, frame, image.part(21, (42,)))


@pytest.mark.parametrize("target", ["portable", *CROSS])
def test_the_c_runs_from_memory_that_it_cannot_write_or_read_beyond(target):
    program = every_use()
    generated = generate("net", build(program, CORES[target], KEPT))
    compare_fenced(program, generated, machine_for(target), hard_inputs(program))


@pytest.mark.parametrize("target", CROSS[1:])
@pytest.mark.parametrize("trespass", ["*input = *input;", "(void)input[8];"])
def test_the_fence_of_these_tests_stops_a_write_and_a_read_beyond(target, trespass):
    net = Network()
    program = net.program(net.input(1, 1, 8))
    generated = generate("net", build(program, CORES[target], KEPT))
    statement = f"volatile int8_t *input = input_0; {trespass}"
    with pytest.raises(QonnxError, match="crashed"):
        run_fenced(generated, machine_for(target), hard_inputs(program), statement)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_run_from_protected_pages(seed):
    program = random_program(seed, layers=4, floats=seed == 0)
    built = build(program, PORTABLE, replace(KEPT, optimize=("speed", "ram")[seed % 2]))
    compare_fenced(program, generate("net", built), machine_for("portable", "-O0"), hard_inputs(program))


@pytest.mark.parametrize("seed", range(3, 15))
def test_random_programs_keep_their_outputs(seed):
    program = random_program(seed, layers=4)
    built = build(program, PORTABLE, replace(KEPT, optimize=("speed", "ram")[seed % 2]))
    assert_same_outputs(program, built.program)


def camera_model():
    net = Network()
    return net.program(net.conv(net.conv(net.conv(net.input(64, 16, 4), 16, size=3, stride=2), size=3, stride=2), 2))


def test_a_limit_on_ram_leaves_out_the_input_which_row_tiles_read_in_place():
    program = camera_model()
    input_bytes = program.inputs[0].tensor.nbytes
    built = build(program, PORTABLE, replace(KEPT, ram=input_bytes // 2))
    assert built.arena.size == built.arena.working_size + input_bytes
    loop = next(step for step in built.program.steps if isinstance(step, Loop))
    assert any(x.step and x.buffer.space is MemorySpace.INPUT for op in loop.body for x in op.inputs)
    generated = generate("net", built)
    compare_fenced(program, generated, machine_for("portable", "-O0"), hard_inputs(program))


def test_a_missed_limit_names_the_key_if_the_input_takes_most_of_the_ram():
    net = Network()
    program = net.program(net.pool(net.input(64, 16, 4), 4, stride=4))
    with pytest.raises(QonnxError, match="The inputs take 4096 bytes, which `keep_inputs: true`"):
        build(program, PORTABLE, Options(ram=1000))
    assert build(program, PORTABLE, replace(KEPT, ram=1000)).ram <= 1000


def test_hooks_see_each_layer():
    net = Network()
    x = net.input(1, 1, 8)
    program = net.program(net.add(x, net.table(x)))
    generated = generate("net", build(program, PORTABLE, KEPT))
    hooks = """
        void net_before_layer(int32_t layer) { (void)layer; }
        void net_after_layer(int32_t layer, const void *output, int32_t bytes) {
            void send(const void *data, uint32_t size);
            if (layer == 1) send(output, (uint32_t)bytes);
        }
    """
    hooked = replace(generated, source=generated.source + hooks)
    sent = run_fenced(hooked, machine_for("portable", "-O0", "-DNET_HOOKS"), hard_inputs(program))
    from_hook, from_arena = np.hsplit(sent, 2)
    np.testing.assert_array_equal(from_hook, from_arena)


def test_net_run_takes_the_inputs_from_the_end_of_the_arena():
    net = Network()
    program = net.program(net.remember(net.add(net.input(1, 1, 5), net.input(1, 1, 5))))
    generated = generate("net", build(program, PORTABLE, KEPT))
    compare(program, generated, machine_for("portable", "-O0"), hard_inputs(program))


def test_an_input_that_nothing_reads_draws_no_warning():
    net = Network()
    net.input(1, 1, 4)
    program = net.program(net.table(net.input(1, 1, 4)))
    generated = generate("net", build(program, PORTABLE, KEPT))
    compare_fenced(program, generated, machine_for("portable", "-O0"), hard_inputs(program))


@pytest.mark.cross
def test_steps_run_from_the_callers_memory():
    program = camera_model()
    built = build(program, CORES["cortex-m0plus"], replace(KEPT, step_cycles=60_000))
    assert built.slices.count > 4
    stepping = "net_cursor cursor; net_start(&cursor); while (!net_step_from(ARGUMENTS, &cursor)) {}"
    machine = machine_for("cortex-m0plus")
    compare_fenced(program, generate("net", built), machine, hard_inputs(program), statement=stepping)


def test_each_input_needs_no_more_alignment_than_its_kernels_use():
    net = Network()
    looked_up = net.table(net.input(1, 1, 3))
    net.inputs.append(random_tensor(net.random, (1, 1, 3), np.int16))
    pooled = net.pool(net.inputs[-1])
    copied_by_words = net.input(1, 1, 64)
    program = net.program(looked_up, pooled, copied_by_words)
    header = generate("net", build(program, CORES["cortex-m0plus"], KEPT)).header
    assert re.findall(r"#define NET_INPUT_\d_ALIGNMENT (\d)", header) == ["1", "2", "4"]


def test_a_large_input_that_leaves_the_arena_does_not_slow_the_other_layers():
    net = Network()
    program = net.program(
        net.conv(net.conv(net.pool(net.input(120, 160, 3), 8, stride=8), 16, size=3), 32, 3, stride=2)
    )
    plain, kept = (build(program, CORES["cortex-m4"], options) for options in (Options(), KEPT))
    assert kept.cycles < 1.01 * plain.cycles
    assert kept.ram < plain.ram / 2


class TestTheCheckOfThePlan:
    @pytest.fixture
    def program(self):
        net = Network()
        return with_inputs_kept(net.program(net.add(net.input(1, 1, 16), net.input(1, 1, 16))))

    def test_refuses_an_op_that_writes_an_input(self, program):
        (add,) = program.steps
        faulty = replace(program, steps=(add, replace(add, output=add.inputs[0])))
        with pytest.raises(OverlapError, match="which is the caller's"):
            check_plan(faulty, needs_of(faulty, overlap_offset=0), planned(program))

    def test_refuses_an_output_that_lies_in_an_input(self, program):
        faulty = replace(program, outputs=(Port("y", program.inputs[0].tensor),))
        with pytest.raises(OverlapError, match="lies in an input"):
            check_plan(faulty, needs_of(faulty), planned(program))

    def test_refuses_scratch_in_the_place_of_an_input(self, program):
        arena = planned(program, scratch=8)
        faulty = replace(arena, scratch=dict.fromkeys(arena.scratch, arena.working_size))
        with pytest.raises(OverlapError, match="outside the arena"):
            check_plan(program, needs_of(program, scratch=8), faulty)

    @pytest.mark.parametrize("offset", [0, 16, 48])
    def test_refuses_an_input_on_the_output_or_the_other_input_or_beyond_the_end(self, program, offset):
        arena = planned(program)
        faulty = replace(arena, offsets={**arena.offsets, program.inputs[1].tensor.buffer: offset})
        with pytest.raises(OverlapError, match="no place of its own"):
            check_plan(program, needs_of(program), faulty)
