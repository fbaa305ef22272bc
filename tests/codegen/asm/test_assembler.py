import numpy as np
import pytest

from qonnx_tools.codegen.asm.allocation import allocate_registers, most_live
from qonnx_tools.codegen.asm.thumb import R, added
from qonnx_tools.codegen.drivers.epilogue import HighWord, unsaturated_range
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.fixedpoint import Encoding, Multipliers
from qonnx_tools.targets.instructions import Mem, op
from qonnx_tools.targets.timing import CORTEX_M4


def copies(count):
    return [op("str", word(R[0], 4 * number), Mem(R[1], 4 * number)) for number in range(count)]


def test_loads_come_in_runs_as_long_as_the_free_registers_allow():
    names = [line.name for line in allocate_registers(copies(5), R[3:6])]
    assert names == ["ldr"] * 3 + ["str"] * 3 + ["ldr"] * 2 + ["str"] * 2


def test_code_that_needs_more_registers_than_are_free_is_refused():
    code = copies(3) * 2
    assert most_live(code) == 3
    with pytest.raises(AssertionError, match="no register"):
        allocate_registers(code, R[3:5])


def test_a_reserved_register_is_not_handed_out_again():
    asm = Armv7em()
    asm.reserve(R[0], R[1])
    asm.extend_allocated(copies(2), R[2:4])
    for misuse in (lambda: asm.reserve(R[1]), lambda: asm.allocated(copies(2), R[1:3])):
        with pytest.raises(AssertionError, match="r1 is handed out twice"):
            misuse()


def test_the_estimate_weighs_instructions_by_their_loops():
    asm = Armv7em()
    with asm.count_down(R[2]), asm.repeat(10, R[12]):
        asm.extend(allocate_registers(copies(1), R[3:4]))
    routine = asm.finish("copy", ["void *x"])
    load, store, count, taken, not_taken = 2, 1, 1, 3, 1
    inner = 1 + 10 * (load + store + count) + 9 * taken + not_taken
    assert CORTEX_M4.cycles(routine.per_count) == inner + count + taken


@pytest.mark.parametrize("amount", [1, 4095, 4097, -70001, 0x12345678])
def test_any_amount_is_added_in_parts(amount):
    parts = [line.operands[2] * (1 if line.name.startswith("add") else -1) for line in added(R[0], R[0], amount)]
    assert sum(parts) == amount


@pytest.mark.parametrize("shift", [20, 24, 32, 41])
def test_the_upper_word_of_a_product_gives_the_specified_rounding(shift):
    random = np.random.default_rng(shift)
    multipliers, sums = Multipliers(random.integers(1, 1 << 23, 500), shift), random.integers(-(1 << 20), 1 << 20, 500)
    form = HighWord.of(multipliers, 1 << 20, None)
    high = ((sums << form.before) * form.words(multipliers) + (0 if form.after else 1 << 31)) >> 32
    np.testing.assert_array_equal((high + form.addend(0)) >> form.after, multipliers.apply(sums))


def test_the_unsaturated_range_ends_where_results_leave_the_output():
    multipliers, output = Multipliers(np.array([3, 12345, 1 << 22]), 24), Encoding.of(1, -7, np.int8)
    (least, greatest), (low, high) = unsaturated_range(multipliers, output), output.span
    assert (multipliers.apply(least - 1) < low).all() and (multipliers.apply(least) >= low).all()
    assert (multipliers.apply(greatest) <= high).all() and (multipliers.apply(greatest + 1) > high).all()
