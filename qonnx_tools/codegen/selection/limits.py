"""Saying by how much, and where, a model misses its limits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from qonnx_tools.codegen.build import Build
from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.selection.footprint import flash_of
from qonnx_tools.codegen.selection.options import Excess, Options, Usage
from qonnx_tools.memory.arena import pressure
from qonnx_tools.memory.liveness import program_points
from qonnx_tools.program.ops.selection import ExpressionOp

_LAYERS_LISTED = 3


class Sized(NamedTuple):
    """A build, with the bytes that count against the limits."""

    build: Build
    flash: int
    ram: int

    def excess(self, options: Options) -> Excess:
        return options.excess(Usage(self.build.cycles, self.flash, self.ram))


def refusal(nearest: Build, options: Options, best_for: Callable[[Options], Build]) -> str:
    """By the estimates. What a model needs of one resource is what it takes with no limit on the other."""
    smallest = leanest = nearest
    if options.flash is not None and options.ram is not None:
        smallest = best_for(replace(options, ram=None))
        leanest = best_for(replace(options, flash=None))
    return shortfall(Sized(smallest, smallest.flash, smallest.ram), Sized(leanest, leanest.flash, leanest.ram), options)


def shortfall(smallest: Sized, leanest: Sized, options: Options) -> str:
    """From the builds that take the least flash and the least RAM."""
    misses = []
    if smallest.excess(options).flash:
        misses.append(_flash_miss(smallest, options))
    if leanest.excess(options).ram:
        misses.append(_ram_miss(leanest, options))
    if misses:
        return "the model needs " + " It also needs ".join(misses)
    return (
        f"the model fits `flash: {options.flash}` with about {smallest.ram} bytes of RAM, and `ram: {options.ram}` "
        f"with about {leanest.flash} bytes of flash, but no build was found that keeps both limits. Raise one of them."
    )


def step_refusal(nearest: Build, asked: int | None) -> str:
    """From the build with the shortest steps."""
    assert nearest.bottleneck
    op = nearest.bottleneck.op
    ways_out = "or make that layer smaller"
    if isinstance(op, ExpressionOp):
        ways_out = "lower `max_detections`, or end the model before its post-processing with `outputs`"
    return (
        f'node "{op.name}" ({nearest.bottleneck.method.algorithm}) cannot be cut into steps of {asked} cycles on '
        f"{nearest.core.name}. Set `step_cycles: {nearest.step_cycles}` or more, {ways_out}."
    )


def _flash_miss(smallest: Sized, options: Options) -> str:
    layers: dict[str, list[Kernel[Any]]] = {}
    for op, kernel in smallest.build.kernels.items():
        layers.setdefault(op.name, []).append(kernel)
    sizes = Counter({name: flash_of(kernels) for name, kernels in layers.items()})
    listed = ", ".join(f'"{name}" ({size} bytes)' for name, size in sizes.most_common(_LAYERS_LISTED))
    excess = smallest.excess(options)
    sentences = [f"about {smallest.flash} bytes of flash, {excess.flash} more than `flash: {options.flash}`."]
    if excess.ram:
        sentences.append(f"That is with `ram: {smallest.ram}`.")
    sentences.append(f"The largest layers are {listed}.")
    if (uncut := smallest.build.uncut) and (added := smallest.build.flash - uncut.flash) > 0:
        sentences.append(f"Cutting layers for steps adds about {added} bytes, which a higher `step_cycles` would save.")
    sentences.append(
        "Raise the limit, make those layers smaller, or let `passes: auto` narrow the float model's weights."
    )
    return " ".join(sentences)


def _ram_miss(leanest: Sized, options: Options) -> str:
    build = leanest.build
    excess = leanest.excess(options)
    sentences = [f"about {leanest.ram} bytes of RAM, {excess.ram} more than `ram: {options.ram}`."]
    if excess.flash:
        sentences.append(f"That is with `flash: {leanest.flash}`.")
    if points := program_points(build.program):
        size, name = max((pressure(point, build.kernels[point.op].needs), point.op.name) for point in points)
        sentences.append(f'The peak is at "{name}", where {size} bytes are in use.')
    sentences.append("Raise the limit, or make the tensors there smaller.")
    input_bytes = sum(port.tensor.nbytes for port in build.program.inputs)
    if not options.keep_inputs and input_bytes > leanest.ram / 2:
        sentences.append(f"The inputs take {input_bytes} bytes, which `keep_inputs: true` leaves in your own buffers.")
    return " ".join(sentences)
