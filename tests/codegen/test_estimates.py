"""The cycles that each kind of kernel expects on each core, stalls included, against those that `profile` counts."""

from dataclasses import replace
from functools import cache
from itertools import accumulate

import numpy as np
import pytest

from benchmarks.layers import WITH_WEIGHTS, WITHOUT_WEIGHTS, Size
from benchmarks.operators import Case, lowered, side_by_side
from qonnx_tools.codegen import Build, generate
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.gemm import GemmKernel, microkernels_of
from qonnx_tools.codegen.drivers.gemm_lookup import GemmWithLookup
from qonnx_tools.codegen.drivers.strips import ColumnStripGemm, RowStripGemm, RowStripMicrokernel, StripMicrokernel
from qonnx_tools.codegen.kernel import kernel_classes, kernels_for
from qonnx_tools.codegen.portable.selection import ExpressionKernel
from qonnx_tools.fixedpoint import Encoding, Multipliers, round_up
from qonnx_tools.memory import Arena, plan_arena
from qonnx_tools.ops.lowering.requantize import affine_op
from qonnx_tools.ops.lowering.tables import table_op
from qonnx_tools.program import Float, MemorySpace, Tensor, Window, all_ops
from qonnx_tools.program.ops import (
    Advance,
    ConvLookup,
    Embed,
    FromFloat,
    MaxPool,
    Rearrange,
    RingRead,
    RingWrite,
    Shift,
    SumPool,
    ToFloat,
)
from qonnx_tools.targets import CORES
from qonnx_tools.verify import random_inputs
from qonnx_tools.verify.profile import profile
from tests.codegen.logarithms import logarithm_ops
from tests.codegen.ops import after_relu, product_by_words
from tests.floats import one_of_each
from tests.integers import integer_ops
from tests.programs import apart, machine_for, program_of, random_conv, with_own_buffers
from tests.spectra import forward_op, framing_of, inverse_op, log_mel
from tests.trees import LEAVES, random_ensemble

pytestmark = pytest.mark.cross

TOLERANCE = 0.15
SLACK = 25
"""Cycles. They matter only to kernels that do next to nothing."""
STALLS_OVERSTATED = {"interpolated table"}
"""It assumes more of its table than it reads. So its stalls are held only as an upper bound."""
SIZE = Size(rows=8, columns=10, channels=16, outputs=16)
WIDE_LAYERS = [
    "pointwise",
    "matrix product",
    "add",
    "maximum",
    "PRelu",
    "multiply",
    "table",
    "softmax",
    "layer normalization",
]
LAYERS_ALONG_ROWS = [
    "matrix product",
    "resize, nearest",
    "resize, linear",
    "concatenate channels",
    "pad",
    "transpose",
    "softmax",
    "log softmax",
    "layer normalization",
    "arg max",
]
WIDE_WEIGHTS = ["pointwise", "3x3", "depthwise 3x3", "dense"]


@cache
def layers():
    graphs = WITH_WEIGHTS | WITHOUT_WEIGHTS
    narrow = [Case(kind, "int8", lowered(layer, SIZE)) for kind, layer in graphs.items()]
    wide = [Case(kind, "int16", lowered(graphs[kind], SIZE, activation_bits=16)) for kind in WIDE_LAYERS]
    wide_weights = [Case(kind, "int16 weights", lowered(graphs[kind], SIZE, weight_bits=16)) for kind in WIDE_WEIGHTS]
    return narrow + wide + wide_weights


@cache
def layers_of_other_sizes():
    sizes = Size(rows=9, columns=7, channels=3, outputs=5), Size(rows=4, columns=6, channels=67, outputs=10)
    return [
        Case(kind, f"int{bits}", lowered(WITHOUT_WEIGHTS[kind], size, activation_bits=bits))
        for kind in LAYERS_ALONG_ROWS
        for size in sizes
        for bits in (8, 16)
    ]


def other_ops(dtype):
    """Those that no layer of the benchmark becomes."""
    random = np.random.default_rng(0)
    codes = Encoding.of(0.1, 0, dtype)

    def tensor(*shape):
        return Tensor.new("x", shape, codes)

    def position():
        return Tensor.new("position", (1,), Encoding(1.0, 0, np.dtype(np.int32), 0, 7))

    wide = Tensor.new("x", (256,), Encoding.of(1, 0, np.uint16))
    conv = random_conv(random, (6, 6, 16), 16, dtypes=(dtype, dtype))
    return [
        ConvLookup.of(conv, table_op("table", conv.output, tensor(6, 6, 16), np.sin(np.arange(256)))),
        after_relu(random_conv(random, (6, 6, 32), 32, dtypes=(dtype, dtype))),
        random_conv(random, (2, 1, 600), 8, dtypes=(np.int16, np.int16), extreme=True),
        random_conv(random, (15, 1, 32), 32, size=(15, 1), groups=32, dtypes=(dtype, dtype)),
        random_conv(random, (2, 24, 16), 16, size=(5, 5), pads=(2, 2, 2, 2), groups=16, dtypes=(dtype, dtype)),
        random_conv(random, (8, 8, 8), 24, dtypes=(dtype, dtype)),
        random_conv(random, (13, 20, 1), 8, size=(10, 8), stride=(2, 2), pads=(4, 3, 5, 3), dtypes=(dtype, dtype)),
        MaxPool("row maxima", (tensor(9, 70, 1),), tensor(9, 1, 1), Window((1, 70))),
        SumPool("row means", (tensor(9, 70, 1),), tensor(9, 1, 1), Window((1, 70)), Multipliers.fitting([[[1 / 70]]])),
        table_op("log", wide, tensor(256), np.log(np.arange(1, 65537))),
        affine_op("anchors", tensor(512), tensor(512), *np.sin(np.arange(1024)).reshape(2, -1)),
        Embed("embed", (position(),), tensor(1, 64), random.integers(0, 100, (8, 64))),
        Rearrange.copy("convert", tensor(256), Tensor.new("y", (256,), codes.with_sign(not codes.signed))),
        Shift("shift", (tensor(8, 64), tensor(64)), tensor(8, 64)),
        RingWrite("write", (tensor(8, 64), position(), tensor(64)), tensor(8, 64)),
        RingRead("read", (tensor(8, 64), position()), tensor(3, 64), np.array([0, 2, 5])),
        ToFloat("dequantize", (tensor(256),), Tensor.new("y", (256,), Float())),
        FromFloat("quantize", (Tensor.holding("x", random.normal(size=256), Float()),), tensor(256)),
        forward_op(log_mel(), output=dtype),
        inverse_op(framing_of(128), output=dtype),
        product_by_words(random, (8, 64), 20, dtype, dtype),
        *logarithm_ops(random, dtype),
        Advance("advance", (position(),), position(), 8),
        *one_of_each(),
        *(random_ensemble(random, leaves, trees=24, depth=5) for leaves in LEAVES),
        *integer_ops(dtype),
    ]


def one_of_each_kind(core):
    """The first kernel of each class, method, width of input and of weights, and form of table."""
    program = side_by_side(layers(), signed=core.activation_dtype is np.int8)
    found = {}
    for op in [*(op for op, _ in all_ops(program.steps)), *other_ops(core.activation_dtype)]:
        for kernel in kernels_for(op, core):
            key = type(kernel), kernel.method, op.inputs[0].dtype.itemsize, getattr(op, "weight_bits", 0) > 8
            key += (getattr(op, "stages", 1),)
            if key not in found:
                found[key] = apart(kernel)
    return list(found.values())


def end_to_end(program, kernels):
    """An arena with the scratch at its start. The planner would search long among so many buffers, to no purpose."""
    buffers = program.buffers(MemorySpace.ARENA)
    sizes = [max(kernel.cost.scratch for kernel in kernels), *(buffer.size for buffer in buffers)]
    *starts, end = accumulate(round_up(size, 4) for size in sizes)
    scratch = {kernel.op: 0 for kernel in kernels}
    return Arena(round_up(end, 16), dict(zip(buffers, starts, strict=True)), scratch)


def counted_from_cold(kernels, core):
    """Kernels share functions and tables, so where those could stay in a cache, a long table is read before each."""
    steps = kernels
    if core.memory.is_unified:
        only_row = Tensor.new("row", (1,), Encoding(1.0, 0, np.dtype(np.int32), 0, 0))
        table = np.arange(core.memory.code_cache)[None] % 100
        evict = Embed("evict", (only_row,), Tensor.new("y", table.shape, Encoding.of(1, 0, np.int8)), table)
        steps = [step for kernel in kernels for step in (kernels_for(replace(evict), core)[-1], kernel)]
    program = program_of(*(step.op for step in steps))
    program = replace(program, outputs=tuple({port.tensor: port for port in program.outputs}.values()))
    if core.memory.is_unified:  # Loading the larger offsets of a careless layout would show among its stalls.
        arena = plan_arena(program, {step.op: step.needs for step in steps})
    else:
        arena = end_to_end(program, steps)
    built = Build(core, program, {step.op: step for step in steps}, arena)
    counted = profile(generate("net", built), machine_for(core.name), random_inputs(program, 1))
    return [layer for layer in counted.layers if layer.name != "evict"]


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32", "rp2040"])
def test_every_kernel_takes_about_the_cycles_that_it_estimates(target):
    core = CORES[target]
    kernels = one_of_each_kind(core)
    ours = {kind for kind in kernel_classes(core) if kind.__module__.startswith("qonnx_tools.")}
    ours -= set(ExpressionKernel.__subclasses__())  # Their time depends on the scene: see portable/test_selection.py.
    for driver, needed in ((ColumnStripGemm, StripMicrokernel), (RowStripGemm, RowStripMicrokernel)):
        if not any(issubclass(kind, needed) for kind in microkernels_of(core)):
            ours.remove(driver)
    if "armv7em" not in core.isas:
        ours.remove(GemmWithLookup)
    assert ours - {type(kernel) for kernel in kernels} == set()
    microkernels = {type(kernel.microkernel) for kernel in kernels if isinstance(kernel, GemmKernel)}
    assert microkernels == set(microkernels_of(core))
    assert_estimates_hold(kernels, core)


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32"])
def test_so_does_the_fastest_kernel_on_odd_short_and_long_rows(target):
    core = CORES[target]
    program = side_by_side(layers_of_other_sizes(), signed=core.activation_dtype is np.int8)
    candidates = (kernels_for(with_own_buffers(op), core) for op, _ in all_ops(program.steps))
    assert_estimates_hold([min(each, key=lambda kernel: kernel.cost.cycles) for each in candidates], core)


def assert_estimates_hold(kernels, core):
    misses = []
    for kernel, layer in zip(kernels, counted_from_cold(kernels, core), strict=True):
        estimate = kernel.cost.worst_cycles  # Random codes are hardly ever zero.
        if kernel.method.algorithm in STALLS_OVERSTATED:
            estimate -= max(kernel.cost.stalls - layer.stalls, 0)
        if isinstance(kernel, Tuned) and not core.timing.splits_unaligned:  # Then `profile` does not count those.
            estimate -= kernel.work.unaligned * core.timing.prices.unaligned
        if abs(estimate - layer.cycles) > TOLERANCE * layer.cycles + SLACK:
            x = kernel.op.inputs[0]
            stalls = f"stalls {kernel.cost.stalls} for {layer.code_stalls} + {layer.constant_stalls}"
            misses.append(f"{kernel.method} on {x.shape} {x.dtype}: {estimate} for {layer.cycles}; {stalls}")
    assert not misses, "\n".join(misses)
