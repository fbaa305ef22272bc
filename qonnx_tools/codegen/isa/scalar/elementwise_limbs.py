"""`round_shift(sum(x * factor) + offset)` with 32-bit products alone, since a wider one is a library call on Armv6-M.

Where the sum would not fit a register, the factors and the offset are cut into limbs, as in long multiplication. With
one input, and a low limb of `k` bits:

    total = (x * low_factor + low_offset) >> k
    total = (total + x * high_factor + high_offset) >> (shift - k)

This is exact, as the bits that the first shift drops are among those that the result drops, and nothing more is added
to them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qonnx_tools.codegen.isa.scalar.assembler import Scalar, Source
from qonnx_tools.codegen.isa.scalar.epilogue import INT32_LIMIT
from qonnx_tools.fixedpoint import Array, Encoding, rounding_term
from qonnx_tools.program.ops import Affine
from qonnx_tools.targets.instructions import Reg

_INPUT_LIMIT = 1 << 20
"""Of the inputs' magnitudes together. Larger ones would leave a limb too few bits."""


class Limb(NamedTuple):
    """Some bits of each input's factor and of the offset. Their terms join the total, which is then shifted down."""

    factors: Sequence[Array]
    offset: Array
    shift: int


def limb_addend(shift: int, output: Encoding) -> int:
    """What the limbs' offsets hold besides the op's own: the rounding, and the way from the lowest code."""
    return rounding_term(shift) - (output.span[0] << shift)


def split_into_limbs(
    *, factors: Sequence[Array], max_abs: Sequence[int], offset: Array, shift: int, output: Encoding
) -> list[Limb]:
    """Low limbs first, or none if it cannot be done. The result counts from the output's lowest code.

    `factors` and `max_abs` have an item for each input.
    """
    if output.bits > 16 or sum(max_abs) >= _INPUT_LIMIT:
        return []
    # Python's integers, since the offset may pass 64 bits.
    offset = np.asarray(np.asarray(offset, object) + limb_addend(shift, output), object)
    limbs = []
    carry = 0  # Bounds the total that the limbs so far leave.
    while True:
        products = sum(most * int(np.abs(factor).max()) for factor, most in zip(factors, max_abs, strict=True))
        if products + int(np.max(np.abs(offset))) + carry < INT32_LIMIT and shift < 32:
            limbs.append(Limb(factors, offset, shift))
            return limbs

        # Take as many bits as cannot overflow. The offset counts as the factor of an input that is 1.
        largest_limb = (INT32_LIMIT - 1 - carry) // (sum(max_abs) + 1)
        bits = min(largest_limb.bit_length() - 1, shift)
        if not bits:
            return []
        mask = (1 << bits) - 1
        limbs.append(Limb([factor & mask for factor in factors], np.asarray(offset & mask, object), bits))
        factors = [factor >> bits for factor in factors]
        offset = np.asarray(offset >> bits, object)
        shift -= bits
        carry = INT32_LIMIT >> bits


def affine_limbs(op: Affine) -> list[Limb]:
    """The last axis of their one factor is for the sign of the value."""
    gains = np.stack(np.broadcast_arrays(op.gains, op.negative_gains), axis=-1)
    return split_into_limbs(
        factors=[gains if op.is_prelu else gains[..., :1]],
        max_abs=[op.inputs[0].encoding.reach],
        offset=op.offsets,
        shift=op.shift,
        output=op.output.encoding,
    )


def emit_limbs(
    asm: Scalar,
    limbs: Sequence[Limb],
    values: Sequence[Reg],
    spares: Sequence[Reg],
    *,
    factor: Callable[[int, int], Source],
    offset: Callable[[int], Source],
) -> Reg:
    """Returns the register with the result. `factor(limb, input)` and `offset(limb)` may emit the loads of those.

    One limb overwrites the values, and needs only the last spare register. More need the first as well.
    """
    keeps_values = len(limbs) > 1
    total = spares[0] if keeps_values else values[0]
    spare = spares[-1]
    for number, limb in enumerate(limbs):
        for index, value in enumerate(values):
            if number == 0 and index == 0:
                asm.multiply(total, value, factor(number, index), spare)
            else:
                product = spare if keeps_values else value
                asm.multiply(product, value, factor(number, index), spare)
                asm.add(total, total, product)
        asm.add(total, total, offset(number), spare)
        asm.shift("asr", total, total, limb.shift)
    return total
