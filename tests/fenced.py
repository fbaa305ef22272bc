"""Running generated C from inputs that the processor itself keeps it from writing, or from reading beyond."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from qonnx_tools.program import Simulator
from qonnx_tools.verify import Host
from qonnx_tools.verify.compare import write_sources
from qonnx_tools.verify.inputs import as_bytes
from qonnx_tools.verify.machines import build_folder

# The calls take turns to have each input at the end of its window, at the start, and aligned no more than it must be.
_MAIN = """
    #include "exchange.h"
    #include "fence.h"
    #include "net.h"

    static uint8_t memory[{{guard}} + NET_RUN_FROM_ARENA_BYTES + {{guard}}] __attribute__((aligned(16)));

    static void *received(int number, uint32_t bytes, uint32_t alignment, int call) {
        const uint32_t last = (WINDOW_BYTES - bytes) / alignment * alignment;
        const uint32_t offsets[] = {last, 0, alignment, 2 * alignment, 3 * alignment};
        uint8_t *const place = window(number) + offsets[call % 5];
        receive(place, bytes);
        return place;
    }

    int main(void) {
        void *const arena = memory + {{guard}};
    % if has_state
        static net_state state;
        net_reset(&state);
    % endif
        for (int call = 0; call < {{calls}}; call++) {
    % for n in range(inputs)
            void *const input_{{n}} = received({{n}}, NET_INPUT_{{n}}_BYTES, NET_INPUT_{{n}}_ALIGNMENT, call);
    % endfor
            for (uint32_t i = 0; i < sizeof memory; i++) memory[i] = (uint8_t)(7 * i);
            lock();
            {{statement}}
            unlock();
            for (uint32_t i = 0; i < sizeof memory; i++) {
                const int is_guard = i < {{guard}} || i >= sizeof memory - {{guard}};
                if (is_guard && memory[i] != (uint8_t)(7 * i)) return 1;
            }
    % for n in range(outputs)
            send(net_output_{{n}}(arena), NET_OUTPUT_{{n}}_BYTES);
    % endfor
        }
        return 0;
    }
"""


def run_fenced(generated, machine, inputs, statement="net_run_from(ARGUMENTS);"):
    """The bytes of all outputs, a row for each call. The arena has the least size, and guards round it."""
    program = generated.builds[0].program
    if isinstance(machine, Host):
        machine = replace(machine, flags=(*machine.flags, "-DNET_PORTABLE", "-D_DEFAULT_SOURCE"))
    arguments = ["arena", *(f"input_{number}" for number in range(len(inputs)))]
    if "net_state" in generated.header:
        arguments.append("&state")
    with build_folder() as folder:
        shutil.copy(Path(__file__).with_name("fence.h"), folder)
        counts = {"calls": len(inputs[0]), "inputs": len(inputs), "outputs": len(program.outputs)}
        write_sources(
            folder, generated, _MAIN, statement=statement.replace("ARGUMENTS", ", ".join(arguments)), **counts
        )
        np.hstack([as_bytes(codes) for codes in inputs]).tofile(folder / "in.bin")
        machine.execute(folder, "model.c")
        return np.fromfile(folder / "out.bin", np.uint8).reshape(len(inputs[0]), -1)


def compare_fenced(program, generated, machine, inputs, **options):
    wanted = np.hstack([as_bytes(codes) for codes in Simulator(program).run(inputs)])
    np.testing.assert_array_equal(run_fenced(generated, machine, inputs, **options), wanted)
