"""Convolutions and dense layers."""

from functools import cached_property
from typing import Any

import numpy as np

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.overlap import window_overlap_offset
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import (
    ITERATION,
    load_centred,
    multiply_add,
    store_requantized,
)
from qonnx_tools.codegen.portable.expressions import narrowest
from qonnx_tools.codegen.portable.window import window_loops, window_work
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Work


@implements(Conv)
class DirectConv(Portable[Conv]):
    title = "convolution"
    template = """
        {{pixels}} {
            for (int32_t n = 0; n < {{y.shape[2]}}; n++) {
                const int32_t group = n / {{y.shape[2] // op.groups}} * {{depth}};
                {{kind}} sum = bias[n];
                {{taps}} {
                    {{position}}
                    const int32_t first = ((n * {{op.window.size[0]}} + ky) * {{op.window.size[1]}} + kx) * {{depth}};
        % if outside
                    if ({{outside}}) {
        % if "fill" in tables
                        for (int32_t c = 0; c < {{depth}}; c++) sum += ({{kind}})fill[group + c] * {{weight}};
        % endif
                        continue;
                    }
        % endif
                    const {{x.dtype}}_t *seen = x + {{pixel}} + group;
                    for (int32_t c = 0; c < {{depth}}; c++) sum += ({{kind}}){{centred(x, "seen[c]")}} * {{weight}};
                }
        % if "shifts" in tables
                *y++ = {{saturated("((" ~ wide ~ ")sum + ((" ~ wide ~ ")1 << shifts[n] >> 1)) >> shifts[n]", wide)}};
        % else
                *y++ = {{requantized("sum", multiplier, op.multipliers.shift, product)}};
        % endif
            }
        }
    """

    @property
    def work(self) -> Work:
        op = self.op
        depth = op.weights.shape[3]
        weight = Work(loads=1, operations=7) if op.weight_bits <= 4 else Work(loads=1)
        mac = load_centred(op.inputs[0]) + weight + multiply_add(op.bound // 2)
        tap = (
            depth * (mac + ITERATION) + Work(operations=4, spills=2)
            if depth > 1
            else mac + Work(operations=2, spills=2)
        )
        output = Work(loads=2, spills=2) + store_requantized(op.output, op.bound * int(op.multipliers.values.max()))
        return window_work(op, op.window, tap) + output * op.output.size

    @property
    def table_passes(self) -> float:
        return self.op.output.size // len(self.op.weights)

    @cached_property
    def tables(self) -> dict[str, Array]:
        op, factors = self.op, self.op.multipliers.values
        weights = op.weights.ravel()
        if op.weight_bits <= 4:
            nibbles = np.append(weights, [0] * (len(weights) % 2)).astype(np.int64) + 8
            weights = (nibbles[::2] | nibbles[1::2] << 4).astype(np.uint8)
        else:
            weights = weights.astype(np.int8 if op.weight_bits <= 8 else narrowest(weights).dtype)
        tables = {
            "weights": weights,
            "bias": op.bias.astype(np.int32 if op.bound < 1 << 30 else narrowest(op.bias).dtype),
        }
        if op.is_padded and op.fill.any():
            tables["fill"] = narrowest(op.fill)
        if np.ptp(factors):
            shifts = op.multipliers.shift - np.log2(factors)
            if (np.bitwise_count(factors) == 1).all() and shifts.min() >= 0:
                tables["shifts"] = np.rint(shifts).astype(np.uint8)
            else:
                tables["multipliers"] = factors.astype(np.int32)
        return tables

    def values(self) -> dict[str, Any]:
        op, factors = self.op, self.op.multipliers.values
        nibble = "(((weights[(first + c) >> 1] >> (((first + c) & 1) * 4)) & 15) - 8)"
        is_small = op.bound < 1 << 29 and "shifts" in self.tables and self.tables["shifts"].max() < 30
        return window_loops(op, op.window) | {
            "depth": op.weights.shape[3],
            "kind": "int32_t" if op.bound < 1 << 31 else "int64_t",
            "wide": "int32_t" if is_small else "int64_t",
            "weight": nibble if op.weight_bits <= 4 else "weights[first + c]",
            "multiplier": "multipliers[n]" if "multipliers" in self.tables else int(factors[0]),
            "product": op.bound * int(factors.max()),
        }

    def overlap_offset(self, index: int) -> int | None:
        return window_overlap_offset(self.op, self.op.window)
