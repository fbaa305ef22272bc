"""Counting what one inference executes under QEMU, layer by layer, in code that has no instrumentation."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import Any

import numpy as np

from qonnx_tools.codegen import Generated
from qonnx_tools.codegen.build import state_bytes
from qonnx_tools.codegen.emit.entry import Entry
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import all_ops
from qonnx_tools.targets import Core, MemoryModel
from qonnx_tools.verify.binary import Binary
from qonnx_tools.verify.block_counts import BlockCount, count_blocks
from qonnx_tools.verify.compare import filled_arenas, write_sources
from qonnx_tools.verify.machines import Emulator, build_folder

_Totals = defaultdict[int, Counter[str]]
"""By a number, and then by a field of `Executed`."""

_WARM_UP_CALLS = 3
"""Of a model that has state but does not stream."""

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
    % if warm_up_calls
        for (int32_t call = 0; call < {{warm_up_calls}} && receive(arena, sizeof arena); call++)
            {{name}}_run(arena{{", &state" if has_state}});
    % endif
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


@dataclass(frozen=True, kw_only=True)
class Executed:
    """Instructions are exact, and the rest are modelled cycles."""

    instructions: int
    cycles: int
    """The instructions' own and the stalls together."""
    instruction_cycles: int
    unaligned_cycles: int
    """The part of `instruction_cycles` that unaligned loads and stores add, in any memory."""
    stalls: int
    """Spent waiting for flash: the next two together."""
    code_stalls: int
    constant_stalls: int


@dataclass(frozen=True, kw_only=True)
class LayerProfile(Executed):
    name: str
    method: str
    macs: int


@dataclass(frozen=True, kw_only=True)
class Profile(Executed):
    """Sizes are in bytes, and exact."""

    timing: str
    """The name of the timing table that priced the instructions."""
    memory: MemoryModel
    calls: int
    """The figures are the mean of so many: a stream's period, or else one."""
    longest_call_cycles: int
    warm_up_calls: int
    """Those that ran before the counted ones. With none, the caches started empty."""
    flash: int
    """The run function, and all the code and tables that it reaches."""
    ram: int
    """The arena and the state."""
    stack: int
    layers: tuple[LayerProfile, ...]


def profile(generated: Generated, emulator: Emulator, inputs: Sequence[Array]) -> Profile:
    """Of the first sample, from empty caches. A model with state is counted in steady state, after earlier calls.

    For one that streams, it is the mean of a period's calls. The inputs are repeated if they are too few.
    A layer's count includes the instructions that set up its call.
    """
    build = generated.builds[0]
    calls = generated.cadence.period if generated.cadence else 1
    warm_up_calls = _warm_up_calls(generated)
    samples = np.arange(warm_up_calls + calls) % len(inputs[0])
    with build_folder() as folder:
        write_sources(folder, generated, _MAIN, warm_up_calls=warm_up_calls)
        filled_arenas(build, [codes[samples] for codes in inputs]).tofile(folder / "in.bin")
        # gcc would merge the calls that end two parts of a build in steps, and both would count to one layer.
        apart = ("-fno-crossjumping",) if build.slices and not emulator.clang else ()
        replace(emulator, flags=(*emulator.flags, "-g", *apart)).link(folder, "model.c")
        binary = Binary(emulator, folder)
        suffix = "_part" if build.slices else Entry(generated.name, build.program).suffix
        run = binary.function(f"{generated.name}_run{suffix}")
        harness = binary.section(".harness")
        flash = binary.section(".text")
        counts = count_blocks(
            emulator, folder, build.core, run=run, harness=harness, flash=flash, warm_up_calls=warm_up_calls
        )
        by_layer, by_call = _totals(counts, binary, build.core, _layer_of_each_address(generated, binary, run))
        stack = int.from_bytes((folder / "out.bin").read_bytes(), "little")
    layers = tuple(
        LayerProfile(
            name=op.name, method=str(build.kernels[op].method), macs=op.macs * runs, **_mean(by_layer[number], calls)
        )
        for number, (op, runs) in enumerate(all_ops(build.program.steps))
    )
    return Profile(
        **_mean(sum(by_call.values(), Counter[str]()), calls),
        timing=build.core.timing.name,
        memory=build.core.memory,
        calls=calls,
        longest_call_cycles=max(_mean(totals, 1)["cycles"] for totals in by_call.values()),
        warm_up_calls=warm_up_calls,
        flash=len(flash),
        ram=build.arena.working_size + state_bytes(build.program),
        stack=stack,
        layers=layers,
    )


def _warm_up_calls(generated: Generated) -> int:
    """Enough to fill the caches. In a stream, the counted period is the one that completes the first window."""
    if cadence := generated.cadence:
        return max(cadence.window - cadence.period, cadence.period)
    return _WARM_UP_CALLS if state_bytes(generated.builds[0].program) else 0


def _mean(totals: Counter[str], calls: int) -> dict[str, Any]:
    """The fields of `Executed`, from the totals of those that are no sum of others."""
    mean = Counter({name: total // calls for name, total in totals.items()})
    mean["stalls"] = mean["code_stalls"] + mean["constant_stalls"]
    mean["cycles"] = mean["instruction_cycles"] + mean["stalls"]
    return {field.name: mean[field.name] for field in fields(Executed)}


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


def _totals(
    counts: Sequence[BlockCount], binary: Binary, core: Core, layer_at: dict[int, int]
) -> tuple[_Totals, _Totals]:
    """By the number of the layer, and by that of the call."""
    by_layer: _Totals = defaultdict(Counter)
    by_call: _Totals = defaultdict(Counter)

    def add(count: BlockCount, address: int, **figures: int) -> None:
        # A block of the run function itself may span several layers.
        by_layer[layer_at.get(address, layer_at[count.call_site])].update(figures)
        by_call[count.call].update(figures)

    for (first, last), block_counts in groupby(counts, key=lambda count: (count.first, count.last)):
        block = binary.instructions(range(first, last + 1))
        price = core.timing.block_cycles(list(block.values()))
        for count in block_counts:
            for address, cycles in zip(block, price.instructions, strict=True):
                add(count, address, instructions=count.runs, instruction_cycles=count.runs * cycles)
            unaligned_cycles = round(count.unaligned * core.timing.prices.unaligned)
            add(
                count,
                count.call_site,
                instruction_cycles=count.taken * price.taken + unaligned_cycles,
                unaligned_cycles=unaligned_cycles,
                code_stalls=count.code_misses * core.memory.wait_states,
                constant_stalls=count.constant_misses * core.memory.wait_states,
            )
    return by_layer, by_call
