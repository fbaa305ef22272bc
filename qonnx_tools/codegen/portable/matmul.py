"""The product of two computed matrices."""

from typing import Any

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import (
    ITERATION,
    OUTER_ITERATION,
    load_centred,
    multiply_add,
    store_requantized,
)
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Work


@implements(MatMul)
class PortableMatMul(Portable[MatMul]):
    """Takes the columns two at a time, so that each value of a row is loaded and centred once for both."""

    title = "matmul"
    template = """
        % set count, rows, columns = y.shape
        % set depth = x.shape[2]
        % set right = op.inputs[1]
        % set kind = accumulator_type(op.bound)
        for (int32_t matrix = 0; matrix < {{count}}; matrix++) {
            for (int32_t row = 0; row < {{rows}}; row++) {
                const {{x.dtype}}_t *a = x0 + ({{"matrix * %d + " % rows if x.shape[0] > 1}}row) * {{depth}};
                const {{right.dtype}}_t *b = x1{{" + matrix * %d" % (columns * depth) if right.shape[0] > 1}};
        % for width, tiles in ((2, columns // 2), (1, columns % 2)) if tiles
                for (int32_t tile = 0; tile < {{tiles}}; tile++, b += {{width * depth}}) {
                    {{kind}} sum0 = 0{{", sum1 = 0" if width > 1}};
                    for (int32_t i = 0; i < {{depth}}; i++) {
                        const {{kind}} value = {{centred(x, "a[i]")}};
        % for n in range(width)
                        sum{{n}} += value * {{centred(right, "b[i" ~ plus(n * depth) ~ "]")}};
        % endfor
                    }
        % for n in range(width)
                    *y++ = {{requantized("sum" ~ n, multiplier, op.multipliers.shift, op.bound * multiplier)}};
        % endfor
                }
        % endfor
            }
        }
    """

    @property
    def work(self) -> Work:
        op = self.op
        left, right = op.inputs
        mac = load_centred(right) + multiply_add(op.bound) + (load_centred(left) + ITERATION + Work(spills=2)) * 0.5
        output = store_requantized(op.output, op.bound * op.multipliers.values.item()) + OUTER_ITERATION * 0.5
        return mac * op.macs + output * op.output.size

    def values(self) -> dict[str, Any]:
        return {"multiplier": self.op.multipliers.values.item()}
