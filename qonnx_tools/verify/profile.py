"""Counting what one inference executes under QEMU, layer by layer, in code that has no instrumentation."""

import bisect
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qonnx_tools.codegen import Generated
from qonnx_tools.codegen.build import state_bytes
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import all_ops
from qonnx_tools.targets import Timing
from qonnx_tools.verify.binary import Binary
from qonnx_tools.verify.compare import filled_arenas, write_sources
from qonnx_tools.verify.machines import SUPPORT, Emulator, MissingToolError, build_folder, call, host_compiler

_MAIN = """
    #include "exchange.h"
    #include "{{name}}.h"

    enum { STACK_WORDS = 15 * 1024, UNTOUCHED = 0x3C96A55A };
    static unsigned char arena[{{name|upper}}_ARENA_BYTES] __attribute__((aligned(16)));

    int main(void) {
    % if has_state
        static {{name}}_state state;
        {{name}}_reset(&state);
    % endif
        volatile uint32_t *top;
        int32_t deepest = 0;
        __asm__ volatile("{{core.toolchain.read_stack_pointer}}" : "=r"(top) : : "memory");
        while (receive(arena, sizeof arena)) {
            int32_t words;
            for (words = STACK_WORDS; words; words--) top[-words] = UNTOUCHED;
            {{name}}_run(arena{{", &state" if has_state}});
            for (words = STACK_WORDS; 4 * words > deepest && top[-words] == UNTOUCHED;) words--;
            deepest = 4 * words;
        }
        send(&deepest, sizeof deepest);
        return deepest == 4 * STACK_WORDS;
    }
"""


@dataclass(frozen=True)
class LayerProfile:
    name: str
    method: str
    macs: int
    instructions: int
    cycles: int


@dataclass(frozen=True)
class Profile:
    """Cycles are modelled, and all else is exact. Sizes are in bytes."""

    instructions: int
    cycles: int
    timing: str
    """The core whose cycle model priced the instructions."""
    flash: int
    """The run function, and all the code and tables that it reaches."""
    ram: int
    """The arena and the state."""
    stack: int
    layers: tuple[LayerProfile, ...]


def profile(generated: Generated, emulator: Emulator, inputs: Sequence[Array]) -> Profile:
    """Of the first sample; for a model that streams, the mean of the first period's calls.

    A layer's count includes the instructions that set up its call.
    """
    build = generated.builds[0]
    calls = min(generated.cadence.period if generated.cadence else 1, len(inputs[0]))
    with build_folder() as folder:
        write_sources(folder, generated, _MAIN)
        filled_arenas(build, [codes[:calls] for codes in inputs]).tofile(folder / "in.bin")
        replace(emulator, flags=(*emulator.flags, "-g")).link(folder, "model.c")
        binary = Binary(emulator, folder)
        run = binary.function(f"{generated.name}_run")
        tallies = _emulate(emulator, folder, run, binary.section(".harness"))
        instructions, cycles = _by_layer(tallies, binary, build.core.timing, _layers_of(generated, binary, run))
        flash, stack = len(binary.section(".text")), int.from_bytes((folder / "out.bin").read_bytes(), "little")
    layers = tuple(
        LayerProfile(
            op.name,
            str(build.kernels[op].method),
            op.macs * runs,
            instructions[number] // calls,
            cycles[number] // calls,
        )
        for number, (op, runs) in enumerate(all_ops(build.program.steps))
    )
    ram = build.arena.size + state_bytes(build.program)
    return Profile(
        instructions.total() // calls, cycles.total() // calls, build.core.timing.name, flash, ram, stack, layers
    )


def _emulate(emulator: Emulator, folder: Path, run: range, harness: range) -> list[list[int]]:
    """The rows that `tally.c` describes."""
    version = re.findall(r"\d+", call([emulator.board.emulator[0], "--version"], folder))[0]
    # QEMU 9 dropped the first version of its plugin interface, though not the functions that we use.
    macros = {"API_VERSION": 2 if int(version) >= 9 else 1, "RUN_START": run.start, "RUN_END": run.stop}
    macros |= {"HARNESS_START": harness.start, "HARNESS_END": harness.stop}
    shared = ["-shared", "-fPIC", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    defined = [f"-D{name}={value}" for name, value in macros.items()]
    call([*host_compiler(), "-O2", *shared, *defined, SUPPORT / "tally.c", "-o", "tally.so"], folder)
    try:
        call([*emulator.launcher, "program.elf", "-plugin", "./tally.so"], folder)
    except QonnxError as error:
        if "plugin" in str(error):
            raise MissingToolError(f"counting needs a QEMU that was built with --enable-plugins: {error}") from error
        raise
    return [list(map(int, line.split())) for line in (folder / "tally.txt").read_text("ascii").splitlines()]


def _layers_of(generated: Generated, binary: Binary, run: range) -> dict[int, int]:
    """The layer of each instruction of the run function. Its entry counts to the first, and its exit to the last."""
    hook = f"{generated.name.upper()}_BEGIN("
    lines = enumerate(generated.source.splitlines(), 1)
    starts = [number for number, line in lines if line.lstrip().startswith(hook)]
    starts = starts[: len(list(all_ops(generated.builds[0].program.steps)))]
    addresses = list(binary.instructions(run))
    return {
        address: max(bisect.bisect_right(starts, line) - 1, 0)
        for address, line in zip(addresses, binary.lines(addresses), strict=True)
    }


def _by_layer(
    tallies: list[list[int]], binary: Binary, timing: Timing, layers: dict[int, int]
) -> tuple[Counter[int], Counter[int]]:
    instructions, cycles = Counter[int](), Counter[int]()
    for site, first, last, runs, taken in tallies:
        block = binary.instructions(range(first, last + 1))
        price = timing.block_cycles(list(block.values()))
        for address, each in zip(block, price.instructions, strict=True):
            layer = layers.get(address, layers[site])
            instructions[layer] += runs
            cycles[layer] += runs * each
        cycles[layers[site]] += taken * price.taken
    return instructions, cycles
