"""The one way that tests build integer ops, and check kernels against their specification."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from qonnx_tools.codegen import Build, generate
from qonnx_tools.codegen.kernel import Kernel, kernels_for
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.memory import Arena
from qonnx_tools.ops.linear import PendingConv
from qonnx_tools.program import MemorySpace, Port, Program, Tensor, Window
from qonnx_tools.targets import CORES
from qonnx_tools.verify import Host, MissingToolError, emulator_for
from qonnx_tools.verify.compare import run_arenas
from qonnx_tools.verify.machines import call

WARNINGS = ("-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror")
SANITIZERS = ("-fsanitize=address,undefined", "-fsanitize-undefined-trap-on-error")
"""Traps compile in half the time. To see where one is hit, put `-fno-sanitize-recover=all` in their place."""


def machine_for(target, *flags, clang=None):
    """Where a target's code runs, with every warning an error. Skips the test if a tool is missing.

    The cores run it optimized. This machine does not, unless the flags say so: it is there for the sanitizers.
    """
    if emulator := emulator_for(CORES[target]):
        machine = replace(emulator, flags=("-O2", *WARNINGS, *flags), clang=clang)
    else:
        machine = Host(flags=("-O0", "-std=c99", "-pedantic", *WARNINGS, *SANITIZERS, *flags))
    try:
        machine.check_tools()
    except MissingToolError as error:
        pytest.skip(str(error))
    return machine


def _tool(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


def cppcheck(folder, source, *macros):
    checks = "--enable=warning,portability,performance", "--error-exitcode=1", "--quiet", "--std=c99"
    call([_tool("cppcheck"), *checks, "-D__GNUC__", *macros, source], folder)


def lint(folder, source, *macros):
    """Fails if clang or cppcheck has anything to say about portable C."""
    call([_tool("clang", "clang-19"), "-fsyntax-only", "-std=c99", "-pedantic", *WARNINGS, *macros, source], folder)
    cppcheck(folder, source, *macros)


def random_encoding(random, dtype=np.int8, scale=None):
    """With a zero point that is often at an end of the range."""
    limits = np.iinfo(dtype)
    zero_point = random.choice([limits.min, limits.min, limits.max, *random.integers(limits.min, limits.max, 3)])
    return Encoding.of(np.float32(scale or random.uniform(2, 8) / 2**limits.bits), zero_point, dtype)


def random_tensor(random, shape, dtype=np.int8):
    return Tensor.new("x", shape, random_encoding(random, dtype))


def random_codes(random, tensor, count=3):
    """Uniform codes, then samples of nothing but the lowest and the highest code."""
    if tensor.is_float:
        return random.normal(0, 3, (count, *tensor.shape)).astype(np.float32)
    low, high = tensor.encoding.low, tensor.encoding.high
    codes = random.integers(low, high, (count, *tensor.shape), endpoint=True)
    codes[1:2] = random.choice([low, high], tensor.shape)
    codes[2:3] = high
    return codes.astype(tensor.encoding.dtype)


def random_conv(
    random, shape, channels, size=(1, 1), stride=(1, 1), dilation=(1, 1), pads=(0, 0, 0, 0), groups=1,
    dtypes=(np.int8, np.int8), weight_bits=8, extreme=False, fill=False, clamp=False, gain=1.0,
):  # fmt: skip
    """A Conv whose outputs mostly do not saturate. `pads` is (top, left, bottom, right); `gain` scales multipliers."""
    x, window = random_tensor(random, shape, dtypes[0]), Window(size, stride, dilation, tuple(pads[:2]))
    result = [(shape[axis] + pads[axis] + pads[2 + axis] - window.span(axis)) // stride[axis] + 1 for axis in (0, 1)]
    top, filters = 2 ** (weight_bits - 1), (channels, *size, shape[2] // groups)
    weights = np.rint(random.normal(size=filters) * top / 3).clip(-top, top - 1).astype(np.int64)
    if extreme:
        weights = random.choice([-top, top - 1], filters)
        weights[0], weights[-1] = -top, top - 1
    low, high = x.encoding.span
    steps = random.uniform(0.5, 1.5, channels) * gain / (top * np.sqrt(weights[0].size))
    encoding = random_encoding(random, dtypes[1])
    middle = (
        sum(encoding.span) / 2 * encoding.scale - weights.sum((1, 2, 3)) * steps * (low + high) / 2 * x.encoding.scale
    )
    units = steps * x.encoding.scale  # A bias between those would have lowering widen the weights.
    bias = np.rint((middle + random.normal(size=channels) * 0.3) / units) * units
    padding = random.integers(low, high + 1, shape[2]) if fill else np.zeros(shape[2], np.int64)
    layer = PendingConv("conv", x, (*result, channels), window, groups, weights, steps, bias, padding)
    if clamp:
        quarter = (encoding.high - encoding.low) // 4
        encoding = replace(encoding, low=encoding.low + quarter, high=encoding.high - quarter)
    return layer.result().build(Tensor.new("y", layer.shape, encoding))


def program_of(*ops):
    """Ops in a row. What none of them writes is an input, and what none of them reads is an output."""
    written, read = {op.output.buffer for op in ops}, {x.buffer for op in ops for x in op.inputs}
    inputs = dict.fromkeys(
        x for op in ops for x in op.inputs if x.buffer not in written and x.buffer.space is MemorySpace.ARENA
    )
    outputs = [op.output for op in ops if op.output.buffer not in read]
    return Program(*(tuple(Port(f"p{n}", x) for n, x in enumerate(side)) for side in (inputs, outputs)), ops)


def own_kernels(op, target, kinds=(Kernel,), offered=kernels_for):
    """Those in the target's first instruction set, or for the portable target, those in C."""
    core = CORES[target]
    isa = core.isas[0] if core.isas else None
    return [kernel for kernel in offered(op, core) if isinstance(kernel, kinds) and kernel.method.isa == isa]


def check_kernels(ops, target, machine=None, seed=0, kinds=(Kernel,), offered=kernels_for):
    """Runs all of the target's own kernels for each op, all in one program, and returns those kernels.

    Each output overlaps its first input as far as the kernel allows. No byte outside output and scratch may change.
    `kinds` are the classes of kernel to take, of those that `offered` gives for an op and a core.
    """
    random = np.random.default_rng(seed)
    kernels = [apart(kernel) for op in ops for kernel in own_kernels(op, target, kinds, offered)]
    offsets, scratch, end = {}, {}, 0
    for kernel in kernels:
        op, overlap = kernel.op, kernel.overlap_offset(0)
        start = end + 16 + _words(max(-(overlap or 0), 0) + op.inputs[0].offset)
        offsets[op.output.buffer], end = start, start + _words(op.output.buffer.size)
        for index, x in enumerate(op.inputs):
            if x.buffer.space is MemorySpace.ARENA and x.buffer not in offsets:
                overlaps = index == 0 and overlap is not None
                offsets[x.buffer] = _words(start + op.output.offset + overlap - x.offset) if overlaps else end + 16
                end = max(end, offsets[x.buffer] + _words(x.buffer.size))
        scratch[op], end = end + 16, end + 16 + _words(kernel.cost.scratch)
    arena = Arena(-(-end // 16) * 16, offsets, scratch)
    program = program_of(*(kernel.op for kernel in kernels))
    program = replace(program, inputs=program.inputs[:1], outputs=program.outputs[:1])
    generated = generate("net", Build(CORES[target], program, {kernel.op: kernel for kernel in kernels}, arena))

    def place(tensor):
        return np.s_[:, offsets[tensor.buffer] + tensor.offset : offsets[tensor.buffer] + tensor.offset + tensor.nbytes]

    def codes_in(memory, tensor):
        if tensor.buffer.space is MemorySpace.FLASH:
            codes = tensor.buffer.data.view(np.uint8)[tensor.extent()].view(tensor.dtype)
            return np.broadcast_to(codes.reshape(tensor.shape), (3, *tensor.shape))
        return memory[place(tensor)].view(tensor.dtype).reshape(3, *tensor.shape)

    before = random.integers(0, 256, (3, arena.size), np.uint8)
    for x in (x for kernel in kernels for x in kernel.op.inputs if x.buffer.space is MemorySpace.ARENA):
        before[place(x)] = random_codes(random, x).reshape(3, -1).view(np.uint8)
    after = run_arenas(generated, machine or _quick_to_build_for(target), before)
    changed = before != after
    for kernel in kernels:
        op = kernel.op
        wanted = op.output.as_elements(op.evaluate(*(x.as_operand(codes_in(before, x)) for x in op.inputs)))
        about = f"{kernel.method}: {op.inputs[0]} -> {op.output} {getattr(op, 'window', '')}"
        np.testing.assert_array_equal(codes_in(after, op.output), wanted.reshape(3, *op.output.shape), about)
        changed[place(op.output)] = changed[:, scratch[op] : scratch[op] + kernel.cost.scratch] = False
    for position in np.flatnonzero(changed.any(axis=0))[:1]:
        culprit = next((k for k in kernels if position < scratch[k.op] + k.cost.scratch + 8), kernels[-1])
        raise AssertionError(f"{culprit.method} on {culprit.op.inputs[0].shape} wrote outside its output and scratch")
    return kernels


def _quick_to_build_for(target):
    """On a core the subject is assembly. The C round it still keeps its values in registers, in half the build time."""
    return machine_for(target, "-Og") if CORES[target].isas else machine_for(target)


def _words(size):
    return -(-size // 4) * 4


def apart(kernel):
    """The same kernel on buffers of its own, so that one program can hold all the kernels of an op."""
    return replace(kernel, op=with_own_buffers(kernel.op))


def with_own_buffers(op):
    fresh = {x.buffer: replace(x.buffer) for x in (*op.inputs, op.output)}
    *inputs, output = (replace(x, buffer=fresh[x.buffer]) for x in (*op.inputs, op.output))
    return replace(op, inputs=tuple(inputs), output=output)
