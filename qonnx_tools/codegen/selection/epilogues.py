"""Moving tables into the epilogues of the layers before them, once the kernels of a build are chosen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from qonnx_tools.codegen.build import Build
from qonnx_tools.codegen.kernel import Kernel, kernels_for
from qonnx_tools.codegen.slices import Charges
from qonnx_tools.memory import plan_arena
from qonnx_tools.program import MemorySpace, Op, Program, Step, Tensor, all_ops, map_ops
from qonnx_tools.program.ops import Conv, ConvLookup, Lookup
from qonnx_tools.program.optimize.uses import Uses

_TABLE_BYTES = 256
"""The scratch that a layer may add, to stage the table."""


def with_tables_in_epilogues(build: Build) -> Build:
    """Wherever that is faster, and asks hardly more of the arena."""
    kernels = dict(build.kernels)
    replacements: dict[Op, list[Step]] = {}
    for conv, lookup in _private_pairs(build.program):
        joint = _faster_together(build.kernels[conv], build.kernels[lookup])
        if joint and Charges(build.core).least_bound(joint) <= (build.step_cycles or math.inf):
            kernels[joint.op] = joint
            replacements |= {conv: [joint.op], lookup: []}
    if not replacements:
        return build
    program = replace(build.program, steps=map_ops(build.program.steps, lambda op: replacements.get(op, [op])))
    kernels = {op: kernels[op] for op, _ in all_ops(program.steps)}
    arena = plan_arena(program, {op: each.needs for op, each in kernels.items()})
    return replace(build, program=program, kernels=kernels, arena=arena)


def _faster_together(conv: Kernel[Conv], lookup: Kernel[Lookup]) -> Kernel[Any] | None:
    def fits(joint: Kernel[Any]) -> bool:
        allowed, needed = conv.overlap_offset(0), joint.overlap_offset(0)
        overlaps_as_far = allowed is None or (needed is not None and needed <= max(allowed, 0))
        return overlaps_as_far and joint.cost.scratch <= conv.cost.scratch + _TABLE_BYTES

    if conv.method.packing:  # The joint kernels are not packed.
        return None
    apart = conv.cost.cycles + lookup.cost.cycles
    candidates = kernels_for(ConvLookup.of(conv.op, lookup.op), conv.core)
    faster = [joint for joint in candidates if joint.cost.cycles < apart and not joint.cost.worst and fits(joint)]
    return min(faster, key=lambda joint: joint.cost.cycles, default=None)


def _private_pairs(program: Program) -> list[tuple[Conv, Lookup]]:
    """Those with a buffer between them that no other kind of step uses. The row tiles of a layer share one."""
    pairs = list(_adjacent_pairs(program.steps))
    writers = {conv for conv, _ in pairs}
    readers = {lookup for _, lookup in pairs}
    uses = Uses(program)

    def is_private(tensor: Tensor) -> bool:
        are_paired = (use.op in (writers if use.writes else readers) for use in uses.of[tensor.buffer])
        return tensor.buffer.space is MemorySpace.ARENA and all(are_paired)

    return [(conv, lookup) for conv, lookup in pairs if is_private(conv.output)]


def _adjacent_pairs(steps: Sequence[Step]) -> Iterator[tuple[Conv, Lookup]]:
    for step in steps:
        if not isinstance(step, Op):
            yield from _adjacent_pairs(step.body)
    for first, second in pairwise(steps):
        if isinstance(first, Conv) and isinstance(second, Lookup):
            (x,), between, y = first.inputs, first.output, second.output
            reads_it_all = y.size == between.size and replace(second.inputs[0], shape=between.shape) == between
            if reads_it_all and x.buffer is not y.buffer:
                yield first, second
