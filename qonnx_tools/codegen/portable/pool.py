"""Pools and reductions."""

from functools import cached_property
from typing import Any

import numpy as np

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.overlap import window_overlap_offset
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import ITERATION, load_centred, store_requantized
from qonnx_tools.codegen.portable.window import window_loops, window_work
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import ArgMax, MaxPool, SumPool
from qonnx_tools.targets import Work


@implements(MaxPool)
class PortableMaxPool(Portable[MaxPool]):
    title = "max pool"
    template = """
        {{pixels}} {
            for (int32_t c = 0; c < {{y.shape[2]}}; c++) {
                int32_t best = {{x.encoding.high if op.least else x.encoding.low}};
                {{taps}} {
                    {{position}}
        % if outside
                    if ({{outside}}) continue;
        % endif
                    const int32_t code = x[{{pixel}} + c];
                    if (code {{"<" if op.least else ">"}} best) best = code;
                }
                *y++ = {{saturated(centred(x, "best"), "int32_t")}};
            }
        }
    """

    @property
    def work(self) -> Work:
        op = self.op
        tap = Work(loads=1, selects=1)
        return window_work(op, op.window, tap) + Work(stores=1) * op.output.size

    def values(self) -> dict[str, Any]:
        return window_loops(self.op, self.op.window)

    def overlap_offset(self, index: int) -> int | None:
        return window_overlap_offset(self.op, self.op.window)


@implements(SumPool)
class PortableSumPool(Portable[SumPool]):
    title = "average pool"
    template = """
        {{pixels}} {
            for (int32_t c = 0; c < {{y.shape[2]}}; c++) {
                {{accumulator_type(op.bound)}} sum = 0;
                {{taps}} {
                    {{position}}
        % if outside
                    if ({{outside}}) continue;
        % endif
                    sum += {{centred(x, "x[" ~ pixel ~ " + c]")}};
                }
                *y++ = {{requantized("sum", multiplier, op.multipliers.shift, product)}};
            }
        }
    """

    @property
    def work(self) -> Work:
        op = self.op
        tap = load_centred(op.inputs[0]) + Work(operations=1)
        output = store_requantized(op.output, op.bound * int(op.multipliers.values.max()))
        return window_work(op, op.window, tap) + output * op.output.size

    @cached_property
    def tables(self) -> dict[str, Array]:
        factors = self.op.multipliers.values
        return {"multipliers": factors.astype(np.int32)} if factors.size > 1 else {}

    def values(self) -> dict[str, Any]:
        factors = self.op.multipliers.values
        rows, columns, _ = factors.shape
        terms = []
        if rows > 1:
            terms.append(f"oy * {columns}")
        if columns > 1:
            terms.append("ox")
        index = " + ".join(terms)
        return window_loops(self.op, self.op.window) | {
            "multiplier": f"multipliers[{index}]" if self.tables else int(factors.item()),
            "product": self.op.bound * int(factors.max()),
        }

    def overlap_offset(self, index: int) -> int | None:
        return window_overlap_offset(self.op, self.op.window)


@implements(ArgMax)
class PortableArgMax(Portable[ArgMax]):
    title = "arg max"
    template = """
        % set outer, count, inner = x.shape
        for (int32_t o = 0; o < {{outer}}; o++) for (int32_t i = 0; i < {{inner}}; i++) {
            const {{x.dtype}}_t *run = x + o * {{count * inner}} + i;
            int32_t best = 0;
            for (int32_t n = 1; n < {{count}}; n++) {
                if (run[n * {{inner}}] {{"<" if op.least else ">"}}{{"=" if op.last}} run[best * {{inner}}]) best = n;
            }
            *y++ = best;
        }
    """

    @property
    def work(self) -> Work:
        return (Work(loads=2, selects=1, operations=2, jumps=1) + ITERATION) * self.op.inputs[0].size
