"""Softmax and LogSoftmax."""

from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.expressions import narrowest, shifted
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import LogSoftmax, Softmax
from qonnx_tools.program.ops.softmax import LOG_BITS

RowOp = TypeVar("RowOp", Softmax, LogSoftmax)

_SUM_OF_ROW = """
        % set rows, count = x.shape
        for (int32_t row = 0; row < {{rows}}; row++, x += {{count}}) {
            int32_t top = x[0], total = 0;
            for (int32_t i = 1; i < {{count}}; i++) top = x[i] > top ? x[i] : top;
            for (int32_t i = 0; i < {{count}}; i++) {
                const int32_t distance = top - x[i];
                total += {{power}};
            }"""


class _Rows(Portable[RowOp]):
    @property
    def cycles(self) -> int:
        return 32 * self.op.output.size + 40 * self.op.output.shape[0]

    @cached_property
    def tables(self) -> dict[str, Array]:
        exponentials = self.op.exponentials
        if len(exponentials.coarse) == 1:
            return {"fine": narrowest(np.trim_zeros(exponentials.fine))}
        return {"fine": narrowest(exponentials.fine), "coarse": narrowest(exponentials.coarse)}

    def values(self) -> dict[str, Any]:
        if "coarse" in self.tables:
            product = "(int64_t)coarse[distance >> 8] * fine[distance & 255]"
            power = f"(int32_t){shifted(product, self.op.exponentials.bits)}"
        else:
            power = f"(distance < {len(self.tables['fine'])} ? (int32_t)fine[distance] : 0)"
        return {"power": power, "log_bits": LOG_BITS}

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)


@implements(Softmax)
class RowSoftmax(_Rows[Softmax]):
    title = "softmax"
    template = (
        _SUM_OF_ROW
        + """
        % set kind = "uint32_t" if op.numerator < 2 ** 31 and op.shift < 32 else "uint64_t"
            const {{kind}} share = ({{kind}}){{op.numerator}} / ({{kind}})total;
            for (int32_t i = 0; i < {{count}}; i++) {
                const int32_t distance = top - x[i];
                const {{kind}} part = ({{kind}}){{power}} * share;
                *y++ = {{saturated("(" ~ kind[1:] ~ ")" ~ shifted("part", op.shift), kind[1:])}};
            }
        }
    """
    )


@implements(LogSoftmax)
class RowLogSoftmax(_Rows[LogSoftmax]):
    title = "log softmax"
    template = (
        _SUM_OF_ROW
        + """
            /* The base-2 logarithm of the total, a bit at a time: squaring a mantissa doubles its logarithm. */
            int32_t logarithm = {{30 - op.exponentials.bits}};
            uint32_t mantissa = (uint32_t)total;
            for (; mantissa >> 30 == 0; mantissa <<= 1) logarithm--;
            for (int32_t bit = 0; bit < {{log_bits}}; bit++) {
                mantissa = (uint32_t)((uint64_t)mantissa * mantissa >> 30);
                logarithm = 2 * logarithm + (int32_t)(mantissa >> 31);
                mantissa >>= mantissa >> 31;
            }
            for (int32_t i = 0; i < {{count}}; i++) {
                const int64_t below = (int64_t)(top - x[i]) * {{op.multipliers.values[0]}};
                const int64_t result = -below - (int64_t)logarithm * {{op.multipliers.values[1]}};
                *y++ = {{saturated(shifted("result", op.multipliers.shift), "int64_t")}};
            }
        }
    """
    )
