"""The body of `net_run`, which reads as the list of layers."""

from collections.abc import Iterable, Iterator
from typing import Any

from qonnx_tools.codegen.build import Build, state_offsets
from qonnx_tools.codegen.emit.entry import input_names
from qonnx_tools.codegen.emit.unit import TranslationUnit, c_type, comment_text
from qonnx_tools.codegen.kernel import Call, Kernel
from qonnx_tools.program import If, Loop, MemorySpace, Op, Step, Tensor, all_ops

PHASE = "cursor->iteration"
"""Only a build in steps has kernels with phases."""


class Body:
    def __init__(self, build: Build, unit: TranslationUnit) -> None:
        self._build = build
        self._unit = unit
        self._state = state_offsets(build.program)
        self._inputs = input_names(build.program)
        self._numbers = {op: number for number, (op, _) in enumerate(all_ops(build.program.steps))}

    def lines(self, steps: Iterable[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Op):
                yield from self._layer(step)
                continue
            yield f"/* {comment_text(step.name)} */"
            yield self._opening(step)
            yield from (f"    {line}" for line in self.lines(step.body))
            yield "}"

    def condition(self, branch: If) -> str:
        return f"*{self._pointer(branch.flag, 'const ')} != {branch.flag.encoding.zero_point}"

    def _opening(self, step: Loop | If) -> str:
        if isinstance(step, Loop):
            return f"for (int32_t iteration = 0; iteration < {step.count}; iteration++) {{"
        return f"if ({self.condition(step)}) {{"

    def _layer(self, op: Op) -> Iterator[str]:
        kernel = self._build.kernels[op]
        shapes = f"{', '.join(map(_shape, op.inputs))} -> {_shape(op.output)}"
        self._unit.comment = f"{comment_text(op.name)}: {shapes}; {kernel.method}"
        inputs = tuple(self._pointer(tensor, "const ") for tensor in op.inputs)
        scratch = f"(void *)(memory + {self._build.arena.scratch.get(op, 0)})"
        output = self._pointer(op.output, "")
        macro = self._unit.prefix.upper()
        number = self._numbers[op]
        yield from _hook(f"{macro}_BEGIN({number}); /* {self._unit.comment} */", kernel)
        yield from kernel.emit(self._unit, Call(inputs, output, scratch, PHASE)).splitlines()
        yield from _hook(f"{macro}_END({number}, {output}, {op.output.nbytes});", kernel)

    def _pointer(self, tensor: Tensor, qualifier: str) -> str:
        address = self._first_address(tensor)
        if tensor.step:
            address += f" {'-' if tensor.step < 0 else '+'} iteration * {abs(tensor.step)}"
        # A cast from bytes straight to a wider type would draw a warning about alignment.
        through_void = f"({qualifier}void *)" if tensor.dtype.itemsize > 1 else ""
        return f"({qualifier}{c_type(tensor.dtype)} *){through_void}({address})"

    def _first_address(self, tensor: Tensor) -> str:
        buffer = tensor.buffer
        if buffer.space is MemorySpace.ARENA:
            return f"memory + {self._build.arena.offsets[buffer] + tensor.offset}"
        if buffer.space is MemorySpace.STATE:
            return f"kept + {self._state[buffer] + tensor.offset}"
        if buffer.space is MemorySpace.INPUT:
            return f"(const uint8_t *){self._inputs[buffer]} + {tensor.offset}"
        assert buffer.data is not None
        return f"(const uint8_t *){self._unit.constant('constant', buffer.data)} + {tensor.offset}"


def _hook(line: str, kernel: Kernel[Any]) -> list[str]:
    """A kernel with phases calls the hooks only before its first and after its last."""
    return [f"if ({PHASE} == 0) {{", f"    {line}", "}"] if kernel.phases else [line]


def _shape(tensor: Tensor) -> str:
    return f"{'x'.join(map(str, tensor.shape)) or 1} {tensor.dtype}"
