"""One record for each processor."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qonnx_tools.targets.memory import MemoryModel
from qonnx_tools.targets.timing import Timing


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    """A gcc cross compiler and its binutils."""

    triple: str
    flags: tuple[str, ...]
    """They choose the processor, for gcc and clang alike."""
    packages: str
    """The Debian packages of the compiler, its C library and the emulator."""
    read_stack_pointer: str
    """An instruction that copies the stack pointer to `%0`."""
    libc_flags: tuple[str, ...] = ()
    objdump_flags: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Board:
    """A machine that QEMU emulates, on which `verify` and `profile` run."""

    emulator: tuple[str, ...]
    entry_address: int
    code_address: int
    data_address: int
    code_bytes: int = 64 << 20
    """Of the memory at `code_address`."""
    data_bytes: int = 64 << 20
    """Of that at `data_address`."""
    startup: Path | None = None
    """The C file with start-up code and semihosting. The one in `verify/board` serves Cortex-M and RISC-V."""


@dataclass(frozen=True, kw_only=True)
class Core:
    name: str
    """The value of `target` that selects it."""
    cpu: str = ""
    """The bare core that a chip has, which is what compilers know it by."""
    timing: Timing
    isas: tuple[str, ...] = ()
    """The instruction sets whose kernels it runs. Portable C competes with them all."""
    guard: str = ""
    """A preprocessor condition that holds when the compiler builds for a core that can run those kernels."""
    activation_dtype: type[np.int8 | np.uint8] = np.int8
    """Of 8-bit tensors inside the model. With uint8 a ReLU's zero point is 0, which some kernels are faster on."""
    memory: MemoryModel = field(default_factory=MemoryModel)
    toolchain: Toolchain | None = None
    board: Board | None = None
