"""Running generated C on given inputs, and comparing it with the simulator byte for byte."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qonnx_tools.codegen import Build, Generated
from qonnx_tools.codegen.build import state_bytes, state_offsets
from qonnx_tools.codegen.emit.unit import render
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import MemorySpace, Port, Program, Simulator
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.program.fast_forward import FastForward
from qonnx_tools.verify.inputs import as_bytes
from qonnx_tools.verify.machines import Host, InconclusiveError, Machine, build_folder

GUARD_BYTES = 64
"""Before and after the arena. They must not change."""

_MOST_HEAD_READS = 1 << 18
"""Elements, in all the calls of a stream. Beyond that, only a stretch of calls at each end is compared."""
_STRETCH_PERIODS = 4

_MAIN = """
    #include "exchange.h"
    #include "{{name}}.h"

    static unsigned char memory[{{guard}} + {{name|upper}}_ARENA_BYTES + {{guard}}] __attribute__((aligned(16)));

    int main(void) {
    % if has_state
        static {{name}}_state state;
        {{name}}_reset(&state);
    % endif
        for (int32_t call = 0; receive(memory, sizeof memory); call++) {
    % if leap
            if (call == {{leap.call}}) receive(&state, {{leap.state | length}});
    % endif
            {{name}}_run(memory + {{guard}}{{", &state" if has_state}});
            send(memory, sizeof memory);
        }
        return 0;
    }
"""


class Leap(NamedTuple):
    """Before this call, the state is replaced."""

    call: int
    state: bytes


def write_sources(folder: Path, generated: Generated, main: str, **values: object) -> None:
    """As `main.c` and `model.c`. `main` is a template, which also gets the `values`."""
    build = generated.builds[0]
    has_state = bool(build.program.buffers(MemorySpace.STATE))
    main_source = render(main, name=generated.name, core=build.core, guard=GUARD_BYTES, has_state=has_state, **values)
    (folder / "main.c").write_text(f"{main_source}\n", "ascii")
    (folder / f"{generated.name}.h").write_text(generated.header, "ascii")
    (folder / "model.c").write_text(generated.source, "ascii")


def filled_arenas(build: Build, inputs: Sequence[Array]) -> Array:
    """A row for each sample: its codes, and noise all round them."""
    arenas = np.random.default_rng(0).integers(0, 256, (len(inputs[0]), build.arena.size), np.uint8)
    for port, codes in zip(build.program.inputs, inputs, strict=True):
        arenas[:, _arena_slice(build, port)] = as_bytes(codes)
    return arenas


def run_arenas(generated: Generated, machine: Machine, arenas: Array, leap: Leap | None = None) -> Array:
    """Each row is the arena before a run. Returns the arenas after it."""
    front_guard, back_guard = np.random.default_rng(0).integers(0, 256, (2, len(arenas), GUARD_BYTES), np.uint8)
    if isinstance(machine, Host):
        machine = replace(machine, flags=(*machine.flags, f"-D{generated.name.upper()}_PORTABLE"))
    with build_folder() as folder:
        write_sources(folder, generated, _MAIN, leap=leap)
        records = [row.tobytes() for row in np.hstack([front_guard, arenas, back_guard])]
        if leap:
            records[leap.call] += leap.state
        (folder / "in.bin").write_bytes(b"".join(records))
        machine.execute(folder, "model.c")
        output = folder / "out.bin"
        after = np.frombuffer(bytearray(output.read_bytes() if output.exists() else b""), np.uint8)
    if after.size != arenas.size + front_guard.size + back_guard.size:  # QEMU ends with status 0 on a signal.
        raise InconclusiveError("the program ended before its last sample.")
    after = after.reshape(len(arenas), -1)
    if (after[:, :GUARD_BYTES] != front_guard).any() or (after[:, -GUARD_BYTES:] != back_guard).any():
        raise QonnxError("the generated C wrote outside its arena. This is a fault in qonnx_tools; please report it.")
    return after[:, GUARD_BYTES:-GUARD_BYTES]


def run_generated(
    generated: Generated, machine: Machine, inputs: Sequence[Array], leap: Leap | None = None
) -> list[Array]:
    """Like `Simulator.run`. The arena starts each run full of noise."""
    build = _build_on(machine, generated)
    before = filled_arenas(build, inputs)
    after = run_arenas(generated, machine, before, leap)
    if (after != before)[:, build.arena.working_size :].any():
        raise QonnxError("the generated C wrote to an input that it must keep. This is a fault; please report it.")
    return [
        after[:, _arena_slice(build, port)].view(port.tensor.dtype).reshape(len(after), *port.tensor.shape)
        for port in build.program.outputs
    ]


def compare(program: Program, generated: Generated, machine: Machine, inputs: Sequence[Array]) -> None:
    """Raises unless the C gives the bytes that the simulator gives for `program`."""
    comparison = Comparison(program, generated.cadence, inputs)
    comparison.require_equal(comparison.run(generated, machine))


class Comparison:
    """Holds any number of builds against one run of the simulator.

    Where a stream's head makes all the calls too slow, it compares the first and the last ones. The C then goes on
    from the state that its own, optimized program reaches in the simulator.
    """

    def __init__(self, program: Program, cadence: Cadence | None, inputs: Sequence[Array]) -> None:
        self._program = program
        self._inputs = inputs
        self._period = cadence.period if cadence else 1
        self._stretch = stretch = _STRETCH_PERIODS * self._period
        self._first, self._earlier, self._last = (
            [codes[part] for codes in inputs] for part in np.s_[:stretch, :-stretch, -stretch:]
        )
        self._leaps = False
        calls = len(inputs[0])
        if cadence and calls > 2 * stretch:
            head_reads = FastForward(program, self._period).head_reads
            self._leaps = head_reads >= cadence.window and calls * head_reads > _MOST_HEAD_READS

    def run(self, generated: Generated, machine: Machine) -> list[Array]:
        """The C's outputs in the calls that are compared."""
        if not self._leaps:
            return run_generated(generated, machine, self._inputs)
        built = _build_on(machine, generated).program
        reached = FastForward(built, self._period).after(self._earlier).state
        state = np.zeros(state_bytes(built), np.uint8)
        for buffer, offset in state_offsets(built).items():
            state[offset : offset + buffer.size] = reached[buffer]
        leap = Leap(self._stretch, state.tobytes())
        return run_generated(generated, machine, _joined(self._first, self._last), leap)

    def require_equal(self, executed: Sequence[Array]) -> None:
        for port, wanted, got in zip(self._program.outputs, self._simulated, executed, strict=True):
            if wrong := np.count_nonzero(wanted.view(bits := f"u{wanted.itemsize}") != got.view(bits)):
                raise QonnxError(
                    f'the generated C differs from the simulator in {wrong} of {wanted.size} values of "{port.name}". '
                    "This is a fault in qonnx_tools or the compiler; please report it."
                )

    @cached_property
    def _simulated(self) -> list[Array]:
        if not self._leaps:
            return Simulator(self._program).run(self._inputs)
        resumed = FastForward(self._program, self._period).after(self._earlier)
        return _joined(Simulator(self._program).run(self._first), resumed.run(self._last))


def _joined(first: Sequence[Array], last: Sequence[Array]) -> list[Array]:
    return [np.concatenate(calls) for calls in zip(first, last, strict=True)]


def _build_on(machine: Machine, generated: Generated) -> Build:
    """This machine runs the portable build, which is the last, and whose arena has a layout of its own."""
    return generated.builds[-1] if isinstance(machine, Host) else generated.builds[0]


def _arena_slice(build: Build, port: Port) -> slice:
    start = build.arena.offsets[port.tensor.buffer] + port.tensor.offset
    return slice(start, start + port.tensor.nbytes)
