"""Storing tensors in the type that a target's kernels are fastest on."""

from dataclasses import replace

from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.program import Buffer, Program, Tensor
from qonnx_tools.program.ops import Rearrange
from qonnx_tools.program.optimize.uses import Uses, connected


def store_with_sign(program: Program, signed: bool) -> Program:
    """`signed` is for 8 bits: 16 are always signed, as the multipliers of SIMD units take them.

    Inputs and outputs keep their type. So does what is moved to or from them, so that moving converts nothing.
    """
    uses = Uses(program)
    moves = connected([x.buffer for x in (*op.inputs, op.output)] for op in uses.results if isinstance(op, Rearrange))
    fixed = {buffer for port in uses.ports for buffer in moves.get(port, [port])}
    changed = {
        buffer: _flipped(buffer)
        for buffer, found in uses.of.items()
        if buffer not in fixed and all(_has_other_sign(use.tensor, signed) for use in found)
    }

    def rewrite(tensor: Tensor) -> Tensor:
        if tensor.buffer not in changed:
            return tensor
        return replace(
            tensor, buffer=changed[tensor.buffer], type=tensor.encoding.with_sign(not tensor.encoding.signed)
        )

    return program.with_tensors(rewrite) if changed else program


def _has_other_sign(tensor: Tensor, signed: bool) -> bool:
    return tensor.encoding.signed != (signed or tensor.encoding.bits > 8)


def _flipped(buffer: Buffer) -> Buffer:
    if buffer.data is None:
        return buffer
    given = Encoding.of(1, 0, buffer.data.dtype)
    return replace(buffer, data=given.with_sign(not given.signed).saturate(given.centre(buffer.data)))
