"""Linear and cubic resizing."""

from functools import cached_property

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import (
    ITERATION,
    OUTER_ITERATION,
    load_centred,
    multiply_add,
    store_requantized,
)
from qonnx_tools.codegen.portable.expressions import narrowest, needs_64_bits
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Resize
from qonnx_tools.targets import Work


@implements(Resize)
class PortableResize(Portable[Resize]):
    title = "resize"
    template = """
        % set kind = accumulator_type(op.bound)
        % set down = op.rows.weights.shape[1]
        % set across = op.columns.weights.shape[1]
        % set multiplier = op.multipliers.values.item()
        % set _, width, channels = x.shape
        for (int32_t oy = 0; oy < {{y.shape[0]}}; oy++) for (int32_t ox = 0; ox < {{y.shape[1]}}; ox++) {
        % if kernel.is_unrolled
        % for i in range(down)
        % for j in range(across)
        % set row, column = "oy * %d + %d" % (down, i), "ox * %d + %d" % (across, j)
            const int32_t at{{i}}{{j}} = (rows[{{row}}] * {{width}} + columns[{{column}}]) * {{channels}};
            const {{kind}} weight{{i}}{{j}} = ({{kind}})row_weights[{{row}}] * column_weights[{{column}}];
        % endfor
        % endfor
        % endif
            for (int32_t c = 0; c < {{y.shape[2]}}; c++) {
                {{kind}} sum = 0;
        % if kernel.is_unrolled
        % for i in range(down)
        % for j in range(across)
                sum += {{centred(x, "x[at%d%d + c]" % (i, j))}} * weight{{i}}{{j}};
        % endfor
        % endfor
        % else
                for (int32_t i = oy * {{down}}; i < (oy + 1) * {{down}}; i++) {
                    for (int32_t j = ox * {{across}}; j < (ox + 1) * {{across}}; j++) {
                        const int32_t at = ((int32_t)rows[i] * {{width}} + columns[j]) * {{channels}};
                        sum += ({{kind}}){{centred(x, "x[at + c]")}} * row_weights[i] * column_weights[j];
                    }
                }
        % endif
                *y++ = {{requantized("sum", multiplier, op.multipliers.shift, op.bound * multiplier)}};
            }
        }
    """

    @property
    def is_unrolled(self) -> bool:
        """Whether the taps are few enough to be found once a pixel. Antialiasing can take hundreds."""
        return max(len(self.op.rows.weights[0]), len(self.op.columns.weights[0])) <= 4

    @property
    def work(self) -> Work:
        op = self.op
        taps = len(op.rows.weights[0]) * len(op.columns.weights[0])
        locating = Work(loads=4, multiplies=1, multiply_adds=1, operations=2)
        tap = load_centred(op.inputs[0]) + multiply_add(op.bound) + Work(spills=2)
        if needs_64_bits(op.bound):  # Both factors are long, and few of the weights fit registers.
            tap += Work(loads=2)
        output = store_requantized(op.output, op.bound * op.multipliers.values.item()) + ITERATION
        if self.is_unrolled:
            pixels = op.output.size // op.output.shape[2]
            return (taps * tap + output) * op.output.size + (taps * locating + OUTER_ITERATION) * pixels
        return (taps * (tap + locating + multiply_add(op.bound) + ITERATION) + output) * op.output.size

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {
            "rows": narrowest(self.op.rows.positions),
            "row_weights": narrowest(self.op.rows.weights),
            "columns": narrowest(self.op.columns.positions),
            "column_weights": narrowest(self.op.columns.weights),
        }
