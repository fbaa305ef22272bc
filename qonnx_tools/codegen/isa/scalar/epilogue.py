"""From an accumulator to a code, by the cheapest form that gives exactly what `Multipliers.apply` and a clamp do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qonnx_tools.codegen.drivers.epilogue import Epilogue, HighWord, unsaturated_range
from qonnx_tools.codegen.isa.scalar.assembler import Scalar, Type
from qonnx_tools.fixedpoint import Encoding, Integers, Multipliers
from qonnx_tools.targets.instructions import Reg


@dataclass(frozen=True)
class Clamp:
    """The codes of an output."""

    dtype: Type
    low: int
    width: int

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        return cls(encoding.dtype, encoding.low, encoding.high - encoding.low)

    def emit(self, asm: Scalar, value: Reg, spare: Reg) -> None:
        """The value counts from the lowest code."""
        asm.clamp(value, self.width, spare, 8 * self.dtype.itemsize)
        asm.add(value, value, self.low, spare)


@dataclass(frozen=True)
class LowProduct:
    """Clamps the accumulator to where the result does not saturate. There, the low half of the product is enough."""

    shift: int
    words: ClassVar[int] = 3

    def emit(self, asm: Scalar, value: Reg, constants: Sequence[Reg], spares: Sequence[Reg]) -> None:
        width, multiplier, addend = constants
        asm.clamp(value, width)
        asm.combine("mul", value, value, multiplier)
        asm.add(value, value, addend)
        asm.shift("right", value, value, self.shift)


@dataclass(frozen=True)
class HighProduct:
    """The upper half of the product, with at least one bit to round by."""

    before: int
    after: int
    addend: int
    clamp: Clamp
    words: ClassVar[int] = 1

    def emit(self, asm: Scalar, value: Reg, constants: Sequence[Reg], spares: Sequence[Reg]) -> None:
        asm.shift("left", value, value, self.before)
        asm.high_product(value, constants[0], spares)
        self.finish(asm, value, spares[0])

    def finish(self, asm: Scalar, value: Reg, spare: Reg) -> None:
        asm.add(value, value, self.addend, spare)
        asm.shift("signed", value, value, self.after)
        self.clamp.emit(asm, value, spare)


Form = LowProduct | HighProduct


@dataclass(frozen=True)
class RequantizeEpilogue(Epilogue):
    """Its constants are shaped (multipliers, `form.words`)."""

    form: Form

    def fetch(self, asm: Scalar, multipliers: Multipliers, spares: Sequence[Reg]) -> list[Reg]:
        """Registers with the first multiplier's constants: those that keep them, or else the first spare ones."""
        values = self.constants(multipliers)[0].tolist()
        return [asm.fetch(asm.constant(value), spare) for value, spare in zip(values, spares, strict=False)]


@dataclass(frozen=True)
class _LowProductEpilogue(RequantizeEpilogue):
    form: LowProduct
    bound: int
    output: Encoding

    def clamp_range(self, multipliers: Multipliers) -> tuple[Integers, Integers]:
        least, greatest = unsaturated_range(replace(multipliers, values=multipliers.values.ravel()), self.output)
        least = np.maximum(least, np.minimum(-self.bound, greatest))
        return least, np.minimum(greatest, np.maximum(self.bound, least))

    def origins(self, multipliers: Multipliers) -> Integers:
        return self.clamp_range(multipliers)[0]

    def constants(self, multipliers: Multipliers) -> Integers:
        shift = self.form.shift
        least, greatest = self.clamp_range(multipliers)
        values = multipliers.values.ravel() >> (multipliers.shift - shift)
        addends = least * values + (self.output.zero_point << shift) + (1 << shift >> 1)
        return np.stack([greatest - least, values, addends], axis=1)


@dataclass(frozen=True)
class _HighProductEpilogue(RequantizeEpilogue):
    doubled: HighWord

    def constants(self, multipliers: Multipliers) -> Integers:
        return self.doubled.words(multipliers).reshape(-1, 1)


def _by_low_product(multipliers: Multipliers, bound: int, output: Encoding) -> RequantizeEpilogue | None:
    together = int(np.bitwise_or.reduce(multipliers.values.ravel()))
    zeros = min((together & -together).bit_length() - 1, multipliers.shift)
    shift = multipliers.shift - zeros
    # A factor above one would step over codes, and so perhaps over the first and the last.
    if shift + output.bits > 32 or output.bits > 16 or multipliers.values.max() > 1 << multipliers.shift:
        return None
    epilogue = _LowProductEpilogue(LowProduct(shift), bound, output)
    return epilogue if np.abs(epilogue.clamp_range(multipliers)).max() + bound < 1 << 31 else None


def scaling_for(
    assembler: type[Scalar], multipliers: Multipliers, bound: int, output: Encoding
) -> RequantizeEpilogue | None:
    """For positive multipliers and accumulators within ±bound."""
    low, high = _by_low_product(multipliers, bound, output), by_high_product(multipliers, bound, output)
    return (low or high) if assembler.high_product_spares else (high or low)


def by_high_product(
    multipliers: Multipliers, bound: int, output: Encoding, longest: int = 1 << 31
) -> RequantizeEpilogue | None:
    """For an emitter whose accumulators have to stay below `longest`."""
    doubled = HighWord.of(replace(multipliers, shift=multipliers.shift - 1), 0, None)
    if not doubled or doubled.after > 30 or bound << doubled.before >= longest or output.bits > 16:
        return None
    after, words = doubled.after + 1, doubled.words(multipliers).ravel()
    addend = (-output.span[0] << after) + (1 << after >> 1)
    if ((bound << doubled.before) * int(words.max()) >> 32) + abs(addend) >= (1 << 31) - 1:
        return None
    return _HighProductEpilogue(HighProduct(doubled.before, after, addend, Clamp.of(output)), doubled)
