"""The linked figures against a whole program under QEMU, whose stack is measured by painting it."""

import pytest

from qonnx_tools.codegen import Options, build, generate
from qonnx_tools.targets import CORES
from qonnx_tools.verify import random_inputs
from qonnx_tools.verify.linking import link
from qonnx_tools.verify.profile import profile
from qonnx_tools.verify.stack import deepest_stack
from tests.networks import random_program
from tests.programs import machine_for

PADDING = 48
UNTOUCHED_STACK = 32
"""Of a path that one input does not take, or of a frame's end that nothing writes."""


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m3", "cortex-m55", "rv32"])
@pytest.mark.parametrize(("seed", "floats", "goal"), [(2, False, "speed"), (5, True, "size")])
def test_flash_and_stack_are_those_of_a_program_that_runs(target, seed, floats, goal):
    emulator = machine_for(target)
    program = random_program(seed, layers=3, floats=floats)
    generated = generate("model", build(program, CORES[target], Options(goal)))
    measured = profile(generated=generated, emulator=emulator, inputs=random_inputs(program, 1))
    linked = link(generated, emulator.toolchain)
    assert 0 <= linked.flash - measured.flash <= PADDING
    assert 0 <= linked.stack - measured.stack <= UNTOUCHED_STACK


def listing(**functions):
    """As objdump prints it. Functions are 0x100 bytes apart, from 0x100."""
    symbols, code = [], []
    for number, (name, instructions) in enumerate(functions.items(), start=1):
        symbols.append(f"{number << 8:08x} l     F .text\t00000010 {name}\n")
        lines = "".join(f" {number << 8:x}:\t{line}\n" for line in instructions)
        code.append(f"\n{number << 8:08x} <{name}>:\n{lines}")
    return "".join(symbols + code)


def stack_of(disassembly, **frames):
    usage = "".join(f"model.c:1:1:{name}\t{size}\tstatic\n" for name, size in frames.items())
    return deepest_stack(disassembly, usage, ["run", "reset"])


def test_a_routine_in_assembly_takes_what_it_pushes():
    routine = ["stmdb\tsp!, {r4, r5, lr}", "vpush\t{d8-d11}", "sub\tsp, #20\t@ 0x14", "pop\t{r4, r5, pc}"]
    assert stack_of(listing(run=["bl\t200 <routine>"], routine=routine), run=8) == 8 + 12 + 32 + 20


def test_a_tail_call_leaves_its_frame_first():
    assert stack_of(listing(run=["b.w\t200 <last>"], last=["bx\tlr"]), run=24, last=40) == 40


def test_a_library_routine_runs_on_into_the_next():
    code = listing(run=["bl\t200 <sub>"], sub=["eor.w\tr1, r1, #1"], add=["push\t{r4, lr}", "pop\t{r4, pc}"])
    assert stack_of(code, run=8) == 16


def test_a_call_by_pointer_may_reach_any_function_that_has_no_other_caller():
    code = listing(run=["blx\tr3"], small=["bx\tlr"], large=["bx\tlr"])
    assert stack_of(code, run=8, small=16, large=64) == 72


def test_registers_that_a_routine_saves_for_its_caller_stay_on_the_stack():
    routine = ["jal\tt0,300 <__riscv_save_0>", "jal\t400 <leaf>", "ret"]
    lowering = ["add\tsp,sp,-16", "jr\tt0"]
    code = listing(run=["jal\t200 <routine>"], routine=routine, __riscv_save_0=lowering, leaf=["add\tsp,sp,-32", "ret"])
    assert stack_of(code, run=16) == 16 + 16 + 32
