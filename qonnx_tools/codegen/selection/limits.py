"""Saying by how much, and where, a model misses its limits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qonnx_tools.codegen.build import Build
from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.selection.footprint import flash_of
from qonnx_tools.codegen.selection.options import Options
from qonnx_tools.memory.arena import pressure
from qonnx_tools.memory.liveness import program_points

_LAYERS_LISTED = 3


def refusal(nearest: Build, options: Options, best_for: Callable[[Options], Build]) -> str:
    """What a model needs of one resource is what it takes with no limit on the other."""
    smallest = leanest = nearest
    if options.flash is not None and options.ram is not None:
        smallest = best_for(replace(options, ram=None))
        leanest = best_for(replace(options, flash=None))
    misses = []
    if options.excess(smallest.usage).flash:
        misses.append(_flash_miss(smallest, options))
    if options.excess(leanest.usage).ram:
        misses.append(_ram_miss(leanest, options))
    if misses:
        return "the model needs " + " It also needs ".join(misses)
    return (
        f"the model fits `flash: {options.flash}` with about {smallest.ram} bytes of RAM, and `ram: {options.ram}` "
        f"with about {leanest.flash} bytes of flash, but no build was found that keeps both limits. Raise one of them."
    )


def _flash_miss(build: Build, options: Options) -> str:
    layers: dict[str, list[Kernel[Any]]] = {}
    for op, kernel in build.kernels.items():
        layers.setdefault(op.name, []).append(kernel)
    sizes = Counter({name: flash_of(kernels) for name, kernels in layers.items()})
    listed = ", ".join(f'"{name}" ({size} bytes)' for name, size in sizes.most_common(_LAYERS_LISTED))
    excess = options.excess(build.usage).flash
    return (
        f"about {build.flash} bytes of flash, {excess} more than `flash: {options.flash}`. The largest layers "
        f"are {listed}. Raise the limit, make those layers smaller, or let `passes: mixed` narrow their weights."
    )


def _ram_miss(build: Build, options: Options) -> str:
    excess = options.excess(build.usage).ram
    sentences = [f"about {build.ram} bytes of RAM, {excess} more than `ram: {options.ram}`."]
    if points := program_points(build.program):
        size, name = max((pressure(point, build.kernels[point.op].needs), point.op.name) for point in points)
        sentences.append(f'The peak is at "{name}", where {size} bytes are in use.')
    sentences.append("Raise the limit, or make the tensors there smaller.")
    return " ".join(sentences)
