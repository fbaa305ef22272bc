from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen import build, generate
from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.program import Loop, MemorySpace, Port, Program, Simulator, Tensor, verify
from qonnx_tools.program.ops import Add, Rearrange
from qonnx_tools.program.verify import InvalidProgramError
from qonnx_tools.targets import CORES
from qonnx_tools.verify import compare
from tests.programs import machine_for

CODES = Encoding.of(1.0, 0, np.int16)


def running_total():
    """Adds up the rows of its input, and carries the total from call to call."""
    x, y = Tensor.new("x", (3, 2), CODES), Tensor.new("y", (3, 2), CODES)
    total = Tensor.holding("total", np.array([100, 200]), CODES, MemorySpace.STATE)
    row, result = (replace(tensor.part(0, (2,)), step=4) for tensor in (x, y))
    body = Add("add", (row, total), result, Multipliers(np.array([1, 1]), 0)), Rearrange.copy("keep", result, total)
    return Program((Port("x", x),), (Port("y", y),), (Loop("rows", 3, body),))


def test_state_and_loops_carry_values_until_a_reset():
    simulator, rows = Simulator(running_total()), np.arange(12, dtype=np.int16).reshape(2, 3, 2)
    wanted = np.cumsum(rows.reshape(6, 2), axis=0) + np.array([100, 200])
    np.testing.assert_array_equal(simulator.run([rows])[0].reshape(6, 2), wanted)
    simulator.reset()
    np.testing.assert_array_equal(simulator.run([rows[:1]])[0][0], wanted[:3])


def test_the_c_carries_state_as_the_simulator_does():
    program = running_total()
    generated = generate("net", build(program, CORES["portable"]))
    compare(program, generated, machine_for("portable"), [np.arange(24, dtype=np.int16).reshape(4, 3, 2)])


@pytest.mark.parametrize(("count", "cause"), [(2, "before it is written"), (4, "does not fit")])
def test_the_verifier_checks_every_iteration_of_a_loop(count, cause):
    program = running_total()
    verify(program)
    with pytest.raises(InvalidProgramError, match=cause):
        verify(replace(program, steps=(replace(program.steps[0], count=count),)))
