"""Keeping outputs clear of inputs, for firmware that feeds some of them back or keeps its inputs."""

from dataclasses import replace

from qonnx_tools.program import MemorySpace, Program, Tensor
from qonnx_tools.program.ops import Rearrange


def with_inputs_kept(program: Program) -> Program:
    """The inputs leave the arena for the caller's own memory, where later rewrites put nothing that is written."""
    kept = {port.tensor.buffer: replace(port.tensor.buffer, space=MemorySpace.INPUT) for port in program.inputs}
    return program.with_tensors(lambda tensor: replace(tensor, buffer=kept.get(tensor.buffer, tensor.buffer)))


def may_feed_back(program: Program) -> bool:
    """Whether some inputs may be state, which the caller copies from outputs that must survive the copying."""
    return len(program.inputs) > 1


def separate_outputs(program: Program) -> Program:
    """An output that is a part of an input gets a buffer of its own."""
    if not (may_feed_back(program) or program.keeps_inputs):
        return program
    input_buffers = {port.tensor.buffer for port in program.inputs}
    outputs = []
    copies = []
    for port in program.outputs:
        if port.tensor.buffer in input_buffers:
            own = Tensor.new(port.name, port.tensor.shape, port.tensor.type)
            copies.append(Rearrange.copy(port.name, port.tensor, own))
            port = replace(port, tensor=own)
        outputs.append(port)
    return replace(program, outputs=tuple(outputs), steps=(*program.steps, *copies))
