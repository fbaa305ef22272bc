"""Functions of one value: looked up for 8 bits, and interpolated for 16. `elementwise_loops` has their register map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from qonnx_tools.codegen.asm.thumb import added, load_mnemonic, store_mnemonic
from qonnx_tools.codegen.drivers.packing import has_short_codes
from qonnx_tools.codegen.isa.armv7em.assembler import ISA
from qonnx_tools.codegen.isa.armv7em.elementwise_loops import TABLE, Addresses, Body, LockstepKernel, Prologue
from qonnx_tools.codegen.isa.armv7em.epilogue import Clamp
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Interpolate, Lookup
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op


@implements(Lookup, ISA)
@dataclass(frozen=True, eq=False)
class LockstepLookup(LockstepKernel[Lookup]):
    """In flash: the output's code for each code of the input, from the lowest up."""

    algorithm = "table"

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.output.encoding.saturate(self.op.table)]

    def bodies(self, prologue: Prologue) -> list[Body]:
        x = self.op.inputs[0].encoding
        y = self.op.output.encoding
        prologue.asm.add(TABLE, -x.low * y.dtype.itemsize)  # So that a code is its own index.
        index_shift = y.dtype.itemsize.bit_length() - 1

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            (value,) = registers
            return [
                op(load_mnemonic(x.dtype), value, addresses.first),
                op(load_mnemonic(y.dtype), value, Mem(TABLE, value, shift=index_shift)),
                op(store_mnemonic(y.dtype), value, addresses.output),
            ]

        return [Body(elements=1, registers=1, code=code)]


@implements(Interpolate, ISA)
@dataclass(frozen=True, eq=False)
class LockstepInterpolate(LockstepKernel[Interpolate]):
    """In flash: `Interpolate.table`. A code's upper bits choose a segment, and its lower a position."""

    clamp: Clamp
    addend: int
    """The lowest output, from which the knots count, with the rounding term and the clamp's offset."""

    algorithm = "interpolated table"

    @classmethod
    def candidates(cls, op: Interpolate, core: Core) -> Iterator[Self]:
        if not has_short_codes(op):
            return
        y = op.output.encoding
        clamp = Clamp.of(y)
        shift = op.spacing + op.fraction
        addend = (y.span[0] << shift) + clamp.addend(shift)
        if abs(addend) + (1 << (16 + op.spacing)) < 1 << 31:
            yield cls(op, core, clamp, addend)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.table]

    def bodies(self, prologue: Prologue) -> list[Body]:
        x = self.op.inputs[0].encoding
        spacing = self.op.spacing
        addend = prologue.constant(self.addend)

        # Segments count from the lowest code. Whole ones come off the table's address, and the rest off each code.
        first_segment, first_position = divmod(x.low, 1 << spacing)
        next_knots = prologue.take_register()
        prologue.asm.add(TABLE, -2 * first_segment)
        prologue.asm.add(next_knots, 2, source=TABLE)

        # A place that the index gives gets those whole segments too, so that the same addresses serve it.
        addends = [addend] if self.op.index is None else [prologue.constant(first_segment << spacing), addend]

        def interpolated(registers: Sequence[Reg], plus: Reg) -> list[Instruction]:
            value, left, right = registers
            segment = right
            return [
                op("asr", segment, value, spacing) if spacing else op("mov", segment, value),
                op("ldrh", left, Mem(TABLE, segment, shift=1)),
                op("ldrh", right, Mem(next_knots, segment, shift=1)),
                op("ubfx", value, value, 0, spacing) if spacing else op("mov", value, 0),
                # position * (right - left) + (left << spacing) + plus
                op("sub", right, right, left),
                op("add", left, plus, left, Shift("lsl", spacing)),
                op("mla", value, value, right, left),
            ]

        def code(addresses: Addresses, registers: Sequence[Reg]) -> list[Instruction]:
            value = registers[0]
            return [
                op(load_mnemonic(x.dtype), value, addresses.first),
                *added(value, value, -first_position),
                *(line for plus in addends for line in interpolated(registers, plus)),
                *self.clamp.saturate(value, spacing + self.op.fraction),
                op(store_mnemonic(self.clamp.dtype), value, addresses.output),
            ]

        return [Body(elements=1, registers=3, code=code)]
