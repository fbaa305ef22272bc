"""Sums that need more than 32 bits, and requantizing them without a carry flag or a long product.

Such a sum is kept twice. Its low word is exact, but wraps. Its coarse sum adds up `term >> COARSE_SHIFT`, which does
not wrap, but is short by up to one for each term. That is close enough to tell how often the low word has wrapped.
"""

from collections.abc import Sequence

from qonnx_tools.codegen.isa.scalar.assembler import Location, Scalar
from qonnx_tools.codegen.isa.scalar.epilogue import HighWordEpilogue
from qonnx_tools.fixedpoint import Encoding, Multipliers, rounding_term
from qonnx_tools.targets.instructions import Reg

COARSE_SHIFT = 12
_WRAP_BITS = 32 - COARSE_SHIFT
"""A wrap of the low word is worth 2 to this power in the coarse sum."""
_TERM_LIMIT = 1 << (_WRAP_BITS - 2)
"""With fewer terms, the coarse sum is short by less than a quarter of a wrap."""
_SUM_LIMIT = 1 << (30 + COARSE_SHIFT)
"""Below this magnitude, the coarse sum fits a register with a bit to spare."""


def long_epilogue(multipliers: Multipliers, bound: int, terms: int, output: Encoding) -> HighWordEpilogue | None:
    """For `requantize_long`, and sums within ±bound that have so many terms."""
    epilogue = HighWordEpilogue.of(multipliers, bound, output, limit=_SUM_LIMIT)
    if not epilogue or epilogue.before or terms >= _TERM_LIMIT:
        return None
    return epilogue


def requantize_long(
    asm: Scalar, epilogue: HighWordEpilogue, *, low: Reg, coarse: Location, multiplier: Reg, spares: Sequence[Reg]
) -> None:
    """Turns the low word into a code, in place. Overwrites the coarse sum."""
    wraps, spare = spares[:2]

    # The sum is `(wraps << 32) + low`, with the low word taken as signed.
    asm.shift("asr", wraps, low, COARSE_SHIFT)
    asm.subtract(wraps, coarse, wraps, spare)
    asm.add(wraps, wraps, rounding_term(_WRAP_BITS), spare)
    asm.shift("asr", wraps, wraps, _WRAP_BITS)

    # So the high word of its product is `wraps * multiplier` more than that of the low word's.
    asm.multiply(wraps, wraps, multiplier)
    asm.move(coarse, wraps)  # `multiply_high` may need every spare register.
    asm.multiply_high(low, multiplier, spares)
    asm.add(low, low, coarse, spare)
    epilogue.round_and_clamp(asm, low, spare)
