"""The flash and RAM that a build is held to under a limit: as linked, or else a bound from its estimates."""

import math
from dataclasses import dataclass

from qonnx_tools.codegen import Build, generate
from qonnx_tools.config import Settings
from qonnx_tools.errors import QonnxError
from qonnx_tools.verify.linking import link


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
    if built.core.toolchain is None:
        return bound(built)
    try:
        linked = link(generate(settings.prefix, built), built.core.toolchain)
    except QonnxError:  # The compiler is not installed, or lacks its C library.
        return bound(built)
    return Footprint(linked.flash, built.ram - built.stack + linked.stack, is_linked=True)


def bound(built: Build) -> Footprint:
    return Footprint(built.flash + 512 + math.ceil(min(built.flash, 16384) / 4), built.ram + 128, is_linked=False)
