"""Counting the runs and the cache misses of each basic block, with the QEMU plugin in `board/block_counts.c`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qonnx_tools.errors import QonnxError
from qonnx_tools.targets import Core, MemoryModel
from qonnx_tools.verify.machines import SUPPORT, Emulator, MissingToolError, call, complaint, host_compiler

_API_VERSIONS = (1, 2, 7)
"""Of QEMU's plugin interface: the least that QEMU 7 and 8 load, that 9 to 11.0 load, and that 11.1 loads."""


class BlockCount(NamedTuple):
    """A line of the plugin's output. Layers share kernels, so a block has a count for each call site."""

    call: int
    """Of the model, counted from 1."""
    call_site: int
    """The address of the last instruction that ran in the model's run function."""
    first: int
    last: int
    """The addresses of the block's first and last instruction."""
    runs: int
    taken: int
    """How many of the runs ended in a taken branch."""
    code_misses: int
    constant_misses: int
    """The reads of flash that fetching it took, and those that its loads took."""
    unaligned: int
    """The further bus accesses that its unaligned loads and stores made."""


def count_blocks(
    emulator: Emulator, folder: Path, core: Core, *, run: range, harness: range, flash: range, warm_up_calls: int = 0
) -> list[BlockCount]:
    """Runs the folder's `program.elf`. A call starts at an address in `run`, and ends at one in `harness`.

    Caches start empty and are kept between calls. The first `warm_up_calls` only fill them.
    """
    memory = core.memory
    if not memory.wait_states:  # With no address in flash, the compiler drops the caches from the plugin.
        flash = range(0)
    macros = {
        "RUN_START": run.start,
        "RUN_END": run.stop,
        "HARNESS_START": harness.start,
        "HARNESS_END": harness.stop,
        "WARM_UP_CALLS": warm_up_calls,
        "WATCHES_ACCESSES": int(bool(flash) or core.timing.splits_unaligned),
        "FLASH_START": flash.start,
        "FLASH_END": flash.stop,
        "READ_WIDTH": memory.read_width,
        "CODE_CACHE": _geometry(memory.code_cache, memory),
        "DATA_CACHE": _geometry(memory.data_cache, memory),
        "IS_UNIFIED": int(memory.is_unified),
    }
    _run_with_plugin(emulator, folder, macros)
    lines = (folder / "block_counts.txt").read_text("ascii").splitlines()
    return [BlockCount(*map(int, line.split())) for line in lines]


def _geometry(size: int, memory: MemoryModel) -> str:
    """The arguments of `new_cache`: the bytes of a line, the sets and the ways."""
    line = max(memory.cache_line, memory.read_width)
    lines = size // line
    if not lines:  # Flash without a cache still holds its last read.
        return f"{memory.read_width},1,1"
    ways = min(memory.cache_ways or lines, lines)
    return f"{line},{lines // ways},{ways}"


def _run_with_plugin(emulator: Emulator, folder: Path, macros: Mapping[str, object]) -> None:
    """Offers each version in turn. QEMU refuses a wrong one at once, which also holds for forks and later releases."""
    flags = ["-O2", "-shared", "-fPIC", *(f"-D{name}={value}" for name, value in macros.items())]
    if sys.platform == "darwin":  # QEMU provides the plugin's imports only when it loads it.
        flags += ["-undefined", "dynamic_lookup"]
    for version in _API_VERSIONS:
        source = SUPPORT / "block_counts.c"
        call([*host_compiler(), *flags, f"-DAPI_VERSION={version}", source, "-o", "block_counts.so"], folder)
        try:
            emulator.run(folder, "-plugin", "./block_counts.so")
            return
        except QonnxError as error:
            if "plugin" not in str(error):
                raise
            if "API version" not in str(error) or version == _API_VERSIONS[-1]:
                raise MissingToolError(
                    f"counting needs a QEMU from 7 to 11 that was built with --enable-plugins. {complaint(error)} "
                    "`analyze` estimates the cycles without it."
                ) from error
