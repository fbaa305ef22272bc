"""Adding and multiplying two tensors, and scaling and shifting one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.thumb import added
from qonnx_tools.codegen.drivers.elementwise import Stream
from qonnx_tools.codegen.drivers.packing import folded_zero_points, words
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, load_of, widening_of
from qonnx_tools.codegen.isa.armv7em.elementwise_loops import Elementwise, Piece, Pinned, Places
from qonnx_tools.codegen.isa.armv7em.epilogue import Clamp, RequantizeEpilogue
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Op
from qonnx_tools.program.ops import Add, Affine, Multiply
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Reg, Shift, op


@dataclass(frozen=True)
class _Sum:
    """How `round_shift(sum, shift)` becomes a code: from 32 bits, or from the upper half of 64."""

    is_long: bool
    before: int
    """How far the values are shifted left, so that the result starts in the upper half."""
    shift: int
    clamp: Clamp

    @classmethod
    def of(cls, layer: Op, bound: int, shift: int) -> Self | None:
        output = layer.output.encoding
        if max(x.encoding.bits for x in (*layer.inputs, layer.output)) > 16:
            return None
        clamp, before = Clamp.of(output), max(32 - shift, 0)
        for each in (clamp, clamp.delayed()):
            if bound + (abs(each.offset) << shift) < 1 << 31:
                return cls(False, 0, shift, each)
        for each in (clamp, clamp.delayed()):
            if before <= 15 and bound + (abs(each.offset) << shift) << before < 1 << 63:
                return cls(True, before, shift, each)
        return None

    @property
    def rounding(self) -> int:
        """To be added to the sum."""
        return (self.clamp.offset << self.shift) + (1 << self.shift >> 1)

    def scaled(self, value: Reg) -> list[Instruction]:
        return [op("lsl", value, value, self.before)] if self.before else []

    def stored(self, value: Reg, places: Places, element: int = 0) -> list[Instruction]:
        shift = self.shift + self.before - 32 * self.is_long
        place = places[2].moved(element * self.clamp.bits // 8)
        return [*self.clamp.code(value, shift), op(self.clamp.store, value, place)]


@implements(Add, ISA)
@dataclass(frozen=True, eq=False)
class WeightedSum(Elementwise[Add]):
    form: _Sum

    algorithm = "add"

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        if form := _Sum.of(op, op.bound, op.multipliers.shift):
            yield cls(op, core, form)

    def pieces(self, pinned: Pinned) -> list[Piece]:
        form, factors = self.form, self.op.multipliers.values.tolist()
        encodings = [x.encoding for x in self.op.inputs]
        offset = form.rounding + sum(folded_zero_points(self.op))
        first, second = map(pinned.constant, factors)
        low = pinned.constant(offset << form.before & 0xFFFFFFFF)
        high = pinned.constant(offset << form.before >> 32) if form.is_long else low
        unit = pinned.constant(1) if form.is_long else low  # Pieces interleave, so they cannot use the carry flag.

        def one(places: Places, held: Sequence[Reg]) -> list[Instruction]:
            a, b = held[:2]
            code = [op(load_of(x), value, place) for x, value, place in zip(encodings, held, places, strict=False)]
            if not form.is_long:
                return [*code, op("mla", a, a, first, low), op("mla", a, b, second, a), *form.stored(a, places)]
            code += [*form.scaled(a), *form.scaled(b), op("smull", held[2], a, a, first)]
            code += [op("smlal", held[2], a, b, second), op("umlal", held[2], a, low, unit), op("add", a, a, high)]
            return code + form.stored(a, places)

        is_packed = encodings[0].bits == encodings[1].bits == 8 and max(map(abs, factors)) < 1 << 15
        packed = [self._four(pinned, offset)] if is_packed and self.is_streaming and not form.is_long else []
        return [*packed, Piece(1, 2 + form.is_long, one)]

    def _four(self, pinned: Pinned, offset: int) -> Piece:
        """Pairs each element of one word with its partner of the other, for SMLAD."""
        (x, other), factors = (x.encoding for x in self.op.inputs), self.op.multipliers.values.tolist()
        offset += (x.signed - other.signed) * 128 * factors[1]
        start = pinned.constant(offset & 0xFFFFFFFF)
        both, widen = pinned.constant(factors[0] & 0xFFFF | factors[1] << 16), widening_of(x)

        def code(places: Places, held: Sequence[Reg]) -> list[Instruction]:
            a, b, c = held[:3]
            lines = [op("ldr", a, places[0]), op("ldr", b, places[1])]
            lines += [op("eor", b, b, 0x80808080)] * (x.signed != other.signed)
            lines += [op("pkhbt", c, a, b, Shift("lsl", 16)), op("pkhtb", b, b, a, Shift("asr", 16))]
            for element in range(4):
                lines += [op(widen, a, (c, b)[element // 2], Shift("ror", 8 * (element % 2)))]
                lines += [op("smlad", a, a, both, start), *self.form.stored(a, places, element)]
            return lines

        return Piece(4, 3, code)


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class ScaleAndShift(Elementwise[Affine]):
    """Constants that differ between elements are in a table of records, and the others in registers."""

    form: _Sum

    algorithm = "scale and shift"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        form = _Sum.of(op, op.bound, op.shift)
        if form and op.inputs[0].encoding.reach << form.before < 1 << 31:
            yield cls(op, core, form)

    @cached_property
    def _fields(self) -> dict[str, Array]:
        op, form = self.op, self.form
        offsets = op.offsets.astype(object) + form.rounding
        if not self.op.is_prelu:
            offsets = offsets - op.gains.astype(object) * op.inputs[0].encoding.zero_point
        fields = {"gain": op.gains, "low": offsets << form.before}
        fields |= {"high": offsets << form.before >> 32} if form.is_long else {}
        fields |= {"bend": op.negative_gains - op.gains} if self.op.is_prelu else {}
        return {name: np.asarray(values & 0xFFFFFFFF, np.int64) for name, values in fields.items()}

    @cached_property
    def _varying(self) -> list[str]:
        return [name for name, values in self._fields.items() if np.ptp(values)]

    @cached_property
    def _records(self) -> Array:
        return np.stack(np.broadcast_arrays(*(self._fields[name] for name in self._varying)), axis=-1)

    @property
    def tables(self) -> Sequence[Array]:
        return [words([self._records])] if self._varying else []

    @property
    def streams(self) -> Sequence[Stream]:
        x, table, y = super().streams
        return x, Stream(self._records.shape[:-1], 4 * len(self._varying)) if self._varying else table, y

    def pieces(self, pinned: Pinned) -> list[Piece]:
        form, x, varying = self.form, self.op.inputs[0].encoding, self._varying
        fixed = {
            name: pinned.constant(int(values.flat[0])) for name, values in self._fields.items() if name not in varying
        }
        needed = ["x", *varying]
        needed += [name for name in ("low", "high") if form.is_long and name not in varying]
        needed += ["slope"] * self.op.is_prelu

        def one(places: Places, held: Sequence[Reg]) -> list[Instruction]:
            own = dict(zip(needed, held, strict=False))
            value, named = own["x"], fixed | own
            code = [op(load_of(x), value, places[0])]
            code += [op("ldr", own[name], places[1].moved(4 * number)) for number, name in enumerate(varying)]
            code += [op("mov", own[name], fixed[name]) for name in own if name in fixed]
            if self.op.is_prelu:
                code += [
                    *added(value, value, -x.zero_point),
                    op("and", own["slope"], named["bend"], value, Shift("asr", 31)),
                ]
                code.append(op("add", own["slope"], own["slope"], named["gain"]))
            gain = own.get("slope", named["gain"])
            if form.is_long:
                code += [*form.scaled(value), op("smlal", own["low"], own["high"], value, gain)]
                return code + form.stored(own["high"], places)
            return [*code, op("mla", value, value, gain, named["low"]), *form.stored(value, places)]

        return [Piece(1, len(needed), one)]


@implements(Multiply, ISA)
@dataclass(frozen=True, eq=False)
class Product(Elementwise[Multiply]):
    output: RequantizeEpilogue

    algorithm = "multiply"

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        output = (RequantizeEpilogue.of if op.bound < 1 << 31 else RequantizeEpilogue.of_long)(
            op.multipliers, op.bound, op.output.encoding
        )
        if output and max(x.encoding.bits for x in op.inputs) <= 16:
            yield cls(op, core, output)

    def pieces(self, pinned: Pinned) -> list[Piece]:
        output, encodings = self.output, [x.encoding for x in self.op.inputs]
        multiplier = pinned.constant(output.constants(self.op.multipliers).item())
        addend, is_long = pinned.constant(output.addend) if output.addend else multiplier, self.op.bound >= 1 << 31

        def stored(value: Reg, places: Places, element: int) -> Instruction:
            return op(output.clamp.store, value, places[2].moved(element * output.clamp.bits // 8))

        def one(places: Places, held: Sequence[Reg]) -> list[Instruction]:
            a, b = held[:2]
            code = [op(load_of(x), value, place) for x, value, place in zip(encodings, held, places, strict=False)]
            for x, value, zero in zip(encodings, held, zeros, strict=False):
                code += [op("sub", value, value, zero)] if zero else added(value, value, -x.zero_point)
            if is_long:
                code += [op("smull", a, b, a, b), *output.long_code(a, b, multiplier, addend, held[2])]
                return [*code, stored(a, places, 0)]
            return [*code, op("mul", a, a, b), *output.code(a, multiplier, addend), stored(a, places, 0)]

        def four(places: Places, held: Sequence[Reg]) -> list[Instruction]:
            a, b, c, d, e = held[:5]
            code = [op("ldr", a, places[0]), op("ldr", b, places[1])]
            for odd, halves in enumerate(((c, d), (a, b))):
                for x, half, source, zero in zip(encodings, halves, (a, b), pairs, strict=True):
                    code.append(op(widening_of(x, adds=True), half, zero, source, Shift("ror", 8 * odd)))
            for element in range(4):
                code.append(op("smultt" if element > 1 else "smulbb", e, *((c, d), (a, b))[element % 2]))
                code += [*output.code(e, multiplier, addend), stored(e, places, element)]
            return code

        zeros = [
            pinned.constant(x.zero_point) if len(added(multiplier, multiplier, x.zero_point)) > 1 else None
            for x in encodings
        ]
        single = Piece(1, 2 + is_long, one)
        if not (self.is_streaming and encodings[0].bits == encodings[1].bits == 8):
            return [single]
        pairs = [pinned.constant((-x.zero_point & 0xFFFF) * 0x10001) for x in encodings]
        return [Piece(4, 5, four), single]
