"""Keeping outputs clear of inputs, for firmware that feeds some of them back."""

from dataclasses import replace

from qonnx_tools.program import Program, Tensor
from qonnx_tools.program.ops import Rearrange


def may_feed_back(program: Program) -> bool:
    """Whether some inputs may be state, which the caller copies from outputs that must survive the copying."""
    return len(program.inputs) > 1


def separate_outputs(program: Program) -> Program:
    """An output that is a part of an input gets a buffer of its own."""
    if not may_feed_back(program):
        return program
    inputs, outputs, copies = {port.tensor.buffer for port in program.inputs}, [], []
    for port in program.outputs:
        x = port.tensor
        if x.buffer in inputs:
            copies.append(Rearrange.copy(port.name, x, Tensor.new(port.name, x.shape, x.encoding)))
        outputs.append(replace(port, tensor=copies[-1].output) if x.buffer in inputs else port)
    return replace(program, outputs=tuple(outputs), steps=(*program.steps, *copies))
