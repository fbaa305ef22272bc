"""The invariants of a program. A failure here is our fault, never the user's."""

from collections.abc import Iterable

import numpy as np

from qonnx_tools.program.access import Gather
from qonnx_tools.program.program import Program
from qonnx_tools.program.steps import If, Loop, Step
from qonnx_tools.program.tensor import MemorySpace, Tensor


class InvalidProgramError(AssertionError):
    pass


def verify(program: Program) -> None:
    """Every tensor lies inside its buffer, no byte is read before it is written, and flags are quantized."""
    written = {buffer: np.full(buffer.size, buffer.data is not None) for buffer in program.buffers()}

    def bytes_of(tensor: Tensor, iteration: int, place: str) -> slice:
        extent = tensor.extent(iteration)
        if extent.start < 0 or extent.stop > tensor.buffer.size or extent.start % tensor.dtype.itemsize:
            raise InvalidProgramError(f'{place}: a tensor does not fit the buffer "{tensor.buffer.name}"')
        return extent

    def read(tensor: Tensor, iteration: int, place: str) -> None:
        if not written[tensor.buffer][bytes_of(tensor, iteration, place)].all():
            raise InvalidProgramError(f'{place}: reads "{tensor.buffer.name}" before it is written')

    def write(tensor: Tensor, iteration: int, place: str) -> None:
        if tensor.buffer.space is MemorySpace.FLASH:
            raise InvalidProgramError(f"{place}: writes a constant")
        if tensor.buffer.space is MemorySpace.INPUT:
            raise InvalidProgramError(f"{place}: writes an input that is the caller's")
        written[tensor.buffer][bytes_of(tensor, iteration, place)] = True

    def require_quantized(tensor: Tensor, place: str) -> None:
        if tensor.is_float:
            raise InvalidProgramError(f"{place}: must be quantized, but holds floats")

    def walk(steps: Iterable[Step], iteration: int | None) -> None:
        for step in steps:
            if isinstance(step, Loop):
                if iteration is not None:
                    raise InvalidProgramError(f"{step.name}: loops do not nest")
                for inner in range(step.count):
                    walk(step.body, inner)
            elif isinstance(step, If):
                require_quantized(step.flag, step.name)
                read(step.flag, iteration or 0, step.name)
                walk(step.body, iteration)
            else:
                if isinstance(step.access, Gather) and len({x.is_float for x in step.operands}) > 1:
                    raise InvalidProgramError(f"{step.name}: moves elements between floats and codes")
                for tensor in step.inputs:
                    read(tensor, iteration or 0, step.name)
                write(step.output, iteration or 0, step.name)

    for port in program.inputs:
        written[port.tensor.buffer][bytes_of(port.tensor, 0, port.name)] = True
    walk(program.steps, None)
    for port in program.outputs:
        read(port.tensor, 0, port.name)
