"""Counting what one inference executes under QEMU, layer by layer, in code that has no instrumentation."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from qonnx_tools.codegen import Generated
from qonnx_tools.codegen.build import state_bytes
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import all_ops
from qonnx_tools.targets import Timing
from qonnx_tools.verify.binary import Binary
from qonnx_tools.verify.block_counts import BlockCount, count_blocks
from qonnx_tools.verify.compare import filled_arenas, write_sources
from qonnx_tools.verify.machines import Emulator, build_folder

# It measures the stack by painting it before each run, and then finding the deepest word that has changed.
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
    """Of the instructions alone. The core's memory model plays no part, so there are no wait states in them."""
    timing: str
    """The name of the timing table that priced the instructions."""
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
    period = generated.cadence.period if generated.cadence else 1
    calls = min(period, len(inputs[0]))
    with build_folder() as folder:
        write_sources(folder, generated, _MAIN)
        filled_arenas(build, [codes[:calls] for codes in inputs]).tofile(folder / "in.bin")
        replace(emulator, flags=(*emulator.flags, "-g")).link(folder, "model.c")
        binary = Binary(emulator, folder)
        run = binary.function(f"{generated.name}_run")
        counts = count_blocks(emulator, folder, run=run, harness=binary.section(".harness"))
        layer_at = _layer_of_each_address(generated, binary, run)
        instructions, cycles = _totals_by_layer(counts, binary, build.core.timing, layer_at)
        flash = len(binary.section(".text"))
        stack = int.from_bytes((folder / "out.bin").read_bytes(), "little")
    layers = tuple(
        LayerProfile(
            name=op.name,
            method=str(build.kernels[op].method),
            macs=op.macs * runs,
            instructions=instructions[number] // calls,
            cycles=cycles[number] // calls,
        )
        for number, (op, runs) in enumerate(all_ops(build.program.steps))
    )
    return Profile(
        instructions=instructions.total() // calls,
        cycles=cycles.total() // calls,
        timing=build.core.timing.name,
        flash=flash,
        ram=build.arena.size + state_bytes(build.program),
        stack=stack,
        layers=layers,
    )


def _layer_of_each_address(generated: Generated, binary: Binary, run: range) -> dict[int, int]:
    """For the instructions of the run function. Its entry counts to the first layer, and its exit to the last."""
    hook = f"{generated.name.upper()}_BEGIN("
    source_lines = enumerate(generated.source.splitlines(), 1)
    hook_lines = [number for number, line in source_lines if line.lstrip().startswith(hook)]
    layer_count = len(list(all_ops(generated.builds[0].program.steps)))
    first_lines = hook_lines[:layer_count]  # Any later ones are the portable build's.
    addresses = list(binary.instructions(run))
    return {
        address: max(bisect.bisect_right(first_lines, line) - 1, 0)
        for address, line in zip(addresses, binary.lines(addresses), strict=True)
    }


def _totals_by_layer(
    counts: Sequence[BlockCount], binary: Binary, timing: Timing, layer_at: dict[int, int]
) -> tuple[Counter[int], Counter[int]]:
    """The instructions and the cycles, by the number of the layer."""
    instructions = Counter[int]()
    cycles = Counter[int]()
    for count in counts:
        block = binary.instructions(range(count.first, count.last + 1))
        price = timing.block_cycles(list(block.values()))
        caller = layer_at[count.call_site]
        for address, instruction_cycles in zip(block, price.instructions, strict=True):
            layer = layer_at.get(address, caller)  # A block of the run function itself may span several layers.
            instructions[layer] += count.runs
            cycles[layer] += count.runs * instruction_cycles
        cycles[caller] += count.taken * price.taken
    return instructions, cycles
