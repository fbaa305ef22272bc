"""Running generated C step by step, as a superloop does that has other work in between."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from qonnx_tools.program import Simulator
from qonnx_tools.verify import Host
from qonnx_tools.verify.binary import Binary
from qonnx_tools.verify.block_counts import count_blocks
from qonnx_tools.verify.compare import _arena_slice, filled_arenas, write_sources
from qonnx_tools.verify.machines import build_folder
from qonnx_tools.verify.profile import _mean, _totals

# Between two steps, all that the caller owns moves to another address, and everything else is overwritten.
# Each inference follows one that was abandoned.
_RESTLESS = r"""
    #include <string.h>
    #include "exchange.h"
    #include "net.h"

    static struct job {
        unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(16)));
    % if has_state
        net_state state;
    % endif
        net_cursor cursor;
    } jobs[2], saved;

    static __attribute__((noinline)) void scribble(void) {
        volatile uint32_t stack[256];
        for (int32_t i = 0; i < 256; i++) stack[i] = 0xDEADBEEF;
        (void)stack;
    % for instruction, register in scribbles
        __asm__ volatile("{{instruction}}" : : : "{{register}}");
    % endfor
    }

    static int32_t step(struct job *job) {
        return net_step(job->arena, {{"&job->state, " if has_state}}&job->cursor);
    }

    int main(void) {
        int32_t now = 0;
    % if has_state
        net_reset(&jobs[now].state);
    % endif
        while (receive(jobs[now].arena, NET_ARENA_BYTES)) {
            int32_t steps = 1;
            saved = jobs[now];
            net_start(&jobs[now].cursor);
            for (int32_t i = 0; i < NET_STEPS / 2; i++) step(&jobs[now]);
            saved.cursor = jobs[now].cursor;
            jobs[now] = saved;

            net_start(&jobs[now].cursor);
            for (; !step(&jobs[now]); steps++) {
                jobs[!now] = jobs[now];
                memset(&jobs[now], 0x5A, sizeof *jobs);
                now = !now;
                scribble();
            }
            saved = jobs[now];
            if (!step(&jobs[now]) || memcmp(&saved, &jobs[now], sizeof saved) || steps > NET_STEPS) return 1;
            send(jobs[now].arena, NET_ARENA_BYTES);
            send(&steps, sizeof steps);
        }
        return 0;
    }
"""

_PLAIN = """
    #include "exchange.h"
    #include "net.h"

    static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(16)));

    int main(void) {
    % if has_state
        static net_state state;
        net_reset(&state);
    % endif
        while (receive(arena, sizeof arena)) {
            net_cursor cursor = {0, 0};
            while (!net_step(arena, {{"&state, " if has_state}}&cursor)) {
            }
        }
        return 0;
    }
"""


def _scribbles(core):
    """An instruction for each register that a call need not keep."""
    if "rv32" in core.isas:
        names = [*(f"a{number}" for number in range(8)), *(f"t{number}" for number in range(7))]
        return [(f"li {name}, -77", name) for name in names]
    if not core.isas:
        return []
    scribbles = [*((f"mov r{number}, sp", f"r{number}") for number in (0, 1, 2, 3, 12)), ("cmp r0, r0", "cc")]
    if core.timing.has_fpu:
        scribbles += [(f"vmov s{number}, r0", f"s{number}") for number in range(16)]
    return [*scribbles, ("vmsr p0, r0", "cc")] if "helium" in core.isas else scribbles


def compare_in_steps(program, generated, machine, inputs):
    """Raises unless the steps give the simulator's bytes. Returns how many each inference took."""
    build = generated.builds[0]
    if isinstance(machine, Host):
        build = generated.builds[-1]
        machine = replace(machine, flags=(*machine.flags, "-DNET_PORTABLE"))
    with build_folder() as folder:
        write_sources(folder, generated, _RESTLESS, scribbles=_scribbles(build.core))
        filled_arenas(build, inputs).tofile(folder / "in.bin")
        machine.execute(folder, "model.c")
        records = np.fromfile(folder / "out.bin", np.uint8).reshape(len(inputs[0]), build.arena.size + 4)
    for port, wanted in zip(build.program.outputs, Simulator(program).run(inputs), strict=True):
        assert records[:, _arena_slice(build, port)].tobytes() == wanted.tobytes(), port.name
    return records[:, -4:].copy().view(np.int32).ravel().tolist()


def counted_steps(generated, emulator, inputs):
    """The cycles of each call of `net_step`, from the instructions that it executes under QEMU."""
    build = generated.builds[0]
    with build_folder() as folder:
        write_sources(folder, generated, _PLAIN)
        filled_arenas(build, inputs).tofile(folder / "in.bin")
        emulator.link(folder, "model.c")
        binary = Binary(emulator, folder)
        places = {"harness": binary.section(".harness"), "flash": binary.section(".text")}
        counts = count_blocks(emulator, folder, build.core, run=binary.function("net_step"), **places)
        _, by_call = _totals(counts, binary, build.core, defaultdict(int))
    return [_mean(totals, 1)["cycles"] for totals in by_call.values()]
