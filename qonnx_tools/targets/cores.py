"""The cores that we know, which `chips` puts in chips. A plugin adds its own with `register_core`."""

from dataclasses import replace

import numpy as np

from qonnx_tools.targets import guards
from qonnx_tools.targets.core import Board, Core, Toolchain
from qonnx_tools.targets.memory import MemoryModel
from qonnx_tools.targets.timing import CORTEX_M0PLUS, CORTEX_M3, CORTEX_M4, CORTEX_M55, RV32

CORES: dict[str, Core] = {}
_MPS2_CODE_BYTES = (4 << 20) - 0x100
_MPS2_DATA_BYTES = 16 << 20


def register_core(core: Core) -> Core:
    """Makes its name a value of `target`."""
    CORES[core.name] = core
    return core


def _register_bare(core: Core) -> None:
    register_core(replace(core, cpu=core.name))


def _arm_gcc(cpu: str, *flags: str) -> Toolchain:
    return Toolchain(
        triple="arm-none-eabi",
        flags=("-mthumb", f"-mcpu={cpu}", *flags),
        packages="gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm",
        read_stack_pointer="mov %0, sp",
    )


def _arm_board(machine: str, entry: int, code: int, data: int, code_bytes: int = _MPS2_CODE_BYTES) -> Board:
    emulator = ("qemu-system-arm", "-M", machine)
    board = Board(emulator=emulator, entry_address=entry, code_address=code, data_address=data, code_bytes=code_bytes)
    return replace(board, data_bytes=_MPS2_DATA_BYTES) if machine.startswith("mps2") else board


_AN385 = _arm_board("mps2-an385", entry=0, code=0x100, data=0x21000000)
_AN386 = _arm_board("mps2-an386", entry=0, code=0x100, data=0x21000000)
_AN500 = _arm_board("mps2-an500", entry=0, code=0x100, data=0x60000000)
_AN505 = _arm_board("mps2-an505", entry=0x10000000, code=0x10000100, data=0x80000000)
_AN547 = _arm_board("mps3-an547", entry=0, code=0x60000000, data=0x64000000, code_bytes=64 << 20)

_FPV5 = ("-mfloat-abi=hard", "-mfpu=fpv5-sp-d16")

ORDINARY_FLASH = MemoryModel(wait_states=5, read_width=8, code_cache=1024, data_cache=256)
"""That of an STM32L4+ at 120 MHz. Most parts with a Cortex-M4 or M33 have something like it."""
CACHED_FLASH = MemoryModel(wait_states=14, read_width=32, code_cache=16 * 1024, data_cache=16 * 1024, cache_ways=4)
"""That of an STM32H7 at 480 MHz. Parts with a Cortex-M7 are far faster than their flash, and rely on its caches."""

_M0PLUS = Core(
    name="cortex-m0plus",
    isas=("armv6m", "scalar"),
    guard=guards.THUMB,
    activation_dtype=np.uint8,
    timing=CORTEX_M0PLUS,
    toolchain=_arm_gcc("cortex-m0plus"),
    board=_AN385,
)
_M4 = Core(
    name="cortex-m4",
    isas=("armv7em",),
    guard=guards.DSP,
    activation_dtype=np.uint8,
    timing=CORTEX_M4,
    memory=ORDINARY_FLASH,
    toolchain=_arm_gcc("cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    board=_AN386,
)
_M55 = Core(
    name="cortex-m55",
    isas=("helium", "armv7em"),
    guard=guards.HELIUM,
    timing=CORTEX_M55,
    # The libraries' attributes hide from objdump that the program has Helium in it.
    toolchain=replace(_arm_gcc("cortex-m55", "-mfloat-abi=hard"), objdump_flags=("-m", "armv8.1-m.main")),
    board=_AN547,
)
_RV32 = Core(
    name="rv32",
    isas=("rv32", "scalar"),
    guard=guards.RV32IM,
    activation_dtype=np.uint8,
    timing=RV32,
    toolchain=Toolchain(
        triple="riscv64-unknown-elf",
        flags=("-march=rv32imac", "-mabi=ilp32"),
        packages="gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf qemu-system-misc",
        read_stack_pointer="mv %0, sp",
        libc_flags=("--specs=picolibc.specs",),
    ),
    board=Board(
        emulator=("qemu-system-riscv32", "-M", "virt", "-bios", "none"),
        entry_address=0x80000000,
        code_address=0x80000100,
        data_address=0x84000000,
    ),
)

PORTABLE = register_core(Core(name="portable", timing=CORTEX_M4, activation_dtype=np.uint8))
"""Any processor. Its estimates are for a Cortex-M4."""

# A core without a timing table of its own has that of its nearest relative.
_register_bare(replace(_M0PLUS, name="cortex-m0", toolchain=_arm_gcc("cortex-m0")))
_register_bare(_M0PLUS)
_register_bare(replace(_M0PLUS, name="cortex-m3", timing=CORTEX_M3, toolchain=_arm_gcc("cortex-m3")))
_register_bare(replace(_M0PLUS, name="cortex-m23", toolchain=_arm_gcc("cortex-m23"), board=_AN505))
_register_bare(_M4)
_register_bare(
    replace(_M4, name="cortex-m7", memory=CACHED_FLASH, toolchain=_arm_gcc("cortex-m7", *_FPV5), board=_AN500)
)
_register_bare(replace(_M4, name="cortex-m33", toolchain=_arm_gcc("cortex-m33", *_FPV5), board=_AN505))
_register_bare(_M55)
# It is built and emulated as a Cortex-M55: it has the same instructions, and neither QEMU nor gcc 12 has it.
_register_bare(replace(_M55, name="cortex-m85"))
_register_bare(_RV32)
