"""Normalizing rows."""

from functools import cached_property
from typing import Any

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import ITERATION, load_centred, multiply_add, store_shifted
from qonnx_tools.codegen.portable.expressions import narrowest
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Normalize
from qonnx_tools.program.ops.normalization import UNIT_BITS
from qonnx_tools.targets import Work

_ROOT_BITS = 16
_USUAL_DOUBLINGS = 10
"""Of the root, until the spread fills its 62 bits."""


@implements(Normalize)
class PortableNormalize(Portable[Normalize]):
    title = "normalization"
    template = """
        % set rows, count = x.shape
        % set kind = accumulator_type(count * x.encoding.reach ** 2)
        for (int32_t row = 0; row < {{rows}}; row++, x += {{count}}) {
            int32_t total = 0, shift = {{62 - unit_bits - op.fraction}};
            {{kind}} squares = 0;
            for (int32_t i = 0; i < {{count}}; i++) {
                const int32_t value = {{centred(x, "x[i]")}};
        % if op.subtracts_mean
                total += value;
        % endif
                squares += ({{kind}})value * value;
            }
            uint64_t spread = (uint64_t)((int64_t)squares * {{count}} - (int64_t)total * total);
            spread = (spread << {{2 * op.fraction}}) + {{op.epsilon}}u;
            for (; spread >> 60 == 0; spread <<= 2) shift--;
            /* The square root of the leading 32 bits, a bit at a time. */
            uint32_t root = 0;
            for (uint32_t bit = 1u << 15; bit; bit >>= 1) {
                if ((root | bit) * (root | bit) <= (uint32_t)(spread >> 30)) root |= bit;
            }
            const int32_t inverse = (int32_t)(0x80000000u / root);
            for (int32_t i = 0; i < {{count}}; i++) {
                const int32_t deviation = {{centred(x, "x[i]")}} * {{count}} - total;
                const int32_t unit = (int32_t)((int64_t)deviation * inverse * 65536 >> shift);
                const int64_t result = (int64_t)unit * {{gains}} + {{offsets}};
                *y++ = {{saturated(shifted("result", op.gains.shift), "int64_t")}};
            }
        }
    """

    @property
    def work(self) -> Work:
        x = self.op.inputs[0]
        rows, count = x.shape
        summing = load_centred(x) + Work(operations=1) + multiply_add(count * x.encoding.reach**2) + ITERATION
        unit = load_centred(x) + Work(multiply_adds=1, long_multiplies=1, long_operations=4, spills=3)
        scaling = Work(loads=len(self.tables)) + multiply_add(1 << 32) + store_shifted(self.op.output, 1 << 32)
        root = _ROOT_BITS * (Work(operations=3, multiplies=1, selects=1) + ITERATION)
        spread = Work(long_multiplies=2, long_operations=4) + _USUAL_DOUBLINGS * Work(long_operations=2, jumps=1)
        return (summing + unit + scaling + ITERATION) * x.size + (spread + root + Work(divisions=1)) * rows

    @property
    def _parameters(self) -> dict[str, Array]:
        return {"gains": self.op.gains.values, "offsets": self.op.offsets}

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {name: narrowest(array) for name, array in self._parameters.items() if array.size > 1}

    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = {"unit_bits": UNIT_BITS}
        for name, array in self._parameters.items():
            values[name] = f"{name}[i]" if name in self.tables else array.item()
        return values

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)
