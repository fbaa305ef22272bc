"""Running generated C on given inputs, and comparing it with the simulator byte for byte."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qonnx_tools.codegen import Build, Generated
from qonnx_tools.codegen.emit.unit import render
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import MemorySpace, Port, Program, Simulator
from qonnx_tools.verify.machines import Host, Machine, build_folder

GUARD = 64
"""Bytes before and after the arena that must not change."""

_MAIN = """
    #include "exchange.h"
    #include "{{name}}.h"

    static unsigned char memory[{{guard}} + {{name|upper}}_ARENA_BYTES + {{guard}}] __attribute__((aligned(16)));

    int main(void) {
    % if has_state
        static {{name}}_state state;
        {{name}}_reset(&state);
    % endif
        while (receive(memory, sizeof memory)) {
            {{name}}_run(memory + {{guard}}{{", &state" if has_state}});
            send(memory, sizeof memory);
        }
        return 0;
    }
"""


def write_sources(folder: Path, generated: Generated, main: str) -> None:
    """As `main.c` and `model.c`. `main` is a template."""
    has_state = bool(generated.builds[0].program.buffers(MemorySpace.STATE))
    main = render(main, name=generated.name, core=generated.builds[0].core, guard=GUARD, has_state=has_state) + "\n"
    for file, text in (("main.c", main), (f"{generated.name}.h", generated.header), ("model.c", generated.source)):
        (folder / file).write_text(text, "ascii")


def random_inputs(program: Program, count: int) -> list[Array]:
    """Seeded codes from the whole range of each input."""
    random, tensors = np.random.default_rng(0), (port.tensor for port in program.inputs)
    return [
        random.integers(x.encoding.low, x.encoding.high, (count, *x.shape), endpoint=True).astype(x.dtype)
        for x in tensors
    ]


def as_bytes(codes: Array) -> Array:
    """A row for each sample."""
    return np.ascontiguousarray(codes).reshape(len(codes), -1).view(np.uint8)


def filled_arenas(build: Build, inputs: Sequence[Array]) -> Array:
    """A row for each sample: its codes, and noise all round them."""
    arenas = np.random.default_rng(0).integers(0, 256, (len(inputs[0]), build.arena.size), np.uint8)
    for port, codes in zip(build.program.inputs, inputs, strict=True):
        arenas[:, _place(build, port)] = as_bytes(codes)
    return arenas


def run_arenas(generated: Generated, machine: Machine, arenas: Array) -> Array:
    """Each row is the arena before a run. Returns the arenas after it."""
    guards = np.random.default_rng(0).integers(0, 256, (2, len(arenas), GUARD), np.uint8)
    if isinstance(machine, Host):
        machine = replace(machine, flags=(*machine.flags, f"-D{generated.name.upper()}_PORTABLE"))
    with build_folder() as folder:
        write_sources(folder, generated, _MAIN)
        np.hstack([guards[0], arenas, guards[1]]).tofile(folder / "in.bin")
        machine.execute(folder, "model.c")
        after = np.fromfile(folder / "out.bin", np.uint8).reshape(len(arenas), -1)
    if (after[:, :GUARD] != guards[0]).any() or (after[:, -GUARD:] != guards[1]).any():
        raise QonnxError("the generated C wrote outside its arena. This is a fault in qonnx_tools; please report it.")
    return after[:, GUARD:-GUARD]


def run_generated(generated: Generated, machine: Machine, inputs: Sequence[Array]) -> list[Array]:
    """Like `Simulator.run`. The arena starts each run full of noise."""
    build = generated.builds[-1 if isinstance(machine, Host) else 0]
    after = run_arenas(generated, machine, filled_arenas(build, inputs))
    return [
        after[:, _place(build, port)].view(port.tensor.dtype).reshape(-1, *port.tensor.shape)
        for port in build.program.outputs
    ]


def compare(program: Program, generated: Generated, machine: Machine, inputs: Sequence[Array]) -> None:
    """Raises unless the C gives the bytes that the simulator gives for `program`."""
    results = zip(
        program.outputs, Simulator(program).run(inputs), run_generated(generated, machine, inputs), strict=True
    )
    for port, wanted, got in results:
        if wrong := np.count_nonzero(wanted != got):
            raise QonnxError(
                f'the generated C differs from the simulator in {wrong} of {wanted.size} values of "{port.name}". '
                "This is a fault in qonnx_tools or the compiler; please report it."
            )


def _place(build: Build, port: Port) -> slice:
    start = build.arena.offsets[port.tensor.buffer] + port.tensor.offset
    return slice(start, start + port.tensor.nbytes)
