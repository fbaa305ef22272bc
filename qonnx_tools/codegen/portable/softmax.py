"""Softmax and LogSoftmax."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import ITERATION, OUTER_ITERATION, store_requantized
from qonnx_tools.codegen.portable.expressions import narrowest, needs_64_bits, shifted
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import LogSoftmax, Softmax
from qonnx_tools.program.ops.softmax import LOG_BITS
from qonnx_tools.targets import Work

RowOp = TypeVar("RowOp", Softmax, LogSoftmax)

_SUM_OF_ROW = """
        % set rows, count = x.shape
        for (int32_t row = 0; row < {{rows}}; row++, x += {{count}}) {
            int32_t top = x[0];
            {{accumulator_type(kernel.largest_total)}} total = 0;
            for (int32_t i = 1; i < {{count}}; i++) top = x[i] > top ? x[i] : top;
            for (int32_t i = 0; i < {{count}}; i++) {
                const int32_t distance = top - x[i];
                total += {{power}};
            }"""


class _Rows(Portable[RowOp]):
    @property
    def work(self) -> Work:
        rows, count = self.op.output.shape
        greatest = Work(loads=1, selects=1) + ITERATION
        addition = Work(long_operations=1) if needs_64_bits(self.largest_total) else Work(operations=1)
        summing = self._power_work + addition + ITERATION
        return (count * (greatest + summing + self.element_work + ITERATION) + self.row_work + OUTER_ITERATION) * rows

    @property
    def largest_total(self) -> int:
        return self.op.output.shape[1] << self.op.exponentials.bits

    @property
    @abstractmethod
    def row_work(self) -> Work:
        """Between the sum of a row and its outputs."""

    @property
    @abstractmethod
    def element_work(self) -> Work:
        """Of one output."""

    @property
    def _power_work(self) -> Work:
        if "coarse" in self.tables:
            return Work(loads=3, operations=3, long_multiplies=1, long_operations=2, spills=2)
        return Work(loads=2, operations=1, selects=1)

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
class PortableSoftmax(_Rows[Softmax]):
    title = "softmax"
    template = (
        _SUM_OF_ROW
        + """
        % set kind = "uint32_t" if kernel.is_narrow else "uint64_t"
            const {{kind}} share = ({{kind}}){{op.numerator}} / ({{kind}})total;
            for (int32_t i = 0; i < {{count}}; i++) {
                const int32_t distance = top - x[i];
                const {{kind}} part = ({{kind}}){{power}} * share;
                *y++ = {{saturated("(" ~ kind[1:] ~ ")" ~ shifted("part", op.shift), kind[1:])}};
            }
        }
    """
    )

    @property
    def is_narrow(self) -> bool:
        return self.op.numerator < 1 << 31 and self.op.shift < 32

    @property
    def row_work(self) -> Work:
        return Work(divisions=1) if self.is_narrow else Work(long_divisions=1)

    @property
    def element_work(self) -> Work:
        return self._power_work + store_requantized(self.op.output, 0 if self.is_narrow else 1 << 32)


@implements(LogSoftmax)
class PortableLogSoftmax(_Rows[LogSoftmax]):
    title = "log softmax"
    template = (
        _SUM_OF_ROW
        + """
            /* The base-2 logarithm of the total, a bit at a time: squaring a mantissa doubles its logarithm. */
            int32_t logarithm = {{30 - op.exponentials.bits}};
        % if kernel.largest_total >= 2 ** 31
            for (; total >> 31; total >>= 1) logarithm++;
        % endif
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

    @property
    def row_work(self) -> Work:
        return LOG_BITS * (Work(long_multiplies=1, long_operations=1, operations=6, spills=2) + ITERATION)

    @property
    def element_work(self) -> Work:
        return Work(loads=1, operations=3, long_operations=2, spills=2) + store_requantized(self.op.output, 1 << 32)
