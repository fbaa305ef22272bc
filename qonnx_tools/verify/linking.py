"""What generated C takes once a cross compiler has linked it."""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from qonnx_tools.codegen import Generated
from qonnx_tools.targets import Toolchain
from qonnx_tools.verify.machines import SUPPORT, build_folder, call
from qonnx_tools.verify.stack import deepest_stack

_COMPILER_FLAGS = ("-O2", "-ffunction-sections", "-fdata-sections", "-fstack-usage")
_LINKER_FLAGS = ("-nostartfiles", "-Wl,--gc-sections")
_LINKS_REMEMBERED = 8


class Linked(NamedTuple):
    """In bytes, with the routines of libgcc and libc that the code calls."""

    flash: int
    stack: int


def link(generated: Generated, toolchain: Toolchain) -> Linked:
    """Of `net_run`, `net_step`, `net_reset` and all that they reach. Raises MissingToolError without the compiler."""
    return _link(generated.name, generated.header, generated.source, toolchain)


@lru_cache(_LINKS_REMEMBERED)
def _link(name: str, header: str, source: str, toolchain: Toolchain) -> Linked:
    run = f"{name}_run"
    others = [f"{name}_{function}" for function in ("reset", "start", "step", "step_from")]
    with build_folder() as folder:

        def tool(program: str, *arguments: str | Path) -> str:
            return call([f"{toolchain.triple}-{program}", *arguments], folder)

        (folder / f"{name}.h").write_text(header, "utf-8")
        (folder / "model.c").write_text(source, "utf-8")
        processor = (*toolchain.flags, *toolchain.libc_flags)
        tool("gcc", *processor, *_COMPILER_FLAGS, "-c", "model.c")
        roots = ",".join([f"-Wl,--entry={run}", *(f"--undefined={function}" for function in others)])
        tool("gcc", *processor, *_LINKER_FLAGS, roots, "-T", SUPPORT / "alone.ld", "model.o", "-o", "model.elf")
        flash = _flash(tool("objdump", "-hw", "model.elf"))
        disassembly = tool("objdump", "-dt", "--no-show-raw-insn", *toolchain.objdump_flags, "model.elf")
        stack_usage = (folder / "model.su").read_text("utf-8")
    return Linked(flash, deepest_stack(disassembly, stack_usage, (run, *others)))


def _flash(section_headers: str) -> int:
    """Each section may need padding before it, by where the firmware's linker script puts it."""
    loaded = re.findall(r"^ *\d+ \S+ +(\w+) .* 2\*\*(\d+) .*\bLOAD\b", section_headers, re.MULTILINE)
    return sum(int(size, 16) + 2 ** int(alignment) for size, alignment in loaded)
