"""Inference in steps: `step_cycles` and `net_step`."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import qonnx_tools
from qonnx_tools.codegen import Options, build, generate
from qonnx_tools.codegen.code_size import CodeSize
from qonnx_tools.codegen.selection.footprint import pieces_of
from qonnx_tools.codegen.selection.search import nearest_build
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.lower import lower
from qonnx_tools.memory.loops import roll_loops
from qonnx_tools.program import If, Loop
from qonnx_tools.program.ops import Lookup
from qonnx_tools.targets import CORES, PORTABLE
from qonnx_tools.verify.compare import write_sources
from qonnx_tools.verify.linking import link
from qonnx_tools.verify.profile import profile
from tests.builder import random_data
from tests.detectors import candidates, plain, selecting, ultralytics
from tests.fenced import compare_fenced
from tests.networks import Network, assert_same_outputs, hard_inputs, random_program
from tests.programs import lint, machine_for
from tests.projects import answer, classifier, command, write_project
from tests.stepping import compare_in_steps, counted_steps

M4 = CORES["cortex-m4"]
BOUNDS = {"cortex-m0plus": 16_000, "cortex-m4": 8000, "cortex-m55": 2000, "rv32": 14_000}
"""Each is less than a row of the first layer takes."""
CROSS = [pytest.param(target, marks=pytest.mark.cross) for target in BOUNDS]


@cache
def every_structure():
    """Large layers, small ones, a loop, a branch and state."""
    net = Network()
    x = net.pool(net.conv(net.input(4, 8, 8), 16, size=3), 2)
    x = net.remember(net.sometimes(net.recur(x)))
    return net.program(net.table(net.dense(x, 48)), x)


@cache
def in_steps(target):
    return generate("net", build(every_structure(), CORES[target], Options(step_cycles=BOUNDS[target])))


@cache
def qdq():
    return qonnx_tools.quantize(classifier(), random_data(classifier()), passes="fast")


def one_layer(*shape, channels, size=3):
    net = Network()
    return net.program(net.conv(net.input(*shape), channels, size=size))


def table_bytes(built):
    pieces = {key: size for kernel in built.kernels.values() for key, size in pieces_of(kernel).items()}
    return sum(size for key, size in pieces.items() if not isinstance(key, str))


@pytest.mark.parametrize("target", CROSS)
def test_steps_keep_nothing_in_registers_or_on_the_stack(target):
    program = every_structure()
    steps = compare_in_steps(program, in_steps(target), machine_for(target), hard_inputs(program))
    assert min(steps) > 8


@pytest.mark.parametrize("target", CROSS)
def test_no_step_executes_more_than_its_bound_and_the_header_is_near_the_longest(target):
    generated = in_steps(target)
    longest = max(counted_steps(generated, machine_for(target), [x[:3] for x in hard_inputs(every_structure())]))
    stated = int(re.search(r"NET_STEP_CYCLES (\d+)", generated.header)[1])
    assert 0.7 * stated < longest < 1.1 * stated
    assert max(longest, stated) <= BOUNDS[target]


@pytest.mark.cross
def test_the_bound_holds_for_an_input_without_zeros():
    net = Network()
    x = net.input(3, 4, 64)
    only_the_highest = np.where(np.arange(256) == 255, 200, 0)
    rectified = net.op(Lookup, (x,), x.shape, only_the_highest, output_type=Encoding.of(0.02, 0, np.uint8))
    program = net.program(net.conv(rectified, 32))
    built = build(program, M4, Options(step_cycles=20_000))
    assert built.worst_cycles > 1.3 * built.cycles
    inputs = [np.full((1, *x.shape), x.encoding.high, x.dtype)]
    assert 10_000 < max(counted_steps(generate("net", built), machine_for("cortex-m4"), inputs)) <= 20_000


@pytest.mark.parametrize(("seed", "goal", "bound"), [(0, "speed", 20_000), (1, "ram", 3000), (10, "size", 1500)])
def test_random_programs_give_the_same_bytes_in_steps(seed, goal, bound):
    program = random_program(seed, layers=5, floats=seed == 0)
    generated = generate("net", build(program, PORTABLE, Options(goal, step_cycles=bound)))
    assert min(compare_in_steps(program, generated, machine_for("portable", "-O0"), hard_inputs(program))) > 1


def test_a_branch_in_a_loop_and_a_loop_in_a_branch_resume():
    net = Network()
    x = net.input(5, 4, 8)
    result = net.table(x)
    outer, net.steps = net.steps, []
    row, result_row = (replace(each.rows(0, 1), step=32) for each in (x, result))
    net.copy(net.like(net.table(net.sometimes(row)), result), result_row)
    loop = Loop("rows", 5, tuple(net.steps))
    net.steps = outer
    flag = net.op(Lookup, (x.part(7, (1,)),), (1,), np.arange(256) % 4, output_type=Encoding.of(1, 0, np.int8))
    net.steps.append(If("mostly", flag, (loop,)))
    program = net.program(result)
    built = nearest_build(program, PORTABLE, Options(step_cycles=1200))
    assert {"mostly", "rows", "sometimes"} <= {part.jump.name for part in built.slices.parts if part.jump}
    inputs = [np.random.default_rng(0).integers(-128, 128, (24, *x.shape), np.int8)]
    steps = compare_in_steps(program, generate("net", built), machine_for("portable", "-O0"), inputs)
    assert len(set(steps)) > 2


def test_small_layers_share_a_step_and_a_small_model_is_one():
    net = Network()
    x = net.input(1, 1, 16)
    for _ in range(24):
        x = net.dense(x, 16)
    program = net.program(x)
    whole = build(program, PORTABLE, Options(step_cycles=10**9))
    assert (whole.slices.count, len(whole.slices.parts)) == (1, 1)
    assert build(program, PORTABLE, Options(step_cycles=whole.cycles // 2)).slices.count == 4


@pytest.mark.parametrize("shape", [(4, 4, 32), (1, 1, 1024)])
def test_pieces_hold_the_weights_once(shape):
    program = one_layer(*shape, channels=32, size=3 if shape[0] > 1 else 1)
    built = build(program, CORES["rv32"], Options(step_cycles=30_000))
    assert built.slices.count > 2
    assert table_bytes(built) < 1.1 * table_bytes(built.uncut)


def test_reversed_row_tiles_keep_their_small_arena():
    program = one_layer(24, 4, 16, channels=16)
    (op,) = program.steps
    tiles = [op.row_tiling().slice_rows(start, start + 4) for start in range(20, -1, -4)]
    program = replace(program, steps=tuple(roll_loops(tiles)))
    whole = build(program, PORTABLE, Options("ram"))
    cut = build(program, PORTABLE, Options("ram", step_cycles=20_000))
    assert_same_outputs(program, cut.program)
    assert cut.slices.count > 24
    assert cut.arena.size < 1.1 * whole.arena.size < 1.7 * op.output.nbytes


def test_a_refusal_names_the_node_and_the_least_bound_that_works():
    def compiled(bound):
        return qonnx_tools.compile(qdq(), step_cycles=bound, self_check=False)

    with pytest.raises(QonnxError, match=r'node "dense" .* steps of 100 cycles on portable') as refusal:
        compiled(100)
    least = int(re.search(r"`step_cycles: (\d+)`", str(refusal.value))[1])
    assert compiled(least).resources.step_cycles <= least
    with pytest.raises(QonnxError, match=f"`step_cycles: {least}`"):
        compiled(least - 1)


@pytest.mark.parametrize(("spelling", "dtype"), [(plain, None), (ultralytics, np.int8)])
def test_selections_resume_even_if_every_box_is_a_candidate(spelling, dtype):
    program = lower(selecting(spelling, dtype, max_detections=10))
    built = nearest_build(program, PORTABLE, Options(step_cycles=3000))
    assert built.step_cycles < build(program, PORTABLE).worst_cycles / 5
    data = candidates(4)
    inputs = [port.encode(data[port.name].reshape(-1, *port.tensor.shape)) for port in program.inputs]
    none, all_, *_ = compare_in_steps(program, generate("net", built), machine_for("portable", "-O0"), inputs)
    assert none < all_


def test_a_refusal_of_post_processing_says_how_to_shorten_it():
    with pytest.raises(QonnxError, match=r"non-maximum suppression.*`max_detections`"):
        qonnx_tools.compile(selecting(plain), step_cycles=2000, self_check=False)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "soon", 2**31])
def test_the_bound_is_a_positive_count(value):
    with pytest.raises(QonnxError, match="step_cycles"):
        qonnx_tools.compile(qdq(), step_cycles=value)


def test_without_the_key_there_is_nothing_of_it():
    generated = generate("net", build(one_layer(2, 2, 4, channels=4), PORTABLE))
    assert not re.search("cursor|net_step|net_start", generated.header + generated.source, re.IGNORECASE)


def test_steps_read_inputs_that_stay_the_callers():
    program = every_structure()
    generated = generate("net", build(program, PORTABLE, Options(keep_inputs=True, step_cycles=10_000)))
    assert "net_step_from(void *arena, const net_input_0_t *input_0, net_state *state, net_cursor" in generated.header
    compare_fenced(program, generated, machine_for("portable", "-O0"), hard_inputs(program))


def test_the_c_is_clean_with_hooks(tmp_path):
    write_sources(tmp_path, generate("net", build(every_structure(), PORTABLE, Options(step_cycles=20_000))), "")
    lint(tmp_path, "model.c", "-DNET_HOOKS")


def test_the_portable_twin_has_longer_steps_where_it_must():
    compiled = qonnx_tools.compile(qdq(), target="cortex-m55", step_cycles=900, self_check=False)
    tuned, twin = compiled.generated.builds
    assert tuned.step_cycles == 900 < twin.step_cycles
    compare_in_steps(compiled.program, compiled.generated, machine_for("portable", "-O0"), compiled.test_inputs(None))


@pytest.mark.cross
def test_limits_count_the_steps():
    (built,) = in_steps("rv32").builds
    linked = link(in_steps("rv32"), built.core.toolchain)
    assert 0.85 * linked.flash < CodeSize.of(built).estimate < 1.15 * linked.flash < 1.15 * CodeSize.of(built).bound
    counted = profile(in_steps("rv32"), machine_for("rv32"), hard_inputs(every_structure()))
    assert counted.stack <= linked.stack <= built.most_stack
    assert all(layer.instructions > layer.macs / 2 for layer in counted.layers[:8])


def test_a_limit_on_ram_is_kept_by_the_pieces():
    program = one_layer(6, 8, 16, channels=16)
    free = build(program, PORTABLE, Options(step_cycles=20_000, ram=100_000))
    limited = build(program, PORTABLE, Options(step_cycles=20_000, ram=free.ram - 100))
    assert limited.ram <= free.ram - 100
    assert limited.slices.longest <= 20_000
    assert limited.cycles < 1.5 * free.cycles


def test_a_limit_on_flash_that_the_pieces_miss_names_the_bound():
    with pytest.raises(QonnxError, match=r"adds about \d+ bytes, which a higher `step_cycles`"):
        build(one_layer(2, 4, 8, channels=8), PORTABLE, Options(step_cycles=3000, flash=100))


def test_the_summary_and_the_report_give_the_steps(tmp_path, capsys):
    config = write_project(tmp_path, step_cycles=3e3)
    used = answer(capsys, "run", config)["resources"]
    header = (tmp_path / "build/net.h").read_text()
    assert f"NET_STEPS {used['steps']}\n#define NET_STEP_CYCLES {used['step_cycles']}\n" in header
    assert f"at most {used['steps']}, the longest of about {used['step_cycles']:,}" in command(capsys, "run", config)[1]
