"""Bit-packed tables are restored exactly, and the kernels that read them give the simulator's bytes."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from qonnx_tools.codegen import Options, build
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.bit_packing import _FORMS, LANES_MARK, Packing, parts_of
from qonnx_tools.codegen.kernel import kernels_for
from qonnx_tools.targets import CORES
from tests.codegen.test_estimates import assert_estimates_hold
from tests.programs import apart, check_kernels, own_kernels, program_of, random_conv, with_own_buffers

TARGETS = ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32", "portable"]


def unpacked(words, calls):
    """The format, read bit by bit as its description has it."""
    words = words.tolist()
    field_words = words.pop(0)
    parts = []
    while words[0]:
        parts.append((words.pop(0), runs := []))
        while head := words.pop(0):
            shift = head >> 6 & 63
            runs.append((head >> 12, shift, head & 63, words.pop(0), words.pop(0) if shift >= LANES_MARK else None))
    stream = iter(words[1:])
    out = []

    def field(bits):
        return sum(fields.pop(0) << place for place in range(bits))

    for _ in range(calls):
        fields = [word >> place & 1 for word in islice(stream, field_words) for place in range(32)]
        for count, shift, bits, base, flip in (run for records, runs in parts for run in runs * records):
            if flip is None:
                out += [(field(bits) << shift) + base for _ in range(count)]
                continue
            lane, width = shift - LANES_MARK, field(bits) + 1
            packed = [next(stream) for _ in range(-(-count * width // lane))]
            for place, offset in (divmod(number * width, lane) for number in range(count)):
                joined = packed[place] >> offset ^ (packed[place + 1] << lane - offset if offset + width > lane else 0)
                weights = {at: (joined >> at) % 2**width - 2 ** (width - 1) for at in range(0, 32, lane)}
                out.append((base + sum(weight << at for at, weight in weights.items())) % 2**32 ^ flip)
    assert list(stream) == [0]
    return np.array(out, np.uint64).astype(np.uint32)


def panels(random, form, widths, words):
    """Each has two biases, weights that reach both ends of its width, and a multiplier."""
    rows = []
    for width in widths:
        weights = random.integers(-(2 ** (width - 1)), 2 ** (width - 1), (words, 32 // form.bits))
        weights[0, :2] = -(2 ** (width - 1)), 2 ** (width - 1) - 1
        lanes = (form.centre + (weights << np.arange(0, 32, form.bits)).sum(1)) % 2**32 ^ form.flip
        rows.append([*random.integers(-9000, 9000, 2), *lanes, random.integers(2**11, 2**12) << 19])
    return np.array(rows).astype(np.uint32)


@pytest.mark.parametrize(
    ("form", "width"), [(form, width) for form in _FORMS for width in range(2, min(form.bits, 8) + 1)], ids=str
)
def test_weights_of_every_width_take_that_width_and_come_back(form, width):
    table = panels(np.random.default_rng(width), form, [width] * 12, words=61)
    packing = Packing(parts_of(table.ravel(), [(4, table.shape[1])], calls=3))
    np.testing.assert_array_equal(unpacked(packing.words, 3), table.ravel())
    weight_bytes = 12 * 61 * (32 // form.bits) * width / 8
    assert packing.words.nbytes == packing.nbytes <= weight_bytes + 12 * 12 + 60


def test_each_panel_has_a_width_of_its_own_and_the_last_may_be_short():
    random = np.random.default_rng(0)
    widths = [3, 8, 2, 5, 7, 4]
    table = np.concatenate([panels(random, _FORMS[0], widths, 40), panels(random, _FORMS[0], [6], 21)], axis=None)
    packing = Packing(parts_of(table, [(6, 43), (1, 24)]))
    assert [run.widths.tolist() for run in packing.lanes] == [widths, [6]]
    np.testing.assert_array_equal(unpacked(packing.words, 1), table)


@pytest.mark.parametrize("seed", range(20))
def test_any_table_comes_back(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 30, 2)
    columns = (
        random.integers(-(2**31), 2**31, shape) >> random.integers(0, 33, shape[1]) << random.integers(0, 9, shape[1])
    )
    table = (columns + random.integers(0, 2, shape[1]) * random.integers(0, 2**32)).astype(np.uint32).ravel()
    packing = Packing(parts_of(table, () if seed % 2 else [tuple(shape)]))
    assert packing.words.nbytes == packing.nbytes
    np.testing.assert_array_equal(unpacked(packing.words, 1), table)


def packed_kernels(op, core):
    """One of each kind of driver, microkernel and unpacker."""
    every = (packed for kernel in kernels_for(op, core) for packed in kernel.packed())
    kinds = {(type(each), replace(each.method, stage=None), each.common_routines[0]): each for each in every}
    return list(kinds.values())


def with_mixed_widths(op):
    """Each eight channels have another width, from 8 bits down to 2."""
    shifts = np.arange(len(op.weights)) // 8 % 7
    return replace(op, weights=op.weights >> shifts[:, None, None, None])


@pytest.mark.cross
@pytest.mark.parametrize("target", TARGETS)
def test_packed_kernels_give_the_bytes_of_the_simulator(target):
    random = np.random.default_rng(0)
    ops = [
        with_mixed_widths(random_conv(random, (1, 1, 75), 59)),
        with_mixed_widths(random_conv(random, (9, 7, 40), 56, dtypes=(np.int16, np.int16))),
        random_conv(random, (6, 7, 9), 38, (3, 3), pads=(1, 1, 1, 1), dtypes=(np.uint8, np.uint8), weight_bits=5),
        random_conv(random, (5, 5, 24), 24, (3, 3), pads=(1, 1, 1, 1), groups=24, weight_bits=3),
        random_conv(random, (4, 4, 32), 32, (2, 2), groups=2, weight_bits=6, extreme=True),
    ]
    kernels = check_kernels(ops, target, offered=packed_kernels)
    assert {type(kernel).__name__ for kernel in kernels} >= {"Unpacked", "StageByStage", "StagedIm2colGemm"}
    assert len({kernel.common_routines[0] for kernel in kernels}) == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("width", range(2, 8))
def test_a_layer_takes_the_bits_of_its_weights_and_little_more(target, width):
    op = random_conv(np.random.default_rng(0), (8, 8, 32), 96, (3, 3), weight_bits=width)
    kernels = own_kernels(op, target, offered=lambda *given: [*packed_kernels(*given), *kernels_for(*given)])
    kernel = min((each for each in kernels if isinstance(each, Tuned)), key=lambda each: each.table_bytes)
    assert (kernel.table_bytes - op.weights.size * width / 8) / len(op.weights) <= 12


@pytest.mark.cross
@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32", "rp2040"])
def test_packed_kernels_take_about_the_cycles_that_they_estimate(target):
    dtypes = (CORES[target].activation_dtype,) * 2
    random = np.random.default_rng(0)
    ops = [random_conv(random, shape, 32, dtypes=dtypes, weight_bits=5) for shape in ((1, 1, 192), (6, 6, 48))]
    kernels = [apart(kernel) for op in ops for kernel in own_kernels(op, target, offered=packed_kernels)]
    assert_estimates_hold(kernels, CORES[target])


def test_like_layers_take_the_fast_kernel_whose_code_they_share():
    """Alone, such a layer is better off with the small portable kernel."""

    def methods(count):
        op = random_conv(np.random.default_rng(0), (1, 1, 16), 16, dtypes=(np.uint8, np.uint8))
        ops = [with_own_buffers(replace(op, weights=np.roll(op.weights, shift, axis=3))) for shift in range(count)]
        heavy = random_conv(np.random.default_rng(1), (16, 16, 8), 8, (3, 3), dtypes=(np.uint8, np.uint8))
        built = build(program_of(heavy, *ops), CORES["cortex-m4"], Options(flash_priority=1.5))
        return {kernel.method.isa for op, kernel in built.kernels.items() if len(op.weights) == 16}

    assert (methods(1), methods(8)) == ({None}, {"armv7em"})
