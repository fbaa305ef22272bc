"""The flash and RAM that a build is held to under a limit: as linked, or else a bound from its estimates."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from qonnx_tools.codegen import Build, generate
from qonnx_tools.codegen.code_size import CodeSize
from qonnx_tools.config import Settings
from qonnx_tools.errors import QonnxError
from qonnx_tools.report.resources import Resources
from qonnx_tools.targets import CORES, PORTABLE, Core, Toolchain
from qonnx_tools.verify.linking import link

_STAND_INS = ("cortex-m0plus", "cortex-m4", "rv32")
"""Portable C takes three forms, by the processor's registers. It is held to the largest."""


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    flash: int
    ram: int
    """The arena, the state and the stack."""
    is_linked: bool
    """If not, both figures are upper bounds."""


def footprint(built: Build, settings: Settings) -> Footprint:
    """Asking again for the same code does not link it again."""
    generated = generate(settings.prefix, built)
    links = []
    for toolchain in _toolchains(built.core):
        with suppress(QonnxError):  # The compiler is not installed, or lacks its C library.
            links.append(link(generated, toolchain))
    if not links:
        return bound(built)
    stack = max(linked.stack for linked in links)
    return Footprint(max(linked.flash for linked in links), built.ram - built.stack + stack, is_linked=True)


def bound(built: Build) -> Footprint:
    return Footprint(CodeSize.of(built).bound, built.ram - built.stack + built.most_stack, is_linked=False)


def _toolchains(core: Core) -> list[Toolchain]:
    cores = [CORES[name] for name in _STAND_INS] if core.name == PORTABLE.name else [core]
    return [each.toolchain for each in cores if each.toolchain]


def resources_of(built: Build, taken: Footprint | None) -> Resources:
    """With the footprint, if there is one, in place of the estimates."""
    estimated = Resources.of(built)
    if taken is None:
        return estimated
    stack = taken.ram - estimated.arena - estimated.state
    basis: Literal["linked", "bound"] = "linked" if taken.is_linked else "bound"
    return replace(estimated, flash=taken.flash, ram=taken.ram, stack=stack, basis=basis)
