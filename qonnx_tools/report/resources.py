"""What a build takes, in all and layer by layer."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from qonnx_tools.codegen import Build
from qonnx_tools.codegen.build import state_bytes
from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.selection.footprint import flash_of
from qonnx_tools.program import MemorySpace, Op, Tensor, all_ops
from qonnx_tools.program.ops import Conv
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
    flash: int
    ram: int
    """Its operands in the arena and its scratch, of which some may overlap."""


@dataclass(frozen=True)
class Resources:
    """Sizes are in bytes. Cycles, flash and stack are the kernels' own estimates."""

    macs: int
    cycles: int
    worst_cycles: int
    """For the slowest input. It is more than `cycles` only where kernels skip zeros."""
    flash: int
    ram: int
    """The arena, the state and the stack."""
    arena: int
    state: int
    stack: int

    @classmethod
    def of(cls, build: Build) -> "Resources":
        return cls(
            macs=build.program.macs,
            cycles=build.cycles,
            worst_cycles=build.worst_cycles,
            flash=build.flash,
            ram=build.ram,
            arena=build.arena.size,
            state=state_bytes(build.program),
            stack=build.stack,
        )


def layer_costs(build: Build) -> list[LayerCost]:
    groups: dict[str, list[tuple[Op, int]]] = defaultdict(list)
    for op, runs in all_ops(build.program.steps):
        groups[op.name].append((op, runs))
    return [_cost(name, ops, build) for name, ops in groups.items()]


def _cost(name: str, ops: list[tuple[Op, int]], build: Build) -> LayerCost:
    kernels = [build.kernels[op] for op, _ in ops]
    last, _ = ops[-1]
    return LayerCost(
        name=name,
        method=", ".join(dict.fromkeys(str(kernel.method) for kernel in kernels)),
        encoding=_describe_type(last.output),
        weight_bits=max((op.weight_bits for op, _ in ops if isinstance(op, Conv)), default=None),
        macs=sum(op.macs * runs for op, runs in ops),
        cycles=sum(build.kernels[op].cost.cycles * runs for op, runs in ops),
        flash=flash_of(kernels),
        ram=max(_working_bytes(kernel) for kernel in kernels),
    )


def _describe_type(tensor: Tensor) -> str:
    if tensor.is_float:
        return tensor.dtype.name
    return describe_encoding(tensor.dtype, tensor.encoding.scale, tensor.encoding.zero_point)


def _working_bytes(kernel: Kernel[Any]) -> int:
    operands = {*kernel.op.inputs, kernel.op.output}
    return kernel.cost.scratch + sum(int(x.nbytes) for x in operands if x.buffer.space is MemorySpace.ARENA)
