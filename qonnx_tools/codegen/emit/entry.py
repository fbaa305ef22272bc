"""How the functions that run a model are given their memory, and what their bodies call it."""

from dataclasses import dataclass

from qonnx_tools.program import Buffer, MemorySpace, Program, all_ops


def input_names(program: Program) -> dict[Buffer, str]:
    """The parameter that points to each input, if the inputs stay the caller's."""
    buffers = program.buffers(MemorySpace.INPUT)
    return {buffer: f"input_{number}" for number, buffer in enumerate(buffers)}


@dataclass(frozen=True)
class Entry:
    """For any function that holds layers, such as `net_run`.

    If the inputs stay the caller's, that function's name ends in `_from`, and it takes a pointer to each. The one
    with the plain name is then a wrapper, which passes it the inputs at the end of the arena.
    """

    prefix: str
    program: Program

    @property
    def keeps_inputs(self) -> bool:
        return self.program.keeps_inputs

    @property
    def suffix(self) -> str:
        return "_from" if self.keeps_inputs else ""

    @property
    def parameters(self) -> str:
        inputs = [f"const {self.prefix}_{name}_t *{name}" for name in self._inputs]
        return ", ".join(["void *arena", *inputs, *self._state_parameters])

    @property
    def arguments(self) -> str:
        """What a function with `parameters` passes on to another."""
        return ", ".join(["arena", *self._inputs, *(["state"] if self._has_state else [])])

    @property
    def locals(self) -> list[str]:
        """The statements that the lines of a `Body` need before them."""
        lines = ["uint8_t *const memory = (uint8_t *)arena;"]
        if self._has_state:
            lines.append("uint8_t *const kept = (uint8_t *)state;")
        if not self.program.steps:
            lines.append("(void)memory;")
        read = {x.buffer for op, _ in all_ops(self.program.steps) for x in op.inputs}
        lines += [f"(void){name};" for buffer, name in input_names(self.program).items() if buffer not in read]
        return lines

    @property
    def wrapper_parameters(self) -> str:
        return ", ".join(["void *arena", *self._state_parameters])

    @property
    def wrapper_arguments(self) -> str:
        """What the wrapper passes for `parameters`."""
        inputs = [f"{self.prefix}_{name}(arena)" for name in self._inputs]
        state = ["state"] if self._has_state else []
        return ", ".join(["arena", *inputs, *state])

    @property
    def _inputs(self) -> list[str]:
        return list(input_names(self.program).values())

    @property
    def _has_state(self) -> bool:
        return bool(self.program.buffers(MemorySpace.STATE))

    @property
    def _state_parameters(self) -> list[str]:
        return [f"{self.prefix}_state *state"] if self._has_state else []
