"""Tables, scaling, and arithmetic between tensors."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.packing import folded_zero_points, has_short_codes
from qonnx_tools.codegen.kernel import OpType, implements
from qonnx_tools.codegen.portable.base import PortableElementwise
from qonnx_tools.codegen.portable.counts import FIXED_LOAD, load_centred, multiply_add, store_shifted
from qonnx_tools.codegen.portable.epilogue import INT32_LIMIT, LONG_PRODUCT, Requantizer, saturation, saturation_work
from qonnx_tools.codegen.portable.expressions import (
    Loops,
    accumulator_type,
    centred,
    narrowest,
    needs_64_bits,
    plus,
    shifted,
)
from qonnx_tools.fixedpoint import Array, rounding_term
from qonnx_tools.program.lattice import HIGH_WORD_UNIT, CodedTable
from qonnx_tools.program.ops import Add, Affine, Binary, Divide, Interpolate, Lookup, Maximum, Multiply
from qonnx_tools.targets import Core, Work

BinaryType = TypeVar("BinaryType", bound=Binary)
WeightedType = TypeVar("WeightedType", bound=Add | Maximum)

_LONG_SHIFT = {8: 9, 16: 6, 32: 1}
"""By `QONNX_REGISTERS`: what gcc 12.2 spends on 64-bit constants and on moves round a 64-bit shift."""
_LONG_CHOICE = Work(long_operations=1, spills=3)


@implements(Lookup)
class PortableLookup(PortableElementwise[Lookup]):
    title = "table"
    template = "for (int32_t i = 0; i < {{y.size}}; i++) y[i] = table[x[i]{{plus(-x.encoding.low)}}];"
    code_bytes = 48

    @property
    def element_work(self) -> Work:
        return Work(loads=2, stores=1)

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {"table": self.op.output.encoding.saturate(self.op.table)}


@implements(Interpolate)
class PortableInterpolate(PortableElementwise[Interpolate]):
    title = "interpolated table"
    template = """
        for (int32_t i = 0; i < {{y.size}}; i++) {
            int32_t value = (int32_t)x[i]{{plus(-x.encoding.low)}};
        % for stage in range(op.stages)
            {
                const int32_t left = table[value >> {{op.spacing}}], right = table[(value >> {{op.spacing}}) + 1];
                value = left * {{2 ** op.spacing}} + (right - left) * (value & {{2 ** op.spacing - 1}});
            }
        % endfor
            y[i] = {{saturated(shifted("value", op.spacing + op.fraction) ~ plus(y.encoding.span[0]), "int32_t")}};
        }
    """

    @property
    def element_work(self) -> Work:
        stage = Work(loads=2, operations=2, multiply_adds=1, spills=2)
        return Work(loads=1, operations=4, spills=3) + self.op.stages * stage + store_shifted(self.op.output, 0)

    @property
    def table_passes(self) -> float:
        """Each stage of each element takes one read of flash."""
        return self.op.output.size * self.op.stages * self.core.memory.read_width / self.op.table.nbytes

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {"table": self.op.table}


class _Arithmetic(PortableElementwise[OpType]):
    """Products of centred values and 32-bit factors, and then a rounding shift."""

    @property
    @abstractmethod
    def bound(self) -> int:
        """Of the value before the shift."""

    @property
    @abstractmethod
    def shift(self) -> int: ...

    def product(self, name_of: Callable[[Routine], str], value: str, factor: str | int) -> str:
        if self._has_long_products:
            return f"{name_of(LONG_PRODUCT)}({value}, {factor})"
        return f"({accumulator_type(self.bound)}){value} * {factor}"

    def code(self, name_of: Callable[[Routine], str], saturated: Callable[[str, str], str], value: str) -> str:
        output = self.op.output.encoding
        if self._narrows:
            return f"{name_of(saturation(output))}((int32_t){shifted(value, self.shift)}{plus(-output.span[0])})"
        return saturated(shifted(value, self.shift), accumulator_type(self.bound))

    @property
    def product_work(self) -> Work:
        if self._has_long_products and self.core.timing.registers == 8:
            return Work(multiplies=2, operations=8, long_operations=2, spills=4)
        return multiply_add(self.bound)

    @property
    def code_work(self) -> Work:
        if not self._narrows:
            return store_shifted(self.op.output, self.bound)
        shift = (
            Work(long_operations=2, operations=_LONG_SHIFT[self.core.timing.registers])
            if needs_64_bits(self.bound)
            else Work(operations=2)
        )
        return shift + saturation_work(self.core.timing.registers) + Work(operations=1, stores=1, spills=1)

    @property
    def _has_long_products(self) -> bool:
        return needs_64_bits(self.bound) and all(x.encoding.bits <= 16 for x in self.op.inputs)

    @property
    def _narrows(self) -> bool:
        """Whether the clamp can be on 32 bits, and count from the lowest code."""
        return self.op.output.encoding.bits <= 16 and not needs_64_bits((self.bound >> self.shift) + 1)


@implements(Affine)
class PortableAffine(_Arithmetic[Affine]):
    title = "scale and shift"
    template = """
        {{loops.header_with_lanes}} {
            const int32_t value = {{centred(x, "*x++")}};
            *y++ = {{kernel.code(name_of, saturated, kernel.product(name_of, "value", gain) ~ " + " ~ offset)}};
        }
    """

    @property
    def bound(self) -> int:
        return self.op.bound

    @property
    def shift(self) -> int:
        return self.op.shift

    @property
    def element_work(self) -> Work:
        op = self.op
        gain = FIXED_LOAD * len({name.removeprefix("negative_") for name in self.tables})
        if op.is_prelu:  # A core with conditional moves computes with both gains.
            gain += Work(operations=5, jumps=0.5) if self.core.timing.registers == 16 else Work(spills=1)
        gain += Work(multiply_adds=1, operations=1, spills=4) * len(op.coded_tables)
        if needs_64_bits(op.bound) and op.offset_lattice:
            gain += Work(long_operations=1, operations=3)
        if needs_64_bits(op.bound):
            gain += Work(spills=14)
        return load_centred(op.inputs[0]) + gain + self.product_work + self.code_work

    @cached_property
    def tables(self) -> dict[str, Array]:
        arrays = {"gains": self.op.gains, "offsets": self.op.offsets}
        if self.op.is_prelu:
            arrays["negative_gains"] = self.op.negative_gains
        if self._coded:
            return {name: table.codes for name, table in self._coded.items()}
        return {name: narrowest(array) for name, array in arrays.items() if array.size > 1}

    @cached_property
    def _coded(self) -> dict[str, CodedTable]:
        """By the op's fields."""
        names = {"gains": "negative_gains" if self.op.is_prelu else "gains", "offsets": "offsets"}
        return {names[name]: table for name, table in self.op.coded_tables.items()}

    def values(self) -> dict[str, Any]:
        loops = Loops(self.op.output.shape, *(table.shape for table in self.tables.values()))

        def element(name: str) -> str:
            array = getattr(self.op, name)
            if name not in self.tables:
                return str(array.flat[0])
            stored = f"{name}[{loops.index(self.tables[name].shape)}]"
            return _decoded(self._coded[name], stored, array) if self._coded else stored

        gain = element("gains")
        if self.op.is_prelu:
            gain = f"(value < 0 ? {element('negative_gains')} : {gain})"
        return {"loops": loops, "gain": gain, "offset": element("offsets")}


def _decoded(table: CodedTable, code: str, values: Array) -> str:
    """The constant for a code. A factor that all share comes last, so that the product by the unit has 32 bits."""
    bound = table.bound
    if not needs_64_bits(bound):
        return f"((int32_t){code} * {table.unit}{plus(table.origin)})"
    shared = math.gcd(table.origin, table.unit, HIGH_WORD_UNIT)
    reduced = f"(({accumulator_type(bound // shared)}){code} * {table.unit // shared}{plus(table.origin // shared)})"
    return f"({accumulator_type(int(abs(values).max()))})((int64_t){reduced} * {shared})"


class _Binary(PortableElementwise[BinaryType]):
    @property
    def _loads(self) -> Work:
        return Work.total(map(load_centred, self.op.inputs))

    def values(self) -> dict[str, Any]:
        loops = Loops(self.op.output.shape, *(x.shape for x in self.op.inputs))
        elements = [f"x{n}[{loops.index(x.shape)}]" for n, x in enumerate(self.op.inputs)]
        a, b = map(centred, self.op.inputs, elements)
        factors = self.op.multipliers.values.ravel().tolist()
        return {"loops": loops, "elements": elements, "a": a, "b": b, "m": factors, "shift": self.op.multipliers.shift}


class _Weighted(_Binary[WeightedType], _Arithmetic[WeightedType]):
    template = """
        {{loops.header_with_lanes}} {
            const {{accumulator_type(op.bound)}} a = {{kernel.product(name_of, a, m[0])}};
            const {{accumulator_type(op.bound)}} b = {{kernel.product(name_of, b, m[1])}};
            *y++ = {{kernel.code(name_of, saturated, kernel.combination)}};
        }
    """

    @property
    def bound(self) -> int:
        return self.op.bound

    @property
    def shift(self) -> int:
        return self.op.multipliers.shift

    @property
    def element_work(self) -> Work:
        return self._loads + 2 * self.product_work + Work(spills=2) + self.code_work


@implements(Add)
class PortableAdd(_Weighted[Add]):
    title = "add"
    combination = "a + b"

    @property
    def element_work(self) -> Work:
        return super().element_work + Work(operations=2, spills=14) * needs_64_bits(self.bound)


class _LimbSum(NamedTuple):
    """An `Add` on codes and in 32 bits, which is exact as the bits that the first shift drops cannot carry:

    `((high + (low >> 16)) >> shift) + last`, where each limb is `a * limb[0] + b * limb[1] + limb[2]`.
    """

    high: tuple[int, ...]
    low: tuple[int, ...] | None
    shift: int
    last: int

    @classmethod
    def of(cls, op: Add) -> Self | None:
        """Its result counts from the output's lowest code."""
        if not has_short_codes(op):
            return None
        codes = [max(-x.encoding.low, x.encoding.high) for x in op.inputs]

        def bound(limb: Sequence[int]) -> int:
            return sum(code * abs(factor) for code, factor in zip([*codes, 1], limb, strict=True))

        shift = op.multipliers.shift
        factors = op.multipliers.values.ravel().tolist()
        addend = sum(folded_zero_points(op)) + rounding_term(shift) - (op.output.encoding.span[0] << shift)
        if bound([*factors, addend]) < INT32_LIMIT and shift < 32:
            return cls((*factors, addend), None, shift, last=0)
        last, addend = divmod(addend, 1 << shift)
        high = tuple((value + 0x8000) >> 16 for value in (*factors, addend))
        low = tuple(value - (limb << 16) for value, limb in zip((*factors, addend), high, strict=True))
        if not 16 <= shift < 48:
            return None
        joined = bound(high) + 0x8000
        is_exact = max(bound(low), joined, (joined >> shift - 16) + abs(last)) < INT32_LIMIT
        return cls(high, low, shift - 16, last) if is_exact else None


@implements(Add)
@dataclass(frozen=True, eq=False)
class PortableLimbAdd(_Binary[Add]):
    form: _LimbSum

    title = "add in 32 bits"
    template = """
        % set form = kernel.form
        {% macro limb(factors) %}a * {{factors[0]}} + b * {{factors[1]}}{{plus(factors[2])}}{% endmacro -%}
        {{loops.header_with_lanes}} {
            const int32_t a = {{elements[0]}}, b = {{elements[1]}};
            const int32_t sum = {{limb(form.high)}}{{" + ((%s) >> 16)" % limb(form.low) if form.low}};
            *y++ = {{name_of(saturation)}}((sum >> {{form.shift}}){{plus(form.last)}});
        }
    """

    @classmethod
    def candidates(cls, op: Add, core: Core) -> Iterator[Self]:
        if form := _LimbSum.of(op):
            yield cls(op, core, form)

    @property
    def element_work(self) -> Work:
        products = (
            Work(multiply_adds=4, operations=7, spills=12)
            if self.form.low
            else Work(multiply_adds=2, operations=1.5, spills=1.5)
        )
        return Work(loads=2, stores=1) + products + saturation_work(self.core.timing.registers)

    def values(self) -> dict[str, Any]:
        return super().values() | {"saturation": saturation(self.op.output.encoding)}


@implements(Maximum)
class PortableMinMax(_Weighted[Maximum]):
    title = "maximum"

    @property
    def combination(self) -> str:
        return "(a < b ? a : b)" if self.op.least else "(a > b ? a : b)"

    @property
    def element_work(self) -> Work:
        return super().element_work + Work(selects=1, spills=3) + _LONG_CHOICE * needs_64_bits(self.bound)


@implements(Multiply)
class PortableMultiply(_Binary[Multiply]):
    title = "multiply"
    template = """
        % set form = kernel.epilogue
        {{loops.header_with_lanes}} {
            *y++ = {{name_of(form.function)}}(({{form.sum_type}}){{a}} * {{b}}, {{m[0]}});
        }
    """

    @cached_property
    def epilogue(self) -> Requantizer:
        return Requantizer.of(self.op.multipliers, self.op.bound, self.op.output.encoding)

    @property
    def element_work(self) -> Work:
        product = Work(long_multiplies=1) if self.epilogue.is_long else Work(multiplies=1)
        return self._loads + product + self.epilogue.work(self.core.timing.registers, is_constant=True) + Work(stores=1)


@implements(Multiply)
class PortableLimbMultiply(_Binary[Multiply]):
    """By each half of a word. The bits that are dropped from the lower product cannot carry, so it is exact."""

    title = "multiply in 32 bits"
    template = """
        {{loops.header_with_lanes}} {
            const int32_t a = {{a}}, b = {{b}};
            const int32_t sum = a * (b >> 16){{plus(rounding[0])}} + ((a * (b & 0xffff){{plus(rounding[1])}}) >> 16);
            *y++ = {{name_of(saturation)}}((sum >> {{shift - 16}}){{plus(-y.encoding.span[0])}});
        }
    """

    @classmethod
    def candidates(cls, op: Multiply, core: Core) -> Iterator[Self]:
        low, high = op.inputs[0].encoding.span
        if op.is_by_word and max(~low, high) < 1 << 15 and 16 <= op.multipliers.shift < 47:
            yield cls(op, core)

    @property
    def element_work(self) -> Work:
        products = Work(multiplies=2, operations=7.3, spills=0.5)
        return load_centred(self.op.inputs[0]) + products + saturation_work(self.core.timing.registers) + Work(stores=1)

    def values(self) -> dict[str, Any]:
        rounding = divmod(rounding_term(self.op.multipliers.shift), 1 << 16)
        return super().values() | {"saturation": saturation(self.op.output.encoding), "rounding": rounding}


@implements(Divide)
class PortableDivide(_Binary[Divide]):
    title = "divide"
    template = """
        {{loops.header}} {
            const int64_t dividend = (int64_t){{a}} * {{m[0]}}, divisor = {{b}};
            const int64_t by_zero = dividend < 0 ? INT32_MIN : dividend > 0 ? INT32_MAX : 0;
            *y++ = {{saturated("divisor ? " ~ shifted("dividend / divisor", shift) ~ " : by_zero", "int64_t")}};
        }
    """

    @property
    def element_work(self) -> Work:
        quotient = Work(long_multiplies=1, long_divisions=1, operations=2)
        return self._loads + quotient + store_shifted(self.op.output, 1 << 32)
