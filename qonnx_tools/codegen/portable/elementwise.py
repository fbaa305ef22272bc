"""Tables, scaling, and arithmetic between tensors."""

from functools import cached_property
from typing import Any, TypeVar

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import PortableElementwise
from qonnx_tools.codegen.portable.counts import load_centred, multiply_add, store_requantized, store_shifted
from qonnx_tools.codegen.portable.expressions import Loops, centred, narrowest
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Add, Affine, Binary, Divide, Interpolate, Lookup, Maximum, Multiply
from qonnx_tools.targets import Work

BinaryType = TypeVar("BinaryType", bound=Binary)


@implements(Lookup)
class PortableLookup(PortableElementwise[Lookup]):
    title = "table"
    template = "for (int32_t i = 0; i < {{y.size}}; i++) y[i] = table[x[i]{{plus(-x.encoding.low)}}];"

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
        stage = Work(loads=2, operations=6, multiply_adds=1, spills=4)
        return Work(loads=1, spills=4) + self.op.stages * stage + store_shifted(self.op.output, 0)

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {"table": self.op.table}


@implements(Affine)
class PortableAffine(PortableElementwise[Affine]):
    title = "scale and shift"
    template = """
        % set kind = accumulator_type(op.bound)
        {{loops.header}} {
            const {{kind}} value = {{centred(x, "*x++")}};
            *y++ = {{saturated(shifted("value * " ~ gain ~ " + " ~ offset, op.shift), kind)}};
        }
    """

    @property
    def element_work(self) -> Work:
        op = self.op
        gain = Work(loads=len(self.tables))
        if op.is_prelu:
            gain += Work(operations=2, jumps=1)
        return load_centred(op.inputs[0]) + gain + multiply_add(op.bound) + store_shifted(op.output, op.bound)

    @cached_property
    def tables(self) -> dict[str, Array]:
        arrays = {"gains": self.op.gains, "offsets": self.op.offsets}
        if self.op.is_prelu:
            arrays["negative_gains"] = self.op.negative_gains
        return {name: narrowest(array) for name, array in arrays.items() if array.size > 1}

    def values(self) -> dict[str, Any]:
        loops = Loops(self.op.output.shape, *(table.shape for table in self.tables.values()))

        def element(name: str) -> str:
            array = getattr(self.op, name)
            return f"{name}[{loops.index(array.shape)}]" if name in self.tables else str(array.item())

        gain = element("gains")
        if self.op.is_prelu:
            gain = f"(value < 0 ? {element('negative_gains')} : {gain})"
        return {"loops": loops, "gain": gain, "offset": element("offsets")}


class _Binary(PortableElementwise[BinaryType]):
    @property
    def _loads(self) -> Work:
        return Work.total(map(load_centred, self.op.inputs))

    def values(self) -> dict[str, Any]:
        loops = Loops(self.op.output.shape, *(x.shape for x in self.op.inputs))
        a, b = (centred(x, f"x{n}[{loops.index(x.shape)}]") for n, x in enumerate(self.op.inputs))
        multipliers = self.op.multipliers
        return {"loops": loops, "a": a, "b": b, "m": multipliers.values.ravel().tolist(), "shift": multipliers.shift}


@implements(Add)
class PortableAdd(_Binary[Add]):
    title = "add"
    template = """
        % set kind = accumulator_type(op.bound)
        {{loops.header}} {
            const {{kind}} sum = ({{kind}}){{a}} * {{m[0]}} + ({{kind}}){{b}} * {{m[1]}};
            *y++ = {{saturated(shifted("sum", shift), kind)}};
        }
    """

    @property
    def element_work(self) -> Work:
        products = 2 * multiply_add(self.op.bound)
        return self._loads + products + Work(spills=2) + store_shifted(self.op.output, self.op.bound)


@implements(Maximum)
class PortableMinMax(_Binary[Maximum]):
    title = "maximum"
    template = """
        % set kind = accumulator_type(op.bound)
        {{loops.header}} {
            const {{kind}} a = ({{kind}}){{a}} * {{m[0]}}, b = ({{kind}}){{b}} * {{m[1]}};
            *y++ = {{saturated(shifted("(a < b ? a : b)" if op.least else "(a > b ? a : b)", shift), kind)}};
        }
    """

    @property
    def element_work(self) -> Work:
        products = 2 * multiply_add(self.op.bound)
        return self._loads + products + Work(selects=1, spills=2) + store_shifted(self.op.output, self.op.bound)


@implements(Multiply)
class PortableMultiply(_Binary[Multiply]):
    title = "multiply"
    template = """
        % set kind = accumulator_type(op.bound)
        {{loops.header}} {
            const {{kind}} product = ({{kind}}){{a}} * {{b}};
            *y++ = {{requantized("product", m[0], shift, op.bound * m[0])}};
        }
    """

    @property
    def element_work(self) -> Work:
        product = self.op.bound * self.op.multipliers.values.item()
        return self._loads + multiply_add(self.op.bound) + store_requantized(self.op.output, product)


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
