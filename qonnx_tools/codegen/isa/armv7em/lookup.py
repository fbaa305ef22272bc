"""Functions of one value: looked up for 8 bits, and interpolated for 16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.thumb import added
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, load_of, store_of
from qonnx_tools.codegen.isa.armv7em.elementwise_loops import POINTERS, Elementwise, Piece, Pinned, Places
from qonnx_tools.codegen.isa.armv7em.epilogue import Clamp
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Interpolate, Lookup
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op

_TABLE = POINTERS[1]


@implements(Lookup, ISA)
@dataclass(frozen=True, eq=False)
class Table(Elementwise[Lookup]):
    algorithm = "table"

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.output.encoding.saturate(self.op.table)]

    def pieces(self, pinned: Pinned) -> list[Piece]:
        x, y = self.op.inputs[0].encoding, self.op.output.encoding
        pinned.asm.add(_TABLE, -x.low * y.dtype.itemsize)

        def one(places: Places, held: Sequence[Reg]) -> list[Instruction]:
            entry = Mem(_TABLE, held[0], shift=y.dtype.itemsize // 2)
            return [
                op(load_of(x), held[0], places[0]),
                op(load_of(y), held[0], entry),
                op(store_of(y.bits), held[0], places[2]),
            ]

        return [Piece(1, 1, one)]


def _start(op: Interpolate) -> int:
    """What is added to a level: the rounding, and the offset that the clamp expects."""
    y, shift = op.output.encoding, op.spacing + op.fraction
    return ((y.span[0] + Clamp.of(y).offset) << shift) + (1 << shift >> 1)


@implements(Interpolate, ISA)
@dataclass(frozen=True, eq=False)
class InterpolatedTable(Elementwise[Interpolate]):
    algorithm = "interpolated table"

    @classmethod
    def candidates(cls, op: Interpolate, core: Core) -> Iterator[Self]:
        if max(op.inputs[0].encoding.bits, op.output.encoding.bits) <= 16 and (
            abs(_start(op)) + (1 << 16 + op.spacing) < 1 << 31
        ):
            yield cls(op, core)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self.op.knots.astype(np.uint16)]

    def pieces(self, pinned: Pinned) -> list[Piece]:
        x, y, spacing = self.op.inputs[0].encoding, self.op.output.encoding, self.op.spacing
        clamp, shift = Clamp.of(y), spacing + self.op.fraction
        start = pinned.constant(_start(self.op))
        segments, within = divmod(x.low, 1 << spacing)
        following = pinned.take()
        pinned.asm.add(_TABLE, -2 * segments)
        pinned.asm.add(following, 2, _TABLE)

        def one(places: Places, held: Sequence[Reg]) -> list[Instruction]:
            value, left, right = held[:3]
            code = [op(load_of(x), value, places[0]), *added(value, value, -within)]
            code.append(op("asr", right, value, spacing) if spacing else op("mov", right, value))
            code += [op("ldrh", left, Mem(_TABLE, right, shift=1)), op("ldrh", right, Mem(following, right, shift=1))]
            code.append(op("ubfx", value, value, 0, spacing) if spacing else op("mov", value, 0))
            code += [op("sub", right, right, left), op("add", left, start, left, Shift("lsl", spacing))]
            code.append(op("mla", value, value, right, left))
            return [*code, *clamp.code(value, shift), op(clamp.store, value, places[2])]

        return [Piece(1, 3, one)]
