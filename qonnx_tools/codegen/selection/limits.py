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


def refusal(nearest: Build, options: Options, best_for: Callable[[Options], Build]) -> str:
    """What a model needs of one resource is what it takes with no limit on the other."""
    has_both = options.flash is not None and options.ram is not None
    smallest = best_for(replace(options, ram=None)) if has_both else nearest
    leanest = best_for(replace(options, flash=None)) if has_both else nearest
    misses = []
    if excess := options.excess(smallest.usage)[0]:
        layers: dict[str, list[Kernel[Any]]] = {}
        for op, kernel in smallest.kernels.items():
            layers.setdefault(op.name, []).append(kernel)
        largest = Counter({name: flash_of(kernels) for name, kernels in layers.items()}).most_common(3)
        listed = ", ".join(f'"{name}" ({size} bytes)' for name, size in largest)
        misses.append(
            f"about {smallest.flash} bytes of flash, {excess} more than `flash: {options.flash}`. The largest layers "
            f"are {listed}. Raise the limit, make those layers smaller, or let `passes: mixed` narrow their weights."
        )
    if excess := options.excess(leanest.usage)[1]:
        peaks = [
            (pressure(each, leanest.kernels[each.op].needs), each.op.name) for each in program_points(leanest.program)
        ]
        peak = "".join(f' The peak is at "{name}", where {size} bytes are in use.' for size, name in sorted(peaks)[-1:])
        misses.append(
            f"about {leanest.ram} bytes of RAM, {excess} more than `ram: {options.ram}`.{peak} "
            "Raise the limit, or make the tensors there smaller."
        )
    if misses:
        return "the model needs " + " It also needs ".join(misses)
    return (
        f"the model fits `flash: {options.flash}` with about {smallest.ram} bytes of RAM, and `ram: {options.ram}` "
        f"with about {leanest.flash} bytes of flash, but no build was found that keeps both limits. Raise one of them."
    )
