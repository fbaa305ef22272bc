"""Running a program in numpy. The generated C gives the same bytes on every target."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.op import Op
from qonnx_tools.program.program import Program
from qonnx_tools.program.steps import If, Loop, Step
from qonnx_tools.program.tensor import Buffer, MemorySpace, Tensor

Observer = Callable[[Op, Array], None]
"""Sees the codes that an op has just written. Axis 0 counts samples."""

_BATCH_ELEMENTS = 1 << 17  # Keeps the widest intermediate of a batch in the processor's cache.


def _has_branches(steps: Iterable[Step]) -> bool:
    return any(isinstance(step, If) or (isinstance(step, Loop) and _has_branches(step.body)) for step in steps)


class Simulator:
    """Axis 0 of every array counts samples. For a program with state, those are consecutive calls."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._memory: dict[Buffer, Array] = {}
        self._transient = program.buffers(MemorySpace.ARENA) + program.buffers(MemorySpace.INPUT)
        largest = max(buffer.size for buffer in self._transient)
        is_sequential = bool(program.buffers(MemorySpace.STATE)) or _has_branches(program.steps)
        self._batch = 1 if is_sequential else max(_BATCH_ELEMENTS // largest, 1)
        self.reset()

    def reset(self) -> None:
        for buffer in self.program.buffers():
            if buffer.data is not None:
                self._memory[buffer] = buffer.data.view(np.uint8)[None].copy()

    @property
    def state(self) -> dict[Buffer, Array]:
        """The bytes of each buffer of the state, which may be written."""
        return {buffer: memory[0] for buffer, memory in self._memory.items() if buffer.space is MemorySpace.STATE}

    def run(self, inputs: Sequence[Array], observe: Observer | None = None) -> list[Array]:
        """The codes of each input to the codes of each output."""
        starts = range(0, len(inputs[0]), self._batch)
        batches = [self._run_batch([x[start : start + self._batch] for x in inputs], observe) for start in starts]
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    def predict(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Like the ONNX model: its input values to its output values, by name, as floats."""
        codes = [port.encode(feed[port.name].reshape(-1, *port.shape)) for port in self.program.inputs]
        return {port.name: port.decode(y) for port, y in zip(self.program.outputs, self.run(codes), strict=True)}

    def _run_batch(self, inputs: Sequence[Array], observe: Observer | None) -> list[Array]:
        self._samples = len(inputs[0])
        self._memory |= {buffer: np.zeros((self._samples, buffer.size), np.uint8) for buffer in self._transient}
        for port, codes in zip(self.program.inputs, inputs, strict=True):
            self._write(port.tensor, 0, codes)
        self._execute(self.program.steps, 0, observe)
        return [self._read(port.tensor, 0).copy() for port in self.program.outputs]

    def _execute(self, steps: Iterable[Step], iteration: int, observe: Observer | None) -> None:
        for step in steps:
            if isinstance(step, Loop):
                for inner in range(step.count):
                    self._execute(step.body, inner, observe)
            elif isinstance(step, If):
                if step.flag.encoding.centre(self._read(step.flag, iteration)).any():
                    self._execute(step.body, iteration, observe)
            else:
                codes = self._result(step, iteration).reshape(self._samples, *step.output.shape)
                self._write(step.output, iteration, codes)
                if observe:
                    observe(step, codes)

    def _result(self, op: Op, iteration: int) -> Array:
        """Codes that are only moved need no centring, which for a deep history would take most of the time."""
        moved = op.moved_inputs if all(map(op.output.holds_elements_of, op.moved_inputs)) else ()
        given = ((x, self._read(x, iteration)) for x in op.inputs)
        result = op.evaluate(*(codes if x in moved else x.as_operand(codes) for x, codes in given))
        return result if moved else op.output.as_elements(result)

    def _read(self, tensor: Tensor, iteration: int) -> Array:
        codes = self._memory[tensor.buffer][:, tensor.extent(iteration)].view(tensor.dtype)
        return np.broadcast_to(codes, (self._samples, tensor.size)).reshape(self._samples, *tensor.shape)

    def _write(self, tensor: Tensor, iteration: int, codes: Array) -> None:
        flat = np.ascontiguousarray(codes, tensor.dtype).reshape(self._samples, tensor.size)
        self._memory[tensor.buffer][:, tensor.extent(iteration)] = flat.view(np.uint8)
