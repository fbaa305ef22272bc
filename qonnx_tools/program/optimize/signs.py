"""Storing tensors in the type that a target's kernels are fastest on."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.partition import Partition
from qonnx_tools.program import Buffer, Gather, Port, Program, Tensor
from qonnx_tools.program.ops import Update
from qonnx_tools.program.optimize.uses import Uses


def store_with_sign(program: Program, signed: bool) -> Program:
    """`signed` is for 8 bits: 16 are always signed, as the multipliers of SIMD units take them.

    Inputs and outputs keep their type. So does what is moved to or from them, so that moving converts nothing.
    """
    uses = Uses(program)
    moves = _moves(uses)
    fixed = {moves.find(port) for port in uses.ports}
    changing = [
        buffer
        for buffer, found in uses.of.items()
        if moves.find(buffer) not in fixed and all(_has_other_sign(use.tensor, signed) for use in found)
    ]
    return _with_other_sign(program, changing)


def store_unsigned(program: Program, port: Port) -> Program:
    """Makes an input of int8 one of uint8, with what is moved from it, short of the other ports."""
    uses = Uses(program)
    moves = _moves(uses)
    own = port.tensor.buffer
    changing = [
        buffer
        for buffer, found in uses.of.items()
        if moves.find(buffer) == moves.find(own) and (buffer is own or buffer not in uses.ports)
        if all(use.tensor.dtype == np.int8 for use in found)
    ]
    is_output = any(each.tensor.buffer is own for each in program.outputs)
    return program if is_output else _with_other_sign(program, changing)


def _moves(uses: Uses) -> Partition[Buffer]:
    """The buffers between which codes are moved."""
    moves = Partition[Buffer]()
    for op in uses.results:
        if isinstance(op.access, Gather) or isinstance(op, Update):
            moves.join(*(x.buffer for x in op.operands))
    return moves


def _with_other_sign(program: Program, buffers: Iterable[Buffer]) -> Program:
    changed = {buffer: _flipped(buffer) for buffer in buffers}

    def rewrite(tensor: Tensor) -> Tensor:
        if tensor.buffer not in changed:
            return tensor
        encoding = tensor.encoding.with_sign(not tensor.encoding.signed)
        return replace(tensor, buffer=changed[tensor.buffer], type=encoding)

    return program.with_tensors(rewrite) if changed else program


def _has_other_sign(tensor: Tensor, signed: bool) -> bool:
    if tensor.is_float:
        return False
    wants_sign = signed or tensor.encoding.bits > 8
    return tensor.encoding.signed != wants_sign


def _flipped(buffer: Buffer) -> Buffer:
    if buffer.data is None:
        return buffer
    given = Encoding.of(1, 0, buffer.data.dtype)
    return replace(buffer, data=given.with_sign(not given.signed).saturate(given.centre(buffer.data)))
