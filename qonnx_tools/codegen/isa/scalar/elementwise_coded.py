"""Scaling and shifting by tables of bytes or halfwords. The loops and registers are those of `elementwise_loops`.

The table has a record for each element, with a code for each coded table. One element, with both and one limb:

    ldrb  value, [first, #n]
    subs  value, #zero_point
    ldrh  gain, [second, #0]
    ...                             times the gains' unit, plus their origin
    muls  value, gain, value
    ldrh  constant, [second, #2]
    ...                             times the offsets' unit, plus their origin
    adds  value, value, constant
    asrs  value, value, #shift
    ...                             `Clamp`
    strb  value, [y, #n]

With several limbs, each is cut out of the decoded word.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from qonnx_tools.codegen.drivers.elementwise import CodedRecords
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Scalar, Source, as_int32
from qonnx_tools.codegen.isa.scalar.elementwise_limbs import Limb, affine_limbs, emit_limbs, limb_addend
from qonnx_tools.codegen.isa.scalar.elementwise_loops import NEGATIVE_SHARE, ComputeElement, Element, ScalarElementwise
from qonnx_tools.codegen.isa.scalar.epilogue import INT32_LIMIT, Clamp
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.lattice import CodedTable
from qonnx_tools.program.ops import Affine
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Reg


class _Field(NamedTuple):
    """The bits of a limb within a constant. The highest limb has all that are left, and their sign."""

    start: int
    bits: int | None

    def emit(self, asm: Scalar, result: Reg, word: Reg) -> Reg:
        if self.bits is None and not self.start:
            return word
        if self.bits is not None and self.start + self.bits <= 32:
            asm.shift("lsl", result, word, 32 - self.start - self.bits)
        else:
            asm.shift("asr", result, word, min(self.start, 31))
            if self.bits is None:
                return result
            asm.shift("lsl", result, result, 32 - self.bits)
        asm.shift("lsr", result, result, 32 - self.bits)
        return result


class _OffsetLimb(NamedTuple):
    """A field of the word that a table's code stands for."""

    table: CodedTable
    field: _Field

    @classmethod
    def of(cls, op: Affine, field: _Field) -> Self | None:
        """None if the limb is the same for all elements. The word leaves out low bits that no code changes."""
        table = op.coded_tables.get("offsets")
        if table is None:
            return None
        fixed_bits = (table.unit & -table.unit).bit_length() - 1
        if field.bits is not None and field.start + field.bits <= fixed_bits:
            return None
        dropped = min(fixed_bits, field.start)
        origin = table.origin + limb_addend(op.shift, op.output.encoding)
        word = CodedTable(table.codes, origin >> dropped, table.unit >> dropped)
        return cls(word, field._replace(start=field.start - dropped))

    @property
    def is_exact(self) -> bool:
        """A word that wraps round still has its lowest bits right."""
        return not self.field.start or self.table.bound < INT32_LIMIT


def _fields(limbs: Sequence[Limb]) -> list[_Field]:
    widths = [limb.shift for limb in limbs[:-1]]
    return [_Field(sum(widths[:number]), bits) for number, bits in enumerate([*widths, None])]


@implements(Affine, ISA)
@dataclass(frozen=True, eq=False)
class ScalarCodedAffine(CodedRecords, ScalarElementwise[Affine]):
    limbs: list[Limb]

    algorithm = "scale and shift"
    variant = "coded tables"

    @classmethod
    def candidates(cls, op: Affine, core: Core) -> Iterator[Self]:
        if op.coded_tables and (limbs := affine_limbs(op)) and cls.suits(op, limbs):
            yield cls(op, core, limbs)

    @staticmethod
    def suits(op: Affine, limbs: Sequence[Limb]) -> bool:
        offsets = (_OffsetLimb.of(op, field) for field in _fields(limbs))
        return bool(op.coded_tables) and all(limb is None or limb.is_exact for limb in offsets)

    def prepare(self, asm: Scalar, temporaries: Sequence[Reg]) -> ComputeElement:
        op = self.op
        x = op.inputs[0].encoding
        value, constant, total, gain, spare = temporaries
        tables = op.coded_tables
        fields = _fields(self.limbs)
        offsets = [_OffsetLimb.of(op, field) for field in fields]

        def compute(element: Element, record: Element) -> Reg:
            def decode(result: Reg, name: str, table: CodedTable) -> None:
                record.load(result, self.tables[0].dtype, field=list(tables).index(name))
                asm.multiply(result, result, as_int32(table.unit), spare)
                asm.add(result, result, as_int32(table.origin), spare)

            def factor(limb: int, _: int) -> Source:
                if "gains" in tables:
                    return fields[limb].emit(asm, constant, gain)
                return int(self.limbs[limb].factors[0].flat[0])

            def offset(limb: int) -> Source:
                varying = offsets[limb]
                if varying is None:
                    return int(self.limbs[limb].offset.flat[0])
                decode(constant, "offsets", varying.table)
                return varying.field.emit(asm, constant, constant)

            element.load(value, x.dtype)
            asm.add(value, value, -x.zero_point, constant)
            if "gains" in tables:
                decode(constant if op.is_prelu else gain, "gains", tables["gains"])
            if op.is_prelu:
                asm.move(gain, asm.hoist(int(op.gains.flat[0])))
                with asm.skip_if(value, ">=", 0, run_share=NEGATIVE_SHARE):
                    asm.move(gain, constant)
            result = emit_limbs(asm, self.limbs, [value], [total, spare], factor=factor, offset=offset)
            Clamp.of(op.output.encoding).emit(asm, result, constant)
            return result

        return compute
