"""Counting how often each basic block of a program runs, with the QEMU plugin in `board/block_counts.c`."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from qonnx_tools.errors import QonnxError
from qonnx_tools.verify.machines import SUPPORT, Emulator, MissingToolError, call, host_compiler


class BlockCount(NamedTuple):
    """A line of the plugin's output. Layers share kernels, so a block has a count for each call site."""

    call_site: int
    """The address of the last instruction that ran in the model's run function."""
    first: int
    last: int
    """The addresses of the block's first and last instruction."""
    runs: int
    taken: int
    """How many of the runs ended in a taken branch."""


def count_blocks(emulator: Emulator, folder: Path, *, run: range, harness: range) -> list[BlockCount]:
    """Runs the folder's `program.elf`. Counting starts at an address in `run`, and stops at one in `harness`."""
    macros = {
        "API_VERSION": _plugin_api_version(emulator, folder),
        "RUN_START": run.start,
        "RUN_END": run.stop,
        "HARNESS_START": harness.start,
        "HARNESS_END": harness.stop,
    }
    flags = ["-O2", "-shared", "-fPIC"]
    if sys.platform == "darwin":  # QEMU provides the plugin's imports only when it loads it.
        flags += ["-undefined", "dynamic_lookup"]
    flags += [f"-D{name}={value}" for name, value in macros.items()]
    call([*host_compiler(), *flags, SUPPORT / "block_counts.c", "-o", "block_counts.so"], folder)
    try:
        call([*emulator.launcher, "program.elf", "-plugin", "./block_counts.so"], folder)
    except QonnxError as error:
        if "plugin" in str(error):
            raise MissingToolError(f"counting needs a QEMU that was built with --enable-plugins: {error}") from error
        raise
    lines = (folder / "block_counts.txt").read_text("ascii").splitlines()
    return [BlockCount(*map(int, line.split())) for line in lines]


def _plugin_api_version(emulator: Emulator, folder: Path) -> int:
    """QEMU 9 dropped the first version of its plugin interface, though not the functions that we use."""
    banner = call([emulator.board.emulator[0], "--version"], folder)
    major = int(re.findall(r"\d+", banner)[0])
    return 2 if major >= 9 else 1
