"""What a build takes, in all and layer by layer."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from qonnx_tools.codegen import Build
from qonnx_tools.codegen.build import state_bytes
from qonnx_tools.codegen.code_size import CodeSize
from qonnx_tools.codegen.emit.setters import float_setter_work, integer_setters
from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.selection.footprint import flash_of
from qonnx_tools.program import MemorySpace, Op, Tensor, all_ops
from qonnx_tools.program.ops import Conv, ConvLookup, FloatConv
from qonnx_tools.report.noise import describe_encoding


@dataclass(frozen=True)
class LayerCost:
    """Of all the ops that came from one ONNX node."""

    name: str
    method: str
    encoding: str
    weight_bits: int | None
    macs: int
    cycles: int
    stalls: int
    flash: int
    ram: int
    """Its operands in the arena and its scratch, of which some may overlap."""


@dataclass(frozen=True)
class Resources:
    """Sizes are in bytes. Cycles are the kernels' own estimates."""

    macs: int
    cycles: int
    stalls: int
    """The part of `cycles` that is spent waiting for flash: from empty caches or, with state, in steady state."""
    worst_cycles: int
    """For the slowest input. It is more than `cycles` only where kernels skip zeros."""
    flash: int
    ram: int
    """The arena, the state and the stack."""
    arena: int
    """Without the inputs, if those stay the caller's."""
    state: int
    stack: int
    basis: Literal["estimate", "bound", "linked"] = "estimate"
    """Of flash and stack. Only a build under a limit is linked, or bounded if there is no compiler for that."""
    kept_inputs: int = 0
    """The inputs that stay the caller's, which no other figure counts."""
    cycles_from_floats: int = 0
    """What setting all the inputs from floats adds to `cycles`."""
    cycles_from_integers: int | None = None
    """The same, with the functions for integers wherever an input has one."""
    steps: int | None = None
    """With `step_cycles`: the most calls of `net_step` that an inference takes."""
    step_cycles: int | None = None
    """Of the longest of those, for the slowest input and from empty caches."""

    @classmethod
    def of(cls, build: Build) -> "Resources":
        from_floats, from_integers = _setter_cycles(build)
        return cls(
            macs=build.program.macs,
            cycles=build.cycles,
            stalls=build.stalls,
            worst_cycles=build.worst_cycles,
            flash=CodeSize.of(build).estimate,
            ram=build.ram,
            arena=build.arena.working_size,
            state=state_bytes(build.program),
            stack=build.stack,
            kept_inputs=build.program.kept_input_bytes,
            cycles_from_floats=from_floats,
            cycles_from_integers=from_integers,
            steps=build.slices.count if build.slices else None,
            step_cycles=build.slices.longest if build.slices else None,
        )


@dataclass(frozen=True)
class FloatUse:
    """The part of a build that computes in float32."""

    steps: dict[str, int]
    """The modelled cycles of each, with its conversions, by the name of its first node."""
    share: float
    """Of all the cycles."""
    is_whole: bool
    """Whether nothing is quantized."""
    has_fpu: bool
    core: str

    @classmethod
    def of(cls, build: Build, is_whole: bool) -> "FloatUse | None":
        steps = Counter[str]()
        for op, time in build.times.items():
            if op.has_floats if is_whole else op.computes_in_float:
                steps[op.name] += time.cycles
        if not steps:
            return None
        share = steps.total() / max(build.cycles, 1)
        return cls(dict(steps), share, is_whole, build.core.timing.has_fpu, build.core.name)


def _setter_cycles(build: Build) -> tuple[int, int | None]:
    cycles = build.core.timing.cycles
    floats = {port: cycles(float_setter_work(port)) for port in build.program.inputs}
    integers = {port: cycles(setters[0].work) for port in floats if (setters := integer_setters(port))}
    return round(sum(floats.values())), round(sum((floats | integers).values())) if integers else None


def layer_costs(build: Build) -> list[LayerCost]:
    runs_by_name: defaultdict[str, Counter[Op]] = defaultdict(Counter)
    for op, runs in all_ops(build.program.steps):
        runs_by_name[op.name][op] += runs
    return [_layer_cost(name, runs, build) for name, runs in runs_by_name.items()]


def _layer_cost(name: str, runs: Mapping[Op, int], build: Build) -> LayerCost:
    """`runs` says how often each of the layer's ops runs."""
    ops = list(runs)
    kernels = [build.kernels[op] for op in ops]
    distinct_methods = dict.fromkeys(str(kernel.method) for kernel in kernels)
    return LayerCost(
        name=name,
        method=", ".join(distinct_methods),
        encoding=_describe_type(ops[-1].output),
        weight_bits=max((op.weight_bits for op in ops if isinstance(op, Conv | ConvLookup | FloatConv)), default=None),
        macs=sum(op.macs * runs[op] for op in ops),
        cycles=sum(build.times[op].cycles for op in ops),
        stalls=sum(build.times[op].stalls for op in ops),
        flash=flash_of(kernels),
        ram=max(_working_bytes(kernel) for kernel in kernels),
    )


def _describe_type(tensor: Tensor) -> str:
    if tensor.is_float:
        return tensor.dtype.name
    return describe_encoding(tensor.dtype, tensor.encoding.scale, tensor.encoding.zero_point)


def _working_bytes(kernel: Kernel[Any]) -> int:
    operands = {*kernel.op.inputs, kernel.op.output}
    in_arena = [tensor for tensor in operands if tensor.buffer.space is MemorySpace.ARENA]
    return kernel.cost.scratch + sum(int(tensor.nbytes) for tensor in in_arena)
